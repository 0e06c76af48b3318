"""The scopes that the draft has chosen so far, and what follows from them for other tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto

from offramp.catalog.schema import Relation
from offramp_cli.catalog_draft.reference_graph import ReferenceGraph
from offramp_cli.catalog_draft.references import TableReference
from offramp_cli.catalog_draft.sampling import OwnerCounts, RowSampler
from offramp_cli.catalog_draft.scopes import ScopeBranch, TableScope
from offramp_cli.catalog_draft.secret_detection import is_sign_in_table


class Classification(Enum):
    """What an existing catalog, or the table's name, has already decided about a table."""

    EXCLUSIVE = auto()  # each row goes to one account
    UNDER_REVIEW = auto()
    NOT_A_PARENT = auto()  # excluded, shared or global


class ScopeSet:
    def __init__(
        self, graph: ReferenceGraph, sampler: RowSampler, classifications: Mapping[str, Classification]
    ) -> None:
        self.graph = graph
        self.sampler = sampler
        self.classifications = classifications
        self.scopes = {
            kind.relation.name: TableScope(is_shared=bool(graph.list_memberships(kind.relation)))
            for kind in graph.accounts.kinds
        }

    def is_exclusive(self, relation: Relation) -> bool:
        """Return whether `relation` has a scope under which each row has one account."""
        scope, classification = self.scopes.get(relation.name), self.classifications.get(relation.name)
        if self.graph.accounts.find_kind(relation):
            return classification is not Classification.NOT_A_PARENT or self.graph.is_second_kind(relation)
        if scope is None:
            return False
        return classification is Classification.EXCLUSIVE or (bool(scope.branches) and not scope.is_shared)

    def has_scope(self, relation: Relation) -> bool:
        return self.is_exclusive(relation) or bool(self.scopes.get(relation.name, TableScope()).branches)

    def is_total(self, reference: TableReference, *, needs_foreign_keys: bool = False) -> bool:
        """Return whether the path that begins with `reference` is NOT NULL up to the account."""
        if not reference.is_required or (needs_foreign_keys and not reference.is_foreign_key):
            return False
        branches = self.scopes[reference.parent.name].branches
        return not branches or any(
            self.is_total(branch.reference, needs_foreign_keys=needs_foreign_keys)
            for branch in branches
            if not branch.is_reversed
        )

    def count_owners(self, relation: Relation, branches: Sequence[ScopeBranch]) -> OwnerCounts:
        return self.sampler.count_owners(relation, branches, self.scopes)

    def list_candidates(self, relation: Relation) -> list[TableReference]:
        """Return the references that `relation` can follow to an account. A user with memberships has none."""
        if self.graph.list_memberships(relation):
            return []
        references = self.graph.list_owner_references(relation)
        return [reference for reference in references if self.is_exclusive(reference.parent)]

    def list_reversed_branches(self, relation: Relation) -> list[ScopeBranch]:
        """Return a branch for each reference to `relation` from a table that has a scope."""
        references = self.graph.list_referrers(relation)
        if self.graph.is_personal(relation):
            account_owners = [
                reference
                for reference in references
                if reference.child is self.graph.account_relation and reference.is_named_after_parent
            ]
            references = [*self.graph.list_memberships(relation), *account_owners]
        elif is_sign_in_table(relation) and self.graph.list_user_references(relation):
            return []
        return [ScopeBranch(reference, is_reversed=True) for reference in references if self.has_scope(reference.child)]

    def sort_by_dependencies(self, table_names: Iterable[str]) -> list[str]:
        """Return `table_names` and the tables that their scopes read. Each table follows those that it reads."""
        sorted_names, visited_names = [], set()

        def add_table(name: str) -> None:
            if name not in visited_names:
                visited_names.add(name)
                for branch in self.scopes[name].branches:
                    add_table(branch.source.name)
                sorted_names.append(name)

        for table_name in table_names:
            add_table(table_name)
        return sorted_names

    def mark_for_review(self, relation: Relation, reason: str) -> None:
        self.scopes[relation.name] = self.scopes[relation.name].add_review_reason(reason)

    def apply_source_reviews(self, relation: Relation) -> None:
        """Mark `relation` for review if its scope reads a table that is under review or has lost its scope."""
        for branch in self.scopes[relation.name].branches:
            scope, source = self.scopes[relation.name], branch.source
            if not self.has_scope(source):
                other_branches = tuple(other for other in scope.branches if other is not branch)
                self.scopes[relation.name] = replace(scope, branches=other_branches, unowned_reason=None)
                self.mark_for_review(relation, f"Depends on {source.name}, which has no scope yet.")
            elif not scope.review_reason and self.is_under_review(source):
                self.mark_for_review(relation, f"Belongs to {source.name}, which is under review.")

    def is_under_review(self, relation: Relation) -> bool:
        if classification := self.classifications.get(relation.name):
            return classification is Classification.UNDER_REVIEW
        return bool(self.scopes[relation.name].review_reason)
