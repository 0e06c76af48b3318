"""Find the privileges that the export's role lacks, and build the statements that grant them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from offramp.catalog.event_fields import REQUIRED_FIELDS
from offramp.catalog.model import Catalog, TableSection
from offramp.catalog.names import find_name
from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.catalog.schema import Relation, Schema
from offramp.catalog.via import parse_column_reference, parse_via
from offramp.postgres.session import Session

_UNUSABLE_SCHEMAS_QUERY = r"""
select nspname, quote_ident(nspname) = any(regexp_split_to_array(current_setting('search_path'), '\s*,\s*'))
from pg_namespace where not has_schema_privilege(oid, 'usage')
"""
# A view with security_invoker reads its tables with the privileges of the querying role.
_UNREADABLE_VIEW_SOURCES_QUERY = """
with recursive sources(oid, needs_grant) as (
    select c.oid, false from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where (n.nspname::text, c.relname::text) in (values {relation_names})
    union
    select d.refobjid, exists (select from pg_options_to_table(v.reloptions) o
                               where case when o.option_name = 'security_invoker' then o.option_value::boolean end)
    from sources s join pg_class v on v.oid = s.oid and v.relkind = 'v' join pg_rewrite r on r.ev_class = v.oid
    join pg_depend d on d.classid = 'pg_rewrite'::regclass and d.objid = r.oid
                    and d.refclassid = 'pg_class'::regclass and d.refobjid <> v.oid)
select n.nspname, c.relname
from sources s join pg_class c on c.oid = s.oid join pg_namespace n on n.oid = c.relnamespace
where s.needs_grant and not has_any_column_privilege(c.oid, 'select') order by 1, 2
"""
_UNEXECUTABLE_FUNCTIONS_QUERY = """
select p.oid::regprocedure::text from pg_proc p join pg_namespace n on n.oid = p.pronamespace
where (case when pg_function_is_visible(p.oid) then '' else n.nspname::text end, p.proname::text) in (values {names})
  and not has_function_privilege(p.oid, 'execute') order by 1
