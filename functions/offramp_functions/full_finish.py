"""Writes a job's manifest."""

from typing import Any

from offramp.executions.step_runner import Answer, run_step
from offramp.full_export.jobs import Job, fail_job
from offramp.full_export.steps import finish_job, tidy_up
from offramp_functions.bootstrap import service


def handler(event: dict[str, Any], _context: object) -> Answer:
    return run_step(service(), event, Job, finish_job, fail_job, after_success=tidy_up)
