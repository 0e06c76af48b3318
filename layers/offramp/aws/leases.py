"""Exclusive leases in DynamoDB. A lease expires `LEASE_TTL` after its last renewal, so a dead holder frees its slot."""

import random
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from threading import Timer

from offramp.aws.errors import AwsError
from offramp.aws.record_store import DeleteRecord, Record, RecordStore, WriteConflictError
from offramp.common.clock import EPOCH, Clock
from offramp.common.models import Timestamp
from offramp.common.timers import run_periodically
from offramp.errors import Code, OfframpError

LEASE_TTL = timedelta(seconds=30)
_RENEWAL_INTERVAL_SECONDS = 5
# A holder that cannot renew stops its process this long before its lease expires.
_FENCE_MARGIN = timedelta(seconds=3)


class LeaseUnavailableError(OfframpError):
    """Every slot of the group is leased."""

    def __init__(self) -> None:
        super().__init__(Code.DATABASE_BUSY, "Too many exports are running. Try again shortly.", retry_after=5)


class Lease(Record):
    """Its id is the slot."""

    KIND = "lease"
    SPACE = "leases"
    TRANSIENT = True

    group: str
    holder: str
    expires_at: Timestamp

    @property
    def owner(self) -> str:
        return self.group


class LeaseManager:
    def __init__(self, records: RecordStore, clock: Clock, stop_process: Callable[[], object]) -> None:
        self._records = records
        self._clock = clock
        self._stop_process = stop_process

    @contextmanager
    def acquire_lease(self, group: str, slots: Sequence[int | str], *, timeout_seconds: float = 0) -> Iterator[None]:
        """Hold one of `slots` during the block. Raises LeaseUnavailableError if none is free within `timeout_seconds`.

        If the lease cannot be renewed, the process is stopped: nothing else is certain to end its connections and
        uploads before another holder acquires the slot.
        """
        lease = self._claim_slot(group, [str(slot) for slot in slots], time.monotonic() + timeout_seconds)
        fence_timer = self._start_fence_timer(lease.expires_at)

        def renew_lease() -> None:
            nonlocal lease, fence_timer
            with suppress(WriteConflictError, AwsError):
                stored_lease = self._records.get_record(Lease, group, lease.id)
                if stored_lease and stored_lease.holder == lease.holder:
                    lease = self._save_lease(stored_lease, lease.holder)
                    fence_timer.cancel()
                    fence_timer = self._start_fence_timer(lease.expires_at)

        try:
            with run_periodically(renew_lease, _RENEWAL_INTERVAL_SECONDS):
                yield
        finally:
            fence_timer.cancel()
            with suppress(WriteConflictError, AwsError):
                self._records.commit(DeleteRecord(lease))

    def has_active_lease(self, group: str) -> bool:
        """Return whether any slot of `group` is leased. Also deletes the group's expired leases."""
        is_leased = False
        for lease in self._records.query_records(Lease, group):
            if lease.expires_at > self._clock():
                is_leased = True
                continue
            try:
                self._records.commit(DeleteRecord(lease))
            except WriteConflictError:
                is_leased = True
        return is_leased

    def _claim_slot(self, group: str, slots: list[str], deadline: float) -> Lease:
        holder, backoff_seconds = secrets.token_hex(8), 0.02
        # Most slots are free, so trying one saves the query.
        with suppress(WriteConflictError):
            return self._save_lease(self._build_expired_lease(group, random.choice(slots)), holder)
        while True:
            leases_by_slot = {lease.id: lease for lease in self._records.query_records(Lease, group)}
            for slot in random.sample(slots, len(slots)):
                lease = leases_by_slot.get(slot) or self._build_expired_lease(group, slot)
                if lease.expires_at <= self._clock():
                    with suppress(WriteConflictError):
                        return self._save_lease(lease, holder)
            if time.monotonic() >= deadline:
                raise LeaseUnavailableError
            time.sleep(random.uniform(0, backoff_seconds))
            backoff_seconds = min(2 * backoff_seconds, 0.5)

    @staticmethod
    def _build_expired_lease(group: str, slot: str) -> Lease:
        """Return an unsaved lease. Saving it fails if `slot` has a record."""
        return Lease(account="", id=slot, group=group, holder="", expires_at=EPOCH)

    def _save_lease(self, lease: Lease, holder: str) -> Lease:
        return self._records.save_record(lease.copy_with_changes(holder=holder, expires_at=self._clock() + LEASE_TTL))

    def _start_fence_timer(self, expires_at: datetime) -> Timer:
        timer = Timer((expires_at - _FENCE_MARGIN - self._clock()).total_seconds(), self._stop_process)
        timer.daemon = True
        timer.start()
        return timer
