"""Report settings under [warehouse] that have no effect, and offered tables that are expensive to keep current."""

from offramp.catalog.diagnostics import format_key_path
from offramp.catalog.model import Catalog, find_volatile_sql, is_plan_listed
from offramp.catalog.resolver import ExportedTable
from offramp.engine.warehouse.table_keys import TableKeys
from offramp.engine.warehouse.table_ledger import RangeKey
from offramp.engine.warehouse.table_plan import TABLE_FILE_LIMIT
from offramp.formats.parquet_schema import build_column_names
from offramp.postgres.row_versions import query_version_context
from offramp.postgres.selection import Selection
from offramp.postgres.session import Session
from offramp_cli.catalog_check.findings import Findings


def check_plans(catalog: Catalog, findings: Findings) -> None:
    plans, hourly_plans = catalog.warehouse_plans, catalog.warehouse.hourly_plans
    if not catalog.has_warehouse_export:
        if plans or hourly_plans:
            findings.add_warning("warehouse", "has no effect without [events] or warehouse.tables.")
    elif (plans or hourly_plans) and not catalog.account.plan:
        feature = "the warehouse export" if plans else "hourly runs"
        findings.add_warning("account.plan", f"is not set, so no account has {feature}. Set it to the plan's column.")
    elif names := [name for name in hourly_plans if plans is not None and not is_plan_listed(name, plans)]:
        message = f"lists plans that have no warehouse export: {', '.join(names)}. Add them to warehouse.plans."
        findings.add_warning("warehouse.hourly_plans", message)
    event_plans = catalog.events.plans if catalog.events else None
    if event_plans is not None and (names := [name for name in plans or () if not is_plan_listed(name, event_plans)]):
        message = f"is overridden by warehouse.plans, so these plans get events too: {', '.join(names)}. Keep one list."
        findings.add_warning("events.plans", message)


def is_offered(catalog: Catalog, table: ExportedTable) -> bool:
    return any(format_key_path("tables", name) == table.key for name in catalog.warehouse.tables)


def check_offered_table(session: Session, table: ExportedTable, selection: Selection, findings: Findings) -> None:
    names = [field.name for field in table.fields]
    if renamed := [f"{old} as {new}" for old, new in zip(names, build_column_names(names), strict=True) if old != new]:
        findings.add_note(table.key, f"the warehouse export writes {', '.join(renamed)}.")
    for field in table.fields:
        if field.sql_key and (function_name := find_volatile_sql(field.sql)):
            findings.add_warning(
                field.sql_key,
                f"uses {function_name}, so a warehouse run can rewrite every file although no row has changed. "
                "Export the stored column instead.",
            )
    # A smaller table is one file for each account, whatever its key.
    if _estimate_row_count(session, table) <= TABLE_FILE_LIMIT.row_count:
        return
    key = next(TableKeys(table, selection).iter_keys(session))
    if not _is_increasing(table, key):
        findings.add_warning(
            table.key,
            f"the warehouse export splits it by {key.column_name or 'a hash of the row'}. Unless that increases, new "
            "rows fall into every file, and each run rewrites them all. Add a serial id or a creation time, such as "
            "created_at, to columns.",
        )
    if query_version_context(session, table, selection) is None:
        findings.add_warning(
            table.key,
            "each warehouse run reads all of an account's rows to find changes. That is avoided only for a plain table "
            "without fields.COLUMN.sql, whose system columns the role may read.",
        )


def _estimate_row_count(session: Session, table: ExportedTable) -> float:
    """Return the planner's estimate for all accounts together, which also works for a view."""
    [([explanation],)] = session.query_rows(f"explain (format json) select from {table.relation.sql_name}", table.key)
    return float(explanation["Plan"]["Plan Rows"])


def _is_increasing(table: ExportedTable, key: RangeKey) -> bool:
    """Return whether new rows probably have the highest values of `key`."""
    is_unique = any(index.unique and index.columns == (key.column_name,) for index in table.relation.indexes)
    is_serial = key.type in ("smallint", "integer", "bigint") and (is_unique or key.column_name == "id")
    return is_serial or key.type.startswith(("timestamp", "date"))
