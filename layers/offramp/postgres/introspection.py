"""Reading the live schema from PostgreSQL's system catalogs."""

from itertools import takewhile

from offramp.catalog.placeholder import bind_account_sql
from offramp.catalog.quoting import parenthesize_sql, quote_literal
from offramp.catalog.resolver import describe_missing_relation
from offramp.catalog.schema import Column, Descendant, ForeignKey, Index, Relation, Schema
from offramp.errors import Code, OfframpError
from offramp.postgres.session import Row, Session


def _build_name_sql(table: str, schema: str) -> str:
    """Return SQL for `Relation.name`, given the aliases of pg_class and pg_namespace.

    A table called "a.b" gets its quoted, qualified name if table b in schema a would otherwise have the same name.
    """
    name = (
        f"case when pg_table_is_visible({table}.oid) then {table}.relname::text "
        f"else {schema}.nspname || '.' || {table}.relname end"
    )
    return f"""case when strpos({table}.relname::text, '.') > 0 and exists (
        select from pg_class o join pg_namespace os on os.oid = o.relnamespace
        where o.oid <> {table}.oid and not pg_table_is_visible(o.oid) and os.nspname || '.' || o.relname = {name})
        then quote_ident({schema}.nspname) || '.' || quote_ident({table}.relname) else {name} end"""


def _build_local_columns_sql(oid: str) -> str:
    return (
        "exists (select from pg_attribute a "
        f"where a.attrelid = {oid} and a.attnum > 0 and not a.attisdropped and a.attinhcount = 0)"
    )


# Rows of a partition, or of an inheriting table that adds no column, are read through the parent.
_CLASSIFIED_RELATION_FILTER = f"""not c.relispartition
    and not exists (select from pg_depend d
                    where d.classid = 'pg_class'::regclass and d.objid = c.oid and d.deptype = 'e')
    and (not exists (select from pg_inherits h where h.inhrelid = c.oid) or {_build_local_columns_sql("c.oid")})"""
_RELATIONS_QUERY = f"""
with relations as (
    select c.oid, c.relname, n.nspname, c.relkind, c.relhassubclass,
           {_build_name_sql("c", "n")} as name
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where c.relkind in ('r', 'p', 'v', 'm', 'f') and c.relpersistence <> 't'
      and n.nspname not in ('pg_catalog', 'information_schema') and {{relation_filter}}
)
select r.name, r.nspname, r.relname,
    case r.relkind when 'r' then 'table' when 'p' then 'partitioned' when 'v' then 'view'
                   when 'm' then 'materialized' else 'foreign' end,
    obj_description(r.oid, 'pg_class'),
    (select json_agg(json_build_array(
                a.attname, format_type(coalesce(nullif(t.typbasetype, 0), t.oid), null), a.attnotnull,
                has_column_privilege(r.oid, a.attnum, 'select'), col_description(r.oid, a.attnum),
                (select json_agg(e.enumlabel order by e.enumsortorder) from pg_enum e
                 where e.enumtypid = coalesce(nullif(t.typbasetype, 0), t.oid))) order by a.attnum)
     from pg_attribute a join pg_type t on t.oid = a.atttypid
     where a.attrelid = r.oid and a.attnum > 0 and not a.attisdropped),
    (select json_agg(json_build_array(
                (select json_agg(a.attname order by u.n) from unnest(k.conkey) with ordinality u(number, n)
                 join pg_attribute a on a.attrelid = k.conrelid and a.attnum = u.number),
                {_build_name_sql("p", "pn")},
                (select json_agg(a.attname order by u.n) from unnest(k.confkey) with ordinality u(number, n)
                 join pg_attribute a on a.attrelid = k.confrelid and a.attnum = u.number)) order by k.conname)
     from pg_constraint k join pg_class p on p.oid = k.confrelid join pg_namespace pn on pn.oid = p.relnamespace
     where k.conrelid = r.oid and k.contype = 'f' and k.conparentid = 0),
    (select json_agg(json_build_array(
                (select json_agg(a.attname order by u.n) from unnest(i.indkey::int2[]) with ordinality u(number, n)
                 left join pg_attribute a on a.attrelid = i.indrelid and a.attnum = u.number
                 where u.n <= i.indnkeyatts),
                i.indisunique and i.indpred is null and i.indexprs is null, i.indisprimary, i.indpred is not null)
                order by i.indisprimary desc, i.indnkeyatts, i.indexrelid)
     from pg_index i join pg_class x on x.oid = i.indexrelid join pg_am m on m.oid = x.relam
     where i.indrelid = r.oid and i.indisvalid and m.amname = 'btree'),
    case when r.relhassubclass then (
        with recursive descendants(oid, nspname, relname, lineage) as (
            select r.oid, r.nspname, r.relname, array[]::text[] collate "C"
            union all
            select k.oid, kn.nspname, k.relname, b.lineage || {_build_name_sql("k", "kn")}
            from descendants b join pg_inherits h on h.inhparent = b.oid join pg_class k on k.oid = h.inhrelid
            join pg_namespace kn on kn.oid = k.relnamespace)
        select json_agg(json_build_array(b.oid::bigint, b.nspname, b.relname, b.lineage,
                                         {_build_local_columns_sql("b.oid")}))
        from descendants b where b.oid <> r.oid) end,
    case when not {_build_local_columns_sql("r.oid")} then (
        with recursive ancestors(oid, depth) as (
            select r.oid, 0
            union all select h.inhparent, b.depth + 1 from ancestors b join pg_inherits h on h.inhrelid = b.oid)
        select {_build_name_sql("k", "kn")}
        from ancestors b join pg_class k on k.oid = b.oid join pg_namespace kn on kn.oid = k.relnamespace
        where b.depth > 0 order by b.depth desc limit 1) end
from relations r
order by r.name
"""


