"""The rules that need no database: SQL syntax, the `via` graph, and the isolation analysis without a schema."""

from collections.abc import Callable, Iterator
from functools import partial
from graphlib import CycleError, TopologicalSorter

from sqlglot import exp

from offramp.catalog.analysis.entries import Analysis, EventsEntry, TableEntry
from offramp.catalog.analysis.parsing import UnsafeSqlError, has_account_placeholder, is_query, parse_sql
from offramp.catalog.analysis.proof import Proof
from offramp.catalog.diagnostics import Diagnostic, format_key_path
from offramp.catalog.model import Catalog, EventsSection
from offramp.catalog.names import find_name
from offramp.catalog.policy import Policy
from offramp.catalog.via import parse_via

# Takes parsed SQL and returns an error message, or None if the SQL is valid. So does each `_validate_*` function.
Validator = Callable[[exp.Expr], str | None]
# A catalog key, its SQL, the validator of its syntax, and the proof of its isolation.
SqlEntry = tuple[str, str | None, Validator, Callable[[], Proof] | None]


def find_isolation_violations(catalog: Catalog) -> list[Diagnostic]:
    """Return a diagnostic for each SQL fragment and `via` entry of `catalog` that is invalid or could leak rows."""
    policy = Policy(catalog, find_relation=lambda _: None)
    analysis = Analysis(policy, reader=None)
    violations = []
    for key, sql, validator, prove in _iter_sql_entries(policy, analysis):
        if sql and (message := _validate_sql(sql, validator)):
            violations.append(Diagnostic(key, message))
        elif sql and prove:
            violations += analysis.iter_violations(key, prove)
    return [*violations, *_find_via_violations(catalog)]


def _iter_sql_entries(policy: Policy, analysis: Analysis) -> Iterator[SqlEntry]:
    catalog, account = policy.catalog, policy.catalog.account
    for key, sql in account.expressions.items():
        yield f"account.{key}", sql, _validate_condition, partial(analysis.validate_account_field, None, sql)
    yield "account.query", account.query, _validate_accounts_query, None
    yield (
        "account.admins",
        account.admins,
        _validate_query,
        partial(analysis.validate_account_query, account.admins or ""),
    )
    for name, section in catalog.tables.items():
        table, table_key = TableEntry(name, section), format_key_path("tables", name)
        validator = _validate_condition if section.is_global else _validate_scope
        yield f"{table_key}.where", section.where, validator, partial(analysis.validate_scope, table)
        for via in policy.iter_vias(name):
            yield f"{table_key}.via", via.condition, _validate_condition, None
        for column, field in section.fields.items():
            key = format_key_path("tables", name, "fields", column, "sql")
            yield key, field.sql, _validate_field, partial(analysis.validate_table_field, table, field.sql or "")
        for attachment_name, attachment in section.attachments.items():
            for key_name, expression in (("key", attachment.key), ("filename", attachment.filename)):
                key = format_key_path("tables", name, "attachments", attachment_name, key_name)
                yield key, expression, _validate_field, partial(analysis.validate_table_field, table, expression or "")
    if catalog.events:
        yield from _iter_event_entries(catalog.events, analysis)


def _iter_event_entries(section: EventsSection, analysis: Analysis) -> Iterator[SqlEntry]:
    events = EventsEntry(
        section, None, {"app_id": section.fields.get(find_name("app_id", section.fields) or "", "app_id")}
    )
    yield "events.apps", section.apps, _validate_query, partial(analysis.validate_account_query, section.apps)
    yield "events.query", section.query, _validate_query, partial(analysis.validate_event_source, events)
    yield "events.where", section.where, _validate_condition, None
    for name, sql in section.fields.items():
        prove = None if sql.lower() == "null" else partial(analysis.validate_event_field, events, sql)
        yield format_key_path("events", "fields", name), sql, _validate_field, prove


def _validate_sql(sql: str, validator: Validator) -> str | None:
    try:
        tree = parse_sql(sql)
    except UnsafeSqlError as error:
        return str(error)
    for placeholder in tree.find_all(exp.Placeholder, exp.Parameter):
        if not has_account_placeholder(placeholder):
            return "has a placeholder other than :account"
    return validator(tree)


def _validate_column_qualifiers(tree: exp.Expr, *, is_top_level_query: bool) -> str | None:
    """Require a table qualifier on each column in a subquery.

    PostgreSQL resolves a column that the subquery's tables lack against the outer row, and then every row matches.
    """
    row_names = {node.alias_or_name for node in tree.find_all(exp.Table, exp.Subquery)}
    for column in tree.find_all(exp.Column):
        select = column.find_ancestor(exp.Select)
        is_unqualified = not column.table and column.name not in row_names
        if select and is_unqualified and (not is_top_level_query or select.find_ancestor(exp.Select)):
            return (
                f"the column {column.name} in a subquery has no table qualifier, so it could resolve to the outer row "
                f"and match every account; write alias.{column.name}"
            )
    return None


def _validate_condition(tree: exp.Expr) -> str | None:
    if isinstance(tree, exp.Select | exp.SetOperation | exp.Alias):
        return "must be an expression on the row; put a subquery in parentheses"
    return _validate_column_qualifiers(tree, is_top_level_query=False)


def _validate_scope(tree: exp.Expr) -> str | None:
    if not has_account_placeholder(tree):
        return "has no :account placeholder (outside quotes and comments), so every account would get the same rows"
    return _validate_condition(tree)


def _validate_field(tree: exp.Expr) -> str | None:
    if any(isinstance(node, exp.Window) for node in tree.walk(prune=is_query)):
        return "has a window function, which would restart in each file; compute it in a view and export the view"
    return _validate_condition(tree)


def _validate_query(tree: exp.Expr) -> str | None:
    if not isinstance(tree, exp.Query):
        return "must be a SELECT"
    return _validate_column_qualifiers(tree, is_top_level_query=True)


def _validate_accounts_query(tree: exp.Expr) -> str | None:
    if has_account_placeholder(tree):
        return "must select all accounts, so it cannot contain :account"
    return _validate_query(tree)


def _find_via_violations(catalog: Catalog) -> Iterator[Diagnostic]:
    parents_by_table: dict[str, list[str]] = {}
    for name, table in catalog.tables.items():
        key = format_key_path("tables", name, "via")
        for via_text in table.via:
            try:
                parent_name = parse_via(via_text, catalog.tables).parent
            except ValueError as error:
                yield Diagnostic(key, str(error))
                continue
            parents_by_table.setdefault(name, []).append(parent_name)
            parent = catalog.tables[parent_name]
            if parent.is_global and not table.is_global:
                yield Diagnostic(key, f"{parent_name} is global, so every account would get these rows; use where")
            elif parent.shared and not (table.shared or table.is_global):
                yield Diagnostic(
                    key,
                    f"{parent_name} is shared between accounts, so this would export other accounts' rows; "
                    "scope the table by account, or set shared = true if each of those accounts can read these rows",
                )
    try:
        TopologicalSorter(parents_by_table).prepare()
    except CycleError as error:
        cycle = error.args[1]
        yield Diagnostic(format_key_path("tables", cycle[0], "via"), f"forms a cycle: {' -> '.join(reversed(cycle))}")
