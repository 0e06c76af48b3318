"""Name resolution during translation: what a column, a table or a parameter refers to at one place in the SQL."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from sqlglot import exp

from offramp.catalog.analysis.formula import Block, ComputedTerm, ConstantTerm, Rows, RowTerm, Term
from offramp.catalog.analysis.parsing import UnsafeSqlError, get_identifier, has_account_placeholder
from offramp.catalog.names import find_name
from offramp.catalog.schema import Function, Relation

# `users.to_json` calls to_json(users), but the analysis resolves it as a column that does not exist.
# Nor does it resolve PostgreSQL's system tables.
_UNKNOWN_NAME_REMEDY = (
    "write a function call as name(argument), and give each computed column an alias; or if the SQL is safe, add its "
    "view to assertions.views, or move it to a function under assertions.functions"
)


class SchemaReader(Protocol):
    """The live schema, read on demand."""

    def find_relation(self, input_name: str) -> Relation | None:
        """Return the relation that a name in the catalog refers to."""

    def list_relations(self, table_name: str) -> Sequence[Relation]:
        """Return the relations called `table_name` in every schema, including partitions."""

    def read_view_definition(self, relation: Relation) -> str: ...

    def list_functions(self, name: str) -> Sequence[Function]:
        """Return the vendor's functions called `name`. PostgreSQL's and its extensions' are not included."""

    def is_valid_query(self, sql: str) -> bool:
        """Return whether the database accepts `sql`, which can contain :account. Reads no row."""


class UnknownNameError(UnsafeSqlError):
    """A name that the analysis cannot resolve. Usually the database rejects it too, with a better message."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the analysis cannot resolve {name}; {_UNKNOWN_NAME_REMEDY}")


@dataclass
class FromClause:
    """The items of a FROM clause by alias, and the columns that an unqualified name or `*` refers to."""

    items: dict[str, Rows] = field(default_factory=dict)
    rows: Rows = field(default_factory=Rows)


@dataclass(frozen=True)
class Environment:
    block: Block
    is_output: bool = False  # the `is_output` of new sources
    from_clauses: tuple[FromClause, ...] = ()  # the innermost first
    ctes: Mapping[str, Callable[["Environment"], Rows]] = field(default_factory=dict)
    parameters: Mapping[str, Term] = field(default_factory=dict)  # of a SQL function, by name and as "$1"
    origins: tuple[str, ...] = ()  # the views and functions that are being expanded, the outermost first
    search_path: tuple[str, ...] | None = None  # set inside a function that has its own
    is_shared: bool = False  # in the scope of a shared table
    # Without a schema: the columns whose name is not a whole-row reference although a table has it too. None for all.
    known_columns: Collection[str] | None = None
    select: exp.Select | None = None  # the query whose select list is being translated
    outer: "Environment | None" = None  # the environment around `select`

    def enter_optional_block(self) -> "Environment":
        return replace(self, block=Block(self.block))

    def enter_from_clause(self, from_clause: FromClause) -> "Environment":
        return replace(self, from_clauses=(from_clause, *self.from_clauses))

    def enter_definition(self, origin: str) -> "Environment":
        """Return the environment for the body of a view or function, in which no outer name is visible."""
        return Environment(self.block, self.is_output, origins=(*self.origins, origin))

    def select_alternatives(self, nodes: Iterable[exp.Expr]) -> list[exp.Expr]:
        """Return the sides of an OR or a UNION that must be account-scoped. A shared table can add public rows."""
        nodes = list(nodes)
        return (self.is_shared and list(filter(has_account_placeholder, nodes))) or nodes

    def find_item(self, alias: str) -> Rows | None:
        return next((clause.items[alias] for clause in self.from_clauses if alias in clause.items), None)

    def resolve_column(self, column: exp.Column) -> Term:
        """Return the column, parameter or whole row that `column` refers to. Raises UnknownNameError."""
        name, sql = get_identifier(column.this), column.sql("postgres")
        term = self._find_qualified(column, name) if column.table else self._find_unqualified(name, sql)
        if term is None:
            raise UnknownNameError(sql)
        return term

    def _find_qualified(self, column: exp.Column, name: str) -> Term | None:
        qualifier = get_identifier(column.args["table"])
        if (rows := self.find_item(qualifier)) is None:
            if isinstance(parameter := self.parameters.get(qualifier), RowTerm):
                rows = parameter.rows
            elif self.parameters:
                return parameter or self.parameters.get(name)  # a composite's member, or function_name.parameter
            elif self.from_clauses and self.from_clauses[-1].rows.get_unlisted_column:
                rows = self.from_clauses[-1].rows  # without a schema, the exact name of the row's table is unknown
            else:
                return None
        return build_row_term(rows, column.sql("postgres")) if column.is_star else rows.find_column(name)

    def _find_unqualified(self, name: str, sql: str) -> Term | None:
        for clause in self.from_clauses:
            if any(column_name == name for column_name, _ in clause.rows.columns):
                return clause.rows.find_column(name)
        if name in self.parameters:
            return self.parameters[name]
        if rows := self.find_item(name):
            is_known_column = self.known_columns is None or find_name(name, self.known_columns)
            if not (rows.stored_name and rows.get_unlisted_column and is_known_column):
                return build_row_term(rows, sql)
        terms = (clause.rows.find_column(name) for clause in self.from_clauses)
        return next(filter(None, terms), ConstantTerm() if name in ("user", "current_role") else None)


def build_row_term(rows: Rows, sql: str) -> RowTerm:
    if rows.stored_name:
        return RowTerm([], is_opaque=True, rows=rows, sql=sql)
    operands = [getter() for _, getter in rows.columns]
    return RowTerm([*operands, *filter(None, [rows.find_column("*")])], rows=rows, sql=sql)


def merge_rows(parts: Sequence[Rows]) -> Rows:
    """Return the columns of all `parts`, as in a join."""
    getters = [part.get_unlisted_column for part in parts if part.get_unlisted_column]

    def get_ambiguous_column(name: str) -> Term:
        return ComputedTerm([getter(name) for getter in getters])

    return Rows(
        [column for part in parts for column in part.columns],
        get_ambiguous_column if len(getters) > 1 else next(iter(getters), None),
        next((part.stored_name for part in parts if part.stored_name), None),
        next((part.source for part in parts if part.source), None),
    )


def rename_columns(rows: Rows, names: Sequence[str]) -> Rows:
    """Return `rows` with `names` for its first columns."""
    columns = [(name, lambda index=index: rows.get_column_at(index)) for index, name in enumerate(names)]
    return replace(rows, columns=[*columns, *rows.columns[len(names) :]])
