"""Test the chosen scopes for rows that no account gets, and for owners that the draft could not scope."""

import re
from dataclasses import replace

from offramp.catalog.schema import Relation
from offramp_cli.catalog_draft.naming import get_base_name, split_words
from offramp_cli.catalog_draft.references import is_unique_key
from offramp_cli.catalog_draft.sampling import OwnerCounts
from offramp_cli.catalog_draft.scope_set import ScopeSet
from offramp_cli.catalog_draft.scopes import ScopeBranch, TableScope

_CLASS_NAME_PATTERN = re.compile(r"[A-Za-z][\w:.\\]{0,80}")


class CoverageValidator:
    def __init__(self, scope_set: ScopeSet) -> None:
        self.second_kind_candidates: list[str] = []  # user tables that own rows which no account gets
        self._scope_set = scope_set
        self._scopes = scope_set.scopes
        self._graph = scope_set.graph

    def validate_scopes(self) -> None:
        """Extend or remove the scopes of new tables where the sampled rows require it, and mark them for review."""
        for name, scope in self._scopes.items():
            relation = self._graph.tables[name]
            if (
                not scope.branches
                or name in self._scope_set.classifications
                or self._graph.accounts.find_kind(relation)
            ):
                continue
            references = (branch.reference for branch in scope.branches if not branch.is_reversed)
            if not any(self._scope_set.is_total(reference, needs_foreign_keys=True) for reference in references):
                counts = self._extend_scope(relation)
                self._report_unowned_rows(relation, counts)
                self._report_rows_of_users(relation, counts)
            if not self._graph.has_account_column(relation):
                self._report_unscoped_owner(relation)

    def _extend_scope(self, relation: Relation) -> OwnerCounts:
        """Add each branch that gives an owner to sampled rows without one. Return the counts of the new scope."""
        scope = self._scopes[relation.name]
        counts = self._scope_set.count_owners(relation, scope.branches)
        is_optional = not any(branch.reference.is_required for branch in scope.branches)
        for branch in [] if counts.covers_all_rows or scope.is_shared else self._list_extra_branches(relation):
            new_counts = self._scope_set.count_owners(relation, (*scope.branches, branch))
            if counts.row_count:
                is_useful = new_counts.owned_count > counts.owned_count and not new_counts.shared_count
            else:
                is_one_to_one = branch.is_reversed and is_unique_key(branch.source, branch.source_columns)
                is_useful = is_one_to_one and is_optional and not self._graph.has_account_column(relation)
            if is_useful:
                reason = f"Some rows may reach an account only through {branch.source.name}."
                scope, counts = replace(scope, branches=(*scope.branches, branch)).add_review_reason(reason), new_counts
        self._scopes[relation.name] = scope
        return counts

    def _list_extra_branches(self, relation: Relation) -> list[ScopeBranch]:
        """Return the branches that `relation` could have in addition, without forming a cycle."""
        forward_branches = map(ScopeBranch, self._scope_set.list_candidates(relation))
        return [
            branch
            for branch in (*forward_branches, *self._scope_set.list_reversed_branches(relation))
            if branch not in self._scopes[relation.name].branches
            and self._scope_set.is_exclusive(branch.source)
            and not self._scopes[branch.source.name].is_shared
            and relation.name not in self._scope_set.sort_by_dependencies([branch.source.name])
        ]

    def _report_unowned_rows(self, relation: Relation, counts: OwnerCounts) -> None:
        scope = self._scopes[relation.name]
        if not counts.unowned_count:
            return
        if not counts.owned_count:
            paths = "; ".join(str(branch.reference) for branch in scope.branches)
            self._scopes[relation.name] = TableScope(
                (), f"None of the rows sampled reaches an account through {paths}."
            )
            return
        reason = f"No account gets {counts.unowned_count:,} of the {counts.row_count:,} rows sampled."
        if any(branch.is_reversed for branch in scope.branches) and not self._graph.is_personal(relation):
            referrers = (reference.child for reference in self._graph.list_referrers(relation))
            if names := sorted({referrer.name for referrer in referrers if not self._scope_set.has_scope(referrer)}):
                reason += f" They may belong to rows of {', '.join(names)}, which the draft could not scope."
        unowned_reason = self._describe_unowned_rows(relation, scope)
        self._scopes[relation.name] = replace(scope, unowned_reason=unowned_reason).add_review_reason(reason)

    def _describe_unowned_rows(self, relation: Relation, scope: TableScope) -> str:
        column_names = dict.fromkeys(", ".join(branch.columns) for branch in scope.branches if not branch.is_reversed)
        if not column_names:
            return "Rows that no row of an account references."
        reason = f"Rows whose {' or '.join(column_names)} leads to no account."
        used_values = {value for branch in scope.branches for _, value in branch.row_filter}
        other_types = [
            type_name
            for column in column_names
            for value, type_name in self._graph.type_names.get((relation.name, column), {}).items()
            if value not in used_values and _CLASS_NAME_PATTERN.fullmatch(type_name)
        ]
        return f"{reason} Types without a via: {', '.join(other_types)}." if other_types else reason

    def _report_rows_of_users(self, relation: Relation, counts: OwnerCounts) -> None:
        """Mark `relation` for review if a row can have a user in place of its nullable account column."""
        references = [branch.reference for branch in self._scopes[relation.name].branches if not branch.is_reversed]
        account_column = next(filter(self._graph.is_account_column, references), None)
        if not account_column or account_column.is_required or counts.covers_all_rows:
            return
        if len(self._graph.accounts.kinds) > 1 or self._graph.is_personal(relation):
            return
        null_columns = [reference.columns[0] for reference in references]
        for reference in self._graph.list_user_references(relation):
            state = f"{reference.columns[0]} but no {account_column.columns[0]}"
            if not counts.row_count and reference.is_named_after_parent:
                finding = f"A row can have {state}."
            elif row_count := self._scope_set.sampler.count_matching_rows(relation, null_columns, reference.columns):
                finding = f"{row_count:,} of them {'has' if row_count == 1 else 'have'} {state}."
                self.second_kind_candidates.append(reference.parent.name)
            else:
                continue
            options = f"--account-table {self._graph.account_relation.name} --account-table {reference.parent.name}"
            self._scope_set.mark_for_review(
                relation, f"{finding} If a user can be a customer alone, draft a new file with {options}."
            )
            return

    def _report_unscoped_owner(self, relation: Relation) -> None:
        """Mark `relation` for review if its real owner may be a table of no account, such as a user's drafts."""
        for reference in self._graph.list_owner_references(relation):
            parent = reference.parent
            if not reference.is_required or parent.name not in self._graph.tables or not self._has_other_owner(parent):
                continue
            table_name, parent_name = ("".join(split_words(get_base_name(table))) for table in (relation, parent))
            if table_name.startswith(parent_name):
                self._scopes[relation.name] = TableScope((), f"Belongs to {parent.name}, which leads to no account.")
            else:
                self._scope_set.mark_for_review(
                    relation, f"May instead belong to {parent.name}, which leads to no account."
                )

    def _has_other_owner(self, relation: Relation) -> bool:
        """Return whether the rows of `relation` have owners, but its own references give them no account."""
        if not self._scope_set.has_scope(relation):
            return self._graph.has_path_to_owner(relation)
        branches = self._scopes[relation.name].branches
        user_references = self._graph.list_user_references(relation)
        return (
            bool(branches)
            and all(branch.is_reversed for branch in branches)
            and any(reference.is_required and reference.is_named_after_parent for reference in user_references)
        )
