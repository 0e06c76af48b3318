"""The location in a customer's bucket that receives the files. Contains no secret."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import ConfigDict, Field, WithJsonSchema

from offramp.common.models import JsonModel

MAX_FIELD_LENGTH = 1024
MAX_REGION_LENGTH = 64
MAX_ACCESS_KEY_ID_LENGTH = 256


class Store(StrEnum):
    S3 = "s3"
    R2 = "r2"
    GCS = "gcs"
    B2 = "b2"
    MINIO = "minio"

    @property
    def label(self) -> str:
        return _LABELS[self]


_LABELS = {
    Store.S3: "Amazon S3",
    Store.R2: "Cloudflare R2",
    Store.GCS: "Google Cloud Storage",
    Store.B2: "Backblaze B2",
    Store.MINIO: "MinIO",
}
ENDPOINT_EXAMPLES = {
    Store.R2: "https://<account id>.r2.cloudflarestorage.com",
    Store.B2: "https://s3.eu-central-003.backblazeb2.com",
    Store.MINIO: "https://minio.example.com:9000",
}

# The API documents requests with the schema of `Destination`, so it states their limits without enforcing them.
_Text = Annotated[str, WithJsonSchema({"type": "string", "maxLength": MAX_FIELD_LENGTH})]
_Region = Annotated[str, WithJsonSchema({"type": "string", "maxLength": MAX_REGION_LENGTH})]
_AccessKeyId = Annotated[str, WithJsonSchema({"type": "string", "maxLength": MAX_ACCESS_KEY_ID_LENGTH})]


# Validates types only, so that a stricter input rule never makes a stored record unreadable. Input must go through
# `destination_request.parse_destination`.
class Destination(JsonModel):
    """A key prefix in a customer's bucket, and the access key ID or role that may write there."""

    model_config = ConfigDict(hide_input_in_errors=True, json_schema_extra={"additionalProperties": False})

    store: Store
    bucket: _Text
    prefix: _Text = Field(default="", alias="folder", description="Empty for the root of the bucket.")
    endpoint: _Text | None = Field(default=None, description="Required for r2, b2 and minio.")
    region: _Region = Field(default="", description="Required for s3; for minio, us-east-1 by default.")
    role_arn: _Text | None = Field(default=None, description="On s3, instead of an access key.")
    access_key_id: _AccessKeyId | None = None

    @property
    def location(self) -> str:
        """A string that is equal for two destinations if and only if they write to the same objects."""
        return f"{self.endpoint or 's3:/'}/{self.bucket.lower()}/{self.prefix}"

    def build_key(self, path: str) -> str:
        """Return the object key of `path`, which is relative to the root of the export."""
        return f"{self.prefix}/{path}" if self.prefix else path

    def requires_new_secret(self, previous: Self | None) -> bool:
        """Return whether a secret stored with `previous` must not be used for this destination."""
        if self.role_arn:
            return False
        return previous is None or (previous.endpoint, previous.access_key_id) != (self.endpoint, self.access_key_id)
