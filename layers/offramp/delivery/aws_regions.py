"""What delivery to Amazon S3 must know about AWS regions."""

_SOVEREIGN_CLOUD_PREFIX = "eusc-"
# Every account has these regions. Each region that opened after March 2019 requires an opt-in.
_DEFAULT_REGIONS = frozenset(
    {
        *("ap-northeast-1", "ap-northeast-2", "ap-northeast-3", "ap-south-1", "ap-southeast-1", "ap-southeast-2"),
        *("eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2", "eu-west-3"),
        *("ca-central-1", "sa-east-1", "us-east-1", "us-east-2", "us-west-1", "us-west-2"),
    }
)


def get_partition(region: str) -> str:
    """Return the partition of `region`. A role can be assumed only from within its own partition."""
    return "aws-eusc" if region.startswith(_SOVEREIGN_CLOUD_PREFIX) else "aws"


def build_s3_host(region: str) -> str:
    return f"s3.{region}.amazonaws.{'eu' if region.startswith(_SOVEREIGN_CLOUD_PREFIX) else 'com'}"


def select_sts_region(stack_region: str) -> str:
    """Return the region in which a stack in `stack_region` assumes a customer's role.

    The STS endpoint of an opt-in region works only if the customer's account has opted in too. Credentials from any
    regional endpoint are valid in all regions of the partition.
    """
    if stack_region in _DEFAULT_REGIONS or get_partition(stack_region) != "aws":
        return stack_region
    return "eu-central-1" if stack_region.startswith("eu-") else "us-east-1"
