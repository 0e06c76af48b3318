"""The structure of PostgreSQL types: the types that an array, composite, domain or range contains."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from offramp.postgres.session import Session


class Structure(StrEnum):
    SCALAR = "scalar"
    DOMAIN = "domain"
    ARRAY = "array"
    COMPOSITE = "composite"
    RANGE = "range"
    MULTIRANGE = "multirange"


@dataclass(frozen=True)
class TypeDefinition:
    name: str
    structure: Structure = Structure.SCALAR
    # The base type, the element type, the bounds' type, a multirange's range type, or each member's type.
    inner_oids: tuple[int, ...] = ()
    member_names: tuple[str, ...] = ()
    has_json_cast: bool = False


_DEFINITIONS_QUERY = """
select t.oid, format_type(t.oid, null),
    case when t.typtype = 'd' then 'domain' when t.typtype = 'r' then 'range' when t.typtype = 'm' then 'multirange'
         when t.typcategory = 'A' or t.oid = 'record[]'::regtype then 'array'
         when t.typtype = 'c' or t.oid = 'record'::regtype then 'composite' else 'scalar' end,
    case when t.typtype = 'd' then array[t.typbasetype]
         when t.typtype = 'r' then array(select r.rngsubtype from pg_range r where r.rngtypid = t.oid)
         when t.typtype = 'm' then array(select r.rngtypid from pg_range r where r.rngmultitypid = t.oid)
         when t.typelem <> 0 then array[t.typelem] else members.oids end,
    members.names,
    exists (select from pg_cast c where c.castsource = t.oid and c.casttarget = 'json'::regtype)
from pg_type t, lateral (
    select array_agg(a.atttypid order by a.attnum) as oids, array_agg(a.attname::text order by a.attnum) as names
    from pg_attribute a where a.attrelid = t.typrelid and a.attnum > 0 and not a.attisdropped) members
where t.oid in ({oids})
"""


def query_type_definitions(
    session: Session, oids: Collection[int], known_definitions: dict[int, TypeDefinition]
) -> dict[int, TypeDefinition]:
    """Return `known_definitions` plus those of `oids` and of the types inside them, at any depth."""
    if not (unknown_oids := set(oids) - known_definitions.keys()):
        return known_definitions
    rows = session.query_metadata(_DEFINITIONS_QUERY.format(oids=", ".join(map(str, unknown_oids))))
    definitions = {
        oid: TypeDefinition(name, Structure(structure), tuple(inner_oids or ()), tuple(names or ()), has_json_cast)
        for oid, name, structure, inner_oids, names, has_json_cast in rows
    }
    inner_oids = [oid for definition in definitions.values() for oid in definition.inner_oids]
    return query_type_definitions(session, inner_oids, known_definitions | definitions)
