"""Detecting changed rows from their system columns, at a fraction of the cost of reading them.

A row version is identified by its location and the transaction that wrote it. Two snapshots that select the same row
versions export the same text, provided that every field is a stored column, and that the `RowVersionContext` is equal.
The scope can be any condition: a row that enters or leaves it changes the set of versions.
"""

from offramp.catalog.quoting import quote_literal
from offramp.catalog.resolver import ExportedTable
from offramp.catalog.schema import Relation
from offramp.common.models import JsonModel
from offramp.formats.hashing import hash_text
from offramp.postgres.selection import Selection
from offramp.postgres.session import Session
from offramp.postgres.type_definitions import query_type_definitions

# The text of these types is the current name of another object.
_OBJECT_NAME_TYPES = {"aclitem", "regclass", "regcollation", "regconfig", "regdictionary", "regnamespace", "regoper"}
_OBJECT_NAME_TYPES |= {"regoperator", "regproc", "regprocedure", "regrole", "regtype", "regdatabase"}

# The xmin of a system table's row changes with each ALTER, also with one that restores an earlier definition.
_ATTRIBUTE_VERSIONS = "array(select (a.attnum, a.xmin)::text from pg_attribute a where a.attrelid = {} order by 1)"
# A restore or a failover can reuse transaction ids, and either one changes the server's start time.
_DEFINITION_QUERY = f"""
select c.oid, pg_postmaster_start_time()::text, current_database(), current_setting('lc_monetary'),
    array(select (e.oid, e.xmin)::text from pg_extension e order by 1),
    array(select (e.oid, e.xmin)::text from pg_enum e where e.enumtypid in ({{type_oids}}) order by 1),
    array(select {_ATTRIBUTE_VERSIONS.format("t.typrelid")}::text from pg_type t
          where t.oid in ({{type_oids}}) order by t.oid)
from pg_class c
where c.oid = {{regclass}}
  and (select bool_and(has_column_privilege(c.oid, name, 'select'))
       from unnest(array['ctid', 'xmin', 'tableoid']) name)
  and not exists (select from pg_attribute a where a.attrelid = c.oid and a.attgenerated = 'v')
"""
_STORAGE_QUERY = f"""
select c.oid, c.relkind = 'p' or m.amname is not distinct from 'heap',
    (c.relfilenode, {_ATTRIBUTE_VERSIONS.format("c.oid")})::text
from pg_class c left join pg_am m on m.oid = c.relam where c.oid in ({{oids}})
"""


class RowVersionContext(JsonModel):
    """Digests of everything but the row version that determines a row's text."""

    definition_digest: str
    # By the OID of the table and of each partition. A rewrite moves rows, and a new column's default touches none.
    storage_digests: dict[int, str]

    def is_compatible_with(self, other: "RowVersionContext") -> bool:
        """Return whether equal row versions have equal text. A partition that only one of them has cannot match."""
        return self.definition_digest == other.definition_digest and all(
            other.storage_digests.get(oid, digest) == digest for oid, digest in self.storage_digests.items()
        )


def query_version_context(session: Session, table: ExportedTable, selection: Selection) -> RowVersionContext | None:
    """Return the context of the rows of `selection`, or None if their versions do not determine their text."""
    relation = table.relation
    # Extensions such as TimescaleDB keep the rows of inheriting tables in storage of their own.
    has_inheriting_tables = relation.kind != "partitioned" and relation.descendants
    if relation.kind in ("view", "foreign") or has_inheriting_tables or any(field.sql_key for field in table.fields):
        return None
    definitions = query_type_definitions(session, [column.type.oid for column in selection.columns], {})
    if any(definition.name in _OBJECT_NAME_TYPES for definition in definitions.values()):
        return None
    regclass, type_oids = f"{quote_literal(relation.sql_name)}::regclass", ", ".join(map(str, definitions))
    rows = session.query_metadata(_DEFINITION_QUERY.format(regclass=regclass, type_oids=type_oids), table.key)
    if not rows:
        return None
    oids = ", ".join(map(str, [rows[0][0], *(descendant.oid for descendant in relation.descendants)]))
    storage_rows = session.query_metadata(_STORAGE_QUERY.format(oids=oids), table.key)
    if not all(is_heap for _, is_heap, _ in storage_rows):
        return None
    expressions = [column.type.build_select_expression(column.sql) for column in selection.columns]
    return RowVersionContext(
        definition_digest=hash_text(repr((rows, expressions))),
        storage_digests={oid: hash_text(description)[:16] for oid, _, description in storage_rows},
    )


def build_version_hash_sql(relation: Relation) -> str:
    """Return SQL for a bigint hash of a row's version."""
    # An xid can be cast only to text. The difference of two ages is a cheaper way to a number that stays the same.
    seed_sql = f"(age({relation.qualify_column('xmin')}) - (select age('3'::xid)::bigint)) & 4294967295"
    if relation.kind == "partitioned":
        seed_sql = f"({seed_sql}) | ({relation.qualify_column('tableoid')}::bigint << 32)"
    return f"hashtidextended({relation.qualify_column('ctid')}, {seed_sql})"
