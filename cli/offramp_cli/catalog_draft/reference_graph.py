"""The references between all tables, validated against sampled rows, and what each says about ownership."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from offramp.catalog.schema import Relation, Schema
from offramp_cli.catalog_draft.naming import build_word_set, split_words
from offramp_cli.catalog_draft.references import (
    INTEGER_TYPES,
    ReferenceFinder,
    TableReference,
    find_polymorphic_id_columns,
    get_id_stem,
)
from offramp_cli.catalog_draft.sampling import RowSampler
from offramp_cli.catalog_draft.scopes import AccountModel
from offramp_cli.catalog_draft.table_roles import (
    is_log_table,
    is_membership_table,
    is_named_like_memberships,
    is_reference_data,
    is_role_table,
    is_user_table,
)

_CREATOR_WORDS = build_word_set("creator created author")


class ReferenceGraph:
    """A column in `account_columns` references `account_relation`, the table of the first kind of account."""

    def __init__(
        self, schema: Schema, accounts: AccountModel, account_columns: Collection[str], sampler: RowSampler
    ) -> None:
        self.accounts = accounts
        self.account_relation = accounts.kinds[0].relation
        self._finder = ReferenceFinder(schema, self.account_relation, accounts.kinds[0].key, account_columns)
        self._sampler = sampler
        self.tables = {
            name: relation
            for name, relation in schema.relations.items()
            if relation.stores_rows or accounts.find_kind(relation)
        }
        self.type_names: dict[tuple[str, str], dict[str, str]] = {}  # by table and polymorphic id, then by value
        self.outgoing = {name: list(self._iter_references(relation)) for name, relation in self.tables.items()}
        self._incoming: dict[str, list[TableReference]] = defaultdict(list)
        for references in self.outgoing.values():
            for reference in references:
                self._incoming[reference.parent.name].append(reference)
        other_tables = [relation for relation in self.tables.values() if relation is not self.account_relation]
        self._membership_table_names = {
            relation.name for relation in other_tables if is_membership_table(relation, self.outgoing[relation.name])
        }
        self._user_table_names = {
            relation.name for relation in other_tables if is_user_table(relation)
        } - self._membership_table_names

    def is_user_table(self, relation: Relation) -> bool:
        return relation.name in self._user_table_names

    def is_second_kind(self, relation: Relation) -> bool:
        return relation is not self.account_relation and self.accounts.find_kind(relation) is not None

    def is_personal(self, relation: Relation) -> bool:
        """Return whether a reference to `relation` may name a person who acted, rather than the row's owner."""
        is_membership = relation.name in self._membership_table_names
        return is_membership or self.is_user_table(relation) or self.is_second_kind(relation)

    def is_account_column(self, reference: TableReference) -> bool:
        return reference.parent is self.account_relation and reference.is_named_after_parent

    def has_account_column(self, relation: Relation) -> bool:
        return any(map(self.is_account_column, self.list_owner_references(relation)))

    def list_owner_references(self, relation: Relation) -> list[TableReference]:
        """Return the references that may lead to the owner of `relation` without passing a person."""
        return [
            reference
            for reference in self.outgoing[relation.name]
            if not (reference.ambiguity or self.is_personal(reference.parent))
            and (reference.is_required or reference.is_named_after_parent or reference.row_filter)
        ]

    def list_user_references(self, relation: Relation) -> list[TableReference]:
        """Return the references from `relation` to the user who may own a row, or else to the one who created it."""
        references = [
            reference
            for reference in self.outgoing[relation.name]
            if (self.is_user_table(reference.parent) or self.is_second_kind(reference.parent))
            and not reference.ambiguity
        ]
        owners = [reference for reference in references if reference.is_named_after_parent or reference.row_filter]
        return owners or [
            reference for reference in references if _CREATOR_WORDS.intersection(split_words(reference.columns[0]))
        ]

    def list_referrers(self, relation: Relation) -> list[TableReference]:
        """Return the references to `relation` that may come from the owner of its rows."""
        return [
            reference
            for reference in self._incoming[relation.name]
            if not reference.ambiguity and not (reference.row_filter and is_log_table(reference.child))
        ]

    def list_memberships(self, relation: Relation) -> list[TableReference]:
        """Return the references that make a user a member, if `relation` is a user table.

        Memberships of the account itself take precedence over those of its projects or teams.
        """
        if not self.is_user_table(relation):
            return []
        references = [reference for reference in self.list_referrers(relation) if reference.is_named_after_parent]
        memberships = [reference for reference in references if reference.child.name in self._membership_table_names]
        direct_references = [reference for reference in references if self.has_account_column(reference.child)]
        direct_memberships = [reference for reference in memberships if reference in direct_references]
        if direct_memberships or self.has_account_column(relation):
            return direct_memberships
        return (
            [reference for reference in direct_references if is_role_table(reference.child)]
            or [reference for reference in memberships if is_named_like_memberships(reference.child)]
            or memberships
        )

    def find_unmatched_id_columns(self, relation: Relation) -> list[str]:
        """Return the id columns of `relation` that reference no known table."""
        matched_columns = {name for reference in self.outgoing[relation.name] for name in reference.columns}
        matched_columns.update(find_polymorphic_id_columns(relation), relation.primary_key)
        return [
            name
            for name, column in relation.columns.items()
            if get_id_stem(name) and name not in matched_columns and not column.type.endswith("[]")
        ]

    def has_path_to_owner(self, relation: Relation) -> bool:
        """Return whether references lead from `relation` to an account, a person or a polymorphic id."""
        visited_names, pending_tables = {relation.name}, [relation]
        while pending_tables:
            table = pending_tables.pop()
            if self.accounts.find_kind(table) or self.is_personal(table) or find_polymorphic_id_columns(table):
                return True
            parents = {reference.parent.name: reference.parent for reference in self.outgoing.get(table.name, ())}
            pending_tables += (parent for name, parent in parents.items() if name not in visited_names)
            visited_names.update(parents)
        return False

    def is_global_candidate(self, relation: Relation, *, is_referenced: bool) -> bool:
        """Return whether `relation` is named like reference data, and none of its columns can lead to an owner."""
        # A text id, such as stripe_price_id, refers to another system.
        id_types = {relation.columns[name].type for name in self.find_unmatched_id_columns(relation)}
        return (
            is_reference_data(relation, is_referenced=is_referenced)
            and id_types.isdisjoint((*INTEGER_TYPES, "uuid"))
            and not self.has_path_to_owner(relation)
        )

    def _iter_references(self, relation: Relation) -> Iterator[TableReference]:
        for reference in self._finder.find_references(relation):
            if not (reference.is_foreign_key or reference.ambiguity) and self._sampler.has_mostly_orphans(reference):
                ambiguity = f"most values of {reference.columns[0]} are not in {reference.parent.name}"
                yield replace(reference, ambiguity=ambiguity)
            else:
                yield reference
        for id_column, type_column in find_polymorphic_id_columns(relation).items():
            type_names = self._sampler.query_type_names(relation, type_column)
            self.type_names[relation.name, id_column] = type_names
            yield from self._finder.find_polymorphic_references(relation, id_column, type_column, type_names)
