"""Storage of executions: their records and locks, their plans and output files, and their workflows."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from offramp.accounts.actors import ActorIdentity
from offramp.accounts.state import get_account_state
from offramp.aws.errors import AwsError
from offramp.aws.object_store import ObjectStore, build_prefix
from offramp.aws.record_store import (
    Change,
    ConditionCheck,
    DeleteRecord,
    RecordStore,
    WriteConflictError,
    retry_on_conflict,
)
from offramp.aws.state_machines import StateMachines
from offramp.aws.telemetry import log_exception
from offramp.common.clock import Clock
from offramp.common.ids import generate_id
from offramp.common.models import Failure, JsonModel
from offramp.errors import Code, OfframpError
from offramp.executions.models import (
    PLAN_NAME,
    TASK_LIST_NAME,
    Execution,
    ExecutionInactiveError,
    ExecutionT,
    Lock,
    OutputFile,
    RetryStatus,
    Status,
)

PlanT = TypeVar("PlanT", bound=JsonModel)


class ExecutionRepository:
    """The `build_*` methods write nothing: the caller commits their results together with its own changes."""

    def __init__(self, records: RecordStore, objects: ObjectStore, state_machines: StateMachines, clock: Clock) -> None:
        self._records = records
        self._objects = objects
        self._state_machines = state_machines
        self._clock = clock

    def find_execution(self, execution_type: type[ExecutionT], account: str, execution_id: str) -> ExecutionT | None:
        return self._records.get_record(execution_type, account, execution_id)

    def get_execution(self, execution_type: type[ExecutionT], account: str, execution_id: str) -> ExecutionT:
        """Like `find_execution`, but raises NOT_FOUND instead of returning None."""
        if (execution := self.find_execution(execution_type, account, execution_id)) is None:
            raise OfframpError(Code.NOT_FOUND, f"The account has no such {execution_type.KIND}. Check the id.")
        return execution

    def find_active_execution(self, execution_type: type[ExecutionT], account: str) -> ExecutionT | None:
        lock = self._records.get_record(Lock, account, execution_type.KIND)
        execution = self.find_execution(execution_type, account, lock.execution_id) if lock else None
        return execution if execution and execution.is_active else None

    def reload_active_execution(self, execution: ExecutionT) -> ExecutionT:
        """Return the current record of `execution`. Raises ExecutionInactiveError if it has ended or was deleted."""
        current = self.find_execution(type(execution), execution.account, execution.id)
        if current is None or not current.is_active:
            raise ExecutionInactiveError
        return current

    def build_execution(self, execution_type: type[ExecutionT], account: str, started_by: ActorIdentity) -> ExecutionT:
        now = self._clock()
        return execution_type(
            account=account,
            id=generate_id(now),
            started_by=started_by,
            created_at=now,
            required_erasure_time=get_account_state(self._records, account).last_erasure_at,
        )

    def build_start_changes(self, execution: Execution) -> list[Change]:
        """Return the changes that save `execution` with its lock. Raises WriteConflictError if another is active.

        A lock whose execution no longer exists, as after an interrupted account deletion, is taken over.
        """
        lock = self._records.get_record(Lock, execution.account, execution.KIND)
        if lock is None:
            return [execution, Lock(account=execution.account, id=execution.KIND, execution_id=execution.id)]
        if self.find_active_execution(type(execution), execution.account):
            raise WriteConflictError
        return [execution, lock.copy_with_changes(execution_id=execution.id)]

    def build_finish_changes(
        self, execution: Execution, status: Status, *, successor: Execution | None = None, **fields: Any
    ) -> list[Change]:
        """Return the changes that end the active `execution` with `status` and `fields`, and release its lock.

        A `successor` takes over the lock instead, so that no other execution can start between the two.
        """
        if status is Status.SUCCEEDED:
            fields["expires_at"] = execution.files_expire_at
        finished_execution = execution.copy_with_changes(status=status, finished_at=self._clock(), **fields)
        if (lock := self._records.get_record(Lock, execution.account, execution.KIND)) is None:
            return [finished_execution]
        if successor:
            return [finished_execution, successor, lock.copy_with_changes(execution_id=successor.id)]
        return [finished_execution, DeleteRecord(lock)]

    def build_cancel_changes(self, execution: Execution, reason: str) -> list[Change]:
        """Return the changes that fail `execution` as CANCELLED. Its workflow then stops at its next step."""
        return self.build_finish_changes(execution, Status.FAILED, error=Failure(code=Code.CANCELLED, message=reason))

    def start_workflow(self, execution: Execution) -> None:
        """Start the workflow of `execution`. Idempotent, because it is named after `execution.id`.

        A failure is logged, not raised: the reconciler tries again.
        """
        input_json = execution.model_dump_json(include={"account", "id"})
        try:
            self._state_machines.start_execution(execution.WORKFLOW, execution.id, input_json)
        except AwsError as error:
            log_exception(error)

    def get_workflow_status(self, execution: Execution) -> str | None:
        """Return the Step Functions status of `execution`'s workflow, or None if it was never started."""
        return self._state_machines.get_execution_status(execution.WORKFLOW, execution.id)

    def store_plan(self, execution: Execution, plan: JsonModel, task_count: int) -> str:
        """Store `plan` and its task list under a new prefix, and return the prefix.

        A step that is delivered twice can plan twice. The prefix that is committed as `plan_prefix` takes effect.
        """
        prefix = f"{execution.build_prefix('work')}{secrets.token_hex(4)}/"
        self._objects.put_object(prefix + PLAN_NAME, plan.model_dump_json().encode())
        self._objects.put_object(prefix + TASK_LIST_NAME, json.dumps(list(range(task_count))).encode())
        return prefix

    def load_plan(self, execution: Execution, plan_type: type[PlanT], prefix: str | None = None) -> PlanT:
        """Return the plan under `prefix`, by default that of `execution`. The process caches the last one loaded."""
        plan = _read_plan(self._objects, f"{prefix or execution.plan_prefix}{PLAN_NAME}", plan_type)
        assert isinstance(plan, plan_type)
        return plan

    def find_output_file(self, execution: Execution, number: int) -> OutputFile | None:
        return self._records.get_record(OutputFile, execution.account, execution.build_output_file_id(number))

    def list_output_files(self, execution: Execution, *, after: int = 0) -> Iterator[OutputFile]:
        """Yield the output files of `execution` whose numbers are greater than `after`, in order."""
        after_id = execution.build_output_file_id(after) if after else None
        return self._records.query_records(
            OutputFile, execution.account, id_prefix=execution.output_file_id_prefix, after=after_id
        )

    @retry_on_conflict
    def record_output_file(self, execution: Execution, output_file: OutputFile) -> OutputFile:
        """Save `output_file` unless its number is already recorded, and return the recorded one.

        Raises ExecutionInactiveError if `execution` has ended.
        """
        current = self.reload_active_execution(execution)
        recorded_file = self.find_output_file(execution, output_file.number)
        return recorded_file or self._records.save_record(output_file, ConditionCheck(current))

    def find_retry_status(self, account: str, execution_id: str) -> RetryStatus | None:
        return self._records.get_record(RetryStatus, account, execution_id)

    def save_retry_status(self, execution: Execution, error: OfframpError) -> None:
        """Record that a step of `execution` is retried after `error`. It is informational, so a failure is ignored."""
        with suppress(WriteConflictError, AwsError, ExecutionInactiveError):
            stored = self.find_retry_status(execution.account, execution.id)
            retry_status = RetryStatus(
                account=execution.account,
                id=execution.id,
                revision=stored.revision if stored else None,
                error=Failure.from_error(error),
                failed_at=self._clock(),
            )
            self._records.commit(retry_status, ConditionCheck(self.reload_active_execution(execution)))

    def delete_retry_status(self, account: str, execution_id: str) -> None:
        with suppress(WriteConflictError, AwsError):
            self._records.delete_records(RetryStatus, account, [execution_id])

    def delete_files(self, execution_type: type[Execution], account: str, execution_id: str) -> None:
        """Delete an execution's output files, their records and its temporary files.

        It reads no execution record, so it also works after the account was deleted.
        """
        for retention_class in (execution_type.RETENTION_CLASS, "work"):
            self._objects.delete_prefix(build_prefix(retention_class, account, execution_id))
        self._records.delete_account_records(account, OutputFile, id_prefix=execution_id)

    def delete_ledger_objects(self, account: str, run_id: str) -> None:
        """Delete the ledger and the fingerprints of a run that did not succeed."""
        self._objects.delete_prefix(build_prefix("ledgers", account, run_id))


@lru_cache(maxsize=1)
def _read_plan(objects: ObjectStore, key: str, plan_type: type[JsonModel]) -> JsonModel:
    return plan_type.model_validate_json(objects.get_object(key))
