"""The attempts of a job, and of a run with large tables. One step holds an attempt's snapshot, and others read from it.

Parallel workflow branches cannot exchange values, so the snapshot id is passed in the execution's record. A step that
finds the snapshot lost advances the record to the next attempt. The remaining steps then do nothing, and the last one
tells the workflow to run both branches again.
"""

import time
from contextlib import suppress

from offramp.aws.errors import AwsError
from offramp.aws.record_store import RecordStore, retry_on_conflict
from offramp.aws.telemetry import logger
from offramp.common.clock import Clock
from offramp.engine.full.attempts import is_restart_allowed
from offramp.executions.models import Execution, ExecutionInactiveError, ExecutionT
from offramp.executions.repository import ExecutionRepository
from offramp.executions.step_runner import DependencyPendingError
from offramp.postgres.database import Database
from offramp.postgres.replica import query_replay_time, require_erasure_replayed
from offramp.postgres.session import SnapshotLostError

_HOLDER_POLL_INTERVAL_SECONDS = 0.3
_SNAPSHOT_POLL_INTERVAL_SECONDS = 0.1
_SNAPSHOT_TIMEOUT_SECONDS = 10


class AttemptCoordinator:
    def __init__(self, executions: ExecutionRepository, records: RecordStore, clock: Clock) -> None:
        self._executions = executions
        self._records = records
        self._clock = clock

    def hold_snapshot(self, database: Database, execution: Execution, **fields: object) -> None:
        """Export a snapshot, and keep it open until the tables are read or the attempt ends. An attempt gets only one.

        `fields` are saved together with the snapshot's id.
        """
        if execution.snapshot_id:
            return
        with database.open_snapshot_holder() as holder, suppress(ExecutionInactiveError, SnapshotLostError):
            require_erasure_replayed(query_replay_time(holder), execution.required_erasure_time)
            execution = self.save_fields_once(
                execution, "snapshot_id", snapshot_id=holder.snapshot, snapshot_created_at=self._clock(), **fields
            )
            while (
                execution.snapshot_id == holder.snapshot
                and not execution.has_read_tables
                and holder.can_hold_snapshot()
            ):
                time.sleep(_HOLDER_POLL_INTERVAL_SECONDS)
                with suppress(AwsError):
                    execution = self.reload_attempt(execution)

    def wait_for_snapshot(self, execution: ExecutionT) -> ExecutionT:
        """Return `execution` once it has a snapshot. Raises DependencyPendingError after _SNAPSHOT_TIMEOUT_SECONDS."""
        deadline = time.monotonic() + _SNAPSHOT_TIMEOUT_SECONDS
        while execution.snapshot_id is None:
            if time.monotonic() > deadline:
                raise DependencyPendingError
            time.sleep(_SNAPSHOT_POLL_INTERVAL_SECONDS)
            execution = self.reload_attempt(execution)
        return execution

    def reload_attempt(self, execution: ExecutionT) -> ExecutionT:
        """Return the stored record of `execution`. Raises SnapshotLostError if that has advanced to a later attempt."""
        current = self._executions.reload_active_execution(execution)
        if current.attempt_number != execution.attempt_number:
            raise SnapshotLostError
        return current

    def save_fields_once(self, execution: ExecutionT, guard_field: str, **fields: object) -> ExecutionT:
        """Save `fields` in the stored record unless its `guard_field` is already set, and return the stored record."""

        @retry_on_conflict
        def update_record() -> ExecutionT:
            current = self.reload_attempt(execution)
            if getattr(current, guard_field):
                return current
            return self._records.save_record(current.copy_with_changes(**fields))

        return update_record()

    def is_restart_allowed(self, execution: Execution) -> bool:
        """Return whether `execution` starts over if its snapshot is lost now, instead of continuing in newer ones."""
        now = self._clock()
        return is_restart_allowed(execution.attempt_number, now - (execution.snapshot_created_at or now))

    def start_next_attempt(self, execution: ExecutionT) -> ExecutionT:
        """Discard the snapshot and the plan, unless another step has or the tables are read. Return the record."""
        if execution.attempt_number:
            logger.warning("Snapshot lost", attempt=execution.attempt_number)
        cleared_fields = dict.fromkeys(("snapshot_id", "snapshot_created_at", *execution.ATTEMPT_FIELDS))
        try:
            return self.save_fields_once(
                execution, "has_read_tables", attempt_number=execution.attempt_number + 1, **cleared_fields
            )
        except SnapshotLostError:
            return self._executions.reload_active_execution(execution)
