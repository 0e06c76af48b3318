"""What must be proved for each catalog key that contains SQL or names a view.

Each `validate_*` method returns its proof or raises UnsafeSqlError. A `relation` is None if there is no schema.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from offramp.catalog.analysis.environment import Environment, SchemaReader, UnknownNameError
from offramp.catalog.analysis.formula import ACCOUNT, ColumnTerm, Term
from offramp.catalog.analysis.joins import KeyJoin
from offramp.catalog.analysis.parsing import InvalidSqlError, UnsafeSqlError, parse_sql
from offramp.catalog.analysis.proof import Proof, Row
from offramp.catalog.diagnostics import Diagnostic, format_key_path
from offramp.catalog.model import EventsSection, TableSection
from offramp.catalog.names import find_name
from offramp.catalog.policy import ColumnState, Ownership, Policy
from offramp.catalog.quoting import quote_identifier
from offramp.catalog.schema import Relation
from offramp.catalog.via import ResolvedVia

_UNSCOPED_ROW = (
    "can match rows of any account: on every side of an OR or a UNION, compare a column with :account, or join it "
    "to a column that is; or set shared = true if a row can belong to several accounts"
)
_UNSCOPED_QUERY = (
    "must select only rows constrained by the :account placeholder: compare a column of the selected table with "
    "it, or join that table to one that is constrained"
)
_UNSCOPED_EVENT = (
    "can match events of any account: select a unique column of the apps, and map events.fields.app_id to the column "
    "that refers to it; or compare the events with :account in events.where"
)

JoinCallback = Callable[[str, KeyJoin], None]


@dataclass(frozen=True)
class TableEntry:
    name: str
    section: TableSection
    relation: Relation | None = None
    vias: tuple[ResolvedVia, ...] = ()
    stored_columns: tuple[str, ...] = ()  # those that are exported unchanged


@dataclass(frozen=True)
class EventsEntry:
    section: EventsSection
    relation: Relation | None
    expressions: Mapping[str, str]  # the SQL of each field


class Analysis:
    """`on_join` is called with the catalog key and each join that a successful proof trusts."""

    def __init__(
        self,
        policy: Policy,
        reader: SchemaReader | None,
        tables: Collection[TableEntry] = (),
        on_join: JoinCallback | None = None,
    ) -> None:
        self._on_join = on_join
        self._policy = policy
        self._reader = reader
        self._tables_by_name = {table.name: table for table in tables}

    def iter_violations(self, key: str, prove: Callable[[], Proof], probe_sql: str = "") -> Iterator[Diagnostic]:
        """Yield a diagnostic for `key` if `prove` fails. `probe_sql` is a query that contains the analyzed SQL."""
        try:
            proof = prove()
            if self._on_join:
                for join in proof.iter_key_joins():
                    self._on_join(key, join)
        except UnknownNameError as error:
            # If the database rejects the SQL too, nothing can be exported, and its error is reported instead.
            if self._reader and self._reader.is_valid_query(probe_sql):
                yield Diagnostic(key, str(error))
        except InvalidSqlError:
            pass  # the isolation rules report it for the key that has this SQL, and no such catalog is loaded
        except UnsafeSqlError as error:
            yield Diagnostic(key, str(error))
        except RecursionError:
            yield Diagnostic(key, "is nested too deeply to be analyzed; simplify it")

    def validate_scope(self, table: TableEntry) -> Proof:
        proof = Proof(self._policy, self._reader, is_shared=table.section.shared)
        row = proof.open_row(table.name, table.relation)
        values = [row.get_column(name) for name in table.stored_columns]
        self._assume_scope(proof, table, row)
        if not table.section.is_global:
            min_ownership = Ownership.SHARED if table.section.shared else Ownership.REFERENCED
            proof.require_scoped(row, min_ownership, _UNSCOPED_ROW)
        # The scope that the resolver generates leaves out the withheld partitions of the table itself.
        proof.require_safe_output(values, exempt_sources=[row.source])
        return proof

    def validate_view_columns(self, view: TableEntry) -> Proof:
        """Require that no column that `view` exports unchanged comes from one that another entry withholds."""
        proof = Proof(self._policy, self._reader)
        row = proof.open_row(view.name, view.relation)
        for name in view.stored_columns:
            for relation, column_name in _list_lineage(row.get_column(name)):
                # An unclassified column is no conflict: the view's entry is the only decision about it.
                state = self._policy.find_column_state(relation, column_name)
                if state and state is not ColumnState.UNCLASSIFIED:
                    raise UnsafeSqlError(
                        f"{name} comes from {relation.name}.{column_name}, which is {state.value}; move {name} to "
                        f"dropped, or to export it all the same, add "
                        f"{format_key_path('fields', name, 'sql')} = {json.dumps(quote_identifier(name))}"
                    )
        return proof

    def validate_table_field(self, table: TableEntry, sql: str) -> Proof:
        section, proof = table.section, Proof(self._policy, self._reader)
        row = proof.open_row(table.name, table.relation)
        if section.is_global or section.shared:
            for source in row.sources:
                source.assumed_ownership = Ownership.GLOBAL if section.is_global else Ownership.SHARED
        else:
            row.source.assumed_ownership = Ownership.EXCLUSIVE
            self._assume_scope(proof, table, row)
        return self._validate_value(proof, row, sql, [*section.columns, *section.dropped, *section.review])

    def validate_account_field(self, relation: Relation | None, sql: str) -> Proof:
        section, proof = self._policy.catalog.account, Proof(self._policy, self._reader)
        row = proof.open_row(relation.name if relation else section.table, relation)
        row.source.assumed_ownership = Ownership.EXCLUSIVE
        if key := row.rows.find_column(find_name(section.key, relation.columns if relation else ()) or section.key):
            proof.root.block.equalities.append((key, ACCOUNT))
        return self._validate_value(proof, row, sql, None)

    def validate_account_query(self, sql: str) -> Proof:
        """Prove that the query `sql` selects values of the account's rows only. Those rows can be shared."""
        proof = Proof(self._policy, self._reader, is_shared=True)
        value = proof.translator.open_query(parse_sql(sql), proof.root).get_column_at(0)
        proof.require_account_value(value, _UNSCOPED_QUERY)
        proof.require_safe_output([value], exempt_sources=proof.translator.sources)
        return proof

    def validate_apps_identify_events(self, events: EventsEntry) -> Proof:
        proof, row, app_id = self._open_event(events)
        apps = proof.translator.open_query(parse_sql(events.section.apps), replace(proof.root, is_output=False))
        proof.root.block.equalities.append((app_id, apps.get_column_at(0)))
        proof.require_scoped(row, Ownership.REFERENCED, _UNSCOPED_EVENT)
        return proof

    def validate_event_source(self, events: EventsEntry, column_names: Collection[str] = ()) -> Proof:
        """Prove that the events' table or query has only the account's data in `column_names`, or in all columns."""
        proof, row, app_id = self._open_event(events)
        proof.root.block.equalities.append((app_id, ACCOUNT))
        values = [row.get_column(name) for name in column_names or dict(row.rows.columns)]
        proof.require_safe_output(values, exempt_sources=[row.source])
        return proof

    def validate_event_field(self, events: EventsEntry, sql: str) -> Proof:
        proof, row, app_id = self._open_event(events)
        proof.root.block.equalities.append((app_id, ACCOUNT))
        row.source.assumed_ownership = Ownership.EXCLUSIVE
        return self._validate_value(proof, row, sql, [sql])

    def list_column_lineage(self, relation: Relation, column_name: str) -> list[tuple[Relation, str]]:
        """Return the columns of tables and views that `column_name` of `relation` is computed from, and itself."""
        value = Proof(self._policy, self._reader).open_row(relation.name, relation).rows.find_column(column_name)
        return _list_lineage(value) if value else []

    def _validate_value(self, proof: Proof, row: Row, sql: str, known_columns: Collection[str] | None) -> Proof:
        value = proof.translator.translate_value(parse_sql(sql), replace(row.environment, known_columns=known_columns))
        proof.require_safe_output([value], exempt_sources=row.sources)
        return proof

    def _open_event(self, events: EventsEntry) -> tuple[Proof, Row, Term]:
        """Return a proof that assumes `events.where`, the event's row, and its app id."""
        section, proof = events.section, Proof(self._policy, self._reader)
        if section.query and not events.relation:
            row = proof.open_query_row("events", section.query)
        else:
            row = proof.open_row(events.relation.name if events.relation else section.table or "", events.relation)
        if section.where:
            proof.translator.assume_condition(parse_sql(section.where), row.environment)
        environment = replace(row.environment, is_output=False)
        return proof, row, proof.translator.translate_value(parse_sql(events.expressions["app_id"]), environment)

    def _assume_scope(self, proof: Proof, table: TableEntry, row: Row) -> None:
        if table.section.where:
            environment = replace(row.environment, is_shared=table.section.shared)
            proof.translator.assume_condition(parse_sql(table.section.where), environment)
        blocks = row.environment.block.add_choice(len(table.vias)) if table.vias else ()
        for via, block in zip(table.vias, blocks, strict=True):
            parent_table = self._tables_by_name[via.parent.name]
            parent = proof.open_row(parent_table.name, via.parent, Environment(block))
            parent.source.assumed_ownership = (
                self._policy.get_declared_ownership(parent.source.table_key) or Ownership.UNKNOWN
            )
            if parent.source.is_derived:
                self._assume_scope(proof, parent_table, parent)
            for column, parent_column in via.column_pairs:
                block.equalities.append((row.get_column(column), parent.get_column(parent_column)))
            if via.condition:
                environment = replace((parent if via.is_reversed else row).environment, block=block)
                proof.translator.assume_condition(parse_sql(via.condition), environment)


def _list_lineage(value: Term) -> list[tuple[Relation, str]]:
    return [
        (term.source.relation, term.name)
        for term in value.iter_lineage()
        if isinstance(term, ColumnTerm) and term.source.relation
    ]
