"""The state of an account that persists when its warehouse export is configured or removed."""

from datetime import date

from pydantic import Field

from offramp.aws.record_store import QueueEntry, Record, RecordStore
from offramp.common.models import Timestamp

UNDELIVERED_ERASURES_QUEUE = "erasures"


class AccountState(Record):
    KIND = "state"

    closed_at: Timestamp | None = None
    access_until: Timestamp | None = None
    external_id: str | None = None
    next_file_number: int = 0
    last_scheduled_day: date | None = Field(default=None, alias="lastScheduled")
    last_scheduled_hour: Timestamp | None = None
    last_erasure_at: Timestamp | None = None
    erasures_pending_since: Timestamp | None = Field(default=None, alias="erasuresWaitingSince")
    dropped_notice_count: int = 0  # erasures for which no notice was or will be written

    @property
    def queue_entry(self) -> QueueEntry | None:
        if self.erasures_pending_since is None:
            return None
        return QueueEntry(UNDELIVERED_ERASURES_QUEUE, self.erasures_pending_since)


def get_account_state(records: RecordStore, account: str) -> AccountState:
    """Return the stored state of `account`, or a new, unsaved one."""
    return records.get_record(AccountState, account) or AccountState(account=account)
