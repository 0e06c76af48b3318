"""Writes a list of accounts to S3 for a scheduled workflow: those due for a daily run, an hourly run or a re-check."""

from datetime import datetime

from offramp.warehouse_export.rechecks import write_recheck_list
from offramp.warehouse_export.schedule import write_daily_account_list, write_hourly_account_list
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(event: Event, _lambda_context: object) -> dict[str, str | int]:
    write_run_list = write_hourly_account_list if event.get("hourly") else write_daily_account_list
    write_list = write_recheck_list if event.get("recheck") else write_run_list
    list_key, account_count = write_list(get_service_context(), datetime.fromisoformat(event["time"]))
    return {"accounts": list_key, "accountCount": account_count, "time": event["time"]}
