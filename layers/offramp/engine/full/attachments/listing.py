"""Lists an account's attachments in the export's snapshot, and stores the list in batches."""

from collections.abc import Iterator, Sequence
from itertools import islice

from offramp.engine.full.attachments.plan import MAX_FILE_COUNT, AttachmentPlan, TemporaryStorage
from offramp.engine.full.plan import FullPlan
from offramp.errors import Code, OfframpError
from offramp.postgres.copy import Spool, SpooledRows
from offramp.postgres.session import Session


class TooManyAttachmentsError(OfframpError):
    """The account has more than the `max_count` of `list_attachments`."""


def list_attachments(
    session: Session, spool: Spool, attachments: AttachmentPlan | None, max_count: int = MAX_FILE_COUNT
) -> list[SpooledRows]:
    """Copy a row for each file into `spool`: the index of its source, then the columns of that source's selection.

    Raises TooManyAttachmentsError if there are more than `max_count`.
    """
    source_rows, remaining_count = [], max_count
    for index, source in enumerate(attachments.sources if attachments else ()):
        order_by = f"order by 2 limit {remaining_count + 1}"
        source_rows.append(spool.copy_rows(session, source.selection, "true", order_by=order_by, tags=[str(index)]))
        remaining_count -= source_rows[-1].row_count
        if remaining_count < 0:
            message = f"{source.selection.subject}: the account has more than {max_count:,} attachments."
            raise TooManyAttachmentsError(Code.TOO_MANY_ATTACHMENTS, message)
    return source_rows


def store_batches(
    plan: FullPlan, source_rows: Sequence[SpooledRows], storage: TemporaryStorage, storage_prefix: str = ""
) -> FullPlan:
    """Store the result of `list_attachments` under `storage_prefix`, and return `plan` with the number of files.

    If there are any, `export_files` is removed from the parts of the tables, because the files' parts contain it.
    """
    file_count = sum(rows.row_count for rows in source_rows)
    if not (plan.attachments and file_count):
        return plan
    attachments = plan.attachments.copy_with_changes(file_count=file_count, storage_prefix=storage_prefix)
    lines = _iter_lines(source_rows)
    for batch_index in range(attachments.batch_count):
        batch = b"".join(islice(lines, attachments.part_limit.row_count))
        storage.put_object(attachments.build_storage_key("rows", batch_index), batch)
    parts = [
        [table_slice for table_slice in part if table_slice.table_index != attachments.table_index]
        for part in plan.parts
    ]
    return plan.copy_with_changes(attachments=attachments, parts=[part for part in parts if part])


def _iter_lines(source_rows: Sequence[SpooledRows]) -> Iterator[bytes]:
    # COPY escapes every line break in a value.
    return (line for rows in source_rows for block in rows for line in block.splitlines(keepends=True))
