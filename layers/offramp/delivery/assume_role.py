"""Assumes a customer's IAM role, after verifying that it requires the account's external ID."""

import json
from functools import cache
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import boto3
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

from offramp.delivery.aws_regions import get_partition, select_sts_region
from offramp.delivery.destination import Destination
from offramp.errors import Code, OfframpError

if TYPE_CHECKING:
    from mypy_boto3_sts import STSClient


def assume_role(destination: Destination, *, external_id: str, service_aws_account: str) -> Credentials:
    """Return temporary credentials of `destination.role_arn`, limited to the destination's prefix.

    Raises ROLE_REFUSED if the role is in another partition or in `service_aws_account`, denies `external_id`, or does
    not require it.
    """
    role_arn = destination.role_arn or ""
    _, role_partition, _, _, role_aws_account, _ = role_arn.split(":", 5)
    service_partition = get_partition(_get_sts_client().meta.region_name)
    if {role_partition, get_partition(destination.region)} != {service_partition}:
        raise OfframpError(
            Code.ROLE_REFUSED,
            f"The service runs in the AWS partition {service_partition}, so it can use a role only if the role and "
            "the bucket are there too. Enter an access key instead.",
            store_code="OtherPartition",
        )
    if role_aws_account == service_aws_account:
        raise OfframpError(
            Code.ROLE_REFUSED,
            "This role is in the service's AWS account. Enter a role in your AWS account.",
            store_code="RoleInServiceAccount",
        )
    request = {"RoleArn": role_arn, "RoleSessionName": "offramp-delivery", "Policy": _build_session_policy(destination)}
    credentials = _try_assume_role(**request, ExternalId=external_id)
    if credentials is None:
        raise OfframpError(
            Code.ROLE_REFUSED,
            f"The role cannot be assumed. Its trust policy must allow sts:AssumeRole for the AWS account "
            f"{service_aws_account} with the external ID {external_id}.",
            store_code="AccessDenied",
        )
    # Any other customer could configure a role that can be assumed without this account's external ID.
    if _try_assume_role(**request) or _try_assume_role(**request, ExternalId=str(uuid4())):
        raise OfframpError(
            Code.ROLE_REFUSED,
            f"The role can be assumed without your external ID. Its trust policy must require that sts:ExternalId "
            f"equals {external_id}.",
            store_code="ExternalIdNotRequired",
        )
    return credentials


def check_sts_endpoint() -> str:
    """Send a request that needs no permission to the STS endpoint of `assume_role`, and return the endpoint's URL."""
    client = _get_sts_client()
    client.get_caller_identity()
    return client.meta.endpoint_url


def _build_session_policy(destination: Destination) -> str:
    """Return a policy that limits the session to writes under the prefix of `destination`, whatever the role allows."""
    resource_arn = f"arn:{get_partition(destination.region)}:s3:::{destination.bucket}/{destination.build_key('*')}"
    statements = [
        {"Effect": "Allow", "Action": ["s3:PutObject", "s3:DeleteObject"], "Resource": resource_arn},
        # With S3 Bucket Keys, an upload can require kms:Decrypt too. The condition allows it only to S3 itself.
        {
            "Effect": "Allow",
            "Action": ["kms:GenerateDataKey", "kms:Decrypt"],
            "Resource": "*",
            "Condition": {"StringLike": {"kms:ViaService": "s3.*"}},
        },
    ]
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def _try_assume_role(**request: Any) -> Credentials | None:
    """Return None only for AccessDenied, so that an STS failure is never interpreted as a restrictive trust policy."""
    try:
        credentials = _get_sts_client().assume_role(**request)["Credentials"]
    except ClientError as error:
        store_code = error.response["Error"]["Code"]
        if store_code == "AccessDenied":
            return None
        if store_code == "RegionDisabledException":
            region = _get_sts_client().meta.region_name
            message = f"STS is deactivated for your AWS account in {region}. Activate it, or enter an access key."
            raise OfframpError(Code.ROLE_REFUSED, message, store_code=store_code) from None
    except BotoCoreError:
        store_code = "ConnectionFailed"
    else:
        return Credentials(credentials["AccessKeyId"], credentials["SecretAccessKey"], credentials["SessionToken"])
    raise OfframpError(Code.STORE_UNAVAILABLE, "AWS could not check the role. Try again later.", store_code=store_code)


@cache
def _get_sts_client() -> "STSClient":
    session = boto3.Session()
    config = Config(connect_timeout=3, read_timeout=5, retries={"mode": "standard"})
    return session.client("sts", select_sts_region(session.region_name), config=config)
