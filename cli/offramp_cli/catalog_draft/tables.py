"""Draft one table: its scope, the evidence for that scope, and which columns are safe or need review."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from offramp.catalog.schema import Relation
from offramp_cli.catalog_draft.attachments import REVIEW_REASON, AttachmentProposal, build_attachment_proposals
from offramp_cli.catalog_draft.scope_set import ScopeSet
from offramp_cli.catalog_draft.scopes import ScopeFormatter, Settings, TableScope
from offramp_cli.catalog_draft.secret_detection import (
    ColumnClassifier,
    detect_shared_row_risk,
)


@dataclass(frozen=True)
class ColumnsDraft:
    safe: list[str]
    under_review: dict[str, str]  # the review reason, by column
    attachments: dict[str, AttachmentProposal] = field(default_factory=dict)  # for some of those columns


@dataclass(frozen=True)
class TableDraft:
    """A draft of a table section. With a `review_reason`, it is written as a commented-out proposal."""

    relation: Relation
    settings: Settings
    evidence: list[str]
    columns: ColumnsDraft
    review_reason: str | None


@dataclass(frozen=True)
class TableDrafter:
    scope_set: ScopeSet
    classifier: ColumnClassifier
    formatter: ScopeFormatter

    def draft_table(self, relation: Relation) -> TableDraft:
        """Return the draft of `relation`. The tables that its scope reads must have been drafted before."""
        scope = self.scope_set.scopes[relation.name]
        columns = self.draft_columns(relation, relation.columns, is_shared=scope.is_shared or scope.is_global)
        if not columns.safe:
            self.scope_set.mark_for_review(relation, "All of its columns need review.")
        self.scope_set.apply_source_reviews(relation)
        scope = self.scope_set.scopes[relation.name]
        settings = self.formatter.format_settings(relation, scope)
        return TableDraft(relation, settings, list(self._iter_evidence(relation, scope)), columns, scope.review_reason)

    def draft_columns(self, relation: Relation, column_names: Iterable[str], *, is_shared: bool) -> ColumnsDraft:
        """Classify `column_names` of `relation`. With `is_shared`, several accounts get the same row."""
        all_references = self.scope_set.graph.outgoing.get(relation.name, ())
        references_by_column = {
            name: reference
            for reference in all_references
            if not (reference.ambiguity or reference.row_filter)
            for name in reference.columns
        }
        account_relation = self.scope_set.graph.account_relation
        account_columns = {reference.columns[0] for reference in all_references if reference.parent is account_relation}
        safe, under_review, attachments = [], {}, {}
        proposals = build_attachment_proposals(relation)
        for name in column_names:
            column, reference = relation.columns[name], references_by_column.get(name)
            if name in proposals and not reference:
                under_review[name], attachments[name] = REVIEW_REASON, proposals[name]
                continue
            reason = self.classifier.get_review_reason(
                column, relation, reference, self.scope_set.sampler.count_value_shapes
            )
            if reason := reason or (detect_shared_row_risk(column, name in account_columns) if is_shared else None):
                under_review[name] = reason
            else:
                safe.append(name)
        return ColumnsDraft(safe, under_review, attachments)

    def _iter_evidence(self, relation: Relation, scope: TableScope) -> Iterator[str]:
        if self.scope_set.graph.accounts.find_kind(relation):
            yield "The account's own row."
        for reference in (branch.reference for branch in scope.branches):
            if reference.row_filter and not reference.is_named_after_parent and not reference.is_foreign_key:
                continue  # the `when` clause is the evidence
            prefix = "" if reference.child is relation else f"{reference.child.name}: "
            yield f"{prefix}{reference}, {'by foreign key' if reference.is_foreign_key else 'inferred from the name'}."
        if len(scope.branches) == 1 and not (branch := scope.branches[0]).is_reversed:
            if remaining_path := list(self._iter_sources(branch.source)):
                yield f"From there: {' -> '.join(remaining_path)}."
            if not (branch.reference.is_required or branch.row_filter):
                yield f"Rows with a null in {', '.join(branch.columns)} are not exported."

    def _iter_sources(self, relation: Relation) -> Iterator[str]:
        """Yield the names of the tables between `relation` and the account, as far as there is a single path."""
        while len(branches := self.scope_set.scopes[relation.name].branches) == 1 and not branches[0].is_reversed:
            relation = branches[0].source
            yield relation.name
