"""Probes of the stores from which attachments are read, and of the uploads that stream them."""

import secrets
from collections.abc import Iterator

from offramp.attachment_stores.reader import StoreReader
from offramp.catalog.model import StoreSection
from offramp.common.deployment import FULL_PREFIX
from offramp.common.probe_models import Check, Finding
from offramp.context import ServiceContext
from offramp.errors import OfframpError
from offramp.probes.runner import Probe, describe_missing_route

_NAME = "deployment-check"


def build_store_probe(context: ServiceContext, account: str | None) -> Probe:
    def check_stores() -> Iterator[Finding]:
        if not context.catalog.used_stores:
            yield Finding.from_success("The catalog has no attachments.")
        for name, store in context.catalog.used_stores.items():
            try:
                yield _check_store(name, store, account or _NAME)
            except OfframpError as error:
                yield Finding.from_failure(error.message)

    return Probe(Check.ATTACHMENTS, check_stores, describe_missing_route("S3", "a gateway"))


def build_multipart_probe(context: ServiceContext) -> Probe:
    def check_upload() -> Iterator[Finding]:
        context.objects.start_and_abort_upload(FULL_PREFIX + _NAME)
        yield Finding.from_success("Started and aborted a multipart upload.")

    return Probe(Check.MULTIPART_UPLOAD, check_upload, describe_missing_route("S3", "a gateway"))


def _check_store(name: str, store: StoreSection, account: str) -> Finding:
    """Only the read of an existing object exercises the KMS key."""
    with StoreReader(name, store, account) as reader:
        reader.read_start(f"{_NAME}-{secrets.token_hex(8)}", 0)
        for key, size in reader.list_sizes(after_key="").items():
            if size and reader.read_start(key, 1):
                return Finding.from_success(f"stores.{name}: read an object, and got a 404 for a missing one.")
    message = f"stores.{name}: got a 404 for a missing object. The account's prefix has no object to read."
    if store.kms_key_arn and not store.secret_arn:
        return Finding.from_warning(message, "To prove access to the KMS key, check an account that has an attachment.")
    return Finding.from_success(message)
