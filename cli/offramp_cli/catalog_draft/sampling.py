"""Test the draft's inferences against a sample of each table's rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.catalog.schema import Column, Relation
from offramp.errors import OfframpError
from offramp.postgres.session import Row, Session
from offramp_cli.catalog_draft.references import RowFilter, TableReference
from offramp_cli.catalog_draft.scopes import AccountModel, ScopeBranch, TableScope
from offramp_cli.catalog_draft.secret_detection import (
    IDENTIFIER_VALUE_PATTERN,
    LONG_RANDOM_VALUE_PATTERN,
    PUBLIC_ID_VALUE_PATTERN,
    RANDOM_VALUE_PATTERN,
    SECRET_VALUE_PATTERN,
    ValueCounts,
)

SAMPLE_BYTES = 4 * 2**20  # a smaller table is read in full
VIEW_SAMPLE_ROW_COUNT = 10_000
SAMPLE_CHARACTER_COUNT = 2_000
SAMPLE_TIMEOUT_SECONDS = 30
MAX_TYPE_NAME_COUNT = 500


@dataclass(frozen=True)
class OwnerCounts:
    """Numbers of sampled rows, for a union of branches. All are 0 if the table is empty or cannot be read."""

    row_count: int = 0
    owned_count: int = 0  # at least one account gets the row
    shared_count: int = 0  # several accounts get the row
    agreed_count: int = 0  # several branches give the row to one account

    @property
    def unowned_count(self) -> int:
        return self.row_count - self.owned_count

    @property
    def covers_all_rows(self) -> bool:
        return 0 < self.owned_count == self.row_count


class RowSampler:
    """Only `query_type_names` returns values of rows. The other queries return counts."""

    def __init__(self, session: Session, accounts: AccountModel) -> None:
        self._session = session
        self._accounts = accounts
        self._sample_sql_by_table: dict[str, str] = {}

    def has_mostly_orphans(self, reference: TableReference) -> bool:
        """Return whether most sampled values of `reference` have no parent row.

        A schema without foreign keys has some orphans. A majority means that the inferred parent is wrong.
        """
        [column], [parent_column] = reference.columns, reference.parent_columns
        value_sql = quote_identifier("t", column)
        join_condition = f"{quote_identifier('p', parent_column)} = {value_sql}"
        parent_exists = f"exists (select from {reference.parent.sql_name} p where {join_condition})"
        sample = self._build_sample_sql(reference.child, [quote_identifier(column)])
        return self._query_rows(
            f"select count(*) filter (where not {parent_exists}) * 2 > count(*) "
            f"from {sample} t where {value_sql} is not null"
        ) == [(True,)]

    def count_matching_rows(
        self, relation: Relation, null_columns: Iterable[str], filled_columns: Iterable[str]
    ) -> int:
        """Return the number of sampled rows with a null in all `null_columns` and a value in all `filled_columns`."""
        conditions = [f"{quote_identifier(name)} is null" for name in null_columns]
        conditions += [f"{quote_identifier(name)} is not null" for name in filled_columns]
        sample = self._build_sample_sql(relation, [" and ".join(conditions)])
        rows = self._query_rows(f"select count(*) from {sample} t(is_match) where is_match")
        return int(rows[0][0]) if rows else 0

    def query_type_names(self, relation: Relation, type_column: str) -> dict[str, str]:
        """Return the type name for each value of `type_column`. Reads all rows: a sample would miss a rare type."""
        column_sql = quote_identifier(type_column)
        query = (
            f"select distinct {column_sql}::text as value from {relation.sql_name} where {column_sql} is not null "
            f"limit {MAX_TYPE_NAME_COUNT}"
        )
        if any(key.columns == (type_column,) and key.parent == "django_content_type" for key in relation.foreign_keys):
            return dict(
                self._query_rows(
                    f"select value, app_label || '.' || model from ({query}) v "
                    "join django_content_type on id::text = value order by 2"
                )
            )
        type_names = {*(value for (value,) in self._query_rows(query)), *relation.columns[type_column].enum_values}
        return {name: name for name in sorted(type_names)}

    def count_owners(
        self, relation: Relation, branches: Sequence[ScopeBranch], scopes: Mapping[str, TableScope]
    ) -> OwnerCounts:
        """Count how the union of `branches` assigns the sampled rows. `scopes` has the scopes of their sources."""
        select_list = ['row_number() over () as "offramp row"']
        select_list += map(quote_identifier, dict.fromkeys(name for branch in branches for name in branch.columns))
        select_list += (
            f'{_build_filter_sql(branch.row_filter)} as "offramp filter {index}"'
            for index, branch in enumerate(branches)
        )
        owner_queries = (
            f'select t."offramp row" as row_index, {index} as branch_index, p.account from "offramp sample" t '
            f'{self._build_join_sql(branch, scopes)} where t."offramp filter {index}"'
            for index, branch in enumerate(branches)
        )
        rows = self._query_rows(
            f'with "offramp sample" as materialized {self._build_sample_sql(relation, select_list)} '
            'select (select count(*) from "offramp sample"), count(*), count(*) filter (where is_shared), '
            "count(*) filter (where is_repeated and not is_shared) "
            "from (select min(account) <> max(account) as is_shared, "
            "min(branch_index) < max(branch_index) as is_repeated "
            f"from ({' union all '.join(owner_queries)}) owners group by row_index) owned_rows"
        )
        return OwnerCounts(*rows[0]) if rows else OwnerCounts()

    def count_value_shapes(self, relation: Relation, column: Column) -> ValueCounts:
        """Count the distinct sampled values of `column`, or its elements, that match each of the value patterns."""
        value_sql = (
            f"unnest({quote_identifier(column.name)})" if column.type.endswith("[]") else quote_identifier(column.name)
        )
        sample = self._build_sample_sql(relation, [f'left({value_sql}::text, {SAMPLE_CHARACTER_COUNT}) collate "C"'])
        is_random = (
            f"value ~ {quote_literal(RANDOM_VALUE_PATTERN)} and value ~ '[0-9]' and value ~ '[A-Za-z]' "
            f"and value !~ {quote_literal(PUBLIC_ID_VALUE_PATTERN)}"
        )
        rows = self._query_rows(
            f"select count(*), count(*) filter (where value ~ {quote_literal(SECRET_VALUE_PATTERN)}), "
            "count(*) filter (where is_random), "
            f"count(*) filter (where is_random and value ~ {quote_literal(LONG_RANDOM_VALUE_PATTERN)}), "
            f"count(*) filter (where value ~ {quote_literal(IDENTIFIER_VALUE_PATTERN)}) "
            f"from (select value, {is_random} as is_random from {sample} t(value) "
            "where value <> '' group by value) shapes"
        )
        return ValueCounts(*rows[0]) if rows else ValueCounts()

    def _build_join_sql(self, branch: ScopeBranch, scopes: Mapping[str, TableScope]) -> str:
        """Return a join of the alias `t` with `p`, which has the `account` of each matching row of the source."""
        key_aliases = [f"key_{index}" for index in range(len(branch.columns))]
        join_condition = " and ".join(
            f"p.{alias} = {quote_identifier('t', name)}"
            for alias, name in zip(key_aliases, branch.columns, strict=True)
        )
        query = self._build_owners_query(branch.source, branch.source_columns, branch.source_filter, scopes)
        if branch.is_reversed:
            query = f"select distinct * from ({query}) owners"
        return f"join ({query}) p({', '.join(key_aliases)}, account) on {join_condition}"

    def _build_owners_query(
        self, relation: Relation, columns: Sequence[str], row_filter: RowFilter, scopes: Mapping[str, TableScope]
    ) -> str:
        """Return a query for `columns` and the account of each row of `relation` that passes `row_filter`."""
        select_list = ", ".join(quote_identifier("t", name) for name in columns)
        table_sql, filter_sql = f"{relation.sql_name} t", _build_filter_sql(row_filter, "t")
        if kind := self._accounts.find_kind(relation):
            account_sql = f"{quote_literal(kind.query_column)} || {quote_identifier('t', kind.key)}::text"
            return f"select {select_list}, {account_sql} from {table_sql} where {filter_sql}"
        queries = [
            f"select {select_list}, p.account from {table_sql} {self._build_join_sql(branch, scopes)} "
            f"where {filter_sql} and {_build_filter_sql(branch.row_filter, 't')}"
            for branch in scopes[relation.name].branches
        ]
        # Without branches, the user wrote the table's scope. Its rows count as owned, all by the same account.
        return " union all ".join(queries) or f"select {select_list}, ''::text from {table_sql} where {filter_sql}"

    def _build_sample_sql(self, relation: Relation, select_list: Sequence[str]) -> str:
        """Return a subquery on all rows of `relation`, or on about `SAMPLE_BYTES` of pages from all over it."""
        if relation.name not in self._sample_sql_by_table:
            self._sample_sql_by_table[relation.name] = f"{relation.sql_name} {self._choose_sample_clause(relation)}"
        return f"(select {', '.join(select_list)} from {self._sample_sql_by_table[relation.name]})"

    def _choose_sample_clause(self, relation: Relation) -> str:
        if relation.kind in ("view", "foreign"):
            return f"limit {VIEW_SAMPLE_ROW_COUNT}"
        oids = [f"{quote_literal(relation.sql_name)}::regclass", *(str(child.oid) for child in relation.descendants)]
        rows = self._query_rows(
            f"select sum(pg_relation_size(oid))::bigint from unnest(array[{', '.join(oids)}]::oid[]) oid"
        )
        byte_count = rows[0][0] if rows else 0
        if byte_count <= SAMPLE_BYTES:
            return ""
        return f"tablesample system ({100 * SAMPLE_BYTES / byte_count}) repeatable (0)"

    def _query_rows(self, sql: str) -> list[Row]:
        """Return the rows of `sql`, or none if the database rejects the query or it times out.

        A table that the role cannot read gives no evidence; `catalog check` reports the missing privilege.
        """
        try:
            return self._session.query_rows(sql, "Sampling rows")
        except OfframpError as error:
            if error.is_retryable:
                raise
            return []


def _build_filter_sql(row_filter: RowFilter, *alias: str) -> str:
    conditions = (
        f"{quote_identifier(*alias, name)} {'is null' if value is None else f'= {quote_literal(value)}'}"
        for name, value in row_filter
    )
    return f"({' and '.join(conditions) or 'true'})"
