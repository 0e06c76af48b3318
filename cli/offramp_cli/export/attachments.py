"""Copies the attachments of a full export into parts in the staging directory."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from offramp.engine.full.attachments.layout import add_attachment_parts
from offramp.engine.full.attachments.plan import AttachmentPlan
from offramp.engine.full.plan import BuiltPart, FullPlan
from offramp_cli.export.output_directory import OutputDirectory, open_large_file
from offramp_cli.export.workers import WorkerPool, retry_on_transient_error


@dataclass(frozen=True)
class StagingStorage:
    """Stores an export's temporary objects as files in `directory`."""

    directory: Path

    def put_object(self, key: str, body: bytes) -> None:
        (self.directory / key).write_bytes(body)

    def get_object(self, key: str) -> bytes:
        return (self.directory / key).read_bytes()


def copy_attachments(pool: WorkerPool, plan: FullPlan, output: OutputDirectory) -> tuple[FullPlan, list[BuiltPart]]:
    """Build the parts of the attachments of `plan`. Return the plan that includes them, and those parts."""
    attachments, storage = plan.require_attachments(), StagingStorage(output.staging_directory)
    pool.run_tasks([partial(_measure_batch, attachments, storage, index) for index in range(attachments.batch_count)])
    plan = add_attachment_parts(plan, storage)
    indexes = range(plan.table_part_count, len(plan.parts))
    tasks = [partial(_build_staged_part, plan, storage, index, output.get_staging_path(index)) for index in indexes]
    return plan, pool.run_tasks(tasks, [part.size.byte_count for part in plan.require_attachments().parts])


@retry_on_transient_error
def _measure_batch(attachments: AttachmentPlan, storage: StagingStorage, batch_index: int) -> None:
    from offramp.engine.full.attachments.measuring import measure_batch  # pyarrow must not load before the pool forks

    measure_batch(attachments, storage, batch_index)


@retry_on_transient_error
def _build_staged_part(plan: FullPlan, storage: StagingStorage, part_index: int, staging_path: Path) -> BuiltPart:
    from offramp.engine.full.attachments.builder import build_attachment_part

    with open_large_file(staging_path) as output_file:
        return build_attachment_part(plan, storage, part_index, output_file.writelines)
