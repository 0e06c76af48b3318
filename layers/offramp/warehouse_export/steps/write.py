"""The second step of a run: one task, which writes one large event file or several small ones."""

import tempfile
from contextlib import ExitStack
from itertools import dropwhile

from offramp.aws.telemetry import logger
from offramp.context import ServiceContext
from offramp.engine.warehouse.builder import build_files
from offramp.engine.warehouse.commit import store_fingerprints
from offramp.engine.warehouse.plan import RunPlan
from offramp.executions.models import Run
from offramp.warehouse_export.file_writer import open_file_writer
from offramp.warehouse_export.ledger_store import ObjectSegmentStore


def write_task_files(context: ServiceContext, run: Run, task_index: int) -> None:
    """Build, upload and record the files of task `task_index`, in order. A file's number is its plan index plus one."""
    executions = context.executions
    plan = executions.load_plan(run, RunPlan)
    file_indexes = plan.task_ranges[task_index]
    file_numbers = [file_index + 1 for file_index in file_indexes]
    if executions.find_output_file(run, file_numbers[-1]):
        return
    database = context.database_connector.get_database(context.connection_pools.warehouse)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in file_indexes]
        built_files = build_files(
            context.bindings.guard_database(database, run.account), plan.select_files(file_indexes), files
        )
        with open_file_writer(context, run, task_index) as writer:
            results = store_fingerprints(ObjectSegmentStore(context.objects, run), built_files)
            numbered_files = zip(file_numbers, results, files, strict=True)
            # Skip files that another attempt has recorded: overwriting one would invalidate its recorded hash.
            unrecorded_files = dropwhile(lambda built: executions.find_output_file(run, built[0]), numbered_files)
            for number, result, file in unrecorded_files:
                writer.write_output_file(number, result, file)
    entries = [built_file.entry for built_file in built_files]
    row_count = sum(entry.row_count for entry in entries)
    byte_count = sum(entry.size for entry in entries)
    logger.info("Task files written", files=len(entries), rows=row_count, size=byte_count)
