"""The product's writes to its database, which continue while faults are injected."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from threading import Event

import psycopg

from tests.support.polling import wait_until

# Of the visitor ids of events that commit late.
LATE_COMMIT_PREFIX = "late"
_visitor_id_numbers = itertools.count()


class Traffic:
    def __init__(self, rng):
        self.write_counts = Counter()
        self._rng = rng

    @contextmanager
    def generate_writes(self, accounts):
        """Write to random ones of `accounts` in the background during the block."""
        stop_event = Event()

        def repeat_writes(writes, interval_seconds):
            while not stop_event.wait(interval_seconds):
                write = self._rng.choice(writes)
                with suppress(psycopg.OperationalError):  # The database is restarting.
                    write(self._rng.choice(accounts))
                    self.write_counts[write.__name__] += 1

        with ThreadPoolExecutor() as pool:
            # Erasures have a separate thread, because reporting one blocks while the service is down.
            frequent_writes = [self.transfer_funds] * 4 + [self.add_late_event, self.add_late_commit]
            writers = [
                pool.submit(repeat_writes, frequent_writes, 0.15),
                pool.submit(repeat_writes, [self.erase_person], 2),
            ]
            try:
                yield
            finally:
                stop_event.set()
        for writer in writers:
            writer.result()

    def transfer_funds(self, account):
        """Transfer from one of the first ten wallets to one of the last ten, and so usually across parts."""
        source_wallet = self._rng.randint(1, 10)
        target_wallet = account.wallet_count + 1 - self._rng.randint(1, 10)
        account.database.transfer_funds(account.id, source_wallet, target_wallet, self._rng.randint(1, 9))

    def add_late_event(self, account):
        """Add an event that occurred in the past and is received now."""
        now = datetime.now(UTC)
        self._add_event(account, "new", now - timedelta(days=self._rng.uniform(0, account.day_count)), now)

    def add_late_commit(self, account):
        """Add an event whose `received_at` is earlier than that of events which were already exported."""
        received_at = datetime.now(UTC) - timedelta(days=self._rng.uniform(0, min(account.day_count, 2.9)))
        self._add_event(account, LATE_COMMIT_PREFIX, received_at, received_at)

    def erase_person(self, account):
        rows = account.database.query_rows("select distinct visitor_id from events where app_id = %s", [account.id])
        if not rows:
            return
        [visitor_id] = self._rng.choice(sorted(rows))

        def try_delete_events():
            with suppress(psycopg.OperationalError):
                account.database.delete_events(account.id, visitor_id)
                return True
            return False

        wait_until(try_delete_events)
        started_at = datetime.now(UTC)
        account.report_erasure(visitor_id)
        account.erasure_start_times.append(started_at)
        account.erasure_times[visitor_id] = datetime.now(UTC)

    def _add_event(self, account, visitor_id_prefix, ts, received_at):
        visitor_id = f"{visitor_id_prefix}-{next(_visitor_id_numbers)}"
        account.database.add_event(account.id, visitor_id, ts=ts, received_at=received_at)
