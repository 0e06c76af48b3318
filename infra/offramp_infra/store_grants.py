"""The least permissions for reading attachments. It does not import CDK, so the local stack applies them too."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from offramp.catalog.model import StoreSection
from offramp.catalog.object_keys import ACCOUNT_PLACEHOLDER


class StoreGrant(NamedTuple):
    action: str
    resource: str
    conditions: Mapping[str, Mapping[str, str]] | None = None


def list_store_grants(stores: Iterable[StoreSection], partition: str) -> Iterator[StoreGrant]:
    for store in stores:
        if store.secret_arn:
            yield StoreGrant("secretsmanager:GetSecretValue", store.secret_arn)
        else:
            bucket_arn = f"arn:{partition}:s3:::{store.bucket}"
            yield StoreGrant("s3:GetObject", f"{bucket_arn}/{store.prefix.replace(ACCOUNT_PLACEHOLDER, '*')}*")
            # Without it, S3 returns 403 instead of 404 for a missing object.
            yield StoreGrant("s3:ListBucket", bucket_arn)
        if store.kms_key_arn:
            service, key_region = "secretsmanager" if store.secret_arn else "s3", store.kms_key_arn.split(":")[3]
            via_service = {"StringEquals": {"kms:ViaService": f"{service}.{key_region}.amazonaws.com"}}
            yield StoreGrant("kms:Decrypt", store.kms_key_arn, via_service)
