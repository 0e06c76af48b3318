"""When a request for a full export replaces the active job instead of joining it."""

from offramp.accounts.audit import Action
from offramp.aws.record_store import Change
from offramp.common.deployment import CHECK_ACTOR_ID_PREFIX
from offramp.common.models import Failure
from offramp.context import ServiceContext
from offramp.errors import Code
from offramp.executions.models import Job, Status


def is_job_joinable(active_job: Job, new_job: Job) -> bool:
    """Return whether a request for `new_job` can get `active_job` instead.

    It cannot if an erasure was reported between their creation, or if the deployment check, which withdraws its job,
    started `active_job`.
    """
    if active_job.started_by.id.startswith(CHECK_ACTOR_ID_PREFIX) and active_job.started_by != new_job.started_by:
        return False
    erased_at = new_job.required_erasure_time
    return erased_at is None or active_job.is_erasure_visible(erased_at)


def build_replacement_changes(context: ServiceContext, active_job: Job, new_job: Job) -> list[Change]:
    """Return the changes that cancel `active_job` and pass its lock to `new_job`."""
    message = f"The newer job {new_job.id} has replaced this one, as happens after data is erased. Use that job."
    failure = Failure(code=Code.CANCELLED, message=message)
    changes = context.executions.build_finish_changes(active_job, Status.FAILED, successor=new_job, error=failure)
    entry = context.audit_trail.build_entry(
        new_job.account, new_job.started_by, Action.JOB_CANCELLED, {"job": active_job.id, "replacedBy": new_job.id}
    )
    return [*changes, entry]
