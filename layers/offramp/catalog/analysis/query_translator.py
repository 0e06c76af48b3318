"""Translation of queries, joins and views into a formula."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from sqlglot import exp

from offramp.catalog.analysis.environment import (
    Environment,
    FromClause,
    SchemaReader,
    UnknownNameError,
    merge_rows,
    rename_columns,
)
from offramp.catalog.analysis.formula import NULL, Block, ColumnTerm, ComputedTerm, Rows, Source, Term
from offramp.catalog.analysis.parsing import (
    UnsafeSqlError,
    get_identifier,
    get_output_name,
    is_never_empty,
    is_query,
    parse_sql,
)
from offramp.catalog.names import find_name
from offramp.catalog.policy import Ownership, Policy
from offramp.catalog.schema import Relation

MAX_SOURCES = 1_000
# A recursive query is analyzed as its first branch and this many steps.
_RECURSION_STEPS = 2


class QueryTranslator(ABC):
    """Adds the conditions of SQL to the blocks of an `Environment`, and collects the `sources` that it reads."""

    def __init__(self, policy: Policy, reader: SchemaReader | None) -> None:
        self.policy = policy
        self.reader = reader
        self.sources: list[Source] = []

    @abstractmethod
    def translate_value(self, node: exp.Expr, environment: Environment) -> Term: ...

    @abstractmethod
    def assume_condition(self, node: exp.Expr, environment: Environment) -> None:
        """Add what follows from `node` being true."""

    @abstractmethod
    def open_function(self, node: exp.Expr, environment: Environment) -> Rows:
        """Return the result of the function call `node` in a FROM clause."""

    def open_query(self, node: exp.Expr, environment: Environment) -> Rows:
        """Add what follows from the query `node` having a row, and return that row's columns."""
        environment = self.bind_ctes(node, environment)
        match node:
            case exp.Subquery() | exp.Paren():
                return self.open_query(node.this, environment)
            case exp.Union():
                branches = environment.select_alternatives(_iter_union_branches(node))
                return self.open_alternatives([partial(self.open_query, branch) for branch in branches], environment)
            case exp.Except():
                return self.open_query(node.this, environment)
            case exp.Intersect():
                left, right = (self.open_query(branch, environment) for branch in (node.this, node.expression))
                for index in range(len(left.columns)):
                    environment.block.equalities.append((left.get_column_at(index), right.get_column_at(index)))
                return left
            case exp.Values():
                openers = [partial(self._open_select_list, row.expressions) for row in node.expressions]
                rows = self.open_alternatives(openers, environment)
                return rename_columns(rows, [f"column{index + 1}" for index in range(len(rows.columns))])
            case exp.Select():
                return self._open_select_list(node.expressions, self.open_select(node, environment))
        raise UnsafeSqlError(f'has "{node.sql("postgres")[:40]}" in place of a query; write a SELECT')

    def open_select(self, select: exp.Select, environment: Environment) -> Environment:
        """Add the FROM and WHERE clauses of `select`, and return the environment of its select list."""
        inner = environment.enter_optional_block() if is_never_empty(select) else environment
        from_clause = FromClause()
        inner = inner.enter_from_clause(from_clause)
        if first_item := select.args.get("from_"):
            groups: list[tuple[exp.Expr, list[exp.Expr]]] = [(first_item.this, [])]
            for join in select.args.get("joins") or ():
                if any(join.args.get(key) for key in ("on", "using", "kind", "side", "method")):
                    groups[-1][1].append(join)
                else:
                    groups.append((join.this, []))  # a comma binds less tightly than JOIN
            for item, joins in groups:
                preceding_rows = from_clause.rows
                from_clause.rows = merge_rows([preceding_rows, self._open_joins(item, joins, inner)])
        if where := select.args.get("where"):
            self.assume_condition(where.this, inner)
        return replace(inner, select=select, outer=environment)

    def open_alternatives(self, openers: Sequence[Callable[[Environment], Rows]], environment: Environment) -> Rows:
        """Return columns that come from exactly one of `openers`, as in a union."""
        if len(openers) == 1:
            return openers[0](environment)
        blocks = environment.block.add_choice(len(openers))
        branches = [opener(replace(environment, block=block)) for opener, block in zip(openers, blocks, strict=True)]

        def merge_column(get_value: Callable[[Rows], Term | None]) -> Term:
            column = self.create_derived_column(environment)
            for block, branch in zip(blocks, branches, strict=True):
                column.add_definition(block, get_value(branch) or ComputedTerm([], is_opaque=True))
            return column

        merged = Rows(stored_name=merge_rows(branches).stored_name)
        for index, (name, _) in enumerate(branches[0].columns):
            merged.columns.append((name, cache(partial(merge_column, partial(Rows.get_column_at, index=index)))))
        if branches[0].get_unlisted_column:
            merged.get_unlisted_column = cache(lambda name: merge_column(partial(Rows.find_column, name=name)))
        return merged

    def open_relation(self, name: str, relation: Relation | None, environment: Environment) -> tuple[Source, Rows]:
        """Add a source for `relation`, and one for each table behind it if it is a view."""
        if len(self.sources) >= MAX_SOURCES:
            raise UnsafeSqlError(f"reads over {MAX_SOURCES:,} tables, counting those behind views; simplify it")
        tables = self.policy.catalog.tables
        table_key = self.policy.find_table_key(relation) if relation else find_name(name, tables)
        origin = environment.origins[-1] if environment.origins else None
        source = Source(name, environment.block, relation, table_key, origin, is_output=environment.is_output)
        self.sources.append(source)
        if self.policy.get_declared_ownership(table_key) is Ownership.GLOBAL:
            source.assumed_ownership = Ownership.GLOBAL
        if relation is None:
            return source, Rows(get_unlisted_column=source.get_column, stored_name=name)
        get_column: Callable[[str], Term] = source.get_column
        if not (relation.stores_rows or self.policy.find_entry(relation, self.policy.catalog.assertions.views)):
            get_column = self._expand_view(source, relation, environment)
        return source, Rows(
            [(column, partial(get_column, column)) for column in relation.columns], stored_name=name, source=source
        )

    def create_derived_column(self, environment: Environment) -> ColumnTerm:
        return Source("", environment.block, is_derived=True).get_column("")

    def bind_ctes(self, node: exp.Expr, environment: Environment) -> Environment:
        if with_clause := node.args.get("with_"):
            for cte in with_clause.expressions:
                opener = partial(self._open_cte, cte, environment, _RECURSION_STEPS if with_clause.recursive else None)
                environment = replace(environment, ctes={**environment.ctes, get_identifier(cte.args["alias"]): opener})
        return environment

    def _open_cte(self, cte: exp.CTE, defining: Environment, step_count: int | None, using: Environment) -> Rows:
        query, environment = cte.this, replace(defining, block=using.block, is_output=using.is_output)
        if step_count == 0 and isinstance(query.unnest(), exp.Union):
            query = query.unnest().this
        elif step_count:
            opener = partial(self._open_cte, cte, defining, step_count - 1)
            environment = replace(environment, ctes={**environment.ctes, get_identifier(cte.args["alias"]): opener})
        return rename_columns(self.open_query(query, environment), _list_column_aliases(cte))

    def _expand_view(self, source: Source, view: Relation, environment: Environment) -> Callable[[str], Term]:
        """Add the definition of `view`, and return the function that translates one of its columns."""
        assert self.reader is not None, "only a reader returns relations"
        origin = "the query" if view.query else f"the view {view.name}"
        try:
            definition = parse_sql(view.query or self.reader.read_view_definition(view))
        except UnsafeSqlError as error:
            raise UnsafeSqlError(
                f"reads {origin}, which cannot be analyzed: for the parser, it {error}. Simplify it, or add it to "
                "assertions.views if each of its rows has the data of one account only"
            ) from None
        first_index = len(self.sources)
        rows = self.open_query(definition, environment.enter_definition(origin))
        source.is_derived = True

        def apply_global_ownership(start_index: int) -> None:
            for inner in self.sources[start_index:] if source.assumed_ownership is Ownership.GLOBAL else ():
                if inner.table_key is None:
                    inner.assumed_ownership = Ownership.GLOBAL

        @cache
        def get_column(name: str) -> Term:
            column, start_index = source.get_column(name), len(self.sources)
            # A query's columns can have duplicate names, and a view's can be renamed.
            value = rows.find_column(name) if view.query else rows.get_column_at(list(view.columns).index(name))
            if value is None:
                raise UnknownNameError(name)
            column.add_definition(source.block, value)
            apply_global_ownership(start_index)
            return column

        apply_global_ownership(first_index)
        return get_column

    def _open_select_list(self, items: Sequence[exp.Expr], environment: Environment) -> Rows:
        parts = []
        for item in items:
            if isinstance(item, exp.Star):
                parts.append(environment.from_clauses[0].rows)
            elif isinstance(item, exp.Column) and item.is_star:
                if (rows := environment.find_item(get_identifier(item.args["table"]))) is None:
                    raise UnknownNameError(item.sql("postgres"))
                parts.append(rows)
            elif isinstance(item, exp.Dot) and item.is_star:
                raise UnsafeSqlError(f"has {item.sql('postgres')}, whose columns are unknown; list each one")
            else:
                parts.append(Rows([(get_output_name(item), cache(partial(self.translate_value, item, environment)))]))
        return merge_rows(parts)

    def _open_joins(self, first_item: exp.Expr, joins: Sequence[exp.Expr], environment: Environment) -> Rows:
        if not joins:
            if nested_joins := first_item.args.get("joins"):
                return self._open_join(partial(self._open_item, first_item), nested_joins, environment)
            return self._open_item(first_item, environment)
        return self._open_join(partial(self._open_joins, first_item, ()), joins, environment)

    def _open_join(
        self, open_first: Callable[[Environment], Rows], joins: Sequence[exp.Expr], environment: Environment
    ) -> Rows:
        if not joins:
            return open_first(environment)
        join, side = joins[-1], joins[-1].text("side").upper()
        left_environment = environment.enter_optional_block() if side in ("RIGHT", "FULL") else environment
        right_environment = environment.enter_optional_block() if side in ("LEFT", "FULL") else environment
        left = self._open_join(open_first, joins[:-1], left_environment)
        right = self._open_joins(join.this, (), right_environment)
        matched_block = left_environment.block if side == "RIGHT" else right_environment.block
        if side == "FULL":
            matched_block = Block(environment.block)
            environment.block.full_joins.append((left_environment.block, right_environment.block, matched_block))
        rows = merge_rows([left, right])
        if condition := join.args.get("on"):
            clause = FromClause(environment.from_clauses[0].items, rows)
            clauses = (clause, *environment.from_clauses[1:])
            self.assume_condition(condition, replace(environment, block=matched_block, from_clauses=clauses))
        names = [get_identifier(name) for name in join.args.get("using") or ()]
        if join.text("method"):
            names = [name for name, _ in left.columns if name in dict(right.columns)]
            names += ["natural join"] if left.get_unlisted_column and right.get_unlisted_column else []
        merged_columns = []
        for name in names:
            if not ((left_term := left.find_column(name)) and (right_term := right.find_column(name))):
                raise UnknownNameError(name)
            matched_block.equalities.append((left_term, right_term))
            term = right_term if side == "RIGHT" else left_term
            if side == "FULL":
                term = self.choose_non_null([left_term, right_term], environment)
            merged_columns.append((name, lambda term=term: term))
        return replace(rows, columns=[*merged_columns, *(column for column in rows.columns if column[0] not in names)])

    def choose_non_null(self, terms: Sequence[Term], environment: Environment) -> Term:
        """Return a term that is one of `terms`, and null only if all of them are."""
        column = self.create_derived_column(environment)
        *blocks, null_block = environment.block.add_choice(len(terms) + 1)
        for block, term in zip(blocks, terms, strict=True):
            column.add_definition(block, term)
            block.non_null_terms.append(term)
        column.add_definition(null_block, NULL)
        return column

    def _open_item(self, item: exp.Expr, environment: Environment) -> Rows:
        """Add one item of a FROM clause, and bind its alias."""
        name, inner = "", item.this if isinstance(item, exp.Lateral | exp.Table) else item
        # Only a lateral item sees the items before it.
        outer = (
            environment
            if isinstance(item, exp.Lateral)
            else replace(environment, from_clauses=environment.from_clauses[1:])
        )
        if isinstance(inner, exp.Identifier):
            name, rows = get_identifier(inner), self._open_table(item, environment)
        elif isinstance(inner, exp.Subquery) and _is_parenthesized_join(inner):
            rows = self._open_joins(inner.this, (), environment)
        elif isinstance(inner, exp.Subquery | exp.Values):
            rows = self.open_query(inner, outer)
        else:
            name, rows = get_output_name(inner or item), self.open_function(item, environment)
        rows = rename_columns(rows, _list_column_aliases(item))
        from_clause = environment.from_clauses[0]
        from_clause.items[get_identifier(item.args.get("alias")) or name] = rows
        from_clause.rows = merge_rows([from_clause.rows, rows])  # for a lateral item, until the join is complete
        return rows

    def _open_table(self, table: exp.Expr, environment: Environment) -> Rows:
        name, schema = get_identifier(table.this), get_identifier(table.args.get("db"))
        if not schema and name in environment.ctes:
            return environment.ctes[name](environment)
        qualified_name, relation = f"{schema}.{name}".lstrip("."), None
        if self.reader:
            candidates = self.reader.list_relations(name)
            if search_path := (schema,) if schema else environment.search_path:
                matches = [match for entry in search_path for match in candidates if match.schema == entry]
            else:
                matches = [match for match in candidates if match.name != f"{match.schema}.{match.table}"]
            if not matches:
                raise UnknownNameError(qualified_name)
            relation = matches[0]
        source, rows = self.open_relation(relation.name if relation else qualified_name, relation, environment)
        source.includes_descendants = not table.args.get("only")
        return rows


def _iter_union_branches(node: exp.Expr) -> Iterator[exp.Expr]:
    for branch in (node.this, node.expression):
        yield from _iter_union_branches(branch) if isinstance(branch, exp.Union) else [branch]


def _is_parenthesized_join(subquery: exp.Subquery) -> bool:
    inner = subquery.this
    if isinstance(inner, exp.Subquery) and not (inner.alias or inner.args.get("joins")):
        return _is_parenthesized_join(inner)
    return not (is_query(inner) or (isinstance(inner, exp.Values) and not inner.alias))


def _list_column_aliases(node: exp.Expr) -> list[str]:
    alias = node.args.get("alias")
    return [get_identifier(column) for column in alias.columns] if isinstance(alias, exp.TableAlias) else []
