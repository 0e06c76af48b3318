"""Writes a run's erasure file and manifest, and commits the run."""

from functools import partial

from offramp.executions.models import Run
from offramp.executions.step_runner import StepResult
from offramp.warehouse_export.runs import fail_run
from offramp.warehouse_export.steps.finalize import clean_up_run, complete_run
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(event: Event, _lambda_context: object) -> StepResult:
    context = get_service_context()
    return context.step_runner.run_step(
        event,
        Run,
        action=partial(complete_run, context),
        on_failure=partial(fail_run, context),
        after_success=partial(clean_up_run, context),
    )
