"""Recovers stalled executions, deletes expired files, and emits the metrics for the alarms."""

from offramp.maintenance.reconciler import reconcile
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(_event: Event, _lambda_context: object) -> None:
    reconcile(get_service_context())
