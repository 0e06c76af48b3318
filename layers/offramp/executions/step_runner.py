"""Runs one step of a workflow.

A step returns an `outcome` on which the workflow branches: `done`, `wait` (call the step again) or `stop`. Only
unexpected exceptions are raised, and without their messages, which the workflow's history would retain.
"""

import random
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from pydantic import Field

from offramp.aws.leases import LeaseUnavailableError
from offramp.aws.telemetry import log_exception, logger
from offramp.common.clock import Clock
from offramp.common.models import JsonModel
from offramp.errors import Code, OfframpError
from offramp.executions.models import ExecutionInactiveError, ExecutionT, Run, Status
from offramp.executions.repository import ExecutionRepository

StepResult = Mapping[str, Any]

MAX_QUEUE_TIME = timedelta(hours=6)

# The backoff doubles from one second up to _MAX_BACKOFF_SECONDS, so 7, 10 and 65 retries last about 2 minutes,
# 5 minutes and an hour.
_MAX_RETRIES_BY_CODE = {Code.STORE_UNAVAILABLE: 7, Code.REPLICA_LAGGING: 65}
_DEFAULT_MAX_RETRIES = 10
_MAX_BACKOFF_SECONDS = 60
# Each poll adds 9 events to a workflow's history, which is limited to 25,000, and both branches of a job can poll.
_MAX_POLL_INTERVAL_SECONDS = 40

_STOP_RESULT: StepResult = {"outcome": "stop"}


class DependencyPendingError(Exception):
    """The step must wait for another step. This does not count as a failed attempt."""


class StepCrashed(Exception):
    """Replaces an unexpected exception. Its message is the name of that exception's type."""


class StepInput(JsonModel):
    account: str
    id: str
    task_index: int | None = Field(default=None, alias="piece")
    attempt: int = 0  # of this step
    job_attempt: int | None = None
    table_attempt: int | None = None


class StepRunner:
    def __init__(self, executions: ExecutionRepository, clock: Clock) -> None:
        self._executions = executions
        self._clock = clock

    def run_step(
        self,
        event: Mapping[str, Any],
        execution_type: type[ExecutionT],
        action: Callable[[ExecutionT], StepResult | None],
        on_failure: Callable[[ExecutionT, OfframpError], None],
        after_success: Callable[[ExecutionT], StepResult] | None = None,
    ) -> StepResult:
        """Call `action` if the execution named in `event` is active, and return the step's payload.

        `on_failure` is called with an error that will not be retried. `after_success` is for a workflow's last step:
        it is called once the execution has succeeded, also when the step is repeated after crashing past its commit.
        """
        step = StepInput.model_validate(event)
        logger.append_keys(account=step.account, work=step.id, piece=step.task_index)
        try:
            execution = self._executions.find_execution(execution_type, step.account, step.id)
            if execution and execution.is_active:
                result = self._run_attempt(execution, step.attempt, action, on_failure)
            else:
                result = _STOP_RESULT
            if step.attempt and result["outcome"] != "wait":
                self._executions.delete_retry_status(step.account, step.id)
            if after_success or result is _STOP_RESULT:
                execution = self._executions.find_execution(execution_type, step.account, step.id)
                if execution and execution.status is Status.SUCCEEDED:
                    if after_success:
                        result = {"outcome": "done", **after_success(execution)}
                elif not (execution and execution.is_active):
                    # The step may have written a file after its execution was cancelled or its account deleted.
                    self._executions.delete_files(execution_type, step.account, step.id)
                    if execution_type is Run and (execution is None or execution.status is Status.FAILED):
                        self._executions.delete_ledger_objects(step.account, step.id)
        except Exception as error:
            log_exception(error)
            raise StepCrashed(type(error).__name__) from None
        logger.info("Step ended", outcome=result["outcome"])
        return step.model_dump(exclude_none=True) | {"attempt": 0} | dict(result)

    def _run_attempt(
        self,
        execution: ExecutionT,
        attempt: int,
        action: Callable[[ExecutionT], StepResult | None],
        on_failure: Callable[[ExecutionT, OfframpError], None],
    ) -> StepResult:
        try:
            return {"outcome": "done", **(action(execution) or {})}
        except ExecutionInactiveError:
            return _STOP_RESULT
        except (LeaseUnavailableError, DependencyPendingError):
            execution_age = self._clock() - execution.created_at
            if execution.status is Status.QUEUED and execution_age > MAX_QUEUE_TIME:
                on_failure(execution, LeaseUnavailableError())
                return _STOP_RESULT
            return {"outcome": "wait", "seconds": _choose_poll_interval_seconds(execution_age), "attempt": attempt}
        except OfframpError as error:
            logger.warning("Step failed", code=error.code, store_code=error.store_code, cause=error.message)
            if error.is_retryable and attempt < _MAX_RETRIES_BY_CODE.get(error.code, _DEFAULT_MAX_RETRIES):
                self._executions.save_retry_status(execution, error)
                return {"outcome": "wait", "seconds": min(_MAX_BACKOFF_SECONDS, 2**attempt), "attempt": attempt + 1}
            on_failure(execution, error)
            return _STOP_RESULT


def _choose_poll_interval_seconds(execution_age: timedelta) -> int:
    """Return an interval of at least one second, with jitter, that grows with `execution_age`."""
    max_seconds = min(_MAX_POLL_INTERVAL_SECONDS, 1 + execution_age.total_seconds() / 20)
    return round(random.uniform(max_seconds / 2, max_seconds)) or 1
