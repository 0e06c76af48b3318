"""The requests that configure a warehouse export, and their validation against the catalog and the plan."""

from datetime import date
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, SecretStr

from offramp.accounts.status import AccountStatus
from offramp.catalog.model import Catalog
from offramp.catalog.names import find_name
from offramp.common.models import JsonModel
from offramp.delivery.destination import Destination
from offramp.delivery.destination_request import parse_destination
from offramp.engine.warehouse.event_planner import validate_start_day
from offramp.engine.warehouse.plan import EventFormat
from offramp.errors import Code, OfframpError
from offramp.warehouse_export.models import (
    Frequency,
    WarehouseConfig,
)


class ConnectionRequest(JsonModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    destination: Annotated[Destination, BeforeValidator(parse_destination)] | None = None
    secret_access_key: SecretStr | None = Field(
        default=None,
        max_length=1024,
        description="Never returned. May be omitted while the endpoint and the access key ID are unchanged.",
    )

    @property
    def input_secret(self) -> str | None:
        """The secret without surrounding whitespace, or None if it is omitted or blank."""
        return (self.secret_access_key and self.secret_access_key.get_secret_value().strip()) or None


class SetupRequest(ConnectionRequest):
    """Without a destination the export is only hosted."""

    start_day: Annotated[date, BeforeValidator(lambda raw_value: str(raw_value).strip())] | None = Field(
        default=None, description="Required if the product has events, and ignored otherwise."
    )
    table_names: list[Annotated[str, Field(max_length=256)]] | None = Field(
        default=None,
        alias="tables",
        max_length=1000,
        description="Names from `offeredTables`. If omitted, the saved selection is kept; it starts empty.",
    )
    event_format: EventFormat | None = Field(
        default=None, description="If omitted, the saved value or ndjson. A change exports again from the start day."
    )
    frequency: Frequency | None = Field(default=None, description="If omitted, the saved value or daily.")
    revision: str | None = Field(
        default=None,
        max_length=64,
        description="The `revision` that was read. If the settings have changed since, the response is 409 CONFLICT.",
    )


def apply_content_settings(status: AccountStatus, config: WarehouseConfig, request: SetupRequest) -> WarehouseConfig:
    """Return `config` with what `request` says to export, and how often. A value is validated only if it changes."""
    if status.catalog.events:
        if request.start_day is None:
            raise OfframpError(Code.INVALID_REQUEST, "Specify the first day of events to export.", field="startDay")
        if request.start_day != config.start_day:
            validate_start_day(request.start_day, status.now.date())
        config = config.copy_with_changes(start_day=request.start_day)
    if request.frequency == "hourly" and config.frequency != "hourly" and not status.allows_hourly_runs:
        plans = ", ".join(status.catalog.warehouse.hourly_plans)
        remediation = f"These have them: {plans}." if plans else "Choose daily."
        raise OfframpError(
            Code.PLAN_EXCLUDED, f"The account's plan has no hourly runs. {remediation}", field="frequency"
        )
    if request.table_names is not None:
        config = config.copy_with_changes(table_names=_resolve_table_names(status.catalog, request.table_names))
    return config.copy_with_changes(
        event_format=request.event_format or config.event_format, frequency=request.frequency or config.frequency
    ).update_schedule(status)


def _resolve_table_names(catalog: Catalog, input_names: list[str]) -> list[str]:
    """Return the offered tables that `input_names` refer to, in the catalog's order."""
    offered_names = catalog.warehouse.tables
    names = {input_name: find_name(input_name, offered_names) for input_name in input_names}
    if unknown_names := [input_name for input_name, name in names.items() if name is None]:
        remediation = f"Choose among: {', '.join(offered_names)}." if offered_names else "The product offers none."
        raise OfframpError(
            Code.INVALID_REQUEST, f"{unknown_names[0]!r} is not an offered table. {remediation}", field="tables"
        )
    return [name for name in offered_names if name in names.values()]
