"""Use cases that save and test the configuration of a warehouse export."""

from datetime import date

from offramp.accounts.actors import Capability
from offramp.accounts.audit import Action, AuditDetails
from offramp.accounts.callers import Caller
from offramp.accounts.status import raise_if_error
from offramp.aws.rate_limiter import RateLimit
from offramp.aws.record_store import RecordStore, retry_on_conflict
from offramp.context import ServiceContext
from offramp.delivery.bucket import ConnectionCheck
from offramp.errors import Code, OfframpError
from offramp.warehouse_export.configuration_changes import build_reset_changes, build_table_changes
from offramp.warehouse_export.configuration_requests import ConnectionRequest, SetupRequest, apply_content_settings
from offramp.warehouse_export.credentials import open_customer_bucket, prepare_stored_secret
from offramp.warehouse_export.models import UNCONFIGURED_REVISION, WarehouseConfig
from offramp.warehouse_export.overview import WarehouseView, get_warehouse
from offramp.warehouse_export.tables.prefix_claims import check_location_claim

CONNECTION_TEST_RATE_LIMIT = RateLimit(
    counter_name="connection tests", description="connection tests", max_count=60, window_seconds=3600
)
_DELIVERY_ERROR_CODES = {Code.ENDPOINT_REFUSED, Code.ROLE_REFUSED, Code.DELIVERY_REFUSED, Code.STORE_UNAVAILABLE}


def save_warehouse(
    context: ServiceContext, caller: Caller, request: SetupRequest, *, test_connection: bool = False
) -> WarehouseView:
    """Create or replace the configuration of `caller.account` from `request`.

    With `test_connection`, a new destination or secret is saved only if it passes the connection test.
    """
    _commit_config(context, caller, request, test_connection)
    return get_warehouse(context, caller)


def check_connection(context: ServiceContext, caller: Caller, request: ConnectionRequest) -> ConnectionCheck:
    """Test `request.destination` without saving it. If it is omitted, test the saved destination."""
    saved_config = _find_config_for_update(context.records, caller)
    destination = request.destination or (saved_config.destination if saved_config else None)
    if destination is None:
        raise OfframpError(Code.INVALID_REQUEST, "Specify a destination to test; none is saved.", field="destination")
    context.rate_limiter.check_limit(CONNECTION_TEST_RATE_LIMIT, caller.account)
    bucket = open_customer_bucket(context, caller.account, destination, saved_config, request.input_secret)
    return bucket.check_connection(context.catalog.product.name)


def _find_config_for_update(records: RecordStore, caller: Caller) -> WarehouseConfig | None:
    """Check that `caller` may create or change the configuration, and return the saved one.

    A paused export still delivers erasure notices, so the credentials for its bucket must remain editable.
    """
    caller.require_capability(Capability.MANAGE_WAREHOUSE)
    saved_config = records.get_record(WarehouseConfig, caller.account)
    account_status = caller.account_status
    raise_if_error(account_status.service_access_error if saved_config else account_status.warehouse_access_error)
    return saved_config


@retry_on_conflict
def _commit_config(context: ServiceContext, caller: Caller, request: SetupRequest, test_connection: bool) -> None:
    saved_config = _find_config_for_update(context.records, caller)
    if request.revision not in (None, saved_config.settings_revision if saved_config else UNCONFIGURED_REVISION):
        raise OfframpError(Code.CONFLICT, "The settings have changed since they were read. Read them again.")
    account, destination = caller.account, request.destination
    now = context.clock()
    config = saved_config or WarehouseConfig(account=account, start_day=None, last_run_ended_at=now, restarted_at=now)
    config = apply_content_settings(caller.account_status, config, request)
    encrypted_secret = None
    if destination:
        encrypted_secret = prepare_stored_secret(context, account, destination, saved_config, request.input_secret)
        if config.table_names:
            check_location_claim(context.records, account, destination.location)
    is_tested = bool(test_connection and destination and (request.input_secret or destination != config.destination))
    if is_tested:
        check_connection(context, caller, request)
    is_moved = config.location != (destination.location if destination else None)
    if config.error and config.error.code in _DELIVERY_ERROR_CODES and (is_tested or is_moved):
        config = config.copy_with_changes(error=None)
    config = config.copy_with_changes(destination=destination, encrypted_secret=encrypted_secret)
    changes = build_table_changes(context, saved_config, config) if saved_config else []
    if saved_config and _requires_restart(saved_config, config):
        config = config.copy_with_changes(ledger_key=None, complete_through=None, rechecked_at=None, restarted_at=now)
        reason = "The settings changed. The next run exports again from the start day."
        changes += build_reset_changes(context, account, reason)
    action = Action.WAREHOUSE_CHANGED if saved_config else Action.WAREHOUSE_SET_UP
    details = _build_audit_details(config)
    context.audit_trail.commit_action(caller, action, details, config, *changes)


def _build_audit_details(config: WarehouseConfig) -> AuditDetails:
    return {
        "startDay": str(config.start_day) if config.start_day else None,
        "destination": config.location,
        "tables": ", ".join(config.table_names) or None,
        "eventFormat": config.event_format,
        "frequency": config.frequency,
    }


def _requires_restart(old_config: WarehouseConfig, new_config: WarehouseConfig) -> bool:
    """Return whether the start day moved back, the format changed, or the new location lacks the exported history."""
    is_earlier = (new_config.start_day or date.max) < (old_config.start_day or date.max)
    is_new_format = new_config.start_day is not None and new_config.event_format != old_config.event_format
    return is_earlier or is_new_format or new_config.location not in (None, old_config.location)
