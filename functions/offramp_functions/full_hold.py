"""Holds a job's snapshot."""

from typing import Any

from offramp.executions.step_runner import Answer, run_step
from offramp.full_export.jobs import Job, fail_job
from offramp.full_export.steps import hold_snapshot
from offramp_functions.bootstrap import service


def handler(event: dict[str, Any], _context: object) -> Answer:
    return run_step(service(), event, Job, hold_snapshot, fail_job)
