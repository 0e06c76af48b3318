"""Probes of the two tables and the bucket. Their keys are outside those of every account."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta

from offramp.aws.object_store import ObjectNotFoundError
from offramp.aws.record_store import DeleteRecord, Record, RecordAddress
from offramp.common.deployment import FunctionGrants, FunctionPermission
from offramp.common.models import Timestamp
from offramp.common.probe_models import Check, Finding
from offramp.context import ServiceContext
from offramp.probes.runner import Probe, describe_missing_route

_NAME = "deployment-check"


class _DurableProbeRecord(Record):
    KIND = "probe"
    SPACE = _NAME

    created_at: Timestamp

    @property
    def ttl_at(self) -> datetime:
        return self.created_at + timedelta(hours=1)


class _TransientProbeRecord(_DurableProbeRecord):
    TRANSIENT = True


def build_table_probe(context: ServiceContext, permissions: FunctionPermission) -> Probe:
    def check_tables() -> Iterator[Finding]:
        records, owner = context.records, secrets.token_hex(8)
        for record_type in (_DurableProbeRecord, _TransientProbeRecord):
            record = records.save_record(record_type(account=owner, created_at=context.clock()))
            records.get_record(record_type, owner)
            with records.prefetch_records(RecordAddress(record_type, owner)):
                records.get_record(record_type, owner)
            list(records.query_records(record_type, owner))
            records.commit(DeleteRecord(record))
        if FunctionPermission.READ_QUEUES in permissions:
            list(records.query_queue(_NAME, context.clock()))
        if FunctionPermission.SCAN_RECORDS in permissions:
            records.scan_accounts(None, item_count=1)
        yield Finding.from_success("Wrote, read and deleted an item in both tables.")

    return Probe(Check.TABLES, check_tables, describe_missing_route("DynamoDB", "a gateway"))


def build_bucket_probe(context: ServiceContext, grants: FunctionGrants) -> Probe:
    """All functions use the same keys, so that one which may delete removes the objects of one which may not."""

    def check_bucket() -> Iterator[Finding]:
        for prefix in grants.write_prefixes:
            context.objects.put_object(prefix + _NAME, b"")
        for prefix in grants.read_prefixes:
            with suppress(ObjectNotFoundError):
                context.objects.get_object(prefix + _NAME)
        if grants.delete_prefixes:
            prefixes = {*grants.delete_prefixes, *filter(grants.is_deletable, grants.write_prefixes)}
            context.objects.delete_objects([prefix + _NAME for prefix in prefixes])
            context.objects.delete_prefix(grants.delete_prefixes[0] + _NAME)  # requires s3:ListBucket
        yield Finding.from_success("Wrote, read and deleted under the prefixes that each role may use.")

    return Probe(Check.BUCKET, check_bucket, describe_missing_route("S3", "a gateway"))
