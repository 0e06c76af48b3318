"""The queries that list an account's attachments."""

from collections.abc import Iterator

from offramp.catalog.placeholder import bind_account
from offramp.catalog.resolver import ExportedTable
from offramp.engine.full.attachments.plan import AttachmentSource
from offramp.postgres.selection import Selection, build_selection
from offramp.postgres.session import Session

# Bounds the size of a batch. A key that is cut here is still too long to be valid.
_MAX_TEXT_LENGTH = 1025


def iter_attachment_sources(
    session: Session, table: ExportedTable, table_selection: Selection, account: str
) -> Iterator[AttachmentSource]:
    """Yield the source of each attachment of `table`. `table_selection` selects the rows of `account`."""
    columns_by_name = {column.name: column for column in table_selection.columns}
    for attachment in table.attachments:
        columns = []
        for field in (attachment.key, attachment.filename):
            # In a store's order, so that one page of its listing has the sizes of consecutive files.
            sql = f'left({bind_account(field.sql, account)} collate "C", {_MAX_TEXT_LENGTH})'
            subject = field.sql_key or table.key
            columns += build_selection(
                session, subject, table_selection.source, "true", {field.name: sql}, None
            ).columns
        selection = Selection(
            subject=(attachment.key.sql_key or "").removesuffix(".key"),
            source=table_selection.source,
            scope=f"{table_selection.scope} and {columns[0].sql} <> ''",
            columns=[*columns, *(columns_by_name[name] for name in attachment.row_key)],
        )
        yield AttachmentSource(table=table.name, name=attachment.name, store=attachment.store, selection=selection)
