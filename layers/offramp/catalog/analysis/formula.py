"""What SQL implies about the rows that it combines: terms, the conditions between them, and where each one holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from offramp.catalog.policy import Ownership
from offramp.catalog.schema import Relation

_SYSTEM_COLUMNS = ("tableoid", "ctid", "xmin", "xmax", "cmin", "cmax")


@dataclass(eq=False)
class Block:
    """Conditions that hold together, provided that the block is active: that its sources have a row.

    An active block implies its parent. The converse is false, as for the nullable side of an outer join.
    """

    parent: "Block | None" = None
    equalities: list[tuple["Term", "Term"]] = field(default_factory=list)  # neither side is null
    matches: list[tuple["Term", "Term"]] = field(default_factory=list)  # related by another operator, such as LIKE
    non_null_terms: list["Term"] = field(default_factory=list)
    null_terms: list["Term"] = field(default_factory=list)
    definitions: dict["Term", "Term"] = field(default_factory=dict)  # the values of derived columns
    choices: list["Choice"] = field(default_factory=list)
    full_joins: list[tuple["Block", "Block", "Block"]] = field(default_factory=list)  # the first two imply the third

    def is_within(self, other: "Block") -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def add_choice(self, alternative_count: int) -> "Choice":
        """Add and return `alternative_count` blocks, of which at least one is active if this block is."""
        self.choices.append(tuple(Block(self) for _ in range(alternative_count)))
        return self.choices[-1]


Choice = tuple[Block, ...]


@dataclass(eq=False)
class Source:
    """One occurrence of a relation in a FROM clause."""

    name: str
    block: Block
    relation: Relation | None = None  # None without a schema
    table_key: str | None = None  # its entry in [tables]
    origin: str | None = None  # the view or function that reads it
    is_derived: bool = False  # its columns are defined by other sources, as in a view or a union
    is_output: bool = False  # its values can be exported, as opposed to only filtering other rows
    includes_descendants: bool = True
    skipped_descendants: set[str] = field(default_factory=set)
    assumed_ownership: Ownership = Ownership.UNKNOWN
    columns: dict[str, "ColumnTerm"] = field(default_factory=dict)  # those that the SQL uses

    def get_column(self, name: str) -> "ColumnTerm":
        return self.columns.setdefault(name, ColumnTerm(self, name))


class Term:
    """A value in SQL. Terms are compared by identity."""

    def iter_lineage(self) -> Iterator["Term"]:
        """Yield this term, and each term that its value can be computed from."""
        pending, visited = [self], {self}
        while pending:
            yield (term := pending.pop())
            inputs = term.operands if isinstance(term, ComputedTerm | ColumnTerm) else []
            pending += (input_term for input_term in inputs if input_term not in visited)
            visited.update(inputs)


ACCOUNT = Term()
NULL = Term()


@dataclass(eq=False)
class ConstantTerm(Term):
    text: str | None = None  # set for a string literal


@dataclass(eq=False)
class ColumnTerm(Term):
    source: Source
    name: str
    operands: list[Term] = field(default_factory=list)  # for a derived column: each of its definitions

    def __str__(self) -> str:
        return f"{self.source.name}.{self.name}"

    def add_definition(self, block: Block, value: Term) -> None:
        block.definitions[self] = value
        self.operands.append(value)


@dataclass(eq=False)
class ComputedTerm(Term):
    operands: list[Term]
    is_injective: bool = False  # it identifies its one operand that is not constant, like 'team-' || id
    is_aggregate: bool = False  # a condition on it says nothing about each of the rows that it combines
    is_opaque: bool = False  # it can depend on more than its operands


@dataclass
class Rows:
    """The columns of a FROM item or a query. A column is translated only when it is used."""

    columns: list[tuple[str, Callable[[], Term]]] = field(default_factory=list)
    get_unlisted_column: Callable[[str], Term] | None = None  # set if not all column names are known
    stored_name: str | None = None  # set if a new column of this relation would become one of these
    source: Source | None = None  # set if these are the columns of one table, which also has system columns

    def find_column(self, name: str) -> Term | None:
        if getter := next((getter for column_name, getter in self.columns if column_name == name), None):
            return getter()
        if self.source and name in _SYSTEM_COLUMNS:
            return self.source.get_column(name)
        return self.get_unlisted_column(name) if self.get_unlisted_column else None

    def get_column_at(self, index: int) -> Term:
        if index < len(self.columns):
            return self.columns[index][1]()
        return self.get_unlisted_column(f"column {index + 1}") if self.get_unlisted_column else ConstantTerm()


@dataclass(eq=False, kw_only=True)
class RowTerm(ComputedTerm):
    """A whole-row reference."""

    rows: Rows
    sql: str
