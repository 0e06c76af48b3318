"""A table's scope, and its translation into the catalog's `where`, `via` and `apps` settings."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from sqlglot.dialects.postgres import Postgres

from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.catalog.schema import Relation
from offramp_cli.catalog_draft.proposals import PLACEHOLDER
from offramp_cli.catalog_draft.references import RowFilter, TableReference

Settings = dict[str, str | bool | list[str]]  # keys and values of a section


@dataclass(frozen=True)
class AccountKind:
    """A table with one row for each account of one kind."""

    relation: Relation
    key: str
    query_column: str = ""  # with two kinds, the column of `account.query` that holds `key`


@dataclass(frozen=True)
class AccountModel:
    """The account table, or two of them. A row belongs to the second kind only if nothing connects it to the first."""

    kinds: tuple[AccountKind, ...]
    query_name: str | None = None  # with two kinds, the name of the rows of `account.query`

    def find_kind(self, relation: Relation) -> AccountKind | None:
        return next((kind for kind in self.kinds if kind.relation is relation), None)


@dataclass(frozen=True)
class ScopeBranch:
    """One entry of `via`: it selects the rows that `reference` connects to the exported rows of `source`."""

    reference: TableReference
    is_reversed: bool = False

    @property
    def source(self) -> Relation:
        return self.reference.child if self.is_reversed else self.reference.parent

    @property
    def columns(self) -> tuple[str, ...]:
        return self.reference.parent_columns if self.is_reversed else self.reference.columns

    @property
    def source_columns(self) -> tuple[str, ...]:
        return self.reference.columns if self.is_reversed else self.reference.parent_columns

    @property
    def row_filter(self) -> RowFilter:
        return () if self.is_reversed else self.reference.row_filter

    @property
    def source_filter(self) -> RowFilter:
        return self.reference.row_filter if self.is_reversed else ()


@dataclass(frozen=True)
class TableScope:
    """The union of `branches`. With a `review_reason`, it is only a proposal."""

    branches: tuple[ScopeBranch, ...] = ()
    review_reason: str | None = None
    is_shared: bool = False
    is_global: bool = False
    unowned_reason: str | None = None

    def add_review_reason(self, reason: str) -> "TableScope":
        """Return a copy whose `review_reason` ends with `reason`."""
        return replace(self, review_reason=f"{self.review_reason} {reason}" if self.review_reason else reason)


class ScopeFormatter:
    def __init__(self, accounts: AccountModel, reserved_words: Collection[str]) -> None:
        self._accounts = accounts
        self._reserved_words = {*reserved_words, *(word.lower() for word in Postgres.Tokenizer.KEYWORDS)}

    def format_settings(self, relation: Relation, scope: TableScope) -> Settings:
        """Return the keys of the section of `relation` that define `scope`."""
        kind, query_name = self._accounts.find_kind(relation), self._accounts.query_name
        vias = [self._format_via(branch) for branch in scope.branches]
        if kind and query_name:
            vias.insert(0, f"{kind.key} -> {query_name}({kind.query_column})")
        settings: Settings
        if scope.is_global:
            settings = {"global": True}
        elif kind and not query_name:
            settings = {"where": f"{self.format_column('', kind.key)} = :account"}
        elif len(scope.branches) == 1 and self._is_account_id_branch(scope.branches[0]):
            settings = {"where": self._format_branch_condition(scope.branches[0], "", {})}
        elif vias:
            settings = {"via": vias if len(vias) > 1 else vias[0]}
        else:
            settings = {"where": f"{PLACEHOLDER} = :account"}
        if scope.is_shared:
            settings["shared"] = True
        if scope.unowned_reason:
            settings["unowned"] = scope.unowned_reason
        return settings

    def format_values_query(
        self,
        relation: Relation,
        columns: Sequence[str],
        scopes: Mapping[str, TableScope],
        outer_alias: str = "",
        row_filter: RowFilter = (),
    ) -> str:
        """Return a query for `columns` of the account's rows of `relation` that pass `row_filter`."""
        alias = f"t{int(outer_alias[1:] or 1) + 1}" if outer_alias else "t"
        if kind := self._accounts.find_kind(relation):
            conditions = [f"{self.format_account_id(kind, alias)} = :account"]
        else:
            branches = scopes[relation.name].branches
            conditions = [self._format_branch_condition(branch, alias, scopes) for branch in branches]
        select_list = ", ".join(self.format_column(alias, column) for column in columns)
        condition = " or ".join(conditions) or f"{alias}.{PLACEHOLDER} = :account"
        if row_filter:
            condition = " and ".join([f"({condition})", *self._format_filter(alias, row_filter)])
        return f"select {select_list} from {self.format_table(relation)} {alias} where {condition}"

    def format_account_id(self, kind: AccountKind, alias: str) -> str:
        """Return the id of the account in the row `alias`. With two kinds it has a prefix, as in `team-7`."""
        return self._format_account_id(kind, self.format_column(alias, kind.key))

    def _format_account_id(self, kind: AccountKind, key_sql: str) -> str:
        prefix = kind.query_column.removesuffix("_id")
        return f"{quote_literal(f'{prefix}-')} || {key_sql}" if self._accounts.query_name else key_sql

    def format_table(self, relation: Relation) -> str:
        name_parts = (relation.table,) if relation.name == relation.table else (relation.schema, relation.table)
        return ".".join(self.format_column("", part) for part in name_parts)

    def format_column(self, alias: str, name: str) -> str:
        """Return `name`, quoted only if necessary. An empty `alias` leaves it unqualified."""
        is_plain = re.fullmatch("[a-z_][a-z0-9_]*", name) and name not in self._reserved_words
        return (f"{alias}." if alias else "") + (name if is_plain else quote_identifier(name))

    def _format_via(self, branch: ScopeBranch) -> str:
        source_name, source_columns = branch.source.name, branch.source_columns
        kind = self._accounts.find_kind(branch.source)
        if kind and kind is not self._accounts.kinds[0] and source_columns == (kind.key,) and not branch.is_reversed:
            # The second kind's table may be shared, because the first kind's exports list their members.
            source_name, source_columns = self._accounts.query_name or "", (kind.query_column,)
        has_default_columns = not branch.is_reversed and source_columns == branch.source.primary_key
        text = f"{', '.join(branch.columns)} {'<-' if branch.is_reversed else '->'} {source_name}"
        if not has_default_columns or source_name != branch.source.name:
            text += f"({', '.join(source_columns)})"
        conditions = self._format_filter("", branch.reference.row_filter)
        return f"{text} when {' and '.join(conditions)}" if conditions else text

    def _format_branch_condition(self, branch: ScopeBranch, alias: str, scopes: Mapping[str, TableScope]) -> str:
        row_sql = ", ".join(self.format_column(alias, column) for column in branch.columns)
        kind = self._accounts.find_kind(branch.source)
        if kind and not branch.is_reversed and branch.source_columns == (kind.key,):
            condition = f"{self._format_account_id(kind, row_sql)} = :account"
        else:
            query = self.format_values_query(branch.source, branch.source_columns, scopes, alias, branch.source_filter)
            condition = f"({row_sql}) in ({query})" if len(branch.columns) > 1 else f"{row_sql} in ({query})"
        return " and ".join([condition, *self._format_filter(alias, branch.row_filter)])

    def _format_filter(self, alias: str, row_filter: RowFilter) -> list[str]:
        return [
            f"{self.format_column(alias, column)} {'is null' if value is None else f'= {quote_literal(value)}'}"
            for column, value in row_filter
        ]

    def _is_account_id_branch(self, branch: ScopeBranch) -> bool:
        kind = self._accounts.find_kind(branch.source)
        is_account_key = kind is not None and branch.source_columns == (kind.key,)
        return is_account_key and not (branch.is_reversed or self._accounts.query_name)
