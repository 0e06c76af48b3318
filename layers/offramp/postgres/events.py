"""SQL for reading the catalog's event source in the warehouse export."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Literal

from offramp.catalog.diagnostics import format_key_path
from offramp.catalog.event_fields import EVENT_FIELDS, EventFieldType
from offramp.catalog.model import Catalog
from offramp.catalog.placeholder import bind_account
from offramp.catalog.quoting import quote_literal
from offramp.catalog.schema import Relation
from offramp.common.clock import EPOCH
from offramp.errors import Code, OfframpError
from offramp.formats.fields import Kind
from offramp.postgres.errors import InvalidValueError
from offramp.postgres.nested_values import TIMESTAMP_NAME, build_instant_sql
from offramp.postgres.resolution import read_resolved_events
from offramp.postgres.selection import SelectedField, Selection, build_selection
from offramp.postgres.session import Session
from offramp.postgres.time_zone import UTC_NAME

_TIMESTAMP_KINDS = (Kind.TIMESTAMP, Kind.TIMESTAMP_UTC)
_NUMERIC_KINDS = (Kind.INTEGER, Kind.NUMBER)
# The years 1973 to 5138. A current time in epoch seconds is below this range, and one in microseconds is above it.
PLAUSIBLE_MS = range(10**11, 10**14)
# The year 33658. The arithmetic of bins is exact up to here.
_MAX_RECEIVED_AT_MS = 10**15
# The Gregorian calendar repeats every 400 years.
_CALENDAR_CYCLE_MS = 146_097 * 86_400_000


@dataclass(frozen=True)
class TimeColumn:
    """A timestamp or epoch milliseconds. Conditions compare the unconverted column, so that its index is used."""

    sql: str
    is_timestamp: bool
    time_zone: str = UTC_NAME  # of a timestamp without a zone

    @property
    def instant_sql(self) -> str:
        """The column, converted to UTC if it holds local times."""
        return self.sql if self.time_zone == UTC_NAME else build_instant_sql(self.sql, self.time_zone)

    def build_since_condition(self, start_ms: int) -> str:
        return self._build_comparison(">=", start_ms)

    def build_range_condition(self, start_ms: int, end_ms: int) -> str:
        """Return a condition for the interval from `start_ms`, inclusive, to `end_ms`, exclusive."""
        return f"{self.build_since_condition(start_ms)} and {self._build_comparison('<', end_ms)}"

    def build_bin_condition(self, bin_number_sql: str, width_ms: int) -> str:
        """Return a condition for the bin whose number is the integer `bin_number_sql`. `time_zone` must be UTC."""
        start, end = (f"({bin_number_sql} + {offset})::bigint * {width_ms}" for offset in (0, 1))
        if self.is_timestamp:
            start, end = (f"to_timestamp({bound} / 1000)" for bound in (start, end))
        return f"{self.sql} >= {start} and {self.sql} < {end}"

    def build_outside_conditions(self, start_ms: int, end_ms: int) -> list[str]:
        """Return the two conditions for a value before `start_ms`, and at or after `end_ms`. NaN is after."""
        return [f"{self.sql} < {self._format_literal(start_ms)}", f"{self.sql} >= {self._format_literal(end_ms)}"]

    def build_overflow_conditions(self) -> list[str]:
        """Return the two conditions for a value that is infinite, or too far from the epoch for a bin."""
        if self.is_timestamp:
            return [f"{self.sql} = '-infinity'", f"{self.sql} >= {self._format_literal(_MAX_RECEIVED_AT_MS)}"]
        return self.build_outside_conditions(-_MAX_RECEIVED_AT_MS, _MAX_RECEIVED_AT_MS)

    def build_bin_sql(self, width_ms: int) -> str:
        """Return the cheapest expression that is constant within a bin of `width_ms`, for GROUP BY."""
        if self.is_timestamp:
            return f"date_bin('{width_ms // 1000} seconds', {self.instant_sql}, 'epoch')"
        return f"floor(floor({self.sql})::float8 / {width_ms})"

    def build_bin_number_sql(self, width_ms: int) -> str:
        """Return an expression for the bin's number, counted from the epoch. `width_ms` must be whole seconds.

        Floating-point arithmetic is exact for these values, and fast.
        """
        if self.is_timestamp:
            return f"(date_part('epoch', {self.build_bin_sql(width_ms)}) / {width_ms // 1000})::bigint"
        return f"{self.build_bin_sql(width_ms)}::bigint"

    def _build_comparison(self, operator: Literal[">=", "<"], epoch_ms: int) -> str:
        literal = self._format_literal(epoch_ms)
        comparison = f"{self.instant_sql} {operator} {literal}"
        if self.time_zone == UTC_NAME:
            return comparison
        # The index needs a bound in local time. Near a change of the UTC offset, the wider of the two is used.
        # Unlike timestamptz arithmetic, this is immutable, so the database evaluates it once.
        local_bounds = ", ".join(
            f"timezone({quote_literal(self.time_zone)}, timezone('UTC', {literal}::timestamp + {shift})) - {shift}"
            for shift in ("interval '-1 day'", "interval '1 day'")
        )
        return f"{self.sql} {operator} {'least' if operator == '>=' else 'greatest'}({local_bounds}) and {comparison}"

    def _format_literal(self, epoch_ms: int) -> str:
        if self.is_timestamp:
            # A datetime ends with the year 9999.
            cycle_count, remainder_ms = divmod(epoch_ms, _CALENDAR_CYCLE_MS)
            timestamp = EPOCH + timedelta(milliseconds=remainder_ms)
            return quote_literal(f"{timestamp.year + 400 * cycle_count}{timestamp.isoformat()[4:]}")
        return str(epoch_ms)


@dataclass(frozen=True)
class EventSource:
    selection: Selection  # includes every account's apps: always filter it with `build_app_condition`
    catalog_scope: str  # the scope of `selection` also omits the events whose `received_at` overflows
    relation: Relation | None  # None if the source is a query
    app_id_sql: str
    id_sql: str
    id_hash_sql: str
    ts: TimeColumn
    received_at: TimeColumn
    timestamp_columns: dict[str, SelectedField]  # those of ts and received_at that are timestamps, unconverted

    @property
    def timestamp_selection(self) -> Selection:
        """`selection`, except that a timestamp is not converted to epoch milliseconds, and keeps its microseconds."""
        columns = [self.timestamp_columns.get(column.name, column) for column in self.selection.columns]
        return replace(self.selection, columns=columns)

    @property
    def received_at_ms_sql(self) -> str:
        return next(column.sql for column in self.selection.columns if column.name == "received_at")

    def build_app_condition(self, *app_ids: str) -> str:
        return f"{self.app_id_sql} in ({', '.join(map(quote_literal, app_ids)) or 'null'})"

    def build_app_index_sql(self, app_ids: Sequence[str]) -> str:
        """Return an expression for the zero-based index of the row's app in `app_ids`.

        The database does the comparison, because equal ids can have different text forms.
        """
        branches = " ".join(f"when {quote_literal(app_id)} then {index}" for index, app_id in enumerate(app_ids))
        return f"case {self.app_id_sql} {branches} end"

    def build_unexportable_conditions(self) -> list[str]:
        """Return conditions, each of which matches events that no run can export."""
        ts_conditions = self.ts.build_outside_conditions(PLAUSIBLE_MS.start, PLAUSIBLE_MS.stop)
        return [*ts_conditions, *self.received_at.build_overflow_conditions()]

    @property
    def has_day_index(self) -> bool:
        """Whether an index of `relation` begins with the app and `ts`, and serves `TimeColumn.build_bin_condition`."""
        if (relation := self.relation) is None or self.ts.time_zone != UTC_NAME:
            return False
        return any(
            not index.partial and [*map(relation.qualify_column, index.columns[:2])] == [self.app_id_sql, self.ts.sql]
            for index in relation.indexes
        )

    def is_nullable(self, sql: str) -> bool:
        """Return False only if `sql` is a NOT NULL column of `relation`."""
        if (relation := self.relation) is None:
            return True
        return not any(
            column.not_null and relation.qualify_column(column.name) == sql for column in relation.columns.values()
        )


def describe_events(session: Session, catalog: Catalog, account: str) -> EventSource:
    """Validate the events of `catalog` against the database, and return the SQL to read them, bound to `account`."""
    resolved = read_resolved_events(session, catalog)
    relation, source, scope = (
        resolved.relation,
        bind_account(resolved.source, account),
        bind_account(resolved.scope, account),
    )
    raw_expressions = {name: bind_account(sql, account) for name, sql in resolved.expressions.items()}
    raw_selection = build_selection(session, "events", source, scope, raw_expressions, catalog.database.timezone)
    raw_columns = {column.name: column for column in raw_selection.columns}
    converted_expressions = {name: _build_conversion_sql(column) for name, column in raw_columns.items()}
    ts, received_at = (_build_time_column(session, raw_selection, raw_columns[name]) for name in ("ts", "received_at"))
    # IS NOT TRUE retains a NULL, which the planner reports, and does not make the database choose another index.
    exportable_scope = f"{scope} and ({' or '.join(received_at.build_overflow_conditions())}) is not true"
    selection = build_selection(session, "events", source, scope, converted_expressions, raw_selection.time_zone)
    return EventSource(
        selection=replace(selection, scope=exportable_scope, time_zone=raw_selection.time_zone),
        catalog_scope=scope,
        relation=relation,
        app_id_sql=raw_columns["app_id"].sql,
        id_sql=raw_columns["id"].sql,
        id_hash_sql=_build_hash_sql(raw_columns["id"]),
        ts=ts,
        received_at=received_at,
        timestamp_columns={
            name: raw_columns[name] for name in ("ts", "received_at") if raw_columns[name].type.kind in _TIMESTAMP_KINDS
        },
    )


def _build_hash_sql(column: SelectedField) -> str:
    """Return a hash of `column` that is never NULL, so that an event without an id changes its window's checksum."""
    if column.type.name == "uuid":
        return f"coalesce(uuid_hash_extended({column.sql}, 0), 1)"
    return f"hashtextextended(coalesce({column.sql}::text, '') collate \"C\", 0)"


