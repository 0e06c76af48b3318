"""The state machines: a full export, a warehouse run, the daily runs and re-checks, and the hourly runs."""

from functools import partial
from typing import NamedTuple

from aws_cdk import Duration, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_stepfunctions as sfn
from aws_cdk import aws_stepfunctions_tasks as tasks
from constructs import Construct

from offramp_infra.fan_out import MAX_CONCURRENT_ATTACHMENT_TASKS, FanOut
from offramp_infra.functions import Functions
from offramp_infra.policy import allow_actions, allow_execution_actions
from offramp_infra.suppressions import suppress_role_dependency_warning, suppress_rule
from offramp_infra.workflow_states import (
    EXECUTION_PAYLOAD,
    TRANSIENT_START_ERRORS,
    StateBuilder,
    build_count_condition,
    retry_on_transient_error,
)

FULL_TIMEOUT = Duration.hours(12)
WAREHOUSE_TIMEOUT = Duration.hours(12)
# Expires before the next day's trigger.
DAILY_TIMEOUT = Duration.hours(23)
_CHILD_EXECUTION_ACTIONS = ("states:DescribeExecution", "states:StopExecution")


class _Step(NamedTuple):
    state_name: str
    function_name: str


class _AttemptSpec(NamedTuple):
    state_name: str
    failure_state_name: str
    holder_function_name: str
    plan: _Step
    task: _Step  # its `state_name` is the noun for one task
    finalize: _Step


_JOB_ATTEMPT = _AttemptSpec(
    "Export",
    "The job failed",
    "full_hold",
    plan=_Step("Plan the parts", "full_plan"),
    task=_Step("part", "full_part"),
    finalize=_Step("Write the manifest", "full_finish"),
)
_TABLE_ATTEMPT = _AttemptSpec(
    "Export large tables",
    "The tables failed",
    "warehouse_hold",
    plan=_Step("Plan the ranges", "warehouse_tables"),
    task=_Step("range", "warehouse_tables"),
    finalize=_Step("Publish the tables", "warehouse_tables"),
)


class Workflows(Construct):
    def __init__(self, scope: Construct, id: str, *, functions: Functions, bucket: s3.IBucket, fan_out: FanOut) -> None:
        super().__init__(scope, id)

        def create_builder(construct_id: str) -> StateBuilder:
            return StateBuilder(Construct(self, construct_id), functions, bucket)

        self.full = _create_full_workflow(create_builder("Full"), fan_out)
        self.warehouse = _create_warehouse_workflow(create_builder("Warehouse"), fan_out)
        self.daily = _create_daily_workflow(create_builder("Daily"), fan_out, self.warehouse)
        self.hourly = _create_hourly_workflow(create_builder("Hourly"), fan_out, self.warehouse)


def _create_full_workflow(builder: StateBuilder, fan_out: FanOut) -> sfn.StateMachine:
    # The output has `jobAttempt` only if the snapshot was lost and the job starts over.
    run_attempt = _create_attempt_state(builder, _JOB_ATTEMPT, fan_out.max_concurrent_parts)
    delay_restart = sfn.Wait(builder.scope, "Start over", time=sfn.WaitTime.seconds_path("$.seconds"))
    run_attempt.next(
        sfn.Choice(builder.scope, "Snapshot lost?")
        .when(sfn.Condition.is_present("$.jobAttempt"), delay_restart.next(run_attempt))
        .otherwise(_create_attachment_states(builder))
    )
    first_attempt = sfn.Pass(builder.scope, "First attempt", parameters={**EXECUTION_PAYLOAD, "jobAttempt": 1})
    return _create_state_machine(builder, first_attempt.next(run_attempt), FULL_TIMEOUT)


