"""Holds the database snapshot of a run's large tables open."""

from functools import partial

from offramp.executions.models import Run
from offramp.executions.step_runner import StepResult
from offramp.warehouse_export.runs import fail_run
from offramp.warehouse_export.steps.tables import hold_table_snapshot
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(event: Event, _lambda_context: object) -> StepResult:
    context = get_service_context()
    return context.step_runner.run_step(
        event,
        Run,
        action=partial(hold_table_snapshot, context, attempt_number=event["tableAttempt"]),
        on_failure=partial(fail_run, context),
    )
