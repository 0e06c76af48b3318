"""Deriving the ownership of each source from a formula.

Ownership starts at a comparison with `:account` and spreads along equalities, in two ways only: from a row to the row
that it references by a unique key, and from a key of an exclusive row to the rows that have that key's value.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from offramp.catalog.analysis.formula import (
    ACCOUNT,
    NULL,
    Block,
    Choice,
    ColumnTerm,
    ComputedTerm,
    ConstantTerm,
    Source,
    Term,
)
from offramp.catalog.analysis.parsing import UnsafeSqlError
from offramp.catalog.names import find_name, flatten_name
from offramp.catalog.policy import Ownership, Policy

MAX_CASES = 2_000


@dataclass(frozen=True)
class _Key:
    """Columns whose values identify one row: the source's own, or the row that a foreign key references."""

    columns: tuple[str, ...]
    table_key: str | None  # the identified row's entry in [tables]
    max_ownership: Ownership = Ownership.EXCLUSIVE
    parent_name: str | None = None  # set for a foreign key


class Prover:
    """Proves goals about `sources`. With `is_shared`, rows that reference a shared row are shared too."""

    def __init__(self, policy: Policy, sources: list[Source], *, is_shared: bool) -> None:
        self.policy = policy
        self.sources = sources
        self.is_shared = is_shared
        self.list_unique_keys = cache(self._list_unique_keys)
        self.list_keys = cache(self._list_keys)
        self._facts_by_blocks: dict[frozenset[Block], Facts] = {}

    def find_counterexample(self, goal: Callable[["Facts"], bool], *blocks: Block) -> "Facts | None":
        """Return a case in which `blocks` are active and `goal` is false, or None if there is no such case."""
        facts = case = self.derive_facts(blocks)
        if facts.is_contradictory or goal(facts):
            return None
        # Split only on a choice that completes the proof of one case. Splitting on each would take exponential time.
        for choice in facts.open_choices:
            new_choices = [choice]
            while new_choices:
                case = self.derive_facts([*case.blocks, *(new_choice[0] for new_choice in new_choices)])
                new_choices = [other for other in case.open_choices if other not in facts.open_choices]
            if case.is_contradictory or goal(case):
                results = (self.find_counterexample(goal, *facts.blocks, alternative) for alternative in choice)
                return next(filter(None, results), None)
        return case

    def is_account_row(self, source: Source) -> bool:
        return source.relation is not None and self.policy.is_account_relation(source.relation)

    def is_unique(self, column: ColumnTerm) -> bool:
        return (column.name,) in self.list_unique_keys(column.source)

    def is_reference_to(self, column: ColumnTerm, other: ColumnTerm) -> bool:
        """Return whether `column` evidently references `other`: as a polymorphic id, or by its name, like order_no."""
        relation, other_relation = column.source.relation, other.source.relation
        if not (relation and other_relation) or relation.name == other_relation.name:
            return False
        if self.policy.find_type_column(relation, column.name):
            return not self.policy.find_type_column(other_relation, other.name)
        name, other_name = flatten_name(column.name), flatten_name(other.name)
        singular = name.removesuffix(other_name) if name.endswith(other_name) else None
        plurals = (singular, f"{singular}s", f"{singular}es", f"{singular[:-1]}ies") if singular else ()
        return flatten_name(other_relation.table) in plurals

    def is_join_through_shared_row(self, column: ColumnTerm, other: ColumnTerm) -> bool:
        """Return whether `column` references a shared row, and `other` does not reference the table of `column`."""
        return any(
            key.columns == (column.name,) and key.max_ownership <= Ownership.SHARED
            for key in self.list_keys(column.source)
        ) and not any(
            key.parent_name == column.source.name and other.name in key.columns for key in self.list_keys(other.source)
        )

    def derive_facts(self, blocks: Iterable[Block]) -> "Facts":
        if (cache_key := frozenset(ordered_blocks := list(blocks))) not in self._facts_by_blocks:
            if len(self._facts_by_blocks) >= MAX_CASES:
                raise UnsafeSqlError(f"has over {MAX_CASES:,} combinations of OR, CASE and UNION; simplify it")
            self._facts_by_blocks[cache_key] = Facts(self, ordered_blocks)
        return self._facts_by_blocks[cache_key]

    def _list_unique_keys(self, source: Source) -> list[tuple[str, ...]]:
        if source.relation is None:
            return [] if source.is_derived else [(name,) for name in source.columns]
        keys = self.policy.list_unique_keys(source.relation, includes_descendants=source.includes_descendants)
        return [key for key in keys if source.columns.keys() >= set(key)]

    def _list_keys(self, source: Source) -> list[_Key]:
        keys = [_Key(columns, source.table_key) for columns in self.list_unique_keys(source)]
        if (relation := source.relation) is None:
            return keys
        references = {(key.columns, key.parent) for key in self.policy.list_foreign_keys(relation)}
        references |= {
            (tuple(find_name(name, relation.columns) or name for name in via.columns), via.parent)
            for via in self.policy.iter_vias(source.table_key)
            if not (via.is_reversed or via.condition)
        }
        for columns, parent_name in references:
            if source.columns.keys() >= set(columns) and (parent := self.policy.find_relation(parent_name)):
                if self.policy.is_account_relation(parent):
                    # Of a row's several references to accounts, like a transfer's, any one can be another account.
                    constraint_count = sum(key.parent == parent.name for key in relation.foreign_keys)
                    is_ambiguous = constraint_count > 1 or parent == relation
                    ownership = Ownership.REFERENCED if is_ambiguous else Ownership.EXCLUSIVE
                else:
                    ownership = self.policy.infer_referenced_ownership(parent)
                keys.append(_Key(columns, self.policy.find_table_key(parent), ownership, parent.name))
        return keys


