"""Stores the index of tables in the hosted copy, without their files, for tests that need many files or odd names."""

from offramp.engine.warehouse.paths import get_table_directory
from offramp.engine.warehouse.plan import FileEntry, TableEntry, TableField
from offramp.executions.models import Run
from offramp.formats.hashing import hash_text
from offramp.warehouse_export.tables.models import (
    HostedFile,
    HostedTable,
    TableIndex,
    build_index_key,
    get_table_export_state,
)

ROWS_PER_FILE = 10


def publish_tables(account, run_id, file_counts_by_table, *, version=1):
    """Make the succeeded run `run_id` the one with the current tables. `account` is on an `InProcessStack`."""
    context = account.stack.context
    run = context.executions.get_execution(Run, account.id, run_id)
    tables = [_build_table(run, name, file_count, version) for name, file_count in file_counts_by_table.items()]
    index = TableIndex(first_file_number=run.file_count + 1, tables=tables)
    context.objects.put_object(build_index_key(account.id, run_id), index.model_dump_json().encode())
    context.records.commit(
        run.copy_with_changes(table_names=list(file_counts_by_table)),
        get_table_export_state(context.records, account.id).copy_with_changes(run_id=run_id),
    )


def _build_table(run, name, file_count, version):
    digests = [hash_text(f"{version} {index}") for index in range(file_count)]
    entries = [
        FileEntry(
            path=f"{get_table_directory(name)}part-{digest[:32]}.parquet",
            row_count=ROWS_PER_FILE,
            size=int(digest[-6:], 16),
            sha256=digest,
        )
        for digest in digests
    ]
    entry = TableEntry(
        name=name,
        version=version,
        row_count=file_count * ROWS_PER_FILE,
        is_changed=True,
        fields=[TableField(name="id", type="long")],
        files=entries,
    )
    files = [HostedFile(entry=file, key=run.build_prefix() + file.path, expires_at=run.expires_at) for file in entries]
    return HostedTable(entry=entry, files=files, catalog_digests=[])
