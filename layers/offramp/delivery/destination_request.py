"""Input rules that normalize and validate the destination in a request. They do not apply to stored destinations."""

import re
import unicodedata
from ipaddress import ip_address

from pydantic import ConfigDict, Field, HttpUrl, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from offramp.common.models import JsonModel
from offramp.delivery.destination import (
    ENDPOINT_EXAMPLES,
    MAX_ACCESS_KEY_ID_LENGTH,
    MAX_FIELD_LENGTH,
    MAX_REGION_LENGTH,
    Destination,
    Store,
)

GOOGLE_ENDPOINT = "https://storage.googleapis.com"
# Stores allow keys of 1,024 bytes; the remainder is reserved for the export's paths.
MAX_PREFIX_BYTES = 256

_AMAZON_REGION_PATTERN = re.compile(r"(?:eusc-)?[a-z]{2}-[a-z]+-\d{1,2}")
_AMAZON_HOST_PATTERN = re.compile(r"(?:.+\.)?s3(?:[.-](?P<region>[a-z0-9-]+))?\.amazonaws\.(?:com|eu)")
_R2_HOST_PATTERN = re.compile(r"[0-9a-f]{32}(?:\.[a-z]+)?\.r2\.cloudflarestorage\.com")
_B2_HOST_PATTERN = re.compile(r"s3\.(?P<region>[a-z0-9-]+)\.backblazeb2\.com")
_BUCKET_PATTERN = re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", re.IGNORECASE | re.ASCII)
_ROLE_ARN_PATTERN = re.compile(r"arn:aws(?:-eusc)?:iam::\d{12}:role/[\w+=,.@/-]{1,576}", re.ASCII)
_BUCKET_SCHEME_PATTERN = re.compile(r"^(?:(?:s3|s3a|gs|gcs|r2|b2)://|arn:aws(?:-eusc)?:s3:::)", re.IGNORECASE)
_WILDCARDS = "*?[]{}#\\"


def parse_destination(raw_value: object) -> Destination:
    """Return the normalized destination for the JSON object `raw_value`. Raises pydantic's ValidationError."""
    return Destination.model_validate(DestinationRequest.model_validate(raw_value).model_dump())