def _create_attempt_state(builder: StateBuilder, spec: _AttemptSpec, max_concurrency: int) -> sfn.Parallel:
    """Return a state that holds a snapshot during the steps of `spec`. Its output is that of the last one."""
    # The holder returns only after the execution or its attempt has ended, so each branch records its own failure.
    hold_snapshot = builder.create_step_loop(
        "Hold the snapshot",
        spec.holder_function_name,
        on_success=builder.create_empty_result("The snapshot is released"),
        on_failure=builder.create_failure_handler("The snapshot failed"),
    )
    on_failure = builder.create_failure_handler(spec.failure_state_name)
    attempt_done = sfn.Pass(builder.scope, "The attempt is done")
    finalize = builder.create_step_loop(*spec.finalize, on_success=attempt_done, on_failure=on_failure)
    run_tasks = builder.create_task_states(
        *spec.task, max_concurrency=max_concurrency, on_success=finalize, on_failure=on_failure
    )
    plan_tasks = builder.create_step_loop(*spec.plan, on_success=run_tasks, on_failure=on_failure)
    return sfn.Parallel(builder.scope, spec.state_name, output_path="$[1]").branch(hold_snapshot, plan_tasks)


def _create_attachment_states(builder: StateBuilder) -> sfn.State:
    """Return states that run the tasks which `full_finish` returns and call it again, until it returns none."""
    has_tasks = sfn.Choice(builder.scope, "Attachments to copy?")
    fail_job = builder.create_failure_handler("The attachments failed")
    advance_job = builder.create_step_loop(
        "Plan the attachments or write the manifest", "full_finish", on_success=has_tasks, on_failure=fail_job
    )
    run_tasks = builder.create_task_states(
        "file group",
        "full_part",
        max_concurrency=MAX_CONCURRENT_ATTACHMENT_TASKS,
        on_success=advance_job,
        on_failure=fail_job,
    )
    job_done = sfn.Succeed(builder.scope, "The job is done")
    return has_tasks.when(sfn.Condition.is_present("$.taskCount"), run_tasks).otherwise(job_done)


def _create_warehouse_workflow(builder: StateBuilder, fan_out: FanOut) -> sfn.StateMachine:
    run_done = sfn.Succeed(builder.scope, "The run is done")
    check_next_run = _create_next_run_states(builder, "More days to export?", "Start the next run", run_done)
    fail_run = builder.create_failure_handler(
        "The run failed", partial(_create_next_run_states, builder, "Events held back?", "Start the events' run")
    )
    finalize_run = builder.create_step_loop(
        "Write the manifest", "warehouse_finish", on_success=check_next_run, on_failure=fail_run
    )
    build_files = builder.create_task_states(
        "file",
        "warehouse_chunk",
        max_concurrency=fan_out.max_concurrent_files,
        on_success=finalize_run,
        on_failure=fail_run,
    )
    export_tables = _create_table_states(builder, fan_out, on_success=build_files, on_failure=fail_run)
    check_tables = (
        sfn.Choice(builder.scope, "Any tables?")
        .when(sfn.Condition.is_present("$.tableCount"), export_tables)
        .otherwise(build_files)
    )
    plan_files = builder.create_step_loop(
        "Plan the files", "warehouse_plan", on_success=check_tables, on_failure=fail_run
    )
    return _create_state_machine(builder, plan_files, WAREHOUSE_TIMEOUT)


def _create_table_states(
    builder: StateBuilder, fan_out: FanOut, *, on_success: sfn.State, on_failure: sfn.State
) -> sfn.State:
    """Return states that export a run's tables: in one invocation or, if it returns `tableAttempt`, in many tasks."""
    run_attempt = _create_attempt_state(builder, _TABLE_ATTEMPT, fan_out.max_concurrent_files)
    run_attempt.add_catch(on_failure, result_path=sfn.JsonPath.DISCARD)
    delay_attempt = sfn.Wait(builder.scope, "Begin an attempt", time=sfn.WaitTime.seconds_path("$.seconds"))
    check_attempt = (
        sfn.Choice(builder.scope, "Snapshot needed?")
        .when(sfn.Condition.is_present("$.tableAttempt"), delay_attempt.next(run_attempt))
        .otherwise(on_success)
    )
    run_attempt.next(check_attempt)
    return builder.create_step_loop(
        "Export the tables", "warehouse_tables", on_success=check_attempt, on_failure=on_failure
    )


