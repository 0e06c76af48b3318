"""Builds one part of a job."""

from functools import partial
from typing import Any

from offramp.executions.step_runner import Answer, run_step
from offramp.full_export.jobs import Job, fail_job
from offramp.full_export.steps import build_job_part
from offramp_functions.bootstrap import service


def handler(event: dict[str, Any], _context: object) -> Answer:
    return run_step(service(), event, Job, partial(build_job_part, index=event["piece"]), fail_job)