def _build_conversion_sql(column: SelectedField) -> str:
    """Return SQL that converts `column` to the type of the event field with its name."""
    kind = column.type.kind
    # Money and local times are converted first, because the casts below would misread them.
    is_converted = kind in (*_NUMERIC_KINDS, *_TIMESTAMP_KINDS)
    sql = column.type.build_select_expression(column.sql) if is_converted else column.sql
    match EVENT_FIELDS.get(column.name):
        case EventFieldType.MILLISECONDS if kind in _TIMESTAMP_KINDS:
            # Rounding the float to microseconds is exact until 2106, and several times cheaper than extract().
            return f"((date_part('epoch', {sql} - 'epoch') * 1000000)::bigint / 1000)"
        case EventFieldType.MILLISECONDS if kind in _NUMERIC_KINDS:
            return sql if kind is Kind.INTEGER else f"floor({sql})::bigint"
        case EventFieldType.MILLISECONDS:
            raise OfframpError(
                Code.CATALOG_INVALID,
                f"{format_key_path('events', 'fields', column.name)}: is {column.type.name}; "
                "it must be a timestamp or epoch milliseconds.",
            )
        case EventFieldType.STRING if kind in (*_NUMERIC_KINDS, Kind.BOOLEAN, Kind.JSON, Kind.JSONB):
            return f"({sql} #>> '{{}}')" if column.type.name in ("json", "jsonb") else f"{sql}::text"
        case EventFieldType.INTEGER if kind is Kind.NUMBER:
            # NaN compares greater than every number, so it also becomes NULL.
            return f"(case when abs({sql}::numeric) < 1e18 then {sql}::bigint end)"
        case EventFieldType.INTEGER if kind is not Kind.INTEGER:
            return f"nullif({sql}::text, '')::bigint"
        case EventFieldType.NUMBER if kind not in _NUMERIC_KINDS:
            return f"nullif({sql}::text, '')::numeric"
        case EventFieldType.NESTED if not column.type.is_nested:
            is_text = column.type.name in ("text", "character varying")
            return f"nullif({sql}, '')::json" if is_text else f"to_json({sql})"
        case _:
            return column.sql


