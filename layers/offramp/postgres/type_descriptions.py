"""The complete names of selected types, and the definitions of the enums, domains and composites among them."""

from collections.abc import Collection
from dataclasses import dataclass

from offramp.postgres.session import Session
from offramp.postgres.types import ValueType


@dataclass(frozen=True)
class CustomType:
    name: str
    kind: str  # enum, domain or composite
    labels: list[str]
    base_type: str | None
    members: list[tuple[str, str]]  # name and type


_CUSTOM_TYPES_QUERY = """
with recursive used(oid) as (
    select unnest(array[{oids}]::oid[])
    union
    select inner_type.oid from used join pg_type t using (oid), lateral (
        values (t.typbasetype), (t.typelem)
        union all select a.atttypid from pg_attribute a where a.attrelid = t.typrelid and a.attnum > 0) inner_type(oid)
)
select format_type(t.oid, null), case t.typtype when 'e' then 'enum' when 'd' then 'domain' else 'composite' end,
    array(select e.enumlabel::text from pg_enum e where e.enumtypid = t.oid order by e.enumsortorder),
    format_type(nullif(t.typbasetype, 0), t.typtypmod),
    array(select array[a.attname::text, format_type(a.atttypid, a.atttypmod)] from pg_attribute a
          where a.attrelid = t.typrelid and a.attnum > 0 and not a.attisdropped order by a.attnum)
from used join pg_type t using (oid) where t.typtype in ('e', 'd', 'c')
order by format_type(t.oid, null) collate "C"
"""


def query_sql_types(session: Session, value_types: Collection[ValueType]) -> dict[ValueType, str]:
    """Return the name of each of `value_types` with its length or precision, as in numeric(30,10)."""
    distinct_types = list(dict.fromkeys(value_types))
    names_sql = ", ".join(f"format_type({value_type.oid}, {value_type.modifier})" for value_type in distinct_types)
    [(names,)] = session.query_metadata(f"select array[{names_sql}]::text[]")
    return dict(zip(distinct_types, names, strict=True))


def query_custom_types(session: Session, value_types: Collection[ValueType]) -> list[CustomType]:
    """Return the enums, domains and composites that are among `value_types` or inside them, sorted by name."""
    oids = ", ".join({str(value_type.oid) for value_type in value_types})
    return [
        CustomType(name, kind, labels, base_type, [(member_name, sql_type) for member_name, sql_type in members])
        for name, kind, labels, base_type, members in session.query_metadata(_CUSTOM_TYPES_QUERY.format(oids=oids))
    ]
