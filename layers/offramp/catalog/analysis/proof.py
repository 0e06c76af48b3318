"""One run of the analysis: SQL is assumed and translated, and then the requirements on its sources are proved."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from offramp.catalog.analysis.environment import Environment, FromClause, SchemaReader, UnknownNameError
from offramp.catalog.analysis.explanation import describe_unsafe_join, format_origin
from offramp.catalog.analysis.formula import Block, Rows, RowTerm, Source, Term
from offramp.catalog.analysis.joins import KeyJoin, iter_key_joins
from offramp.catalog.analysis.parsing import UnsafeSqlError, parse_sql
from offramp.catalog.analysis.prover import Facts, Prover
from offramp.catalog.analysis.translator import Translator, describe_unreadable_function
from offramp.catalog.names import find_name
from offramp.catalog.policy import Ownership, Policy
from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.catalog.schema import Relation


@dataclass(frozen=True)
class Row:
    """The row on which the catalog's SQL is evaluated."""

    source: Source
    sources: list[Source]  # `source`, and those behind it if it is a view
    rows: Rows
    environment: Environment

    def get_column(self, name: str) -> Term:
        if (term := self.rows.find_column(name)) is None:
            raise UnknownNameError(name)
        return term


class Proof:
    """Each `require_*` method raises UnsafeSqlError. Call them only after all SQL is translated."""

    def __init__(self, policy: Policy, reader: SchemaReader | None, *, is_shared: bool = False) -> None:
        self.translator = Translator(policy, reader)
        self.root = Environment(Block(), is_output=True)
        self._policy = policy
        self._is_shared = is_shared

    def open_row(self, name: str, relation: Relation | None, environment: Environment | None = None) -> Row:
        environment, start_index = environment or self.root, len(self.translator.sources)
        source, rows = self.translator.open_relation(name, relation, environment)
        alias = relation.table if relation else name.rpartition(".")[2].replace('"', "")
        from_clause = FromClause(dict.fromkeys([alias] if relation else [alias, alias.lower()], rows), rows)
        return Row(source, self.translator.sources[start_index:], rows, environment.enter_from_clause(from_clause))

    def open_query_row(self, alias: str, query: str) -> Row:
        """Like `open_row`, for a query whose columns the database has not described."""
        rows = self.translator.open_query(parse_sql(query), self.root)
        environment = self.root.enter_from_clause(FromClause({alias: rows}, rows))
        return Row(Source(alias, self.root.block, is_derived=True), list(self.translator.sources), rows, environment)

    def require_scoped(self, row: Row, min_ownership: Ownership, default_message: str) -> None:
        """Require that `row` belongs to the account, unless it consists of global data only."""
        sources = [
            source
            for source in row.sources
            if source.is_output and not source.is_derived and source.assumed_ownership is not Ownership.GLOBAL
        ]

        def is_scoped(facts: Facts) -> bool:
            ownerships = [facts.ownership[source] for source in sources if source.block in facts.blocks]
            return max(ownerships, default=min_ownership) >= min_ownership

        if (facts := self._prover.find_counterexample(is_scoped, self.root.block)) is None:
            return
        if any(facts.ownership[source] is Ownership.SHARED for source in sources):
            raise UnsafeSqlError(
                "selects rows that are shared with other accounts; scope them by the account, or set shared = true if "
                "each of those accounts can read them"
            )
        raise self._build_error(facts, [source for source in sources if source.block in facts.blocks], default_message)

    def require_account_value(self, value: Term, default_message: str) -> None:
        """Require that `value` is computed from the account's rows only."""
        self.root.block.non_null_terms.append(value)
        if facts := self._prover.find_counterexample(
            lambda facts: facts.get_value_ownership(value) >= Ownership.SHARED, self.root.block
        ):
            raise self._build_error(facts, [column.source for column in facts.list_columns(value)], default_message)

    def require_safe_output(self, values: Iterable[Term], exempt_sources: Sequence[Source] = ()) -> None:
        """Require that `values` have no whole row, and that the account can read each source of exported values."""
        for term in (term for value in values for term in value.iter_lineage()):
            if isinstance(term, RowTerm) and term.rows.stored_name:
                raise UnsafeSqlError(
                    f"{term.sql} is a whole-row reference to {term.rows.stored_name}, so dropped and unclassified "
                    "columns would be exported; list each column, as in jsonb_build_object('a', alias.a)"
                )
        for source in self.translator.sources:
            if source.is_output and not source.is_derived and source not in exempt_sources:
                self._require_no_withheld_rows(source)
                if facts := self._prover.find_counterexample(_build_readability_goal(source), source.block):
                    raise self._build_error(facts, [source], _describe_unconstrained_source(source))

    def iter_key_joins(self) -> Iterator[KeyJoin]:
        """Yield the joins on a unique key of each table whose values are exported."""
        for source in self.translator.sources:
            if source.is_output and not source.is_derived:
                yield from iter_key_joins(self._prover.derive_facts([source.block]), source)

    @cached_property
    def _prover(self) -> Prover:
        return Prover(self._policy, self.translator.sources, is_shared=self._is_shared)

    def _require_no_withheld_rows(self, source: Source) -> None:
        if (relation := source.relation) is None:
            return
        if self._policy.is_withheld_partition(relation):
            raise UnsafeSqlError(
                f"reads {relation.name}{format_origin(source)}, whose rows the catalog withholds; remove it from the "
                "SQL, or delete its entry under [excluded] or [review]"
            )
        withheld = self._policy.find_withheld_descendants(relation) if source.includes_descendants else []
        names = [
            descendant
            for descendant in withheld
            if not find_name(descendant.name, source.skipped_descendants)
            and not find_name(f"{descendant.schema}.{descendant.table}", source.skipped_descendants)
        ]
        if names:
            conditions = " and ".join(
                f"tableoid <> {quote_literal(quote_identifier(name.schema, name.table))}::regclass" for name in names
            )
            raise UnsafeSqlError(
                f"reads {relation.name}{format_origin(source)}, which includes the rows of {names[0].name}, a table "
                f"that the catalog withholds; name {relation.name} itself in the catalog, or filter it with "
                f"{conditions}"
            )

    def _build_error(self, facts: Facts, sources: Sequence[Source], default_message: str) -> UnsafeSqlError:
        function_messages = map(describe_unreadable_function, self.translator.unreadable_functions)
        return UnsafeSqlError(describe_unsafe_join(facts, sources) or next(function_messages, default_message))


def _build_readability_goal(source: Source) -> Callable[[Facts], bool]:
    return lambda facts: facts.ownership[source] >= Ownership.GLOBAL


def _describe_unconstrained_source(source: Source) -> str:
    subject = (
        f"reads {source.name}{format_origin(source)} in a way" if source.origin else f"has a subquery on {source.name}"
    )
    return (
        f"{subject} that is constrained by neither the row nor :account, so it reads other accounts' rows; compare "
        "one of its columns with either (in a window function, partition by it), or list it with global = true if "
        "every account can read it"
    )
