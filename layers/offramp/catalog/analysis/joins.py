"""The joins that a proof trusts: it assumes that a match on a unique key stays within one account."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from offramp.catalog.analysis.formula import ColumnTerm, Source
from offramp.catalog.analysis.prover import Facts
from offramp.catalog.schema import Relation


@dataclass(frozen=True)
class KeyJoin:
    """`columns` of `child` are equal to `parent_columns` of `parent`, which include a unique key."""

    child: Relation
    columns: tuple[str, ...]
    parent: Relation
    parent_columns: tuple[str, ...]
    joined: Relation  # `child` or `parent`: the one whose values are exported
    compared_columns: frozenset[str]  # the columns of `joined` in any equality, not only in this join


def iter_key_joins(facts: Facts, source: Source) -> Iterator[KeyJoin]:
    """Yield the joins on a unique key between `source` and another table, except those on a polymorphic id."""
    if (relation := source.relation) is None:
        return
    pairs_by_source: dict[Source, dict[str, str]] = defaultdict(dict)
    for name, column in source.columns.items():
        for other in facts.list_equal_terms(column):
            if isinstance(other, ColumnTerm) and other.source is not source and not other.source.is_derived:
                pairs_by_source[other.source][name] = other.name
    compared_columns = frozenset(name for name, column in source.columns.items() if facts.list_equal_terms(column))
    for other_source, pairs in pairs_by_source.items():
        sides = [(source, tuple(pairs)), (other_source, tuple(pairs.values()))]
        for (parent, parent_columns), (child, columns) in (sides, sides[::-1]):
            has_key = any(set(key) <= set(parent_columns) for key in facts.prover.list_unique_keys(parent))
            if has_key and child.relation and parent.relation:
                if not any(map(child.relation.find_type_column, columns)):
                    yield KeyJoin(child.relation, columns, parent.relation, parent_columns, relation, compared_columns)
                break
