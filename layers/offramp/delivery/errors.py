"""Translates a store's error response into an error code and a remediation for the customer."""

from xml.etree import ElementTree

from offramp.delivery.destination import Destination, Store
from offramp.delivery.transport import Response
from offramp.errors import Code, OfframpError

GOOGLE_OVERWRITE_MESSAGE = (
    "Google Cloud Storage requires the delete permission to overwrite a file. "
    "Grant the key's service account the role Storage Object User on the bucket."
)

_RETRYABLE_CODES = {
    "BadDigest",
    "ClientDisconnect",
    "ExpiredRequest",
    "ExpiredToken",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
}
_B2_KEY_MESSAGE = "Backblaze does not recognize this key ID. Use an application key; the master key does not work here."
_WRONG_REGION_MESSAGE = "The bucket is in another region or at another endpoint. Correct the settings."
_UNKNOWN_KEY_MESSAGE = "The store does not recognize this access key ID. Check it, or create a new key."
_STORAGE_FULL_MESSAGE = "The store is full or over its quota. Free up space, or raise the quota."
_MESSAGES_BY_CODE = {
    "SignatureDoesNotMatch": "The secret does not match this access key ID. Enter the secret again.",
    "InvalidAccessKeyId": _UNKNOWN_KEY_MESSAGE,
    "InvalidSecurity": _UNKNOWN_KEY_MESSAGE,
    "Unauthorized": _UNKNOWN_KEY_MESSAGE,
    "NoSuchBucket": "The bucket {bucket} does not exist. Create it, or correct its name.",
    "InvalidBucketName": "The store does not accept the name {bucket}. Correct the bucket's name.",
    "AccessDenied": "Writing was denied. Allow s3:PutObject on {objects}, and the use of its KMS key if it has one.",
    "AllAccessDisabled": "The store has disabled this bucket. Contact the storage provider.",
    "AccountProblem": "The store has suspended the bucket's account. Contact the storage provider.",
    "NotEntitled": "The bucket's account has no subscription to this store. Contact the storage provider.",
    "ObjectLockedByBucketPolicy": "A lock rule forbids overwriting a file, as a retry does. Exempt {objects} from it.",
    "RequestTimeTooSkewed": "The store's clock is skewed. Synchronize it.",
    "AuthorizationHeaderMalformed": _WRONG_REGION_MESSAGE,
    "IllegalLocationConstraintException": _WRONG_REGION_MESSAGE,
    "InvalidRegion": _WRONG_REGION_MESSAGE,
    "QuotaExceeded": _STORAGE_FULL_MESSAGE,
    "XMinioAdminBucketQuotaExceeded": _STORAGE_FULL_MESSAGE,
    "XMinioStorageFull": _STORAGE_FULL_MESSAGE,
}


def translate_error_response(response: Response, destination: Destination) -> OfframpError:
    """Return the error for `response`: STORE_UNAVAILABLE if a retry can succeed, otherwise DELIVERY_REFUSED."""
    status, error_fields = response.status, _parse_error_fields(response.body)
    store_code = _sanitize_text(error_fields.get("Code", ""), 64) or f"Http{status}"
    region = _sanitize_text(error_fields.get("Region") or response.headers.get("x-amz-bucket-region", ""), 32)
    code = Code.DELIVERY_REFUSED
    if region and region != destination.region and status in (301, 307, 400):
        message = f"The bucket is in the region {region}, not {destination.region}. Correct the region."
    elif 300 <= status < 400:
        message = "The store responded with a redirect, which is never followed. Enter the bucket's direct endpoint."
    elif destination.store is Store.GCS and b"storage.objects.delete" in response.body:
        message = GOOGLE_OVERWRITE_MESSAGE
    elif destination.store is Store.B2 and store_code == "InvalidAccessKeyId":
        message = _B2_KEY_MESSAGE
    elif destination.store is Store.B2 and b"cap exceeded" in response.body.lower():  # with the code AccessDenied
        message = _STORAGE_FULL_MESSAGE
    elif store_code in _MESSAGES_BY_CODE:
        object_pattern = f"{destination.bucket}/{destination.build_key('*')}"
        message = _MESSAGES_BY_CODE[store_code].format(bucket=destination.bucket, objects=object_pattern)
    elif store_code in _RETRYABLE_CODES or status in (408, 429) or (status >= 500 and status != 501):
        code, message = Code.STORE_UNAVAILABLE, "The store is failing or overloaded. If this persists, check the store."
    elif store_message := _sanitize_text(error_fields.get("Message", ""), 200):
        message = f"The store rejected the file: “{store_message}” Check the bucket's settings and policy."
    else:
        message = f"The endpoint responded with status {status}. Check that it is the store's S3 endpoint."
    return OfframpError(code, message, store_code=store_code)


def is_overwrite_error(error: OfframpError) -> bool:
    """Return whether the store rejected an upload only because the object exists."""
    return error.message == GOOGLE_OVERWRITE_MESSAGE or error.store_code == "ObjectLockedByBucketPolicy"


def _parse_error_fields(body: bytes) -> dict[str, str]:
    try:
        return {element.tag: element.text or "" for element in ElementTree.fromstring(body)}
    except (ElementTree.ParseError, LookupError, ValueError):
        return {}


def _sanitize_text(text: str, max_length: int) -> str:
    """Return `text` as one line of at most `max_length` printable characters."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:max_length]
