"""Look for evidence in the data that the rows of a `global` table belong to single accounts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from offramp.catalog.analysis.violations import list_column_lineage
from offramp.catalog.model import Catalog
from offramp.catalog.names import find_name
from offramp.catalog.placeholder import bind_account
from offramp.catalog.policy import Policy
from offramp.catalog.resolver import ExportedTable, ResolvedCatalog
from offramp.catalog.schema import ForeignKey, Relation
from offramp.common.formatting import format_count
from offramp.postgres.schema_reader import DatabaseSchemaReader
from offramp.postgres.session import Row, Session
from offramp_cli.catalog_check.all_accounts import bind_account_column, build_owners_query
from offramp_cli.catalog_check.assertions import build_non_null_keys_query
from offramp_cli.catalog_check.data_checks import DataCheck
from offramp_cli.catalog_check.findings import Findings
from offramp_cli.catalog_draft.naming import build_word_set, split_words
from offramp_cli.catalog_draft.references import ReferenceFinder
from offramp_cli.catalog_draft.table_roles import is_user_table

# The fractions of the referenced rows that only one account references.
_ERROR_FRACTION = 0.9
_WARNING_FRACTION = 0.5
# In a small database, each account can be the only one with its plan or its currency.
_REFERENCE_DATA_WORDS = build_word_set(
    "city country currency language locale region state zone timezone unit plan tier role permission status type"
)


class GlobalCheckBuilder:
    """`scoped_tables` are the tables that are not global and whose SQL is valid."""

    def __init__(
        self,
        session: Session,
        catalog: Catalog,
        resolved: ResolvedCatalog,
        account_relation: Relation,
        accounts_cte: str,
        scoped_tables: Sequence[ExportedTable],
    ) -> None:
        self._session = session
        self._resolved = resolved
        self._policy = Policy(catalog, resolved.schema.find_relation)
        self._reader = DatabaseSchemaReader(session, resolved.schema)
        self._accounts_cte = accounts_cte
        self._scoped_tables = scoped_tables
        self._account_table_name = account_relation.name
        self._scoped_names = {account_relation.name, *(table.name for table in scoped_tables)}
        account_key = find_name(catalog.account.key, account_relation.columns) or catalog.account.key
        account_columns = {
            name for table in scoped_tables for name in re.findall(r'(\w+)"?\s*=\s*:account', table.scope)
        }
        self._finder = ReferenceFinder(
            resolved.schema, account_relation, account_key, account_columns - {account_key, "id"}
        )
        self._owned_names = self._find_owned_names()

    def build_checks(self, table: ExportedTable, account_ids: Sequence[str]) -> Iterator[DataCheck]:
        """Yield the checks for the rows of the global `table` that all of `account_ids` get."""
        scope = " and ".join(dict.fromkeys(bind_account(table.scope, account_id) for account_id in account_ids))
        from_clause = f"from {table.relation.sql_name} where {scope}"
        if table.name == self._account_table_name:
            query = f"select count(*) {from_clause}"
            yield DataCheck(table.key, "other accounts' rows", query, partial(_report_account_rows, table))
            return
        yield from self._build_outgoing_checks(table, from_clause)
        yield from self._build_polymorphic_checks(table, from_clause)
        yield from self._build_incoming_checks(table, from_clause)
        if not table.relation.stores_rows:
            yield from self._build_base_table_checks(table)

    def _build_base_table_checks(self, view: ExportedTable) -> Iterator[DataCheck]:
        """Yield the checks for the references that `view` omits from its tables, if those are not under [tables]."""
        lineage = [
            column
            for name in view.relation.columns
            for column in list_column_lineage(self._policy, self._reader, view.relation, name)
        ]
        selected_columns = {(relation.name, name) for relation, name in lineage}
        for relation in {relation.name: relation for relation, _ in lineage}.values():
            if relation.stores_rows and not self._policy.find_table_key(relation):
                for key in self._find_references(relation, include_ambiguous=False):
                    if selected_columns.isdisjoint((relation.name, name) for name in key.columns):
                        yield from self._build_reference_check(
                            view, relation, key, f"from {relation.sql_name} where true"
                        )

    def _find_owned_names(self) -> set[str]:
        """Return the scoped tables, and the tables outside the export whose foreign keys lead to one."""
        owned_names, exported_names = set(self._scoped_names), {table.name for table in self._resolved.tables}
        while new_names := {
            name
            for name, relation in self._resolved.schema.relations.items()
            if name not in owned_names and name not in exported_names
            if any(foreign_key.parent in owned_names for foreign_key in relation.foreign_keys)
        }:
            owned_names |= new_names
        return owned_names

    def _find_references(self, relation: Relation, *, include_ambiguous: bool) -> list[ForeignKey]:
        """Return the declared and asserted foreign keys of `relation`, and those that its column names suggest."""
        inferred_keys = [
            ForeignKey(reference.columns, reference.parent.name, reference.parent_columns)
            for reference in self._finder.find_references(relation)
            if set(reference.parent_columns) <= reference.parent.columns.keys()
            if include_ambiguous or not reference.ambiguity
        ]
        asserted_keys = [
            ForeignKey(assertion.columns, assertion.parent.name, assertion.parent_columns)
            for assertion in self._resolved.assertions.foreign_keys
            if assertion.relation.name == relation.name
        ]
        return [
            key
            for key in dict.fromkeys([*relation.foreign_keys, *asserted_keys, *inferred_keys])
            if all(relation.columns[name].readable for name in key.columns)
        ]

    def _build_outgoing_checks(self, table: ExportedTable, from_clause: str) -> Iterator[DataCheck]:
        for key in self._find_references(table.relation, include_ambiguous=True):
            yield from self._build_reference_check(table, table.relation, key, from_clause)

    def _build_reference_check(
        self, table: ExportedTable, relation: Relation, key: ForeignKey, from_clause: str
    ) -> Iterator[DataCheck]:
        """Yield a check if the parent of `key` has owners. `relation` is that of `table`, or one behind its view."""
        columns = [relation.qualify_column(name) for name in key.columns]
        if key in relation.foreign_keys and key.parent in self._owned_names:
            condition = f"({', '.join(columns)}) is not null"
        elif key.parent in self._scoped_names:
            parent = self._resolved.schema.relations[key.parent]
            parent_keys = ", ".join(f"{parent.qualify_column(name)}::text" for name in key.parent_columns)
            keys = ", ".join(f"{column}::text" for column in columns)
            condition = f"({keys}) in (select {parent_keys} from {parent.sql_name})"
        else:
            return
        query = f"select count(*) {from_clause} and {condition}"
        yield DataCheck(
            table.key, f"references to {key.parent}", query, partial(_report_outgoing, table, relation, key)
        )

    def _build_polymorphic_checks(self, table: ExportedTable, from_clause: str) -> Iterator[DataCheck]:
        relation, relations = table.relation, self._resolved.schema.relations
        owned_names_by_words = {split_words(relations[name].table): name for name in self._owned_names}

        def report_types(id_column: str, findings: Findings, row: Row) -> None:
            if parents := [name for text in row[0] if (name := owned_names_by_words.get(split_words(text)))]:
                _report_owner(
                    table, findings, f"its {id_column} references {parents[0]}, whose rows belong to accounts"
                )

        for id_column in relation.columns:
            if (type_column := relation.find_type_column(id_column)) and relation.columns[type_column].readable:
                # Rails and Laravel store a class name, with its namespace.
                type_sql = rf"substring({relation.qualify_column(type_column)}::text from '[^:\\]*$')"
                query = f"select array(select distinct {type_sql} {from_clause} and {type_sql} is not null limit 1000)"
                yield DataCheck(table.key, f"references in {id_column}", query, partial(report_types, id_column))

    def _build_incoming_checks(self, table: ExportedTable, from_clause: str) -> Iterator[DataCheck]:
        children_by_key = defaultdict(list)
        for child in self._scoped_tables:
            for key in self._find_references(child.relation, include_ambiguous=False):
                if key.parent == table.name:
                    children_by_key[key.parent_columns].append((child, key.columns))
        for key_columns, children in children_by_key.items():
            key_list = ", ".join(f"key{index}" for index in range(len(key_columns)))
            owners = " union all ".join(self._build_referrer_query(*child, key_list) for child in children)
            global_keys = f"select {', '.join(map(table.relation.qualify_column, key_columns))} {from_clause}"
            query = f"""with {self._accounts_cte} select count(*), count(*) filter (where first_owner = last_owner),
                    count(distinct first_owner), bool_or(is_unique)
                from (select {key_list}, min(account) as first_owner, max(account) as last_owner,
                             bool_or(is_unique) as is_unique from ({owners}) owners group by {key_list}) keys
                where ({key_list}) in ({global_keys})"""
            report_result = partial(_report_incoming, table, key_columns, children)
            yield DataCheck(table.key, "references from accounts' rows", query, report_result)

    def _build_referrer_query(self, child: ExportedTable, column_names: tuple[str, ...], key_list: str) -> str:
        is_unique = any(index.unique and set(index.columns) <= set(column_names) for index in child.relation.indexes)
        keys_query = f"{build_non_null_keys_query(child.relation, column_names)} and {child.scope}"
        owners = build_owners_query(bind_account_column(self._session, keys_query), key_list)
        return f"select *, {is_unique} as is_unique from ({owners}) owners"


def _report_account_rows(table: ExportedTable, findings: Findings, row: Row) -> None:
    if row[0] and findings.account_count > 1:
        _report_owner(table, findings, "each is one account's", scope="where")


def _report_outgoing(table: ExportedTable, relation: Relation, key: ForeignKey, findings: Findings, row: Row) -> None:
    if row_count := row[0]:
        origin = "" if relation is table.relation else f" of {relation.name}"
        evidence = f"in {format_count(row_count, 'row')}{origin}, {', '.join(key.columns)} references {key.parent}"
        _report_owner(table, findings, f"{evidence}, whose rows belong to accounts")


def _report_incoming(
    table: ExportedTable,
    key_columns: tuple[str, ...],
    children: Sequence[tuple[ExportedTable, tuple[str, ...]]],
    findings: Findings,
    row: Row,
) -> None:
    referenced_count, exclusive_count, owner_count, is_unique = row
    # People are not reference data, however many of them belong to several accounts.
    is_owned = is_unique or (exclusive_count and is_user_table(table.relation))
    is_named_like_reference_data = not _REFERENCE_DATA_WORDS.isdisjoint(split_words(table.relation.table)[-1:])
    if not is_owned and (is_named_like_reference_data or exclusive_count <= referenced_count * _WARNING_FRACTION):
        return
    vias = ", ".join(f'"{", ".join(key_columns)} <- {child.name}({", ".join(columns)})"' for child, columns in children)
    _report_owner(
        table,
        findings,
        f"{exclusive_count:,} of the {format_count(referenced_count, 'row')} that accounts reference "
        f"{'is' if exclusive_count == 1 else 'are'} referenced by only one account",
        scope=f"via = [{vias}]",
        is_certain=is_owned or (owner_count > 1 and exclusive_count >= referenced_count * _ERROR_FRACTION),
    )


def _report_owner(
    table: ExportedTable, findings: Findings, evidence: str, *, scope: str = "where or via", is_certain: bool = True
) -> None:
    (findings.add_error if is_certain else findings.add_warning)(
        f"{table.key}.global",
        f"every account would get these rows, but {evidence}. Replace global with {scope}. "
        "If every account may have all of them, add the table to assertions.reference_data.",
    )
