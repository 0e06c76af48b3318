"""Writes the files of one task of a run: one large file, or several small ones."""

from functools import partial

from offramp.executions.models import Run
from offramp.executions.step_runner import StepResult
from offramp.warehouse_export.runs import fail_run
from offramp.warehouse_export.steps.write import write_task_files
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(event: Event, _lambda_context: object) -> StepResult:
    context = get_service_context()
    return context.step_runner.run_step(
        event,
        Run,
        action=partial(write_task_files, context, task_index=event["piece"]),
        on_failure=partial(fail_run, context),
    )
