"""Choose among a table's references to tables whose rows each belong to one account."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from offramp.catalog.schema import Relation
from offramp.common.formatting import format_count
from offramp_cli.catalog_draft.references import TableReference, find_polymorphic_id_columns
from offramp_cli.catalog_draft.sampling import OwnerCounts
from offramp_cli.catalog_draft.scope_set import ScopeSet
from offramp_cli.catalog_draft.scopes import ScopeBranch, TableScope
from offramp_cli.catalog_draft.table_roles import is_staff_table

# Two required references must lead to the same account in this many rows before either is used without review.
MIN_AGREED_ROW_COUNT = 100
_POLYMORPHIC_OWNER_REASON = "Also has a polymorphic id, which may be its owner."


def choose_forward_scope(scope_set: ScopeSet, relation: Relation) -> TableScope:
    """Return the scope of `relation`, which must have a candidate reference in `scope_set`."""
    graph = scope_set.graph
    scope = _ReferenceChooser(scope_set, relation, scope_set.list_candidates(relation)).choose_scope()
    if is_staff_table(relation):
        scope = scope.add_review_reason("Named like your own staff's records. Exclude it if customers must not see it.")
    references = [branch.reference for branch in scope.branches]
    if len(references) == 1 and references[0].is_named_after_role:
        scope = scope.add_review_reason(f"{references[0]} may name what a row is about, and not its owner.")
    if not any(reference.is_required for reference in references):
        for reference in filter(graph.is_account_column, graph.outgoing[relation.name]):
            if reference.ambiguity:
                scope = scope.add_review_reason(f"Its account column is not used: {reference.ambiguity}.")
    if graph.is_user_table(relation) and not graph.has_account_column(relation):
        return scope.add_review_reason("Holds people, who may belong to several accounts.")
    if not references or any(reference.is_required for reference in references):
        return scope
    for reference in graph.list_user_references(relation):
        other_columns = {branch.columns[0] for branch in scope.branches} - {reference.columns[0]}
        if graph.is_second_kind(reference.parent) and not any(
            relation.columns[name].not_null for name in other_columns
        ):
            branch = ScopeBranch(_add_null_filter(reference, sorted(other_columns)))
            reason = f"Rows without another owner go to the account in {reference.parent.name}."
            return replace(scope, branches=(*scope.branches, branch)).add_review_reason(reason)
    return scope


@dataclass(frozen=True)
class _ReferenceChooser:
    scope_set: ScopeSet
    relation: Relation
    candidates: Sequence[TableReference]

    def choose_scope(self) -> TableScope:
        """Return the scope. It has no branches if the candidates contradict each other and none has precedence."""
        account_references = [
            reference
            for reference in self.candidates
            if reference.parent is self.scope_set.graph.account_relation and not reference.row_filter
        ]
        account_columns = [reference for reference in account_references if reference.is_named_after_parent]
        if len(account_columns) == 1:
            return self._choose_with_account_column(account_columns[0])
        if len(account_references) > 1:
            return TableScope(
                (), f"References several accounts: {_join_references(account_references)}. Decide whose rows they are."
            )
        if required_references := [reference for reference in self.candidates if reference.is_required]:
            return self._choose_required_reference(required_references)
        return self._choose_union()

    def _choose_with_account_column(self, column_reference: TableReference) -> TableScope:
        column = ", ".join(column_reference.columns)
        others = [reference for reference in self.candidates if reference is not column_reference]
        if not others or (column_reference.is_required and column_reference.is_foreign_key):
            return _build_scope([column_reference])
        counts = self._count_owners([column_reference])
        if column_reference.is_required or counts.covers_all_rows:
            if column_reference.is_foreign_key:
                return _build_scope([column_reference])
            # A row may occasionally reference another account's row, as a copy does its source.
            comparisons = (
                (other, self._count_owners([column_reference, other])) for other in others if other.is_required
            )
            conflicts = [
                _describe_conflict([column_reference, other], pair_counts)
                for other, pair_counts in comparisons
                if pair_counts.shared_count > pair_counts.agreed_count
            ]
            return _build_scope([column_reference], " ".join(conflicts) or None)
        total_references = [reference for reference in others if self.scope_set.is_total(reference)]
        if counts.row_count and total_references and not self._count_owners(self.candidates).shared_count:
            return self._choose_required_reference([reference for reference in others if reference.is_required])
        fallbacks = [
            _add_null_filter(reference, column_reference.columns[:1]) for reference in total_references[:1] or others
        ]
        if (fallback_counts := self._count_owners(fallbacks)).shared_count:
            return TableScope((), f"{column} can be null, and {_describe_conflict(others, fallback_counts)}")
        if counts.row_count and not fallback_counts.owned_count:
            return _build_scope([column_reference])
        return _build_scope(
            [column_reference, *fallbacks], f"{column} can be null. Such rows follow {_join_references(fallbacks)}."
        )

    def _choose_required_reference(self, required_references: Sequence[TableReference]) -> TableScope:
        best = min(
            required_references,
            key=lambda reference: (
                not self.scope_set.is_total(reference),
                not reference.is_named_after_parent,
                len(self._list_path_tables(reference)),
                not reference.is_foreign_key,
            ),
        )
        has_polymorphic_id = bool(find_polymorphic_id_columns(self.relation))
        if len(self.candidates) == 1 and not has_polymorphic_id:
            return _build_scope([best])
        # A reference that is named after an ancestor of the other parents has precedence, as an account column does.
        alternatives = [
            reference
            for reference in required_references
            if reference is not best
            and not (
                best.is_named_after_parent
                and reference.parent is not best.parent
                and best.parent.name in self._list_path_tables(reference)
            )
        ]
        required_counts = self._count_owners([best, *alternatives])
        if required_counts.shared_count:
            return TableScope(
                (), f"{_describe_conflict([best, *alternatives], required_counts)} Decide whose rows they are."
            )
        if (counts := self._count_owners(self.candidates)).shared_count:
            return _build_scope([best], _describe_conflict(self.candidates, counts))
        if not counts.row_count:
            is_certain = not (alternatives or has_polymorphic_id)
        elif self.scope_set.is_total(best) and not any(map(self.scope_set.is_total, alternatives)):
            is_certain = True
        else:
            is_certain = not alternatives or required_counts.agreed_count >= MIN_AGREED_ROW_COUNT
        if is_certain:
            return _build_scope([best])
        if not alternatives:
            return _build_scope([best], _POLYMORPHIC_OWNER_REASON)
        reason = f"Has several paths to an account: {_join_references(required_references)}."
        if required_counts.agreed_count:
            reason += f" They lead to the same account in {format_count(required_counts.agreed_count, 'sampled row')}."
        return _build_scope([best], reason)

    def _choose_union(self) -> TableScope:
        """Return the scope of a table whose candidates are all nullable or polymorphic."""
        if len(self.candidates) == 1 and not self.candidates[0].row_filter:
            return _build_scope(
                self.candidates, _POLYMORPHIC_OWNER_REASON if find_polymorphic_id_columns(self.relation) else None
            )
        if not (counts := self._count_owners(self.candidates)).shared_count:
            if any(reference.row_filter for reference in self.candidates):
                reason = "Has a polymorphic id. Confirm the table of each type, and add any type that no row has yet."
                if any(value and value.isdigit() for other in self.candidates for _, value in other.row_filter):
                    reason += " The types' ids can differ in another database, so confirm them in production."
                return _build_scope(self.candidates, reason)
            return _build_scope(self.candidates, f"Each row follows any of {_join_references(self.candidates)}.")
        groups = [
            [reference for reference in self.candidates if reference.columns == columns]
            for columns in dict.fromkeys(reference.columns for reference in self.candidates)
        ]
        complete_groups = [group for group in groups if self._count_owners(group).covers_all_rows]
        reason = _describe_conflict(self.candidates, counts)
        if len(complete_groups) == 1:
            return _build_scope(complete_groups[0], reason)
        return TableScope((), f"{reason} Decide whose rows they are.")

    def _list_path_tables(self, reference: TableReference) -> list[str]:
        return self.scope_set.sort_by_dependencies([reference.parent.name])

    def _count_owners(self, references: Sequence[TableReference]) -> OwnerCounts:
        return self.scope_set.count_owners(self.relation, [ScopeBranch(reference) for reference in references])


def _add_null_filter(reference: TableReference, column_names: Sequence[str]) -> TableReference:
    """Return a copy of `reference` that applies only to rows with a null in all `column_names`."""
    return replace(reference, row_filter=(*reference.row_filter, *((name, None) for name in column_names)))


def _build_scope(references: Sequence[TableReference], review_reason: str | None = None) -> TableScope:
    return TableScope(tuple(map(ScopeBranch, references)), review_reason)


def _describe_conflict(references: Sequence[TableReference], counts: OwnerCounts) -> str:
    column_names = dict.fromkeys(", ".join(reference.columns) for reference in references)
    return f"{' and '.join(column_names)} lead to different accounts in {counts.shared_count:,} of the rows sampled."


def _join_references(references: Sequence[TableReference]) -> str:
    return "; ".join(map(str, references))
