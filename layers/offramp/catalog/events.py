"""Resolving the [events] section against the live schema: the source, and the SQL of each field."""

import difflib
from collections.abc import Callable, Collection
from dataclasses import dataclass

from offramp.catalog.diagnostics import format_key_path
from offramp.catalog.event_fields import EVENT_FIELDS, REQUIRED_FIELDS
from offramp.catalog.model import EventsSection
from offramp.catalog.names import find_name
from offramp.catalog.policy import ColumnState, Policy
from offramp.catalog.quoting import parenthesize_sql
from offramp.catalog.schema import Relation
from offramp.errors import Code, OfframpError

Lineage = list[tuple[Relation, str]]
_MIN_MISSPELLING_SIMILARITY = 0.82
_NULL_SQL = parenthesize_sql("null")


@dataclass(frozen=True)
class ResolvedEvents:
    """The SQL for reading events. All of it can contain :account."""

    relation: Relation | None  # None if the source is a query
    source: str
    scope: str
    expressions: dict[str, str]  # by field name
    withheld_reasons: dict[str, str]  # by name, for each field that is null because its column is withheld

    @property
    def null_fields(self) -> list[str]:
        return [name for name, sql in self.expressions.items() if sql.lower() == _NULL_SQL]


def resolve_events(
    section: EventsSection, relation: Relation, policy: Policy, list_lineage: Callable[[str], Lineage]
) -> ResolvedEvents:
    """Return the SQL for `section`, whose table or query is `relation`. Raises OfframpError for an unusable field.

    `list_lineage` returns the columns that a column of `relation` is computed from.
    """
    mappings = {find_name(input_name, EVENT_FIELDS) or input_name: sql for input_name, sql in section.fields.items()}
    columns = {name: find_name(name, relation.columns) for name in EVENT_FIELDS if name not in mappings}
    source_name = section.table or "the query"
    if absent_fields := [name for name in REQUIRED_FIELDS if name in columns and not columns[name]]:
        raise OfframpError(
            Code.SCHEMA_MISMATCH,
            f"events: {source_name} has no column {', '.join(absent_fields)}. "
            "Every event needs these fields: map each in [events.fields].",
        )
    expressions, withheld_reasons = {}, {}
    for name in {**EVENT_FIELDS, **mappings}:
        if name in mappings:
            expressions[name] = _build_mapped_sql(name, mappings[name], relation)
        elif (column_name := columns[name]) is None:
            _reject_misspelling(name, [*mappings, *(relation.columns if section.query else ())])
            expressions[name] = _NULL_SQL
        elif name not in REQUIRED_FIELDS and (sql := policy.find_replacement(relation, column_name)):
            expressions[name] = parenthesize_sql(sql)
        elif reason := _describe_withheld_field(name, list_lineage(column_name), policy):
            expressions[name], withheld_reasons[name] = _NULL_SQL, reason
        else:
            expressions[name] = relation.qualify_column(column_name)
    scope = parenthesize_sql(section.where or "true")
    scope = relation.exclude_descendants(scope, policy.find_withheld_descendants(relation))
    return ResolvedEvents(None if section.query else relation, relation.sql_name, scope, expressions, withheld_reasons)


def _describe_withheld_field(name: str, lineage: Lineage, policy: Policy) -> str | None:
    """Return why the field `name` must be null. Raises CATALOG_INVALID if every event needs it."""
    for relation, column_name in lineage:
        if state := policy.find_column_state(relation, column_name):
            reason = f"{relation.name}.{column_name} is {state.value}"
            if name not in REQUIRED_FIELDS:
                return reason
            if state in (ColumnState.DROPPED, ColumnState.UNDER_REVIEW):
                raise OfframpError(
                    Code.CATALOG_INVALID,
                    f"events.fields.{name}: every event needs it, but {reason}. "
                    f'To export it in events all the same, add {name} = "{name}" to [events.fields].',
                )
    return None


def _build_mapped_sql(name: str, sql: str, relation: Relation) -> str:
    is_null = sql.lower() == "null"
    if is_null and name in REQUIRED_FIELDS:
        raise OfframpError(Code.CATALOG_INVALID, f"events.fields.{name}: every event needs it; it cannot be null.")
    return relation.qualify_column(sql) if sql in relation.columns and not is_null else parenthesize_sql(sql)


def _reject_misspelling(absent_field: str, input_names: Collection[str]) -> None:
    """Raise if one of `input_names` resembles `absent_field`, which would otherwise become null unnoticed."""
    candidates = [name for name in input_names if not find_name(name, EVENT_FIELDS)]
    for candidate in difflib.get_close_matches(absent_field, candidates, n=1, cutoff=_MIN_MISSPELLING_SIMILARITY):
        raise OfframpError(
            Code.CATALOG_INVALID,
            f"{format_key_path('events', 'fields', absent_field)}: has no column and would be null, but the catalog "
            f'has {candidate}. Correct the spelling, or map {absent_field} in [events.fields], to SQL or to "null".',
        )