"""


class PrivilegeChecker:
    """Collects the relations, columns and functions that `catalog` reads. It executes none of the catalog's SQL."""

    def __init__(self, session: Session, catalog: Catalog, schema: Schema) -> None:
        self._session = session
        self._catalog = catalog
        self._schema = schema
        schema_rows = session.query_metadata(_UNUSABLE_SCHEMAS_QUERY)
        self._unusable_schemas = {name for name, _ in schema_rows}
        # PostgreSQL omits a schema from the search path if the role lacks USAGE on it.
        self._hidden_schemas = [name for name, is_on_search_path in schema_rows if is_on_search_path]
        self._columns_by_relation: dict[str, set[str]] = {}
        self._function_names: set[tuple[str, str]] = set()  # (schema or "", name)
        self._add_catalog()

    @property
    def has_hidden_relations(self) -> bool:
        """Whether the catalog's names do not resolve, because the role lacks USAGE on a schema of its search path."""
        return any(relation.schema in self._hidden_schemas for relation in self._list_relations())

    def build_grants(self) -> list[str]:
        [(role,)] = self._session.query_metadata("select current_user")
        return [f"GRANT {privilege} TO {quote_identifier(role)};" for privilege in dict.fromkeys(self._iter_missing())]

    def _iter_missing(self) -> Iterator[str]:
        relations = self._list_relations()
        schema_names = {relation.schema for relation in relations} | {name for name, _ in self._function_names}
        for schema_name in sorted(schema_names & self._unusable_schemas):
            yield f"USAGE ON SCHEMA {quote_identifier(schema_name)}"
        for relation in relations:
            unreadable_names = [name for name, column in relation.columns.items() if not column.readable]
            if unreadable_names and len(unreadable_names) == len(relation.columns):
                yield f"SELECT ON {relation.sql_name}"
            # The role has column privileges, so the other columns are withheld on purpose.
            elif names := [name for name in unreadable_names if name in self._columns_by_relation[relation.name]]:
                yield f"SELECT ({', '.join(map(quote_identifier, names))}) ON {relation.sql_name}"
        if views := [(relation.schema, relation.table) for relation in relations if relation.kind == "view"]:
            query = _UNREADABLE_VIEW_SOURCES_QUERY.format(relation_names=_format_pairs(views))
            yield from (f"SELECT ON {quote_identifier(*row)}" for row in self._session.query_metadata(query))
        if self._function_names:
            hidden_names = product(self._hidden_schemas, {name for _, name in self._function_names})
            query = _UNEXECUTABLE_FUNCTIONS_QUERY.format(names=_format_pairs([*self._function_names, *hidden_names]))
            yield from (f"EXECUTE ON FUNCTION {signature}" for (signature,) in self._session.query_metadata(query))

    def _list_relations(self) -> list[Relation]:
        return [self._schema.relations[name] for name in sorted(self._columns_by_relation)]

    def _add_catalog(self) -> None:
        account, assertions = self._catalog.account, self._catalog.assertions
        expressions = (account.identity, account.plan, account.region, account.closed_at)
        self._add_table(account.table, [account.key], *expressions)
        self._add_table(None, [], account.query, account.admins)
        for table_name, section in self._catalog.tables.items():
            self._add_table_section(table_name, section)
        if events := self._catalog.events:
            unmapped_fields = [name for name in REQUIRED_FIELDS if not find_name(name, events.fields)]
            self._add_table(events.table, unmapped_fields, events.where, *events.fields.values())
            self._add_table(None, [], events.query, events.apps)
        for text in (*assertions.unique, *(side for key in assertions.foreign_keys for side in key.split("->"))):
            if reference := parse_column_reference(text, lambda name: name if self._find_relation(name) else None):
                self._add_table(*reference)

    def _add_table_section(self, table_name: str, section: TableSection) -> None:
        computed_fields = {name: field.sql for name, field in section.fields.items() if field.sql}
        column_names = [name for name in section.columns if not find_name(name, computed_fields)]
        attachment_sql = [sql for entry in section.attachments.values() for sql in (entry.key, entry.filename)]
        self._add_table(table_name, column_names, section.where, *computed_fields.values(), *attachment_sql)
        for via_text in section.via:
            with suppress(ValueError):  # the isolation rules report it
                via = parse_via(via_text, self._catalog.tables)
                self._add_table(table_name, via.columns)
                self._add_table(via.parent, via.parent_columns)
                self._add_table(via.parent if via.is_reversed else table_name, [], via.condition)

    def _add_table(self, table_name: str | None, column_names: Iterable[str], *sql_fragments: str | None) -> None:
        """Record that `column_names` of `table_name` are read, and whatever `sql_fragments` on its rows read."""
        relation = self._find_relation(table_name) if table_name else None
        self._add_columns(relation, column_names)
        for sql in filter(None, sql_fragments):
            with suppress(SqlglotError, RecursionError):  # the isolation rules report it
                self._add_sql(sqlglot.parse_one(sql, read="postgres"), relation)

    def _add_sql(self, tree: exp.Expr, outer_relation: Relation | None) -> None:
        relations_by_alias = {}
        cte_names = {cte.alias for cte in tree.find_all(exp.CTE)}
        for table in tree.find_all(exp.Table):
            if table.name and (table.db or table.name not in cte_names):
                relation = self._find_relation(".".join(part.name for part in table.parts))
                relations_by_alias[table.alias_or_name.lower()] = relation
                self._add_columns(relation, [])
        default_relation = outer_relation or next(iter(relations_by_alias.values()), None)
        for column in tree.find_all(exp.Column):
            self._add_columns(relations_by_alias.get(column.table.lower(), default_relation), [column.name])
        for function in tree.find_all(exp.Anonymous):
            parent = function.parent
            qualifier = parent.this.name if isinstance(parent, exp.Dot) else parent.text("db") if parent else ""
            self._function_names |= {(name, function.name.lower()) for name in ("", qualifier)}

    def _add_columns(self, relation: Relation | None, input_names: Iterable[str]) -> None:
        if relation:
            column_names = (find_name(input_name, relation.columns) for input_name in input_names)
            self._columns_by_relation.setdefault(relation.name, set()).update(filter(None, column_names))

    def _find_relation(self, input_name: str) -> Relation | None:
        hidden_names = (f"{name}.{input_name}" for name in self._hidden_schemas)
        return next(filter(None, map(self._schema.find_relation, (input_name, *hidden_names))), None)


def _format_pairs(pairs: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"({quote_literal(first)}, {quote_literal(second)})" for first, second in pairs)
