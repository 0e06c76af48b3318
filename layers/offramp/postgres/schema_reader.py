"""The relations, view definitions and functions that the isolation analysis asks for, each read at most once."""

import re
from functools import cache, cached_property

from offramp.catalog.placeholder import bind_account_sql
from offramp.catalog.quoting import quote_literal
from offramp.catalog.schema import Function, Relation, Schema
from offramp.errors import Code, OfframpError
from offramp.postgres.introspection import list_relations, read_matching_schema
from offramp.postgres.session import Row, Session

_VENDOR_FUNCTIONS = """
from pg_proc p join pg_namespace n on n.oid = p.pronamespace join pg_language l on l.oid = p.prolang
where n.nspname not in ('pg_catalog', 'information_schema')
  and not exists (select from pg_depend d where d.classid = 'pg_proc'::regclass and d.objid = p.oid and d.deptype = 'e')
"""
_FUNCTIONS_QUERY = f"""
select p.proname, n.nspname, pg_function_is_visible(p.oid), l.lanname, p.provolatile = 'i',
    coalesce(pg_get_function_sqlbody(p.oid), p.prosrc), p.proargnames, p.proargmodes::text[],
    p.pronargs - p.pronargdefaults, case when p.provariadic = 0 then p.pronargs end, p.proretset, p.prokind = 'a',
    (select substr(setting, 13) from unnest(p.proconfig) setting where starts_with(setting, 'search_path=')),
    (select array_agg(a.attname::text order by a.attnum) from pg_type t join pg_attribute a on a.attrelid = t.typrelid
     where t.oid = p.prorettype and a.attnum > 0 and not a.attisdropped)
{_VENDOR_FUNCTIONS}"""


class DatabaseSchemaReader:
    """Reads on demand, because a daily run needs few relations, and reading a view's definition locks its tables.

    `schema` is the whole schema, if the caller has read it already.
    """

    def __init__(self, session: Session, schema: Schema | None = None) -> None:
        self._session = session
        self._schema = schema
        self._relations_by_input_name: dict[str, Relation | None] = {}
        self._view_definitions: dict[str, str] = {}
        self.list_relations = cache(self._list_relations)
        self.list_functions = cache(self._list_functions)

    def find_relation(self, input_name: str) -> Relation | None:
        if input_name not in self._relations_by_input_name:
            schema = self._schema or read_matching_schema(self._session, input_name)
            self._relations_by_input_name[input_name] = schema.find_relation(input_name)
        return self._relations_by_input_name[input_name]

    def read_view_definition(self, relation: Relation) -> str:
        if relation.name not in self._view_definitions:
            [(self._view_definitions[relation.name],)] = self._session.query_metadata(
                "select pg_get_viewdef(c.oid) from pg_class c join pg_namespace n on n.oid = c.relnamespace "
                f"where (n.nspname, c.relname) = ({quote_literal(relation.schema)}, {quote_literal(relation.table)})",
                relation.name,
            )
        return self._view_definitions[relation.name]

    def is_valid_query(self, sql: str) -> bool:
        try:
            self._session.query_result_types(bind_account_sql(sql, "null"), "The catalog")
        except OfframpError as error:
            if error.code not in (Code.SCHEMA_MISMATCH, Code.CATALOG_INVALID):
                raise
            return False
        return True

    def _list_relations(self, table_name: str) -> list[Relation]:
        known_relations = self._schema.relations.values() if self._schema else ()
        relations = [relation for relation in known_relations if relation.table == table_name and not relation.query]
        relations = relations or list_relations(self._session, table_name)
        self._relations_by_input_name |= {relation.name: relation for relation in relations if not relation.ancestor}
        return relations

    def _list_functions(self, name: str) -> list[Function]:
        if name not in self._function_names:
            return []
        query = f"{_FUNCTIONS_QUERY} and p.proname = {quote_literal(name)} order by p.oid"
        return [_parse_function(row) for row in self._session.query_metadata(query)]

    @cached_property
    def _function_names(self) -> set[str]:
        return {name for (name,) in self._session.query_metadata(f"select distinct p.proname {_VENDOR_FUNCTIONS}")}


def _parse_function(row: Row) -> Function:
    name, schema, is_visible, language, is_immutable, text, argument_names, argument_modes = row[:8]
    min_argument_count, max_argument_count, returns_set, is_aggregate, search_path, attribute_names = row[8:]
    arguments = list(zip(argument_names or (), argument_modes or "i" * len(argument_names or ()), strict=False))
    query = re.sub(r"(?s)^BEGIN ATOMIC(.*)END$", r"\1", re.sub(r"^RETURN ", "select ", text))
    return Function(
        name=name,
        schema=schema,
        is_visible=is_visible,
        query=query if language == "sql" else None,
        # In another language, only the declaration can show that the function reads no table.
        text=text if language in ("sql", "plpgsql") else "" if is_immutable else None,
        parameter_names=tuple(argument_name for argument_name, mode in arguments if mode in "ibv"),
        result_names=tuple(attribute_names or (argument_name for argument_name, mode in arguments if mode in "obt")),
        min_argument_count=min_argument_count,
        max_argument_count=max_argument_count,
        returns_set=returns_set,
        is_aggregate=is_aggregate,
        search_path=tuple(entry.strip(' "') for entry in search_path.split(",")) if search_path else None,
    )
