"""Builds the states that the workflows have in common."""

from collections.abc import Callable, Mapping

from aws_cdk import Duration
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_stepfunctions as sfn
from aws_cdk import aws_stepfunctions_tasks as tasks
from constructs import Construct

from offramp.common.deployment import TEMPORARY_PREFIX
from offramp_infra.functions import Functions
from offramp_infra.policy import allow_actions

# Selects the keys that identify a job or run.
EXECUTION_PAYLOAD = {"account.$": "$.account", "id.$": "$.id"}
TRANSIENT_START_ERRORS = (
    "StepFunctions.AWSStepFunctionsException",
    "StepFunctions.ExecutionLimitExceededException",
    "StepFunctions.SdkClientException",
)
_TRANSIENT_INVOKE_ERRORS = (
    "Lambda.TooManyRequestsException",
    "Lambda.ServiceException",
    "Lambda.AWSLambdaException",
    "Lambda.SdkClientException",
    "Lambda.ClientExecutionTimeoutException",
    "Lambda.ResourceConflictException",
    "Lambda.ResourceNotReadyException",
)
# A task times out later than its function, so that a retry never overlaps the previous attempt.
_TASK_TIMEOUT_MARGIN = Duration.seconds(60)


class StateBuilder:
    """Creates the states of one workflow, and grants `role` the permissions that they need."""

    def __init__(self, scope: Construct, functions: Functions, bucket: s3.IBucket) -> None:
        self.scope = scope
        self._functions = functions
        self._bucket = bucket
        self.role = iam.Role(scope, "Role", assumed_by=iam.ServicePrincipal("states.amazonaws.com"))

    def create_invoke_task(
        self, state_name: str, function_name: str, payload: Mapping[str, str | bool] | None = None
    ) -> tasks.LambdaInvoke:
        function = self._functions[function_name]
        assert function.timeout is not None
        allow_actions(self.role, ["lambda:InvokeFunction"], [function.function_arn])
        task = tasks.LambdaInvoke(
            self.scope,
            state_name,
            lambda_function=function,
            payload=sfn.TaskInput.from_object(payload) if payload else None,
            payload_response_only=True,
            retry_on_service_exceptions=False,
            task_timeout=sfn.Timeout.duration(function.timeout.plus(_TASK_TIMEOUT_MARGIN)),
        )
        retry_on_transient_error(task, _TRANSIENT_INVOKE_ERRORS)
        task.add_retry(errors=[sfn.Errors.ALL], interval=Duration.seconds(1), backoff_rate=3, max_attempts=4)
        return task

    def create_step_loop(
        self, state_name: str, function_name: str, *, on_success: sfn.IChainable, on_failure: sfn.IChainable
    ) -> sfn.State:
        """Return a task that invokes `function_name` again for as long as its outcome is "wait"."""
        task = self.create_invoke_task(state_name, function_name)
        task.add_catch(on_failure, result_path=sfn.JsonPath.DISCARD)
        wait_state = sfn.Wait(self.scope, f"{state_name}: wait", time=sfn.WaitTime.seconds_path("$.seconds"))
        task.next(
            sfn.Choice(self.scope, f"{state_name}: outcome")
            .when(sfn.Condition.string_equals("$.outcome", "done"), on_success)
            .when(sfn.Condition.string_equals("$.outcome", "wait"), wait_state.next(task))
            .otherwise(on_failure)
        )
        return task

    def create_failure_handler(
        self, state_name: str, create_epilogue: Callable[[sfn.State], sfn.State] = lambda end_state: end_state
    ) -> sfn.State:
        """Return a task that marks the job or run as failed, followed by the Fail state `state_name`.

        `create_epilogue` returns the states between the two.
        """
        task = self.create_invoke_task(f"Record: {state_name.lower()}", "work_failed", EXECUTION_PAYLOAD)
        cause = "The record of the job or run contains the error."
        task.next(create_epilogue(sfn.Fail(self.scope, state_name, error="Offramp.WorkFailed", cause=cause)))
        return task

    def create_distributed_map(
        self,
        state_name: str,
        *,
        items_key_path: str,
        item_selector: Mapping[str, str | bool],
        max_concurrency: int,
        processor: sfn.State,
    ) -> sfn.DistributedMap:
        """Return a Map that runs `processor` for each item, as a child execution with a separate history.

        `items_key_path` is the JSONPath of the S3 key under which the items are stored as a JSON array.
        """
        allow_actions(
            self.role,
            ["s3:GetObject"],
            [self._bucket.arn_for_objects(f"{TEMPORARY_PREFIX}*")],
            wildcard_reason="The key of each item list contains its job, run or day.",
        )
        map_state = sfn.DistributedMap(
            self.scope,
            state_name,
            item_reader=sfn.S3JsonItemReader(bucket=self._bucket, key=sfn.JsonPath.string_at(items_key_path)),
            item_selector=item_selector,
            max_concurrency=max_concurrency,
            result_path=sfn.JsonPath.DISCARD,
        )
        map_state.add_retry(errors=["States.ItemReaderFailed"], interval=Duration.seconds(2), max_attempts=3)
        return map_state.item_processor(processor)

    def create_task_states(
        self,
        item_name: str,
        function_name: str,
        *,
        max_concurrency: int,
        on_success: sfn.IChainable,
        on_failure: sfn.IChainable,
    ) -> sfn.State:
        """Return states that run `function_name` for each task index of the plan. `item_name` names them.

        A distributed Map is reported to take seconds even when idle, and AWS does not document its behavior for an
        empty list, so it is used only for two or more tasks.
        """
        build_item = self.create_step_loop(
            f"Build a {item_name}",
            function_name,
            on_success=self.create_empty_result(f"The {item_name} is built"),
            on_failure=sfn.Fail(self.scope, f"The {item_name} failed", error="Offramp.PieceFailed"),
        )
        map_state = self.create_distributed_map(
            f"Each {item_name}",
            items_key_path="$.pieces",
            item_selector={**EXECUTION_PAYLOAD, "piece.$": "$$.Map.Item.Value"},
            max_concurrency=max_concurrency,
            processor=build_item,
        )
        map_state.add_catch(on_failure, result_path=sfn.JsonPath.DISCARD)
        all_built = sfn.Pass(self.scope, f"Every {item_name} is built", parameters=EXECUTION_PAYLOAD)
        map_state.next(all_built).next(on_success)

        build_only_item = self.create_step_loop(
            f"Build the only {item_name}", function_name, on_success=all_built, on_failure=on_failure
        )
        select_only_item = sfn.Pass(self.scope, f"One {item_name}", parameters={**EXECUTION_PAYLOAD, "piece": 0})
        return (
            sfn.Choice(self.scope, f"How many {item_name}s?")
            .when(build_count_condition("$.taskCount", 0), all_built)
            .when(build_count_condition("$.taskCount", 1), select_only_item.next(build_only_item))
            .otherwise(map_state)
        )

    def create_empty_result(self, state_name: str) -> sfn.Pass:
        """Return a state whose output is `{}`, because a Map collects all outputs in one payload of at most 256 KiB."""
        return sfn.Pass(self.scope, state_name, result=sfn.Result.from_object({}))


def build_count_condition(path: str, expected_count: int) -> sfn.Condition:
    """Return a condition that is false if `path` is absent, as when a deployment has not yet updated the function."""
    return sfn.Condition.and_(sfn.Condition.is_present(path), sfn.Condition.number_equals(path, expected_count))


def retry_on_transient_error(task: sfn.TaskStateBase | sfn.CustomState, errors: tuple[str, ...]) -> None:
    """Retry `task` for up to about 20 minutes on `errors`, which are throttling and AWS service errors."""
    task.add_retry(
        errors=list(errors),
        interval=Duration.seconds(2),
        max_attempts=24,
        max_delay=Duration.seconds(60),
        jitter_strategy=sfn.JitterType.FULL,
    )
