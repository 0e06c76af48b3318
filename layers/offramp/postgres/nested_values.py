"""SQL that encodes the values inside an array, composite or range like a column of their type.

PostgreSQL's to_json does that for most types. Only a value that contains one of the others is taken apart. The SQL of a
value is never placed where an alias introduced here is visible, so an alias cannot hide one of the vendor's names.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.postgres.time_zone import UTC_NAME
from offramp.postgres.type_definitions import Structure, TypeDefinition

TIMESTAMP_NAME = "timestamp without time zone"


@dataclass(frozen=True)
class NestedValueConverter:
    definitions: Mapping[int, TypeDefinition]
    time_zone: str  # of timestamps without a zone

    def build_conversion_sql(self, oid: int, sql: str) -> str:
        """Return SQL whose to_json is the encoding of `sql`, a value of type `oid`. That can be `sql` itself."""
        definition = self.definitions[oid]
        match definition.structure:
            case Structure.SCALAR:
                return self._convert_scalar(definition, sql)
            case Structure.DOMAIN:
                return self.build_conversion_sql(definition.inner_oids[0], sql)
            case Structure.ARRAY:
                return self._convert_array(definition.inner_oids[0], sql)
            case Structure.COMPOSITE:
                return self._convert_composite(definition, sql)
            case Structure.RANGE:
                return self._convert_range(definition.inner_oids[0], sql)
            case Structure.MULTIRANGE:
                return self._convert_multirange(definition.inner_oids[0], sql)

    def _convert_scalar(self, definition: TypeDefinition, sql: str) -> str:
        if definition.name == TIMESTAMP_NAME:
            return build_instant_sql(sql, self.time_zone)
        if definition.name == "money":
            return f"{sql}::numeric"
        if definition.name == "bytea":
            return f"replace(encode({sql}, 'base64'), chr(10), '')"
        # to_json would use the cast of an extension's type, such as hstore, whose columns are exported as text.
        return f"{sql}::text" if definition.has_json_cast and definition.name != "jsonb" else sql

    def _convert_array(self, element_oid: int, sql: str) -> str:
        if (element_sql := self.build_conversion_sql(element_oid, "item.value")) == "item.value":
            return sql
        # A cast of the whole array is several times cheaper than a subquery for each row.
        element_name = self.definitions[element_oid].name
        if element_name == "money":
            return f"{sql}::numeric[]"
        if element_name == TIMESTAMP_NAME and self.time_zone == UTC_NAME:
            return f"{sql}::timestamptz[]"
        elements_sql = f"array(select to_json({element_sql}) from (select unnest({sql}) as value) item)"
        # unnest flattens the dimensions. A format string such as [[%s,%s],[%s,%s]] restores them.
        lengths_sql = f"array(select array_length({sql}, generate_series(1, array_ndims({sql}))))"
        format_sql = f"translate(array_fill('%s'::text, {lengths_sql})::text, '{{}}', '[]')"
        return (
            f"(case when array_ndims({sql}) > 1 "
            f"then format({format_sql}, variadic array_replace({elements_sql}::text[], null, 'null'))::json "
            f"when {sql} is not null then to_json({elements_sql}) end)"
        )

    def _convert_composite(self, definition: TypeDefinition, sql: str) -> str:
        names = [quote_identifier(name) for name in definition.member_names]
        members = [f"({sql}).{name}" for name in names]
        converted_members = list(map(self.build_conversion_sql, definition.inner_oids, members))
        if converted_members == members:
            return sql
        select_list = ", ".join(f"{member} as {name}" for member, name in zip(converted_members, names, strict=True))
        # IS NULL would also be true for a composite whose members are all NULL.
        return f"(select to_json(members.*) from (select {select_list} where num_nulls({sql}) = 0) members)"

    def _convert_range(self, bound_oid: int, sql: str) -> str:
        """Keep PostgreSQL's notation, with each bound as its JSON text: `["2026-10-18T09:15:00+00:00",)`."""
        bounds = [f"lower({sql})", f"upper({sql})"]
        converted_bounds = [self.build_conversion_sql(bound_oid, bound) for bound in bounds]
        if converted_bounds == bounds and not is_or_contains_type(
            self.definitions, bound_oid, "timestamp with time zone"
        ):
            return sql
        lower_sql, upper_sql = (f"to_json({bound})" for bound in converted_bounds)
        return (
            f"(case when isempty({sql}) then 'empty' when {sql} is not null then concat("
            f"case when lower_inc({sql}) then '[' else '(' end, {lower_sql}, ',', {upper_sql}, "
            f"case when upper_inc({sql}) then ']' else ')' end) end)"
        )

    def _convert_multirange(self, range_oid: int, sql: str) -> str:
        if (range_sql := self.build_conversion_sql(range_oid, "item.value")) == "item.value":
            return sql
        ranges_sql = f"array(select {range_sql} from (select unnest({sql}) as value) item)"
        return f"(case when {sql} is not null then '{{' || array_to_string({ranges_sql}, ',') || '}}' end)"


def build_instant_sql(timestamp_sql: str, time_zone: str) -> str:
    """Return SQL for the timestamptz that `timestamp_sql`, a timestamp without a zone, denotes in `time_zone`."""
    # The session's zone is UTC, and a cast is cheaper than looking a zone up for each value.
    if time_zone == UTC_NAME:
        return f"{timestamp_sql}::timestamptz"
    return f"({timestamp_sql} at time zone {quote_literal(time_zone)})"


def is_or_contains_type(definitions: Mapping[int, TypeDefinition], oid: int, type_name: str) -> bool:
    """Return whether the type `oid` is `type_name`, or contains it at any depth."""
    definition = definitions[oid]
    return definition.name == type_name or any(
        is_or_contains_type(definitions, inner_oid, type_name) for inner_oid in definition.inner_oids
    )
