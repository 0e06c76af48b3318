"""Stored records of an account's warehouse export."""

import hashlib
from datetime import date
from typing import Literal

from pydantic import Field

from offramp.accounts.audit import Action, AuditDetails
from offramp.accounts.status import AccountStatus
from offramp.aws.record_store import Change, QueueEntry, Record, RecordStore
from offramp.catalog.model import Catalog
from offramp.common.models import Failure, Timestamp
from offramp.context import ServiceContext
from offramp.delivery.destination import Destination
from offramp.engine.warehouse.plan import SMALL_HISTORY_EVENTS, EventFormat
from offramp.errors import Code, OfframpError
from offramp.executions.models import Run, Status
from offramp.formats import fields

# Every account that has a warehouse export is in one of these, ordered by the end of its last run.
DAILY_QUEUE = "warehouse"
HOURLY_QUEUE = "hourly"
# Both are ordered by the last complete re-check. Only a large history needs a run of its own for the next one.
SMALL_HISTORY_QUEUE = "small histories"
LARGE_HISTORY_QUEUE = "large histories"

UNCONFIGURED_REVISION = "none"

Frequency = Literal["daily", "hourly"]


class WarehouseConfig(Record):
    """The settings and progress of an account's warehouse export.

    The transaction that creates a run also saves this record. A concurrent settings change therefore conflicts with
    it, and cannot miss a run that it must cancel.
    """

    KIND = "warehouse"

    start_day: date | None  # None if the product had no events when the settings were saved
    table_names: list[str] = Field(default=[], alias="tables")  # can include some that are no longer offered
    event_format: EventFormat = "ndjson"
    frequency: Frequency = "daily"
    destination: Destination | None = None
    encrypted_secret: str | None = Field(default=None, alias="sealedSecret")
    ledger_key: str | None = Field(default=None, alias="ledger")  # committed by the last successful run
    complete_through: date | None = None
    last_run_ended_at: Timestamp = Field(alias="settledAt")  # until a run has ended, the time of setup
    error: Failure | None = None  # of the last run
    rechecked_at: Timestamp | None = None  # when the last complete re-check of the history began
    is_recheck_pending: bool = False  # a re-check was requested while a run was active
    restarted_at: Timestamp | None = None  # when the export last began from the start day
    # Set while hourly runs are in effect: `frequency` is hourly, the plan allows it, and the export is not paused.
    hourly_since: Timestamp | None = None
    last_failure_mail_at: Timestamp | None = None
    is_failure_mail_deferred: bool = False  # `error` has not been mailed yet
    # The event fields whose types depend on the schema, so that rendering a recipe needs no query of the database.
    source_fields: list[fields.Field] = []
    event_counts: dict[date, int] | None = None  # read it with `get_event_counts`

    @property
    def settings_revision(self) -> str:
        """Changes with the settings only. `revision` also changes with every run."""
        names = {"start_day", "table_names", "event_format", "frequency", "destination", "encrypted_secret"}
        settings_json = self.model_dump_json(include=names)
        return hashlib.sha256(settings_json.encode()).hexdigest()[:16]

    def list_offered_tables(self, catalog: Catalog) -> list[str]:
        """Return the selected tables that `catalog` offers, in its order."""
        return [name for name in catalog.warehouse.tables if name in self.table_names]

    @property
    def location(self) -> str | None:
        return self.destination.location if self.destination else None

    @property
    def queue_entry(self) -> QueueEntry:
        if self.hourly_since:
            return QueueEntry(HOURLY_QUEUE, max(self.last_run_ended_at, self.hourly_since))
        return QueueEntry(DAILY_QUEUE, self.last_run_ended_at)

    def update_schedule(self, account_status: AccountStatus) -> "WarehouseConfig":
        """Return a copy whose `hourly_since` agrees with `frequency` and with `account_status`."""
        is_allowed = account_status.allows_hourly_runs and not account_status.warehouse_access_error
        is_hourly = is_allowed and self.frequency == "hourly"
        return self.copy_with_changes(hourly_since=(self.hourly_since or account_status.now) if is_hourly else None)


class HistoryStatus(Record):
    """The size of an account's exported history, and how long it has been unchecked.

    It exists from the export's first run, except while the export is paused. A record can be in only one queue, so
    this is not a part of the configuration.
    """

    KIND = "history"

    unchecked_since: Timestamp  # when the last complete re-check began, or else when the record was created
    event_count: int = Field(alias="events")
    unchecked_event_count: int = Field(alias="uncheckedEvents")  # until the next complete re-check
    last_scheduled_day: date | None = Field(default=None, alias="lastScheduled")
    has_failed: bool = False  # the last scheduled re-check failed

    @property
    def queue_entry(self) -> QueueEntry:
        is_large = self.event_count > SMALL_HISTORY_EVENTS
        return QueueEntry(LARGE_HISTORY_QUEUE if is_large else SMALL_HISTORY_QUEUE, self.unchecked_since)


class ErasureNotice(Record):
    """The ids of an erased person, stored until delivery. They must not reach a backup, log or workflow payload."""

    KIND = "notice"
    TRANSIENT = True

    app_id: str
    ids: list[str]  # of every kind
    # The ids that match each column. Both are None if the report had only `ids`, which then matches both.
    visitor_ids: list[str] | None = None
    user_ids: list[str] | None = None
    erased_at: Timestamp


def get_config(records: RecordStore, account: str) -> WarehouseConfig:
    """Return the configuration of `account`, or raise WAREHOUSE_NOT_SET_UP."""
    if (config := records.get_record(WarehouseConfig, account)) is None:
        raise OfframpError(Code.WAREHOUSE_NOT_SET_UP, "The account has no warehouse export. Set it up first.")
    return config


def build_failure_changes(
    context: ServiceContext, run: Run, failure: Failure, next_run: Run | None = None
) -> list[Change]:
    """Return the changes that end `run` with `failure`, and pass its lock to `next_run`.

    A planned run may have delivered files, so it also gets an audit entry.
    """
    changes = context.executions.build_finish_changes(
        run, Status.FAILED, successor=next_run, error=failure, next_run_id=next_run.id if next_run else None
    )
    if run.plan_prefix:
        details: AuditDetails = {"run": run.id, "status": Status.FAILED, "error": failure.code}
        changes.append(context.audit_trail.build_entry(run.account, run.started_by, Action.DATA_EXPORTED, details))
    return changes
