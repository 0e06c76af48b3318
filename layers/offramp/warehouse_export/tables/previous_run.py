"""What the last successful run left for the next one to compare with."""

from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple

from offramp.aws.object_store import ObjectNotFoundError
from offramp.aws.telemetry import logger
from offramp.common.concurrency import map_concurrently
from offramp.context import ServiceContext
from offramp.engine.warehouse.table_ledger import TableLedger
from offramp.warehouse_export.tables.models import build_ledger_key, get_table_export_state
from offramp.warehouse_export.tables.withdrawal import withdraw_outdated_tables

# Longer than a run's workflow, so that a file that the run keeps still exists when the run copies it.
_MIN_REMAINING_LIFETIME = timedelta(hours=13)


class PreviousRun(NamedTuple):
    ledger: TableLedger  # of the tables that are still hosted
    missing_paths: set[str]  # of its files that have to be rewritten
    scope_digests: dict[str, str]  # by table name


def load_previous_run(context: ServiceContext, account: str, outdated_names: Collection[str] = ()) -> PreviousRun:
    """Return the previous run, after withdrawing the tables `outdated_names` and those that the catalog withholds.

    The bucket is listed, so that a file that was deleted for any reason cannot fail every later run.
    """
    tables = withdraw_outdated_tables(context, account, outdated_names)
    state = get_table_export_state(context.records, account)
    if not (tables and state.run_id):
        return PreviousRun(TableLedger(), set(), {})
    try:
        ledger = TableLedger.from_bytes(context.objects.get_object(build_ledger_key(account, state.run_id)))
    except ObjectNotFoundError:
        # Records restored from a backup refer to a superseded run, and the versions that follow it are already used.
        logger.warning("The tables' ledger does not exist; they are exported again")
        withdraw_outdated_tables(context, account, tables)
        return PreviousRun(TableLedger(), set(), {})
    files = [file for table in tables.values() for file in table.files]
    prefixes = {file.key.removesuffix(file.entry.path) + "tables/" for file in files}
    stored_keys = {key for keys in map_concurrently(context.objects.list_keys, prefixes) for key in keys}
    min_expires_at = context.clock() + _MIN_REMAINING_LIFETIME
    return PreviousRun(
        ledger.copy_with_changes(tables={name: table for name, table in ledger.tables.items() if name in tables}),
        {file.entry.path for file in files if file.key not in stored_keys or file.expires_at < min_expires_at},
        {name: table.scope_digest for name, table in tables.items()},
    )
