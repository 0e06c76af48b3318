"""Creates an account's scheduled run: the daily or hourly one, or with `events` a re-check of that many events."""

from datetime import datetime

from offramp.warehouse_export.rechecks import create_recheck_run
from offramp.warehouse_export.schedule import create_daily_run, create_hourly_run
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(event: Event, _lambda_context: object) -> dict[str, str]:
    context, scheduled_at = get_service_context(), datetime.fromisoformat(event["time"])
    if "events" in event:
        run = create_recheck_run(context, event["account"], scheduled_at, event["events"])
    elif event.get("hourly"):
        run = create_hourly_run(context, event["account"], scheduled_at)
    else:
        run = create_daily_run(context, event["account"], scheduled_at)
    return {"account": event["account"]} | ({"id": run.id} if run else {})
