"""Use cases that list the shared tables, and find one by its name."""

from typing import NamedTuple

from offramp.accounts.callers import Caller
from offramp.accounts.status import raise_if_error
from offramp.context import ServiceContext
from offramp.errors import Code, OfframpError
from offramp.warehouse_export.delta_sharing.names import SCHEMA_NAME, assign_table_names, build_shared_name
from offramp.warehouse_export.hosted_files import get_downloadable_run
from offramp.warehouse_export.tables.hosted_copy import HostedTables, get_current_tables, get_run_tables
from offramp.warehouse_export.tables.models import HostedTable


class SharedTable(NamedTuple):
    run_id: str
    hosted: HostedTable


def get_share_name(context: ServiceContext) -> str:
    return build_shared_name(context.catalog.product.name)


def require_schema(context: ServiceContext, share: str, schema: str = SCHEMA_NAME) -> None:
    """Raise NOT_FOUND unless `share` and `schema` exist. The protocol's names ignore case."""
    for kind, name, expected_name in (("share", share, get_share_name(context)), ("schema", schema, SCHEMA_NAME)):
        if name.casefold() != expected_name.casefold():
            raise OfframpError(Code.NOT_FOUND, f"There is no such {kind}. The only {kind} is {expected_name}.")


def list_table_names(context: ServiceContext, caller: Caller) -> list[str]:
    return sorted(_map_by_shared_name(context, get_current_tables(context, caller)))


def get_shared_table(context: ServiceContext, caller: Caller, name: str, run_id: str | None = None) -> SharedTable:
    """Return the table with the shared name `name`: its current version, or that of the run `run_id`."""
    if run_id:
        raise_if_error(caller.account_status.warehouse_access_error)
        hosted_tables = get_run_tables(context, caller, get_downloadable_run(context, caller, run_id))
    else:
        hosted_tables = get_current_tables(context, caller)
    tables = _map_by_shared_name(context, hosted_tables)
    table = next((table for shared_name, table in tables.items() if shared_name.casefold() == name.casefold()), None)
    if table is None or hosted_tables.run_id is None:
        raise OfframpError(
            Code.NOT_FOUND,
            f"No such table is shared. The shared tables are: {', '.join(sorted(tables)) or 'none'}. "
            "A table is shared after it was selected in the export's settings and a run has succeeded.",
        )
    return SharedTable(hosted_tables.run_id, table)


def _map_by_shared_name(context: ServiceContext, hosted_tables: HostedTables) -> dict[str, HostedTable]:
    shared_names = assign_table_names(context.catalog.warehouse.tables)
    return {shared_names[table.entry.name]: table for table in hosted_tables.tables}
