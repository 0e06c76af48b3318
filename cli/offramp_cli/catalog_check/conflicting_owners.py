"""Test what the isolation analysis trusts: that a scope or a join does not select a row of another account.

The reference point is the row's own reference to its owner, such as `account_id`, where the SQL does not use it.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from offramp.catalog.analysis.joins import KeyJoin
from offramp.catalog.model import Catalog
from offramp.catalog.names import find_name
from offramp.catalog.policy import Ownership, Policy
from offramp.catalog.quoting import quote_identifier
from offramp.catalog.resolver import ExportedTable
from offramp.catalog.schema import Relation, Schema
from offramp.common.formatting import format_count
from offramp.postgres.session import Row, Session
from offramp_cli.catalog_check.all_accounts import bind_account_column, build_owners_query
from offramp_cli.catalog_check.assertions import build_non_null_keys_query, format_columns
from offramp_cli.catalog_check.data_checks import DataCheck
from offramp_cli.catalog_check.findings import Findings
from offramp_cli.catalog_check.row_ownership import find_scope_columns
from offramp_cli.catalog_draft.references import ReferenceFinder, TableReference
from offramp_cli.catalog_draft.table_roles import is_user_table


class OwnerCheckBuilder:
    """`tables` are the tables whose SQL is valid."""

    def __init__(
        self,
        session: Session,
        catalog: Catalog,
        schema: Schema,
        account_relation: Relation,
        accounts_cte: str,
        tables: Sequence[ExportedTable],
    ) -> None:
        self._session = session
        self._policy = Policy(catalog, schema.find_relation)
        self._account_relation = account_relation
        self._accounts_cte = accounts_cte
        self._account_key = find_name(catalog.account.key, account_relation.columns) or catalog.account.key
        self._exclusive_tables = {table.name: table for table in tables if self._is_single_owner_table(table.relation)}
        # Only the most common name counts as the account's column, because any other may be the mistake.
        name_counts = Counter(
            name for table in tables for name in re.findall(r'(\w+)"?\s*=\s*:account', table.section.where or "")
        )
        names = [name for name, count in name_counts.most_common(1) if count > 1 and name != "id"]
        self._finder = ReferenceFinder(schema, account_relation, self._account_key, names)

    def build_scope_checks(self) -> Iterator[DataCheck]:
        """Yield a check for each table whose scope ignores the table's reference to its owner."""
        for table in self._exclusive_tables.values():
            references, scope_columns = self._list_owner_references(table.relation), find_scope_columns(table)
            # Only a reference to the account itself overrides a reference that the scope follows.
            references = [key for key in references if key.parent is self._account_relation] or references
            if not references or scope_columns is None or table.relation is self._account_relation:
                continue
            if any(set(reference.columns) <= set(scope_columns) for reference in references):
                continue
            reference = references[0]
            key_list = _build_alias_list("key", reference.columns)
            keys_query = f"{build_non_null_keys_query(table.relation, reference.columns)} and {table.scope}"
            recipients = build_owners_query(bind_account_column(self._session, keys_query), key_list)
            query = self._build_conflict_query(
                f"(select distinct * from ({recipients}) keys) one_side "
                f"join ({self._build_parent_owners_query(reference)}) other_side using ({key_list})"
            )
            report_result = partial(_report_scope_conflict, table, reference)
            yield DataCheck(table.key, "rows that reference another account", query, report_result)

    def build_join_checks(self, joins: Sequence[tuple[str, KeyJoin]]) -> Iterator[DataCheck]:
        """Yield a check for each of `joins` that no foreign key declares. Each has its catalog key."""
        checks_by_query: dict[str, DataCheck] = {}
        for catalog_key, join in joins:
            sides = [(join.child, join.columns), (join.parent, join.parent_columns)]
            references = [next(iter(self._list_owner_references(relation)), None) for relation, _ in sides]
            joined_reference = references[join.joined is join.parent]
            if joined_reference is None or join.compared_columns >= set(joined_reference.columns):
                continue
            if self._is_foreign_key(join) or not all(_is_readable(*side) for side in sides):
                continue
            # The SQL has a cast if the types differ.
            types = [[relation.columns[name].type for name in names] for relation, names in sides]
            cast = "" if types[0] == types[1] else "::text"
            queries = [
                self._build_row_owners_query(reference, names, cast)
                for reference, (_, names) in zip(references, sides, strict=True)
                if reference
            ]
            if len(queries) == len(sides):
                query = self._build_conflict_query(
                    f"({queries[0]}) one_side join ({queries[1]}) other_side "
                    f"using ({_build_alias_list('value', join.columns)})"
                )
                report_result = partial(_report_join_conflict, catalog_key, join, joined_reference)
                checks_by_query.setdefault(query, DataCheck(catalog_key, "joins across accounts", query, report_result))
        yield from checks_by_query.values()

    def _is_single_owner_table(self, relation: Relation) -> bool:
        """Return whether `relation` is neither global nor shared, nor a table of people without a scope."""
        ownership = self._policy.get_declared_ownership(self._policy.find_table_key(relation))
        return ownership is Ownership.EXCLUSIVE if ownership else not is_user_table(relation)

    def _list_references(self, relation: Relation) -> list[TableReference]:
        return [
            reference
            for reference in (self._finder.find_references(relation) if self._is_single_owner_table(relation) else ())
            if reference.is_named_after_parent and not reference.ambiguity
            if _is_readable(relation, reference.columns) and _is_readable(reference.parent, reference.parent_columns)
        ]

    def _find_account_reference(self, relation: Relation) -> TableReference | None:
        return next((key for key in self._list_references(relation) if key.parent is self._account_relation), None)

    def _list_owner_references(self, relation: Relation) -> list[TableReference]:
        """Return the references to the account or to a table of one account's rows, the most reliable first."""
        references = [
            reference
            for reference in self._list_references(relation)
            if reference.parent is self._account_relation
            or reference.parent.name in self._exclusive_tables
            or self._find_account_reference(reference.parent)
        ]
        return sorted(references, key=lambda key: (key.parent is not self._account_relation, not key.is_required))

    def _is_foreign_key(self, join: KeyJoin) -> bool:
        sides = [(join.child, join.columns), (join.parent, join.parent_columns)]
        return any(
            key.parent == parent.name and set(key.columns) <= set(columns)
            for (child, columns), (parent, _) in (sides, sides[::-1])
            for key in self._policy.list_foreign_keys(child)
        )

    def _build_parent_owners_query(self, reference: TableReference) -> str:
        """Return a query of `account`, and of the parent's columns as key0, key1 and so on."""
        parent, key_list = reference.parent, _build_alias_list("key", reference.parent_columns)
        if parent is self._account_relation:
            columns = ", ".join(map(parent.qualify_column, reference.parent_columns))
            account = f'{parent.qualify_column(self._account_key)}::text collate "C"'
            query = f"select {account}, {columns} from {parent.sql_name}"
        elif table := self._exclusive_tables.get(parent.name):
            keys_query = f"{build_non_null_keys_query(parent, reference.parent_columns)} and {table.scope}"
            query = build_owners_query(bind_account_column(self._session, keys_query), key_list)
        else:
            account_reference = self._find_account_reference(parent)
            assert account_reference, "_list_owner_references requires it"
            query = self._build_row_owners_query(account_reference, reference.parent_columns)
        return f"select * from ({query}) owners(account, {key_list})"

    def _build_row_owners_query(self, reference: TableReference, column_names: Sequence[str], cast: str = "") -> str:
        """Return a query of the distinct `account` and `column_names` of the child, as value0, value1 and so on."""
        values = ", ".join(
            f"{quote_identifier('child', name)}{cast} as value{index}" for index, name in enumerate(column_names)
        )
        condition = " and ".join(
            f"{quote_identifier('child', name)} = owners.key{index}" for index, name in enumerate(reference.columns)
        )
        columns = ", ".join(map(reference.child.qualify_column, dict.fromkeys([*column_names, *reference.columns])))
        return (
            f"select distinct owners.account, {values} from (select {columns} from {reference.child.sql_name}) child "
            f"join ({self._build_parent_owners_query(reference)}) owners on {condition}"
        )

    def _build_conflict_query(self, from_clause: str) -> str:
        return (
            f"with {self._accounts_cte} select count(*), min(array[one_side.account, other_side.account]) "
            f"from {from_clause} where one_side.account <> other_side.account"
        )


