"""The message for a failed proof: the join at which it stops, and the remedy."""

from collections.abc import Iterator, Sequence

from offramp.catalog.analysis.formula import ACCOUNT, ColumnTerm, Source
from offramp.catalog.analysis.prover import Facts
from offramp.catalog.policy import Ownership


def describe_unsafe_join(facts: Facts, sources: Sequence[Source]) -> str | None:
    """Describe the nearest join between `sources` and the account's rows, or return None if there is none."""
    pending, visited = list(sources), set(sources)
    while pending:
        for column, other in _iter_joined_columns(facts, pending.pop(0)):
            is_frontier = other is None or facts.ownership[other.source] > facts.ownership[column.source]
            if is_frontier and (
                message := _describe_polymorphic_id(facts, column, other) or _describe_join(facts, column, other)
            ):
                return message
            if other and other.source not in visited:
                visited.add(other.source)
                pending.append(other.source)
    return None


def format_origin(source: Source) -> str:
    return f" in {source.origin}" if source.origin else ""


def _iter_joined_columns(facts: Facts, source: Source) -> Iterator[tuple[ColumnTerm, ColumnTerm | None]]:
    """Yield each column of `source` with each column that it is compared with, or with None for `:account`."""
    for term, other_term in facts.list_compared_pairs():
        for column in facts.list_columns(term):
            if column.source is source and other_term is ACCOUNT:
                yield column, None
            elif column.source is source:
                yield from ((column, other) for other in facts.list_columns(other_term) if other.source is not source)


def _describe_polymorphic_id(facts: Facts, *columns: ColumnTerm | None) -> str | None:
    for column in filter(None, columns):
        if type_name := facts.find_missing_type_column(column):
            return (
                f"{column}{format_origin(column.source)} is a polymorphic id, so it can match a row of another type "
                f"and account; add a condition like {type_name} = '…' (to a via: \"… when {type_name} = '…'\"), or if "
                f'it always refers to one table, add "{column.source.name}({column.name}) -> table(column)" to '
                "assertions.foreign_keys"
            )
    return None


def _describe_join(facts: Facts, column: ColumnTerm, other: ColumnTerm | None) -> str | None:
    if other is None:
        return None
    name, ownership = column.source.name, facts.ownership[other.source]
    join = f"the join {column} = {other}{format_origin(column.source) or format_origin(other.source)}"
    if ownership <= Ownership.SHARED:
        return (
            f"reads {name} for a row that is shared with other accounts, so {join} would export their rows; compare "
            f"a column of {name} with :account, or list it with global = true if every account can read it, or with "
            "shared = true and a via if each of those accounts can"
        )
    identified_columns = [
        side for side, opposite in ((other, column), (column, other)) if _is_identified(facts, side, opposite)
    ]
    if other in identified_columns and facts.is_key_column(other):
        return (
            f"{join} starts from a row that other accounts can reference too, so it could match their rows; compare "
            f"a column of {name} with the account, or list the referenced table under [tables] with its scope"
        )
    remedy = "join on all columns of a unique key or on the account's column too"
    if not (column.source.table_key or facts.prover.is_reference_to(column, other)):
        remedy += f", or if {name} is reference data without owners, list it with global = true"
    if not identified_columns:
        return (
            f"{join} compares computed values or uses another operator, so it could match other accounts' rows; "
            f'compare the columns with =, and {remedy}. For lower(column), add "table(lower(column))" to '
            "assertions.unique if no two rows can share that value"
        )
    # The uniqueness of a referencing column, like notes.order_no, does not make the referenced row the account's.
    keys = dict.fromkeys(
        f'"{side.source.name}({side.name})"'
        for side in identified_columns
        if not (facts.prover.is_unique(side) or facts.prover.is_reference_to(side, other if side is column else column))
    )
    assertion = f"; or if no two rows can share a value, add {' or '.join(keys)} to assertions.unique" if keys else ""
    causes = dict.fromkeys(
        f"{side.name} is not unique in {side.source.name}"
        for side in (other, column)
        if not facts.prover.is_unique(side)
    )
    cause = f", because {', and '.join(causes)}" if causes else ""
    return f"{join} could match other accounts' rows{cause}; {remedy}{assertion}"


def _is_identified(facts: Facts, column: ColumnTerm, other: ColumnTerm) -> bool:
    """Return whether `column`, or a value that identifies it, is equal to a value computed from `other`."""
    return any(other in facts.list_columns(term) for term in facts.list_equal_terms(column))