class Facts:
    """Everything that follows from some blocks being active."""

    def __init__(self, prover: Prover, blocks: list[Block]) -> None:
        self.prover, self._policy = prover, prover.policy
        self.blocks: dict[Block, None] = {}  # ordered, so that the analysis is deterministic
        self._definitions: dict[Term, Term] = {}
        self._non_null_terms: set[Term] = set()
        self._add_active_blocks(blocks)
        self.is_contradictory = NULL in self._non_null_terms or any(
            self._is_non_null(self.resolve_term(term)) for block in self.blocks for term in block.null_terms
        )
        self.open_choices: list[Choice] = [
            choice for block in self.blocks for choice in block.choices if self.blocks.keys().isdisjoint(choice)
        ]
        self.sources = [source for source in prover.sources if source.block in self.blocks]
        self._matches = [
            (self.resolve_term(left), self.resolve_term(right))
            for block in self.blocks
            for pair in block.matches
            for left, right in (pair, reversed(pair))
        ]
        self._classes = self._group_equal_terms()
        self.ownership = defaultdict(lambda: Ownership.UNKNOWN, {s: s.assumed_ownership for s in self.sources})
        while not self.is_contradictory and self._propagate_ownership():
            pass

    def resolve_term(self, term: Term) -> Term:
        """Return the definition of `term` if it is a derived column, and otherwise `term`."""
        while term in self._definitions:
            term = self._definitions[term]
        return term

    def list_equal_terms(self, term: Term) -> list[Term]:
        """Return the other terms that are equal to `term`, or to a value that identifies it."""
        term = self.resolve_term(term)
        variants = [term]
        variants += (
            other
            for other in self._classes
            if isinstance(other, ComputedTerm) and other.is_injective and self.list_columns(other) == [term]
        )
        return [other for variant in variants for other in self._classes.get(variant, ()) if other not in variants]

    def list_compared_pairs(self) -> list[tuple[Term, Term]]:
        """Return each two terms that are equal or related by another operator, in both orders."""
        pairs = [(term, other) for term, terms in self._classes.items() for other in terms if other is not term]
        return [*pairs, *self._matches]

    def is_key_column(self, column: ColumnTerm) -> bool:
        return any(key.columns == (column.name,) for key in self.prover.list_keys(column.source))

    def list_columns(self, term: Term) -> list[ColumnTerm]:
        """Return the columns that a condition on `term` restricts, or [] if it need not restrict them."""
        leaves = list(self._iter_leaves(term))
        columns = [leaf for leaf in leaves if isinstance(leaf, ColumnTerm) and not leaf.source.is_derived]
        # Without a schema, an unqualified name is computed from a column of each source that might have it.
        is_ambiguous = len({column.source for column in columns if column.source.relation}) > 1
        return [] if is_ambiguous or len(columns) < len(leaves) else columns

    def find_missing_type_column(self, column: ColumnTerm) -> str | None:
        """Return the name of the type column if `column` is a polymorphic id and no condition fixes its type."""
        relation = column.source.relation
        if not relation or (type_name := self._policy.find_type_column(relation, column.name)) is None:
            return None
        type_column = column.source.columns.get(type_name)
        for term, other in self.list_compared_pairs():
            if self.list_columns(term) == [type_column] and self._is_type_value(other):
                return None
        return type_name

    def _is_type_value(self, term: Term) -> bool:
        """Return whether `term` is a constant, another type column, or in a row that a constant selects."""
        if not isinstance(term, ColumnTerm):
            return not any(self._iter_leaves(term))
        relation = term.source.relation
        return bool(relation and term.name in map(relation.find_type_column, relation.columns)) or any(
            isinstance(other, ConstantTerm)
            for column in term.source.columns.values()
            for other in self._classes.get(column, ())
        )

    def _add_active_blocks(self, pending: list[Block]) -> None:
        """Activate `pending`, their ancestors, and each block that a condition requires to have a row."""
        while pending:
            for pending_block in pending:
                block: Block | None = pending_block
                while block and block not in self.blocks:
                    self.blocks[block] = None
                    self._definitions |= block.definitions
                    block = block.parent
            implied_blocks: list[Block] = []
            for block in self.blocks:
                for term in (*block.non_null_terms, *(term for pair in block.equalities for term in pair)):
                    implied_blocks += self._iter_required_blocks(term)
                implied_blocks += (
                    join for left, right, join in block.full_joins if left in self.blocks and right in self.blocks
                )
            pending = [block for block in implied_blocks if block not in self.blocks]

    def _iter_required_blocks(self, term: Term) -> Iterator[Block]:
        """Yield the blocks that must be active for `term` not to be null."""
        self._non_null_terms.add(term)
        if isinstance(term, ColumnTerm):
            yield term.source.block
            if term in self._definitions:
                yield from self._iter_required_blocks(self._definitions[term])
        elif isinstance(term, ComputedTerm) and term.is_injective:
            for operand in term.operands:
                yield from self._iter_required_blocks(operand)

    def _is_non_null(self, term: Term) -> bool:
        if isinstance(term, ColumnTerm) and term.source.block in self.blocks:
            relation = term.source.relation
            column = relation.columns.get(term.name) if relation else None
            if relation is None or (column and column.not_null):  # without a schema, the best case is assumed
                return term in self._non_null_terms or not term.source.is_derived
        return term in self._non_null_terms

    def _group_equal_terms(self) -> dict[Term, list[Term]]:
        classes: dict[Term, list[Term]] = {}
        for pair in (pair for block in self.blocks for pair in block.equalities):
            left, right = (classes.setdefault(term, [term]) for term in map(self.resolve_term, pair))
            if left is not right:
                left += right
                classes |= dict.fromkeys(right, left)
                texts = {term.text.casefold() for term in left if isinstance(term, ConstantTerm) and term.text}
                self.is_contradictory |= len(texts) > 1
        return classes

    def _iter_leaves(self, term: Term, *, enters_aggregates: bool = False) -> Iterator[Term]:
        """Yield the terms that `term` is computed from, except constants."""
        term = self.resolve_term(term)
        if isinstance(term, ComputedTerm) and not term.is_opaque and (enters_aggregates or not term.is_aggregate):
            for operand in term.operands:
                yield from self._iter_leaves(operand, enters_aggregates=enters_aggregates)
        elif not (isinstance(term, ConstantTerm) or term is NULL):
            yield term

    def _is_account_value(self, term: Term) -> bool:
        return set(self._iter_leaves(term)) == {ACCOUNT}

    def _list_compared_sources(self, term: Term) -> list[Source]:
        columns = self.list_columns(term)
        return [] if any(map(self.find_missing_type_column, columns)) else [column.source for column in columns]

    def get_value_ownership(self, term: Term) -> Ownership:
        """Return the lowest ownership among the rows that `term` is computed from."""
        return min(
            (
                self.ownership[leaf.source]
                if isinstance(leaf, ColumnTerm) and not (leaf.source.is_derived or self.find_missing_type_column(leaf))
                else Ownership.EXCLUSIVE
                if leaf is ACCOUNT
                else Ownership.UNKNOWN
                for leaf in self._iter_leaves(term, enters_aggregates=True)
            ),
            default=Ownership.UNKNOWN,
        )

    def _propagate_ownership(self) -> bool:
        """Apply each rule once. Returns whether any source's ownership rose."""
        is_changed = False
        for rule in (
            self._iter_account_rows,
            self._iter_referenced_rows,
            self._iter_referencing_rows,
            self._iter_attribute_rows,
        ):
            for source, ownership in rule():
                if ownership > self.ownership[source]:
                    self.ownership[source], is_changed = ownership, True
        return is_changed

    def _limit_to_declared(self, source: Source, ownership: Ownership) -> Ownership:
        return min(ownership, self._policy.get_declared_ownership(source.table_key) or ownership)

    def _iter_account_rows(self) -> Iterator[tuple[Source, Ownership]]:
        """Yield the sources that are compared with `:account`, and the accounts in a hierarchy with it."""
        for term, equal_terms in self._classes.items():
            if any(map(self._is_account_value, equal_terms)):
                for source in self._list_compared_sources(term):
                    # A computed value can match several accounts, as an element of an array does.
                    if isinstance(term, ComputedTerm) and not term.is_injective:
                        yield source, self._limit_to_declared(source, Ownership.EXCLUSIVE)
                    else:
                        yield source, Ownership.EXCLUSIVE
        for value, term in self._matches:
            for source in self._list_compared_sources(term):
                if self._is_account_value(value):
                    yield source, self._limit_to_declared(source, Ownership.EXCLUSIVE)
                for other in self._list_compared_sources(value):
                    if not source.relation or all(map(self.prover.is_account_row, (source, other))):
                        yield source, self._limit_to_declared(source, self.ownership[other])

    def _iter_referenced_rows(self) -> Iterator[tuple[Source, Ownership]]:
        """Yield the sources whose unique key is equal to values of the account's rows."""
        for source in self.sources:
            for key in () if source.is_derived else self.prover.list_unique_keys(source):
                references = [self._list_referencing_terms(source.columns[name], key) for name in key]
                ownership = min(max(map(self.get_value_ownership, terms), default=0) for terms in references)
                if ownership >= Ownership.REFERENCED:
                    yield source, self._get_referenced_ownership(source)
                elif ownership == Ownership.SHARED and (
                    self._is_sharable(source)
                    or self._policy.get_declared_ownership(source.table_key) is Ownership.SHARED
                ):
                    yield source, self._limit_to_declared(source, Ownership.SHARED)
                elif ownership and self._is_part_of_referencing_row(source, references[0]):
                    yield source, Ownership(ownership)

    def _is_part_of_referencing_row(self, source: Source, references: list[Term]) -> bool:
        """Return whether `source` shows no owner and is a foreign key's target, like the album of a global track."""
        columns = [column for term in references for column in self.list_columns(term)]
        if source.table_key or self.prover.is_account_row(source):
            return False
        if source.relation is None:
            # A foreign key is presumed, except from the exported row: a subquery on it usually reads its children.
            return any(column.source not in (source, self.prover.sources[0]) for column in columns)
        return self._policy.infer_referenced_ownership(source.relation) is Ownership.REFERENCED and any(
            key.parent_name == source.name and column.name in key.columns
            for column in columns
            for key in self.prover.list_keys(column.source)
        )

    def _list_referencing_terms(self, column: ColumnTerm, key: tuple[str, ...]) -> list[Term]:
        """Return the terms that are equal to `column` and so identify its row, given that `key` is unique.

        A unique column can be a reference itself. If each order number or each user has one label at most, the label
        that matches an order by its number or its user can still be another account's.
        """
        prover = self.prover
        ownership = self._policy.get_declared_ownership(column.source.table_key) or self.ownership[column.source]

        def is_coincidence(other: ColumnTerm) -> bool:
            if prover.is_reference_to(column, other):
                return not prover.is_unique(other)
            return (
                len(key) == 1 and ownership is Ownership.EXCLUSIVE and prover.is_join_through_shared_row(column, other)
            )

        if self.find_missing_type_column(column):
            return []
        return [term for term in self.list_equal_terms(column) if not any(map(is_coincidence, self.list_columns(term)))]

    def _get_referenced_ownership(self, source: Source) -> Ownership:
        if source.relation is None:
            return self._limit_to_declared(source, Ownership.EXCLUSIVE)
        if self.prover.is_account_row(source):
            return Ownership.REFERENCED  # it can be another account
        return self._policy.infer_referenced_ownership(source.relation)

    def _iter_referencing_rows(self) -> Iterator[tuple[Source, Ownership]]:
        """Yield the sources that have a value for each column of a key of the account's rows."""
        for parent in self.sources:
            if self.ownership[parent] < Ownership.SHARED and not parent.is_derived:
                continue
            for key in self.prover.list_keys(parent):
                ownership = min(
                    key.max_ownership, *(self.get_value_ownership(parent.columns[name]) for name in key.columns)
                )
                for child in set.intersection(
                    *(self._find_children(parent.columns[name], key) for name in key.columns)
                ):
                    if ownership is Ownership.EXCLUSIVE:
                        yield child, self._limit_to_declared(child, ownership)
                    elif ownership >= Ownership.SHARED and (
                        self._is_sharable(child) or self._is_shared_via(child, key)
                    ):
                        yield child, self._limit_to_declared(child, Ownership.SHARED)

    def _iter_attribute_rows(self) -> Iterator[tuple[Source, Ownership]]:
        """Yield the shared tables that a scope matches with any column of the account's own row, like its region."""
        for account in self.sources if self.prover.is_shared else ():
            if self.ownership[account] is Ownership.EXCLUSIVE and self.prover.is_account_row(account):
                terms = (term for column in account.columns.values() for term in self.list_equal_terms(column))
                for source in (source for term in terms for source in self._list_compared_sources(term)):
                    if self._policy.get_declared_ownership(source.table_key) is Ownership.SHARED:
                        yield source, Ownership.SHARED

    def _find_children(self, column: ColumnTerm, key: _Key) -> set[Source]:
        terms = self.list_equal_terms(column) if key.parent_name else self._list_referencing_terms(column, key.columns)
        return {source for term in terms for source in self._list_compared_sources(term)}

    def _is_sharable(self, source: Source) -> bool:
        """Return whether the scope of a shared table can reach `source` from a shared row."""
        is_exclusive = self._policy.get_declared_ownership(source.table_key) is Ownership.EXCLUSIVE
        return self.prover.is_shared and not (source.is_output and is_exclusive)

    def _is_shared_via(self, child: Source, key: _Key) -> bool:
        """Return whether an account that gets the row that `key` identifies also gets its rows in `child`."""
        return self._policy.get_declared_ownership(child.table_key) is Ownership.SHARED and any(
            via.parent == key.table_key for via in self._policy.iter_vias(child.table_key)
        )