def _create_next_run_states(builder: StateBuilder, choice_name: str, task_name: str, end_state: sfn.State) -> sfn.State:
    """Return states that start the run `next`, if the payload names one, and continue with `end_state`."""
    # Each run is a separate execution, because a backfill of two years would exceed the history limit of one.
    start_next_run = sfn.CustomState(
        builder.scope,
        task_name,
        state_json={
            "Type": "Task",
            "Resource": f"arn:{Stack.of(builder.scope).partition}:states:::states:startExecution",
            "Parameters": {
                "StateMachineArn.$": "$$.StateMachine.Id",
                "Name.$": "$.next",
                "Input": {"account.$": "$.account", "id.$": "$.next"},
            },
            "TimeoutSeconds": 60,
        },
    )
    retry_on_transient_error(start_next_run, TRANSIENT_START_ERRORS)
    start_next_run.add_catch(end_state, errors=["StepFunctions.ExecutionAlreadyExistsException"])
    has_next_run = sfn.Condition.and_(sfn.Condition.is_present("$.next"), sfn.Condition.is_string("$.next"))
    return (
        sfn.Choice(builder.scope, choice_name).when(has_next_run, start_next_run.next(end_state)).otherwise(end_state)
    )


def _create_daily_workflow(
    builder: StateBuilder, fan_out: FanOut, warehouse_workflow: sfn.StateMachine
) -> sfn.StateMachine:
    list_accounts, process_accounts = _create_account_states(builder, fan_out, warehouse_workflow, {})

    # The re-checks follow the day's runs, so that they cannot delay them.
    list_rechecks = builder.create_invoke_task(
        "List the re-checks", "daily_list", {"time.$": "$.time", "recheck": True}
    )
    process_rechecks = builder.create_distributed_map(
        "Each re-check",
        items_key_path="$.accounts",
        item_selector={
            "account.$": "$$.Map.Item.Value.account",
            "events.$": "$$.Map.Item.Value.events",
            "time.$": "$.time",
        },
        max_concurrency=fan_out.max_concurrent_rechecks,
        processor=_create_scheduled_run(builder, warehouse_workflow, state_prefix="Re-check: "),
    )
    check_rechecks = (
        sfn.Choice(builder.scope, "Any re-checks?")
        .when(build_count_condition("$.accountCount", 0), sfn.Succeed(builder.scope, "No re-check is due"))
        .otherwise(process_rechecks)
    )
    process_accounts.next(list_rechecks).next(check_rechecks)
    return _create_state_machine(builder, list_accounts, DAILY_TIMEOUT)


def _create_hourly_workflow(
    builder: StateBuilder, fan_out: FanOut, warehouse_workflow: sfn.StateMachine
) -> sfn.StateMachine:
    list_accounts, _ = _create_account_states(builder, fan_out, warehouse_workflow, {"hourly": True})
    # Stopping this workflow would abort the runs that it waits for, so its timeout exceeds theirs.
    return _create_state_machine(builder, list_accounts, DAILY_TIMEOUT)


def _create_account_states(
    builder: StateBuilder, fan_out: FanOut, warehouse_workflow: sfn.StateMachine, options: dict[str, bool]
) -> tuple[sfn.State, sfn.DistributedMap]:
    """Return the first and the last of the states that list the due accounts and execute a run for each."""
    _allow_synchronous_execution(builder.role, warehouse_workflow)
    payload: dict[str, str | bool] = {"time.$": "$.time", **options}
    list_accounts = builder.create_invoke_task("List the accounts", "daily_list", payload)
    process_accounts = builder.create_distributed_map(
        "Each account",
        items_key_path="$.accounts",
        item_selector={"account.$": "$$.Map.Item.Value", **payload},
        max_concurrency=fan_out.max_concurrent_accounts,
        processor=_create_scheduled_run(builder, warehouse_workflow, state_prefix=""),
    )
    list_accounts.next(
        sfn.Choice(builder.scope, "Any account?")
        .when(build_count_condition("$.accountCount", 0), sfn.Succeed(builder.scope, "No account is due"))
        .otherwise(process_accounts)
    )
    return list_accounts, process_accounts


