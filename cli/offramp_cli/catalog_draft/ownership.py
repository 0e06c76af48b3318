"""Choose each table's scope, outward from the account table, or give the reason why there is none to propose.

A table follows its own references if it can, and otherwise the references to it. A path through a person, or through
a doubtful reference, is the last resort and always needs review.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from offramp.catalog.schema import Relation
from offramp_cli.catalog_draft.forward_scope import choose_forward_scope
from offramp_cli.catalog_draft.references import (
    INTEGER_TYPES,
    TableReference,
    find_polymorphic_id_columns,
    is_unique_key,
)
from offramp_cli.catalog_draft.scope_set import Classification, ScopeSet
from offramp_cli.catalog_draft.scopes import ScopeBranch, TableScope
from offramp_cli.catalog_draft.secret_detection import is_sign_in_table

_GLOBAL_SCOPE = TableScope(
    review_reason="Looks like reference data, and nothing shows an owner. Every account would get every row, "
    "so confirm that none was made for one customer.",
    is_global=True,
)


def assign_scopes(scope_set: ScopeSet) -> None:
    """Add every table to `scope_set`, except those that are excluded, shared or global already."""
    _ScopeAssigner(scope_set).assign_scopes()


class _ScopeAssigner:
    def __init__(self, scope_set: ScopeSet) -> None:
        self._scope_set = scope_set
        self._graph = scope_set.graph
        self._pending = {
            name: relation
            for name, relation in self._graph.tables.items()
            if name not in scope_set.scopes and scope_set.classifications.get(name) is not Classification.NOT_A_PARENT
        }

    def assign_scopes(self) -> None:
        while self._assign_forward_scopes() or self._assign_reversed_scopes() or self._assign_last_resorts():
            pass
        for relation in list(self._pending.values()):
            is_global = self._graph.is_global_candidate(relation, is_referenced=False)
            self._set_scope(
                relation, _GLOBAL_SCOPE if is_global else TableScope((), next(self._iter_obstacles(relation)))
            )
        for kind in self._graph.accounts.kinds[1:]:
            if self._graph.is_user_table(kind.relation) and (
                branches := self._scope_set.list_reversed_branches(kind.relation)
            ):
                reason = "Holds people: each gets their own row, and an account gets the rows of its members."
                self._scope_set.scopes[kind.relation.name] = TableScope(tuple(branches), reason, is_shared=True)

    def _set_scope(self, relation: Relation, scope: TableScope) -> None:
        del self._pending[relation.name]
        self._scope_set.scopes[relation.name] = scope

    def _select_ready_tables(
        self, tables: Sequence[Relation], list_sources: Callable[[Relation], Iterable[Relation]]
    ) -> list[Relation]:
        """Return those of `tables` that have no source which is yet to get a scope from one of `tables`."""
        source_names = {
            name: {source.name for source in list_sources(relation)} for name, relation in self._pending.items()
        }
        awaited_names = {relation.name for relation in tables}
        while new_names := {name for name, names in source_names.items() if names & awaited_names} - awaited_names:
            awaited_names |= new_names
        return [relation for relation in tables if not source_names[relation.name] & awaited_names]

    def _assign_forward_scopes(self) -> bool:
        """Scope the next tables that reference a scoped table. Return whether there was one."""
        tables = [relation for relation in self._pending.values() if self._scope_set.list_candidates(relation)]
        ready_tables = self._select_ready_tables(
            tables, lambda relation: (reference.parent for reference in self._graph.list_owner_references(relation))
        )
        for relation in ready_tables or sorted(tables, key=self._get_cycle_sort_key)[:1]:
            self._set_scope(relation, choose_forward_scope(self._scope_set, relation))
        return bool(tables)

    def _get_cycle_sort_key(self, relation: Relation) -> tuple[bool, bool, bool]:
        """Return a sort key. The first table is the one whose choice depends least on the pending tables."""
        required_parents = [
            reference.parent for reference in self._graph.list_owner_references(relation) if reference.is_required
        ]
        has_pending_parent = any(parent.name in self._pending for parent in required_parents)
        return not self._graph.has_account_column(relation), has_pending_parent, not required_parents

    def _assign_reversed_scopes(self) -> bool:
        """Scope the next tables that scoped tables reference. Return whether there was one."""
        tables = [relation for relation in self._pending.values() if self._scope_set.list_reversed_branches(relation)]
        ready_tables = list(filter(self._graph.is_personal, tables)) or self._select_ready_tables(
            tables, lambda relation: (reference.child for reference in self._graph.list_referrers(relation))
        )
        for relation in ready_tables or tables[:1]:
            self._set_scope(relation, self._choose_reversed_scope(relation))
        return bool(tables)

    def _choose_reversed_scope(self, relation: Relation) -> TableScope:
        branches = tuple(self._scope_set.list_reversed_branches(relation))
        if self._graph.is_personal(relation):
            account_columns = filter(self._graph.is_account_column, self._graph.list_owner_references(relation))
            reason = "Holds people, who may belong to several accounts or to none."
            return TableScope((*map(ScopeBranch, account_columns), *branches), reason, is_shared=True)
        counts = self._scope_set.count_owners(relation, branches)
        non_unique_branches = [branch for branch in branches if not is_unique_key(branch.source, branch.source_columns)]
        shows_owner = (counts.owned_count and not counts.shared_count) or len(non_unique_branches) < len(branches)
        if not shows_owner and self._graph.is_global_candidate(relation, is_referenced=True):
            return _GLOBAL_SCOPE
        reason = "No column leads to an account, so each account gets the rows that its own rows reference."
        if counts.shared_count:
            reason += f" Several accounts reference {counts.shared_count:,} of the rows sampled."
        # Accounts may come to share a row, if the table is above them, as their organization is, or if it is empty.
        # Its children must not follow it then.
        is_shareable = any(
            not counts.owned_count or self._graph.accounts.find_kind(branch.source) for branch in non_unique_branches
        )
        has_children = any(reference.child.name in self._pending for reference in self._graph.list_referrers(relation))
        has_shared_source = any(self._scope_set.scopes[branch.source.name].is_shared for branch in branches)
        is_shared = bool(counts.shared_count) or has_shared_source or (is_shareable and has_children)
        return TableScope(branches, reason, is_shared=is_shared)

    def _assign_last_resorts(self) -> bool:
        """Propose a path through a person or a doubtful reference, or keep the user's scope. Return whether any was."""
        pending_count = len(self._pending)
        for name, relation in list(self._pending.items()):
            if not self._graph.is_user_table(relation) and (scope := next(self._iter_last_resorts(relation), None)):
                self._set_scope(relation, scope)
            elif self._scope_set.classifications.get(name) is Classification.EXCLUSIVE:
                self._set_scope(relation, TableScope())
        return len(self._pending) < pending_count

    def _iter_last_resorts(self, relation: Relation) -> Iterator[TableScope]:
        references = [
            reference
            for reference in self._graph.outgoing[relation.name]
            if self._scope_set.is_exclusive(reference.parent)
        ]
        personal_references = [reference for reference in references if self._graph.is_personal(reference.parent)]
        for reference in references:
            # Any small integer exists in most tables, so only other ids can confirm an inferred reference.
            has_integer_ids = relation.columns[reference.columns[0]].type in INTEGER_TYPES
            if reference in personal_references or (has_integer_ids and not reference.is_foreign_key):
                continue
            counts = self._scope_set.count_owners(relation, [ScopeBranch(reference)])
            # A text column cannot be joined with an integer key, but it can be compared with :account.
            is_untestable_account_column = self._graph.is_account_column(reference) and not counts.row_count
            if (len(references) == 1 and counts.covers_all_rows) or is_untestable_account_column:
                yield TableScope((ScopeBranch(reference),), _describe_doubt(reference))
        for reference in [] if is_sign_in_table(relation) else personal_references:
            is_to_owner = reference.is_named_after_parent or reference.row_filter or len(references) == 1
            if is_to_owner and not reference.ambiguity:
                reason = f"References an account only through {reference}. Its rows may be private to that person."
                yield TableScope((ScopeBranch(reference),), reason)

    def _iter_obstacles(self, relation: Relation) -> Iterator[str]:
        """Yield the reasons why `relation` has no scope, most useful first."""
        references = self._graph.outgoing[relation.name]
        if self._graph.is_user_table(relation):
            yield "Holds people, and no membership connects them to an account."
        for id_column, type_column in find_polymorphic_id_columns(relation).items():
            yield (
                f"{id_column} is polymorphic, and no value of {type_column} names a table with a scope. "
                f"Write one via for each type: \"{id_column} -> TABLE when {type_column} = 'TYPE'\". "
                "If it always references one table, say so in assertions.foreign_keys."
            )
        for reference in references:
            if self._scope_set.is_exclusive(reference.parent) and not self._graph.is_personal(reference.parent):
                yield _describe_doubt(reference)
        for reference in references:
            if self._graph.is_personal(reference.parent):
                if is_sign_in_table(relation):
                    yield "Looks like a user's sign-in data. If so, exclude it."
                yield f"References an account only through {reference}, and a user may belong to several accounts."
        for reference in references:
            yield f"References {reference.parent.name}, which is excluded, shared or without a scope."
        for name in self._graph.find_unmatched_id_columns(relation):
            yield f"No table matches {name}. If it leads to an account, write the scope; otherwise exclude the table."
        for reference in self._graph.list_referrers(relation):
            yield f"Is referenced by {reference.child.name}, which is excluded, shared or without a scope."
        yield "Nothing connects it to an account. Exclude it, unless you can write a scope."


def _describe_doubt(reference: TableReference) -> str:
    return f"Uncertain owner: {reference.ambiguity or f'{reference} is nullable and not named after its table'}."
