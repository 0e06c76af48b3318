"""Count the rows of a table that several accounts get, and those that no account gets."""

from functools import partial

from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.catalog.resolver import ExportedTable
from offramp.catalog.schema import Relation
from offramp.common.formatting import format_count
from offramp.postgres.session import Row, Session
from offramp_cli.catalog_check.all_accounts import (
    ACCOUNT_ID_COLUMN,
    ACCOUNTS_CTE_NAME,
    bind_account_column,
    build_owners_query,
)
from offramp_cli.catalog_check.data_checks import DataCheck
from offramp_cli.catalog_check.decorrelation import ACCOUNT_ALIAS
from offramp_cli.catalog_check.findings import Findings
from offramp_cli.catalog_check.sql_tokens import iter_dotted_names, parse_nodes

# No expression can distinguish two equal values of these types, as it can 1.0 and 1.00.
_GROUPABLE_TYPES = {"smallint", "integer", "bigint", "uuid", "text", "character varying", "boolean", "date"}
_OWNER_RANGE_SQL = "min(account) as first_owner, max(account) as last_owner"


def build_ownership_check(session: Session, accounts_cte: str, table: ExportedTable) -> DataCheck:
    scope = bind_account_column(session, table.scope, f"select from {table.relation.sql_name} where ")
    query = (
        f"with {accounts_cte}, {_build_ownership_ctes(session, table, scope)} "
        'select (table "offramp total")::bigint, coalesce(sum(row_count) filter (where first_owner is not null), 0), '
        "sum(row_count) filter (where first_owner <> last_owner), "
        'min(array[first_owner, last_owner]) filter (where first_owner <> last_owner) from "offramp owners"'
    )
    return DataCheck(table.key, "rows with two owners or none", query, partial(_report_ownership, table))


def _build_ownership_ctes(session: Session, table: ExportedTable, scope: str) -> str:
    """Return two CTEs: the table's row count, and `row_count`, `first_owner` and `last_owner` for disjoint row sets.

    A row's owners depend only on the columns in its scope, so rows are grouped by those where that reduces them.
    """
    relation = table.relation
    from_clause = f"from {relation.sql_name} where {table.partition_condition}"
    total_cte = f'"offramp total" as (select count(*) {from_clause})'
    column_names = find_scope_columns(table)
    is_grouped = column_names is not None and _is_groupable(relation, column_names)
    if not is_grouped and _has_row_addresses(session, relation):
        address_sql = f"{relation.qualify_column('tableoid')}, {relation.qualify_column('ctid')}"
        owners = build_owners_query(f"select {address_sql} from {relation.sql_name} where {scope}", "oid, address")
        return (
            f'{total_cte}, "offramp owners" as '
            f"(select 1 as row_count, {_OWNER_RANGE_SQL} from ({owners}) owners group by oid, address)"
        )
    if column_names is None:
        accounts = f"select {ACCOUNT_ID_COLUMN} as account from {ACCOUNTS_CTE_NAME} as {ACCOUNT_ALIAS} where {scope}"
        return (
            f'{total_cte}, "offramp owners" as (select 1 as row_count, "offramp range".* from {relation.sql_name}, '
            f'lateral (select {_OWNER_RANGE_SQL} from ({accounts}) owners) as "offramp range")'
        )
    columns = [relation.qualify_column(name) for name in column_names]
    select_list = ", ".join(['row_number() over () as "offramp row"', *columns, "count(*)" if is_grouped else "1"])
    group_clause = f"group by {', '.join(columns) or '()'}" if is_grouped else ""
    source = f'"offramp rows" as {quote_identifier(relation.table)}'
    owners = build_owners_query(
        f'select "offramp row", "offramp count" from {source} where {scope}', "number, row_count"
    )
    return (
        f'"offramp rows" as materialized (select {select_list} as "offramp count" {from_clause} {group_clause}), '
        '"offramp total" as (select coalesce(sum("offramp count"), 0) from "offramp rows"), '
        f'"offramp owners" as (select row_count, {_OWNER_RANGE_SQL} from ({owners}) owners group by number, row_count)'
    )


def find_scope_columns(table: ExportedTable) -> list[str] | None:
    """Return a superset of the columns of `table` that its scope reads.

    Returns None if the scope needs the relation itself: for a whole-row reference, or a column qualified by schema.
    """
    relation = table.relation
    conditions = [table.section.where, table.partition_condition]
    conditions += [via.condition for via in table.vias if not via.is_reversed]
    names = {name for sql in filter(None, conditions) for name in iter_dotted_names(parse_nodes(sql))}
    has_whole_row = (relation.table, "*") in names or (
        (relation.table,) in names and relation.table not in relation.columns
    )
    if has_whole_row or any(name[1:-1] == (relation.table,) for name in names):
        return None
    column_names = {name[-1] for name in names if name[:-1] in ((), (relation.table,))}
    column_names.update(column_name for via in table.vias for column_name, _ in via.column_pairs)
    readable_names = [name for name, column in relation.columns.items() if column.readable]
    return [name for name in ("tableoid", *readable_names) if name in column_names]


def _is_groupable(relation: Relation, column_names: list[str]) -> bool:
    columns = [relation.columns[name] for name in column_names if name != "tableoid"]
    is_unique = any(index.unique and set(index.columns) <= set(column_names) for index in relation.indexes)
    return not is_unique and all(column.type in _GROUPABLE_TYPES or column.enum_values for column in columns)


def _has_row_addresses(session: Session, relation: Relation) -> bool:
    """Return whether `tableoid` and `ctid` identify each row of `relation`, and the role may read them."""
    if relation.kind in ("view", "foreign"):
        return False
    descendant_oids = ",".join(str(descendant.oid) for descendant in relation.descendants)
    [(has_addresses,)] = session.query_metadata(
        f"select has_table_privilege({quote_literal(relation.sql_name)}, 'select') "
        f"and not exists (select from pg_foreign_table where ftrelid = any('{{{descendant_oids}}}'))"
    )
    return bool(has_addresses)


def _report_ownership(table: ExportedTable, findings: Findings, row: Row) -> None:
    total_count, owned_count, shared_count, example_accounts = row
    section, unowned_count = table.section, total_count - int(owned_count)
    findings.table_count += 1
    findings.row_count += total_count
    if section.is_global and not findings.account_count:
        return  # a new database has its reference data before its first account
    if shared_count and not (section.shared or section.is_global):
        findings.add_error(
            table.key,
            f"accounts {example_accounts[0]} and {example_accounts[1]} would both get the same row. "
            f"More than one account would get {shared_count:,} of {format_count(total_count, 'row')}. "
            "Narrow the scope, or set shared = true if that is intended.",
        )
    message = f"no account would get {unowned_count:,} of {format_count(total_count, 'row')}."
    if unowned_count and not section.unowned:
        findings.add_error(table.key, f'{message} Widen the scope, or give the reason in unowned = "…".')
    elif unowned_count and not owned_count:
        findings.add_warning(table.key, f"{message} Check the scope: unowned accepts that no row is exported.")
    elif unowned_count:
        findings.add_note(table.key, f"{message} Reason: {section.unowned}")
