"""The service's S3 bucket. A key begins with its retention class, which the lifecycle rules match."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import quote

from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest

from offramp.aws.clients import AwsClients
from offramp.aws.errors import AwsError, translate_aws_errors
from offramp.common.deployment import RetentionClass
from offramp.common.models import JsonModel, Timestamp
from offramp.errors import Code, OfframpError
from offramp.formats.content_types import get_content_type

LINK_TTL = timedelta(minutes=5)
# S3 allows 10,000 chunks.
_UPLOAD_CHUNK_BYTES, _UPLOAD_THREAD_COUNT = 8 * 2**20, 4


class ObjectNotFoundError(OfframpError):
    def __init__(self) -> None:
        super().__init__(Code.EXPIRED, "A file of this export no longer exists. Start a new export.")


class Link(JsonModel):
    """A presigned URL. Send no Authorization header to it."""

    url: str
    expires_at: Timestamp


def build_prefix(retention_class: RetentionClass, account: str, execution_id: str = "") -> str:
    """Return the key prefix of `account`'s objects, or with `execution_id` that of one execution's."""
    return f"{retention_class}/account={quote(account, safe='')}/" + (execution_id and f"{execution_id}/")


def _build_content_disposition(file_name: str) -> str:
    """A header is ASCII, so any other `file_name` is added in the encoding of RFC 6266."""
    encoded_name = quote(file_name, safe="")
    disposition = f'attachment; filename="{encoded_name}"'
    return disposition if encoded_name == file_name else f"{disposition}; filename*=UTF-8''{encoded_name}"


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._remainder = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._remainder or memoryview(next(self._chunks, b""))
        byte_count = min(len(buffer), len(chunk))
        buffer[:byte_count], self._remainder = chunk[:byte_count], chunk[byte_count:]
        return byte_count


class ObjectStore:
    def __init__(self, clients: AwsClients, bucket: str) -> None:
        self._clients = clients
        self._bucket = bucket

    def put_object(self, key: str, body: bytes | IO[bytes]) -> None:
        """Upload `body`. A file is uploaded from its start, whatever its position."""
        if not isinstance(body, bytes):
            body.seek(0)
        with translate_aws_errors("PutObject"):
            self._clients.s3.put_object(Bucket=self._bucket, Key=key, Body=body, ContentType=get_content_type(key))

    def upload_chunks(self, key: str, chunks: Iterable[bytes]) -> None:
        """Upload `chunks` in bounded memory. If they raise, the upload is aborted and no object is created."""
        from boto3.s3.transfer import TransferConfig  # imported late, to keep it out of cold starts

        config = TransferConfig(_UPLOAD_CHUNK_BYTES, _UPLOAD_THREAD_COUNT, _UPLOAD_CHUNK_BYTES)
        config.max_in_memory_upload_chunks = _UPLOAD_THREAD_COUNT
        reader, arguments = io.BufferedReader(_ChunkReader(chunks)), {"ContentType": get_content_type(key)}
        with translate_aws_errors("PutObject"):
            self._clients.s3.upload_fileobj(reader, self._bucket, key, ExtraArgs=arguments, Config=config)

    def start_and_abort_upload(self, key: str) -> None:
        with translate_aws_errors("AbortMultipartUpload"):
            upload_id = self._clients.s3.create_multipart_upload(Bucket=self._bucket, Key=key)["UploadId"]
            self._clients.s3.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload_id)

    def get_object(self, key: str, max_byte_count: int | None = None) -> bytes:
        """Return the content at `key`, or its first `max_byte_count` bytes. Raises ObjectNotFoundError."""
        try:
            with translate_aws_errors("GetObject"):
                response = self._clients.s3.get_object(Bucket=self._bucket, Key=key)
                with closing(response["Body"]) as body:
                    return body.read(max_byte_count)
        except AwsError as error:
            if error.code == "NoSuchKey":
                raise ObjectNotFoundError from None
            raise

    def copy_object(self, source_key: str, key: str) -> None:
        """Copy within the bucket. The copy's age, which the lifecycle rules count, begins at zero."""
        with translate_aws_errors("CopyObject"):
            self._clients.s3.copy_object(
                Bucket=self._bucket, Key=key, CopySource={"Bucket": self._bucket, "Key": source_key}
            )

    def list_keys(self, prefix: str) -> list[str]:
        with translate_aws_errors("ListObjectsV2"):
            pages = self._clients.s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def create_link(
        self, key: str, now: datetime, not_after: datetime | None = None, *, file_name: str | None = None
    ) -> Link:
        """Presign a download that expires after `LINK_TTL`, or at `not_after` if that is earlier.

        A browser saves it as `file_name`, by default the last segment of `key`.
        Do not store the link: it stops working when the credentials that signed it expire.
        """
        expires_at = min(now + LINK_TTL, not_after or now + LINK_TTL)
        disposition = _build_content_disposition(file_name or PurePosixPath(key).name)
        url = self._presign_url(key, expires_at - now, ResponseContentDisposition=disposition)
        return Link(url=url, expires_at=expires_at)

    def create_links(
        self, files: Iterable[tuple[str, datetime | None]], now: datetime, ttl: timedelta = LINK_TTL
    ) -> Iterator[Link]:
        """Yield a link for each (key, not_after) of `files`, for a program: unlike `create_link`, it names no file."""
        # The client resolves its endpoint for each URL, which takes several times as long as the signature.
        bucket_url = self._presign_url("key", ttl).partition("?")[0].removesuffix("key")
        credentials, region = self._clients.get_credentials(), self._clients.s3.meta.region_name
        for key, not_after in files:
            expires_at, request = min(now + ttl, not_after or now + ttl), AWSRequest("GET", bucket_url + quote(key))
            S3SigV4QueryAuth(credentials, "s3", region, _get_expiry_seconds(expires_at - now)).add_auth(request)
            yield Link(url=str(request.url), expires_at=expires_at)

    def _presign_url(self, key: str, ttl: timedelta, **parameters: str) -> str:
        with translate_aws_errors("GetObject"):
            return self._clients.s3.generate_presigned_url(
                "get_object",
                Params={"Bucket": self._bucket, "Key": key, **parameters},
                ExpiresIn=_get_expiry_seconds(ttl),
            )

    def delete_prefix(self, prefix: str, key_filter: Callable[[str], bool] = lambda key: True) -> None:
        """Delete every object under `prefix` whose key passes `key_filter`."""
        with translate_aws_errors("ListObjectsV2"):
            for page in self._clients.s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix):
                if keys := [entry["Key"] for entry in page.get("Contents", ()) if key_filter(entry["Key"])]:
                    self.delete_objects(keys)

    def delete_objects(self, keys: list[str]) -> None:
        """Delete at most 1,000 `keys`. A key need not exist."""
        with translate_aws_errors("DeleteObjects"):
            response = self._clients.s3.delete_objects(
                Bucket=self._bucket, Delete={"Objects": [{"Key": key} for key in keys], "Quiet": True}
            )
        if errors := response.get("Errors"):
            raise OfframpError(
                Code.SERVICE_UNAVAILABLE, f"{len(errors)} of {len(keys)} files could not be deleted. Try again."
            )


def _get_expiry_seconds(ttl: timedelta) -> int:
    return max(1, int(ttl.total_seconds()))