class DestinationRequest(JsonModel):
    """The JSON fields of a `Destination`, with their input rules."""

    # Errors never contain the input, because users paste their secret into the wrong field.
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    # The order is significant: a field's validator reads the fields declared before it.
    store: Store
    bucket: str = Field(max_length=MAX_FIELD_LENGTH)
    folder: str = Field(default="", max_length=MAX_FIELD_LENGTH)
    endpoint: str | None = Field(default=None, max_length=MAX_FIELD_LENGTH)
    region: str = Field(default="", max_length=MAX_REGION_LENGTH)
    role_arn: str | None = Field(default=None, max_length=MAX_FIELD_LENGTH)
    access_key_id: str | None = Field(default=None, max_length=MAX_ACCESS_KEY_ID_LENGTH)

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, raw_value: object) -> object:
        """Add omitted fields so that they are validated too. `validate_default` would not report them in camelCase."""
        if not isinstance(raw_value, dict):
            return raw_value
        optional_fields = {name: field for name, field in cls.model_fields.items() if not field.is_required()}
        defaults = {field.alias: field.default for name, field in optional_fields.items() if name not in raw_value}
        return defaults | raw_value

    @field_validator("store", mode="before")
    @classmethod
    def _normalize_store(cls, raw_value: object) -> object:
        return raw_value.strip().lower() if isinstance(raw_value, str) else raw_value

    @field_validator("folder", "region", mode="before")
    @classmethod
    def _convert_null_to_empty(cls, raw_value: object) -> object:
        return "" if raw_value is None else raw_value

    @field_validator("bucket")
    @classmethod
    def _parse_bucket(cls, raw_value: str, info: ValidationInfo) -> str:
        name = _BUCKET_SCHEME_PATTERN.sub("", raw_value.strip()).strip("/")
        if "/" in name:
            raise _build_error("Enter only the bucket name; the folder and the endpoint have separate fields.")
        if not _BUCKET_PATTERN.fullmatch(name) or ".." in name:
            raise _build_error("A bucket's name has at least 3 letters, digits, dots, hyphens or underscores.")
        # Only Backblaze allows uppercase letters in the name of a new bucket.
        return name if info.data.get("store") is Store.B2 else name.lower()

    @field_validator("folder")
    @classmethod
    def _parse_prefix(cls, raw_value: str) -> str:
        if "://" in raw_value:
            raise _build_error("Enter a path inside the bucket, such as exports/events, not a URL.")
        raw_segments = unicodedata.normalize("NFC", raw_value).split("/")
        segments = [segment.strip() for segment in raw_segments if segment.strip()]
        prefix = "/".join(segments)
        if not prefix.isprintable() or {".", ".."} & set(segments):
            raise _build_error("The path cannot contain line breaks, non-printable characters, or the segments . or ..")
        if any(character in _WILDCARDS for character in prefix):
            raise _build_error(
                f"Warehouses treat {' '.join(_WILDCARDS)} as special characters. Remove them; separate segments with /."
            )
        if any(segment.lower().startswith(("app=", "dt=")) for segment in segments):
            raise _build_error("Warehouses parse a segment named app=… or dt=… as a partition. Choose another name.")
        if len(prefix.encode()) > MAX_PREFIX_BYTES:
            raise _build_error(f"The path has {len(prefix.encode())} bytes; the limit is {MAX_PREFIX_BYTES} bytes.")
        return prefix

    @field_validator("endpoint")
    @classmethod
    def _parse_endpoint(cls, raw_value: str | None, info: ValidationInfo) -> str | None:
        if not {"store", "bucket"} <= info.data.keys():
            return None
        store, url = info.data["store"], (raw_value or "").strip()
        if not url and store in ENDPOINT_EXAMPLES:
            raise _build_error(f"{store.label} requires an endpoint, such as {ENDPOINT_EXAMPLES[store]}.")
        if not url:
            return GOOGLE_ENDPOINT if store is Store.GCS else None
        origin = _parse_origin(url, info.data["bucket"])
        host = origin.removeprefix("https://")
        matches_by_store = {
            Store.S3: _AMAZON_HOST_PATTERN.fullmatch(host),
            Store.R2: _R2_HOST_PATTERN.fullmatch(host),
            Store.GCS: origin == GOOGLE_ENDPOINT,
            Store.B2: _B2_HOST_PATTERN.fullmatch(host),
            Store.MINIO: True,
        }
        if not matches_by_store[store]:
            remediation = f"Use the form {ENDPOINT_EXAMPLES[store]}" if store in ENDPOINT_EXAMPLES else "Leave it empty"
            raise _build_error(
                f"This is not an endpoint of {store.label}. {remediation}; "
                "for another S3-compatible store, choose MinIO."
            )
        return None if store is Store.S3 else origin

    @field_validator("region")
    @classmethod
    def _parse_region(cls, raw_value: str, info: ValidationInfo) -> str:
        store, region = info.data.get("store"), raw_value.strip().lower()
        if store is Store.S3:
            if not _AMAZON_REGION_PATTERN.fullmatch(region) or region.startswith("cn-"):
                raise _build_error("Enter the code of the bucket's AWS region, such as eu-central-1.")
            return region
        if store is Store.MINIO:
            if not re.fullmatch(r"[a-z0-9_-]*", region):
                raise _build_error("A region consists of letters, digits and hyphens, such as us-east-1.")
            return region or "us-east-1"
        b2_match = _B2_HOST_PATTERN.search(info.data.get("endpoint") or "")
        return b2_match["region"] if b2_match else "auto"

    @field_validator("role_arn")
    @classmethod
    def _parse_role_arn(cls, raw_value: str | None, info: ValidationInfo) -> str | None:
        if not (role_arn := (raw_value or "").strip()):
            return None
        if info.data.get("store", Store.S3) is not Store.S3:
            raise _build_error("Only Amazon S3 supports a role. Enter an access key instead.")
        if not _ROLE_ARN_PATTERN.fullmatch(role_arn):
            raise _build_error("A role ARN has the form arn:aws:iam::123456789012:role/export-writer.")
        return role_arn

    @field_validator("access_key_id")
    @classmethod
    def _parse_access_key_id(cls, raw_value: str | None, info: ValidationInfo) -> str | None:
        key_id = (raw_value or "").strip()
        if "role_arn" not in info.data:
            return None
        if info.data["role_arn"]:
            if key_id:
                raise _build_error("Enter an access key or a role, not both.")
            return None
        if not key_id:
            raise _build_error("Enter the ID of an access key that may write to the bucket.")
        if not re.fullmatch(r"[\w.@+-]{3,128}", key_id, re.ASCII):
            raise _build_error("An access key ID consists of letters and digits, without spaces. Copy it again.")
        if info.data.get("store") is Store.S3 and key_id.startswith("ASIA"):
            raise _build_error("This access key is temporary and will expire. Enter a role, or an IAM user's key.")
        return key_id


def _parse_origin(raw_url: str, bucket: str) -> str:
    """Return the scheme, host and non-default port of `raw_url`, whose path must be empty or equal to `bucket`."""
    try:
        url = HttpUrl(raw_url if "://" in raw_url else f"https://{raw_url}")
    except ValidationError:
        raise _build_error("The endpoint must be a URL such as https://minio.example.com.") from None
    host = (url.host or "").rstrip(".")
    if url.scheme != "https" and not _is_loopback(host):
        raise _build_error("The endpoint must begin with https://.")
    # Cloudflare's dashboard shows the endpoint followed by the bucket name.
    path = (url.path or "").strip("/").lower()
    if url.username or url.password or url.query or url.fragment or path not in ("", bucket.lower()):
        raise _build_error("Enter only the endpoint's host and port, without a path or a user name.")
    default_port = 443 if url.scheme == "https" else 80
    return f"{url.scheme}://{host}" + ("" if url.port == default_port else f":{url.port}")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _build_error(message: str) -> PydanticCustomError:
    """Return a validation error whose text is `message`, without pydantic's "Value error" prefix."""
    return PydanticCustomError("destination", "{message}", {"message": message})
