"""Plans a run's files."""

from functools import partial

from offramp.executions.models import Run
from offramp.executions.step_runner import StepResult
from offramp.warehouse_export.runs import fail_run
from offramp.warehouse_export.steps.plan import plan_next_run
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(event: Event, _lambda_context: object) -> StepResult:
    context = get_service_context()
    return context.step_runner.run_step(
        event, Run, action=partial(plan_next_run, context), on_failure=partial(fail_run, context)
    )