def _is_readable(relation: Relation, column_names: Sequence[str]) -> bool:
    return all(name in relation.columns and relation.columns[name].readable for name in column_names)


def _build_alias_list(prefix: str, column_names: Sequence[str]) -> str:
    return ", ".join(f"{prefix}{index}" for index in range(len(column_names)))


def _report_scope_conflict(table: ExportedTable, reference: TableReference, findings: Findings, row: Row) -> None:
    conflict_count, accounts = row
    if conflict_count:
        findings.add_error(
            table.key,
            f"account {accounts[0]} would get a row that belongs to account {accounts[1]} according to {reference}. "
            f"Scope the table by {', '.join(reference.columns)}, correct the rows, or set shared = true if that is "
            "intended.",
        )


def _report_join_conflict(key: str, join: KeyJoin, reference: TableReference, findings: Findings, row: Row) -> None:
    conflict_count, accounts = row
    if conflict_count:
        child, parent = format_columns(join.child, join.columns), format_columns(join.parent, join.parent_columns)
        findings.add_error(
            key,
            f"the join of {child} with {parent} combines rows of two accounts, such as {accounts[0]} and "
            f"{accounts[1]}, in {format_count(conflict_count, 'case')}. Correct the join, or also compare "
            f"{format_columns(join.joined, reference.columns)}. If an account may read the other's row, add "
            f'"{child} -> {parent}" to assertions.foreign_keys.',
        )
