"""Use cases that read a warehouse export: its settings with its state, and its recipes."""

from contextlib import AbstractContextManager
from datetime import date
from typing import Literal

from pydantic import Field

from offramp.accounts.actors import Capability
from offramp.accounts.callers import Caller
from offramp.accounts.state import AccountState
from offramp.accounts.status import raise_if_error
from offramp.aws.record_store import RecordAddress, RecordStore
from offramp.catalog.event_fields import EVENT_FIELDS
from offramp.catalog.names import find_name
from offramp.common.models import Failure, JsonModel, Timestamp
from offramp.context import ServiceContext
from offramp.delivery.destination import Destination
from offramp.engine.warehouse.event_planner import get_earliest_start_day
from offramp.engine.warehouse.plan import EventFormat
from offramp.executions.models import Lock, Run
from offramp.warehouse_export.credentials import get_or_create_external_id
from offramp.warehouse_export.event_counts import get_event_counts
from offramp.warehouse_export.missed_notices import MissedErasures, find_missed_erasures
from offramp.warehouse_export.models import (
    UNCONFIGURED_REVISION,
    Frequency,
    WarehouseConfig,
    get_config,
)
from offramp.warehouse_export.recipes import Recipe, RecipeOptions, render_recipes
from offramp.warehouse_export.tables.models import TableExportState, get_table_export_state


class RoleTrust(JsonModel):
    """The values that the trust policy of a customer's role must contain."""

    aws_account: str
    principal: str = Field(description="The root ARN of `awsAccount`, in the stack's partition.")
    external_id: str


class OfferedTable(JsonModel):
    name: str
    description: str | None = None
    row_count: int | None = Field(default=None, alias="rows", description="Null until a run has exported the table.")
    changed_at: Timestamp | None = Field(default=None, description="When a run last gave the table a new version.")


class WarehouseView(JsonModel):
    state: Literal["not_set_up", "active", "running", "failing", "paused"]
    unavailable: Failure | None = Field(description="Why the export is paused, or cannot be set up.")
    revision: str = Field(default=UNCONFIGURED_REVISION, description="Changes whenever the settings change.")
    has_events: bool = Field(default=True, description="False if the product exports only tables.")
    start_day: date | None = None
    earliest_start_day: date | None = Field(description="Null if the product has no events.")
    table_names: list[str] = Field(default=[], alias="tables", description="The selected tables.")
    offered_tables: list[OfferedTable] = []
    event_format: EventFormat = "ndjson"
    frequency: Frequency = "daily"
    is_hourly_allowed: bool = Field(
        default=False, alias="hourlyAllowed", description="If false, runs are daily whatever `frequency` says."
    )
    destination: Destination | None = None
    restarted_at: Timestamp | None = Field(
        default=None, description="When the export was set up, or a change made it begin again from the start day."
    )
    complete_through: date | None = None
    event_counts: dict[date, int] = Field(
        default={},
        alias="eventsByDay",
        description="The events exported since `restartedAt` for each of the last 31 days, without repeats.",
    )
    rechecked_at: Timestamp | None = Field(
        default=None, description="When the last complete re-check of the exported days began."
    )
    last_error: Failure | None = None
    missed_erasures: MissedErasures | None = Field(
        default=None, description="Set if the bucket lacks erasure notices for good."
    )
    active_run_id: str | None = Field(default=None, alias="running", description="The id of the active run.")
    role_trust: RoleTrust


def get_warehouse(context: ServiceContext, caller: Caller) -> WarehouseView:
    caller.require_capability(Capability.READ_WAREHOUSE)
    raise_if_error(caller.account_status.service_access_error)
    with prefetch_warehouse(context.records, caller.account):
        return _build_view(context, caller)


def prefetch_warehouse(records: RecordStore, account: str) -> AbstractContextManager[None]:
    """Read the records of `get_warehouse` and `get_recipes` with one call."""
    return records.prefetch_records(
        *(RecordAddress(record_type, account) for record_type in (AccountState, TableExportState, WarehouseConfig)),
        RecordAddress(Lock, account, Run.KIND),
    )


def _build_view(context: ServiceContext, caller: Caller) -> WarehouseView:
    access_error = caller.account_status.warehouse_access_error
    has_events = context.catalog.events is not None
    view = WarehouseView(
        state="not_set_up",
        unavailable=Failure.from_error(access_error) if access_error else None,
        has_events=has_events,
        earliest_start_day=get_earliest_start_day(context.clock().date()) if has_events else None,
        offered_tables=_list_offered_tables(context, caller.account),
        is_hourly_allowed=caller.account_status.allows_hourly_runs,
        role_trust=RoleTrust(
            aws_account=context.settings.aws_account,
            principal=f"arn:{context.settings.secrets_key.split(':')[1]}:iam::{context.settings.aws_account}:root",
            external_id=get_or_create_external_id(context.records, caller.account),
        ),
    )
    if (config := context.records.get_record(WarehouseConfig, caller.account)) is None:
        return view
    active_run = context.executions.find_active_execution(Run, caller.account)
    return view.copy_with_changes(
        state="paused" if access_error else "running" if active_run else "failing" if config.error else "active",
        revision=config.settings_revision,
        start_day=config.start_day if has_events else None,
        table_names=config.list_offered_tables(context.catalog),
        event_format=config.event_format,
        frequency=config.frequency,
        destination=config.destination,
        restarted_at=config.restarted_at,
        complete_through=config.complete_through,
        event_counts=get_event_counts(context.records, config),
        rechecked_at=config.rechecked_at,
        last_error=config.error,
        missed_erasures=find_missed_erasures(context, config),
        active_run_id=active_run.id if active_run else None,
    )


def get_recipes(context: ServiceContext, caller: Caller) -> list[Recipe]:
    caller.require_capability(Capability.READ_WAREHOUSE)
    events = context.catalog.events
    config = get_config(context.records, caller.account)
    options = RecipeOptions(
        has_events=events is not None,
        is_parquet=config.event_format == "parquet",
        is_hourly=config.frequency == "hourly" and caller.account_status.allows_hourly_runs,
        custom_fields=[name for name in (events.fields if events else ()) if find_name(name, EVENT_FIELDS) is None],
        source_fields=config.source_fields,
        tables=config.list_offered_tables(context.catalog),
        api_url=context.settings.public_url.rstrip("/"),
    )
    return render_recipes(config.destination, context.catalog.product.name, options)


def _list_offered_tables(context: ServiceContext, account: str) -> list[OfferedTable]:
    catalog = context.catalog
    summaries = get_table_export_state(context.records, account).summaries if catalog.warehouse.tables else {}
    return [
        OfferedTable(
            name=name,
            description=catalog.tables[name].description,
            row_count=summaries[name].row_count if name in summaries else None,
            changed_at=summaries[name].changed_at if name in summaries else None,
        )
        for name in catalog.warehouse.tables
    ]
