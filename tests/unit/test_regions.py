import pytest

from offramp.errors import OfframpError
from offramp_infra.regions import validate_region


@pytest.mark.parametrize("data_region", ["eu", " EU ", "Europe", "eu-1", "eu_west"])
@pytest.mark.parametrize("aws_region", ["eu-west-2", "eu-central-2", "us-east-1", None])
def test_an_eu_data_region_requires_an_aws_region_in_the_eu(data_region, aws_region):
    validate_region(data_region, "eu-west-1")
    with pytest.raises(OfframpError, match="deploy to one of eu-central-1"):
        validate_region(data_region, aws_region)


@pytest.mark.parametrize("data_region", ["uk", "us", "eurasia", "eu-west-2"])
def test_other_data_regions_are_accepted_in_london(data_region):
    assert validate_region(data_region, "eu-west-2") is None