def _build_time_column(session: Session, raw_selection: Selection, column: SelectedField) -> TimeColumn:
    if column.type.kind in _NUMERIC_KINDS:
        _require_milliseconds(session, raw_selection, column)
    time_zone = raw_selection.time_zone if column.type.name == TIMESTAMP_NAME else None
    return TimeColumn(column.sql, column.type.kind in _TIMESTAMP_KINDS, time_zone or UTC_NAME)


def _require_milliseconds(session: Session, raw_selection: Selection, column: SelectedField) -> None:
    """Raise if no sampled value of `column` is in epoch milliseconds, because the export would then be empty."""
    key_path = format_key_path("events", "fields", column.name)
    sample_query = f"select {column.sql} as value {raw_selection.build_from_clause()} limit 100"
    is_plausible_sql = f"value >= {PLAUSIBLE_MS.start} and value < {PLAUSIBLE_MS.stop}"
    query = f"select min(value), bool_or({is_plausible_sql}) from ({sample_query}) sample"
    try:
        [(min_value, has_milliseconds)] = session.query_rows(query, raw_selection.subject)
    except InvalidValueError:
        if column.type.name not in ("integer", "smallint"):
            raise
        # If the filter fails, this raises its error.
        session.query_rows(f"select {raw_selection.build_from_clause()} limit 100", raw_selection.subject)
        raise OfframpError(
            Code.CATALOG_INVALID,
            f"{key_path}: it is computed as {column.type.name}, which cannot hold epoch milliseconds. "
            'Cast the column to bigint before multiplying, as in "created::bigint * 1000".',
        ) from None
    if has_milliseconds is False:
        raise OfframpError(
            Code.CATALOG_INVALID,
            f"{key_path}: its values are not epoch milliseconds. {_describe_unit_conversion(column, float(min_value))}",
        )


def _describe_unit_conversion(column: SelectedField, sample_value: float) -> str:
    """Return advice with the SQL that converts `column` from the unit that `sample_value` suggests."""
    if sample_value < PLAUSIBLE_MS.start:
        cast = "::bigint" if column.type.kind is Kind.INTEGER else "::numeric"
        unit, sql = "seconds", f"{column.sql}{cast} * 1000"
    elif sample_value < PLAUSIBLE_MS.stop * 1000:
        unit, sql = "microseconds", f"{column.sql} / 1000"
    else:
        unit, sql = "nanoseconds", f"{column.sql} / 1000000"
    # A TOML basic string has the same escapes as a JSON string.
    return f"If they are {unit}, write: {column.name} = {json.dumps(' '.join(sql.split()), ensure_ascii=False)}"
