"""Uploads a run's files to the service's bucket and, if a destination is configured, to the customer's bucket."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from offramp.aws.object_store import ObjectStore
from offramp.aws.record_store import RecordStore
from offramp.context import ServiceContext
from offramp.delivery.bucket import CustomerBucket
from offramp.engine.warehouse.commit import WrittenFile
from offramp.executions.models import ExecutionInactiveError, Run
from offramp.executions.repository import ExecutionRepository
from offramp.warehouse_export.credentials import open_customer_bucket
from offramp.warehouse_export.models import WarehouseConfig


def get_run_config(records: RecordStore, run: Run) -> WarehouseConfig:
    """Return the configuration for `run`. Raises ExecutionInactiveError if it was removed, which cancels `run`."""
    if (config := records.get_record(WarehouseConfig, run.account)) is None:
        raise ExecutionInactiveError
    return config


def build_writer_lease_group(account: str) -> str:
    return f"writers#{account}"


@dataclass(frozen=True)
class FileWriter:
    objects: ObjectStore
    executions: ExecutionRepository
    run: Run
    customer_bucket: CustomerBucket | None

    def upload_file(self, path: str, body: bytes | BinaryIO) -> None:
        if self.customer_bucket:
            self.customer_bucket.put_object(path, body)
        self.objects.put_object(self.run.build_prefix() + path, body)

    def write_output_file(self, number: int, written_file: WrittenFile, file: BinaryIO) -> None:
        """Upload `file` unless it has no rows, and record it as output file `number`.

        Raises ExecutionInactiveError if the run has ended.
        """
        entry = written_file.entry
        if entry.row_count:
            self.upload_file(entry.path, file)
        output_file = self.run.build_output_file(
            number,
            name=entry.path,
            key=self.run.build_prefix() + entry.path,
            byte_count=entry.size,
            sha256=entry.sha256,
            row_counts=[entry.row_count],
            max_line_bytes=entry.max_line_bytes,
            fingerprint_block=written_file.block,
            window_block=written_file.window_block,
        )
        self.executions.record_output_file(self.run, output_file)


@contextmanager
def open_file_writer(context: ServiceContext, run: Run, task_id: int | str) -> Iterator[FileWriter]:
    """Yield a writer for `run` while holding the lease of `task_id`.

    The lease prevents two attempts from writing the same file concurrently, and makes the next run wait for the last
    writer of this one. It is acquired before `run` is checked, so a writer either sees that `run` has ended or is
    visible to the next run. That run therefore never sends an erasure notice before a file with the erased events.
    """
    with context.leases.acquire_lease(build_writer_lease_group(run.account), [f"{run.id}#{task_id}"]):
        # Read the configuration first: a change that cancels the run is committed together with the cancellation.
        config = get_run_config(context.records, run)
        context.executions.reload_active_execution(run)
        bucket = open_customer_bucket(context, run.account, config.destination, config) if config.destination else None
        yield FileWriter(context.objects, context.executions, run, bucket)