def read_schema(session: Session) -> Schema:
    return _query_schema(session, _CLASSIFIED_RELATION_FILTER)


def read_matching_schema(session: Session, input_name: str) -> Schema:
    """Return the part of the schema that `input_name` could refer to."""
    name_filter = f'strpos(lower({quote_literal(input_name)}), lower(c.relname::text collate "default")) > 0'
    return _query_schema(session, f"{name_filter} and {_CLASSIFIED_RELATION_FILTER}")


def list_relations(session: Session, table_name: str) -> list[Relation]:
    """Return the relations called `table_name` in every schema, including those that `read_schema` omits."""
    return list(_query_schema(session, f"c.relname = {quote_literal(table_name)}").relations.values())


def find_relation(session: Session, input_name: str, catalog_key: str) -> Relation:
    """Return the relation `input_name` without reading the whole schema. Raises SCHEMA_MISMATCH for `catalog_key`."""
    if relation := read_matching_schema(session, input_name).find_relation(input_name):
        return relation
    message = describe_missing_relation(input_name, read_schema(session))
    raise OfframpError(Code.SCHEMA_MISMATCH, f"{catalog_key}: {message}.")


def describe_query(session: Session, name: str, query: str, catalog_key: str) -> Relation:
    """Return the catalog's `query` as a view called `name`."""
    source = parenthesize_sql(bind_account_sql(query, "null"))
    columns = {
        column.name: Column(column.name, column.type_display, not_null=False, readable=True)
        for column in session.query_result_columns(f"select * from {source} as result", catalog_key)
    }
    return Relation(name, schema="", table=name, kind="view", columns=columns, query=query)


def _query_schema(session: Session, relation_filter: str) -> Schema:
    rows = session.query_metadata(_RELATIONS_QUERY.format(relation_filter=relation_filter))
    return Schema({relation.name: relation for relation in map(_parse_relation, rows)})


def _parse_relation(row: Row) -> Relation:
    name, schema, table, kind, comment, columns, foreign_keys, indexes, descendants, ancestor = row
    return Relation(
        name=name,
        schema=schema,
        table=table,
        kind=kind,
        columns={
            column_name: Column(column_name, type_name, not_null, readable, column_comment, tuple(enum_values or ()))
            for column_name, type_name, not_null, readable, column_comment, enum_values in columns or ()
        },
        comment=comment,
        foreign_keys=tuple(
            ForeignKey(tuple(key_columns), parent, tuple(parent_columns))
            for key_columns, parent, parent_columns in foreign_keys or ()
        ),
        indexes=tuple(Index(tuple(takewhile(bool, column_names)), *flags) for column_names, *flags in indexes or ()),
        descendants=tuple(
            Descendant(oid, schema_name, table_name, tuple(lineage), has_local_columns)
            for oid, schema_name, table_name, lineage, has_local_columns in descendants or ()
        ),
        ancestor=ancestor,
    )
