"""The caller of a use case: an actor acting for one account."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from offramp.accounts.actors import Actor, Capability
from offramp.accounts.status import AccountStatus, raise_if_error
from offramp.aws.record_store import Change

ConditionFactory = Callable[[], Sequence[Change]]


def load_conditions_early(get_conditions: ConditionFactory) -> ConditionFactory:
    """Call `get_conditions` now, while its records are prefetched, and keep the result for the first commit.

    If one of the records has changed by then, that commit fails, and its retry calls `get_conditions` again.
    """
    unused_results = [get_conditions()]
    return lambda: unused_results.pop() if unused_results else get_conditions()


@dataclass(frozen=True)
class Caller:
    actor: Actor
    account_status: AccountStatus
    # Returns the condition checks to commit with the caller's action. Raises if the caller is no longer authorized.
    get_commit_conditions: ConditionFactory = tuple

    @property
    def account(self) -> str:
        """The storage id. SQL and displayed text need `account_status.account.id` instead."""
        return self.account_status.storage_id or self.account_status.account.id

    def require_capability(self, capability: Capability) -> None:
        self.actor.require_capability(capability)

    def require_data_access(self, capability: Capability) -> None:
        """Check `capability` and the account's status, before returning its data or a link or key to that data."""
        self.require_capability(capability)
        raise_if_error(self.account_status.data_access_error)
