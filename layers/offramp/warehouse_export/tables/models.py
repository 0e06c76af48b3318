"""What the service stores about an account's exported tables."""

from pydantic import Field

from offramp.aws.object_store import ObjectNotFoundError, ObjectStore, build_prefix
from offramp.aws.record_store import QueueEntry, Record, RecordStore
from offramp.catalog.model import Catalog, FieldSection
from offramp.catalog.names import find_name
from offramp.catalog.via import parse_via
from offramp.common.deployment import TABLE_STATE_DIRECTORY
from offramp.common.models import JsonModel, Timestamp
from offramp.engine.warehouse.plan import FileEntry, TableEntry
from offramp.engine.warehouse.table_plan import TablePlan
from offramp.formats.hashing import hash_text

WITHDRAWAL_QUEUE = "table withdrawals"


class TableSummary(JsonModel):
    row_count: int = Field(alias="rows")
    changed_at: Timestamp


class TableExportState(Record):
    """The progress of an account's tables. It outlives the configuration."""

    KIND = "tables"

    run_id: str | None = Field(default=None, alias="run")  # the last successful run that exported tables
    summaries: dict[str, TableSummary] = {}  # of that run's tables, except those that were withdrawn since
    delivered_location: str | None = None  # that has all of that run's tables; cleared when the destination changes
    # For each table, the last version that can have reached a reader.
    reserved_versions: dict[str, int] = {}
    claimed_location_hashes: list[str] = []
    needs_fan_out: bool = False  # the last run's work was too large for one invocation
    # For each table that was ever withdrawn, the last run whose files of it must not be served.
    withdrawn_through: dict[str, str] = {}
    withdrawal_pending_since: Timestamp | None = None  # set until the withdrawn files are deleted

    @property
    def queue_entry(self) -> QueueEntry | None:
        return QueueEntry(WITHDRAWAL_QUEUE, self.withdrawal_pending_since) if self.withdrawal_pending_since else None

    def is_withdrawn(self, table_name: str, run_id: str) -> bool:
        return run_id <= self.withdrawn_through.get(table_name, "")


class HostedFile(JsonModel):
    """A table's file in the service's bucket. It is stored with the run that wrote it or last copied it."""

    entry: FileEntry
    key: str
    expires_at: Timestamp


class HostedTable(JsonModel):
    entry: TableEntry
    files: list[HostedFile]  # in the order of `entry.files`
    catalog_digests: list[str]  # see `compute_catalog_digests`
    scope_digest: str = ""  # of the SQL that selected the rows, which also depends on the schema

    def is_offered(self, catalog: Catalog) -> bool:
        """Return whether `catalog` offers the table with the same scope, and still exports each column of its files."""
        name = self.entry.name
        return name in catalog.warehouse.tables and {*self.catalog_digests} <= {*compute_catalog_digests(catalog, name)}


class TableIndex(JsonModel):
    """The tables of one run, with the location of each file. It is stored beside the run's files."""

    first_file_number: int  # in the API, where table files follow the run's other files
    tables: list[HostedTable]


def get_table_export_state(records: RecordStore, account: str) -> TableExportState:
    """Return the stored state of `account`, or a new, unsaved one."""
    return records.get_record(TableExportState, account) or TableExportState(account=account)


def build_index_key(account: str, run_id: str) -> str:
    return f"{build_prefix('warehouse', account, run_id)}{TABLE_STATE_DIRECTORY}index.json"


def build_ledger_key(account: str, run_id: str) -> str:
    return f"{build_prefix('warehouse', account, run_id)}{TABLE_STATE_DIRECTORY}ledger.json.gz"


def load_table_index(objects: ObjectStore, account: str, run_id: str) -> TableIndex | None:
    """Return None if the run's files have expired."""
    try:
        return TableIndex.model_validate_json(objects.get_object(build_index_key(account, run_id)))
    except ObjectNotFoundError:
        return None


def load_hosted_tables(objects: ObjectStore, state: TableExportState) -> dict[str, HostedTable]:
    """Return the tables of the last successful run by name, except those that were withdrawn since."""
    index = load_table_index(objects, state.account, state.run_id) if state.run_id and state.summaries else None
    return {table.entry.name: table for table in (index.tables if index else ()) if table.entry.name in state.summaries}


def compute_scope_digests(plan: TablePlan) -> dict[str, str]:
    return {table.name: hash_text(repr((table.selection.source, table.selection.scope)))[:16] for table in plan.tables}


def compute_catalog_digests(catalog: Catalog, table_name: str) -> list[str]:
    """Return a hash of the table's scope, and one of each exported column with its expression.

    Masking a column therefore withholds its former values. A column or table that `catalog` both lists and withholds
    fails every run, and counts as withheld meanwhile.
    """
    if table_name in catalog.excluded or table_name in catalog.review:
        return []
    section = catalog.tables[table_name]
    names = [name for name in section.columns if name not in section.dropped and name not in section.review]
    fields = {find_name(name, section.columns): field for name, field in section.fields.items()}
    columns = [(name, fields.get(name, FieldSection()).sql) for name in names]
    return [hash_text(repr(definition))[:16] for definition in (_describe_scope(catalog, table_name), *columns)]


def _describe_scope(catalog: Catalog, table_name: str) -> list[object]:
    """Return the catalog's values that select the rows of `table_name`, including those of its `via` parents."""
    section = catalog.tables[table_name]
    source_query = catalog.account.query if find_name(table_name, [catalog.account.table]) else None
    parent_scopes = [_describe_scope(catalog, parse_via(text, catalog.tables).parent) for text in section.via]
    return [source_query, section.where, section.via, parent_scopes]
