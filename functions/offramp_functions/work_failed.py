"""Marks a job or run as failed after its workflow has stopped."""

from offramp.maintenance.reconciler import fail_stopped_execution
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(event: Event, _lambda_context: object) -> dict[str, str]:
    next_run_id = fail_stopped_execution(get_service_context(), event["account"], event["id"])
    return {"account": event["account"], "id": event["id"]} | ({"next": next_run_id} if next_run_id else {})
