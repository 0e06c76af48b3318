"""Plans a job's parts."""

from functools import partial

from offramp.executions.models import Job
from offramp.executions.step_runner import StepResult
from offramp.full_export.jobs import fail_job
from offramp.full_export.steps import plan_job
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(event: Event, _lambda_context: object) -> StepResult:
    context = get_service_context()
    return context.step_runner.run_step(
        event,
        Job,
        action=partial(plan_job, context, attempt_number=event.get("jobAttempt")),
        on_failure=partial(fail_job, context),
    )
