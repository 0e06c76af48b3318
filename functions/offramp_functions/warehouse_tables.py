"""Exports a run's tables. For large ones, the workflow also invokes it to plan an attempt, and for each task."""

from functools import partial

from offramp.executions.models import Run
from offramp.executions.step_runner import StepResult
from offramp.warehouse_export.runs import fail_run
from offramp.warehouse_export.steps.tables import build_table_task, export_tables, plan_table_tasks
from offramp_functions.bootstrap import Event, get_service_context, wrap_handler


@wrap_handler
def handler(event: Event, _lambda_context: object) -> StepResult:
    context = get_service_context()

    def run_action(run: Run) -> StepResult | None:
        if "piece" in event:
            build_table_task(context, run, event["piece"])
            return None
        if "tableAttempt" in event:
            return plan_table_tasks(context, run, event["tableAttempt"])
        return export_tables(context, run)

    return context.step_runner.run_step(event, Run, action=run_action, on_failure=partial(fail_run, context))