def _create_scheduled_run(builder: StateBuilder, warehouse_workflow: sfn.StateMachine, state_prefix: str) -> sfn.State:
    """Return a Map's processor that creates an account's run and waits for it. State names get `state_prefix`."""
    # An account's Map item succeeds even if its run fails. The run's record and alarm report the failure.
    account_done = builder.create_empty_result(f"{state_prefix}The account is done")
    execute_run = tasks.StepFunctionsStartExecution(
        builder.scope,
        f"{state_prefix}Run",
        state_machine=warehouse_workflow,
        name=sfn.JsonPath.string_at("$.id"),
        input=sfn.TaskInput.from_object(EXECUTION_PAYLOAD),
        integration_pattern=sfn.IntegrationPattern.RUN_JOB,
        task_timeout=sfn.Timeout.duration(WAREHOUSE_TIMEOUT.plus(Duration.minutes(30))),
    )
    retry_on_transient_error(execute_run, TRANSIENT_START_ERRORS)
    execute_run.add_catch(account_done)
    begin_run = builder.create_invoke_task(f"{state_prefix}Begin the run", "daily_begin")
    begin_run.add_catch(account_done)
    has_run = sfn.Condition.and_(sfn.Condition.is_present("$.id"), sfn.Condition.is_string("$.id"))
    check_run = sfn.Choice(builder.scope, f"{state_prefix}Run created?")
    begin_run.next(check_run.when(has_run, execute_run.next(account_done)).otherwise(account_done))
    return begin_run


def _allow_synchronous_execution(role: iam.Role, state_machine: sfn.StateMachine) -> None:
    allow_actions(role, ["states:StartExecution"], [state_machine.state_machine_arn])
    allow_execution_actions(role, _CHILD_EXECUTION_ACTIONS, state_machine)
    # Step Functions detects the end of the child execution through this managed EventBridge rule.
    rule_arn = Stack.of(role).format_arn(
        service="events", resource="rule", resource_name="StepFunctionsGetEventsForStepFunctionsExecutionRule"
    )
    allow_actions(role, ["events:PutRule", "events:PutTargets", "events:DescribeRule"], [rule_arn])


def _create_state_machine(builder: StateBuilder, start_state: sfn.IChainable, timeout: Duration) -> sfn.StateMachine:
    state_machine = sfn.StateMachine(
        builder.scope,
        "Default",
        definition_body=sfn.DefinitionBody.from_chainable(start_state),
        role=builder.role.without_policy_updates(),
        timeout=timeout,
    )
    # A distributed Map starts executions of the state machine that contains it. In the role's default policy, that
    # permission would be a circular dependency. CDK's DistributedMapPolicy does not cover the child executions.
    state_machine.node.try_remove_child("DistributedMapPolicy")
    map_policy = iam.Policy(builder.scope, "Itself", roles=[builder.role])
    allow_actions(map_policy, ["states:StartExecution"], [state_machine.state_machine_arn])
    allow_execution_actions(map_policy, _CHILD_EXECUTION_ACTIONS, state_machine, include_map_children=True)
    suppress_role_dependency_warning(state_machine)
    suppress_rule(state_machine, "SF1", "A standard workflow retains its history for 90 days; logs would duplicate it.")
    suppress_rule(state_machine, "SF2", "The history has every step's duration, and the functions are not traced.")
    return state_machine
