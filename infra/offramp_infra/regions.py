"""Restricts a stack with an EU data region to the AWS regions inside the EU."""

import re

from offramp.errors import Code, OfframpError

# An explicit list, because the prefix `eu-` does not imply the EU: eu-west-2 is London and eu-central-2 is Zurich.
EU_REGIONS = {
    "eu-central-1": "Frankfurt",
    "eu-north-1": "Stockholm",
    "eu-south-1": "Milan",
    "eu-south-2": "Spain",
    "eu-west-1": "Ireland",
    "eu-west-3": "Paris",
    "eusc-de-east-1": "Brandenburg",
}
_EU_DATA_REGION = re.compile(r"(eu|eea|europe|european)([^a-z].*)?")


def validate_region(data_region: str, aws_region: str | None) -> None:
    """Raise `WRONG_REGION` if `data_region` denotes the EU and `aws_region` is not in `EU_REGIONS`."""
    normalized_name = data_region.strip().lower()
    # A data region that is named after an AWS region, such as eu-west-2, denotes that region and not the EU.
    if not _EU_DATA_REGION.fullmatch(normalized_name) or normalized_name == aws_region or aws_region in EU_REGIONS:
        return
    reason = f"{aws_region} is outside the EU" if aws_region else "the stack specifies no AWS region"
    raise OfframpError(
        Code.WRONG_REGION,
        f"The data region is {data_region!r}, but {reason}: deploy to one of {', '.join(EU_REGIONS)}.",
    )
