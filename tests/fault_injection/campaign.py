"""Rounds of faults against running exports. After each round's retries have finished, all invariants are checked."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Event

from offramp.engine.full.attempts import MAX_ATTEMPTS
from offramp.executions.models import Lock
from offramp.warehouse_export.models import ErasureNotice
from tests.fault_injection.checks import (
    check_full_export,
    check_hourly_run,
    check_mail,
    check_retention,
    check_warehouse,
    request_job,
)
from tests.fault_injection.faults import ABORT_EXECUTION, DOWNLOAD_STEPS, STEPS
from tests.fault_injection.injector import ArmedFault, Injector
from tests.fault_injection.loading import (
    DuckDbLoadTarget,
    PostgresLoadTarget,
    check_pulled_export,
    load_export_with_faults,
    pull_export,
)
from tests.fault_injection.mirror import Mirror
from tests.fault_injection.product import TABLE_NAMES
from tests.fault_injection.table_checks import check_tables
from tests.fault_injection.traffic import Traffic
from tests.support.polling import wait_until

# Slightly more rows than fit in one part.
LARGE_WALLET_COUNT = 251_000
# None is a document without an object.
_SMALL_FILE_SIZES = (0, None, 100, 5_000, 70_000, 300_000)
# It is read in three ranges, and its part is a multipart upload.
_LARGE_FILE_BYTES = 9 * 2**20
# How often a round starts the exports, if faults are still armed.
_MAX_TRIGGERS_PER_ROUND = 4
# A workflow calls a step five times before it fails.
_MIN_FATAL_FAULT_COUNT = 4
# The total backoff between those calls, as the test stack scales it.
_MIN_FATAL_OUTAGE_SECONDS = 8


@dataclass(frozen=True)
class Round:
    fault_kinds: tuple
    severity: int
    frequency: str = "daily"
    event_format: str = "ndjson"
    backfill_day_count: int = 2


class Campaign:
    def __init__(self, harness, seed, target_database, directory):
        """`offramp load` writes to `target_database`, whose server is restarted. All files go under `directory`."""
        self.harness = harness
        self._rng = random.Random(f"plan {seed}")
        self._injector = Injector(harness, random.Random(f"injector {seed}"))
        self._traffic = Traffic(random.Random(f"traffic {seed}"))
        self._directory = directory
        self._load_targets = [PostgresLoadTarget(target_database), DuckDbLoadTarget(directory / "target.duckdb")]
        self._accounts, self._mirrors_by_account_id = [], {}
        self._large_account = self._create_account(
            _SMALL_FILE_SIZES, wallet_count=LARGE_WALLET_COUNT, event_count=300, day_count=1, frequency="hourly"
        )
        self._outcomes_by_execution_id = {}
        self._round_start_index = 0

    @property
    def injected_faults(self):
        return self._injector.injected_faults

    def run_round(self, round_):
        """Inject one fault of each of the round's kinds into the exports of two accounts, and into the commands.

        The large account has been through all earlier rounds. The new one has the round's settings.
        """
        injector, large_account = self._injector, self._large_account
        new_account = self._create_account(
            (*_SMALL_FILE_SIZES, _LARGE_FILE_BYTES),
            wallet_count=20_000,
            event_count=120,
            day_count=round_.backfill_day_count,
            frequency=round_.frequency,
            eventFormat=round_.event_format,
        )
        accounts, key = [large_account, new_account], new_account.create_key()
        self._round_start_index, pull_directories = len(self.injected_faults), []
        faults = [ArmedFault.choose_target(kind, self._rng) for kind in round_.fault_kinds]
        self.harness.require_fan_out(large_account)
        with injector.arm_faults(faults, round_.severity):
            with self._traffic.generate_writes(accounts):
                for trigger_index in range(_MAX_TRIGGERS_PER_ROUND):
                    self._start_scheduled_runs(accounts, is_hourly=round_.frequency == "hourly" or trigger_index % 2)
                    request_job(large_account)
                    pull_directories.append(self._directory / f"{new_account.id}-pull-{trigger_index}")
                    self._run_download_commands(accounts, key, pull_directories[-1])
                    if not injector.is_fault_armed(STEPS + DOWNLOAD_STEPS):
                        break
                    for fault in injector.armed_faults:
                        if fault.step in STEPS + DOWNLOAD_STEPS:
                            fault.skip_count, fault.writes_only = 0, False
            for target in self._load_targets:
                load_export_with_faults(injector, pull_directories[-1], target)
        self._wait_for_executions()
        self.harness.wait_until_idle()
        self._check_accounts(accounts)
        for pull_directory in pull_directories:
            check_pulled_export(new_account, pull_directory)
        check_mail(new_account)
        self._mirrors_by_account_id[new_account.id].check_withdrawal()

    def check_retention(self):
        """Call this last: it deletes the exports."""
        check_retention(self.harness, self._accounts)

    def format_report(self):
        faults = self.injected_faults
        counters_by_title = {
            f"{len(faults)} faults injected": Counter(fault.kind.name for fault in faults),
            "Faults by step": Counter(fault.step for fault in faults),
            "Faults by workload": Counter(fault.workload for fault in faults),
            "Writes to the source": self._traffic.write_counts,
            "Executions checked": Counter(self._outcomes_by_execution_id.values()),
        }
        return "\n".join(
            f"{title}:\n" + "".join(f"{count:6}  {name}\n" for name, count in sorted(counter.items()))
            for title, counter in counters_by_title.items()
        )

    def _create_account(self, file_sizes, *, wallet_count, event_count, day_count, **settings):
        """Also adds an account whose id begins with the new one's, and that has the same wallet ids and file keys."""
        account = self.harness.create_account(wallet_count=wallet_count, event_count=event_count, day_count=day_count)
        account.add_documents(file_sizes)
        account.configure_delivery(table_names=TABLE_NAMES, **settings)
        other_account = self.harness.create_account(account_id=f"{account.id}0")
        other_account.add_documents([100] * len(file_sizes))
        self.harness.product.transfer_funds(other_account.id, 1, 2, 50)
        self._accounts.append(account)
        self._mirrors_by_account_id[account.id] = Mirror(account, self._directory / f"{account.id}-mirror")
        return account

    def _start_scheduled_runs(self, accounts, is_hourly):
        stack = self.harness.stack
        if is_hourly:
            triggers = [partial(stack.fire_hourly, account.generate_hourly_schedule_time()) for account in accounts]
        else:
            triggers = [partial(stack.fire_daily, self.harness.generate_schedule_time())]
        self._injector.fire_last_trigger = lambda: [fire_trigger() for fire_trigger in triggers]
        self._injector.fire_last_trigger()

    def _run_download_commands(self, accounts, key, pull_directory):
        """Pull an export with `key`, and sync after each run of `accounts`, until all executions have finished."""
        mirrors, stop_event = [self._mirrors_by_account_id[account.id] for account in accounts], Event()

        def sync_mirrors():
            is_last_pass = False
            while not is_last_pass:
                is_last_pass = stop_event.wait(0.2)
                for mirror in filter(Mirror.is_outdated, mirrors):
                    mirror.run_sync_command(self._injector)

        with ThreadPoolExecutor() as pool:
            sync_task = pool.submit(sync_mirrors)
            try:
                pull_export(self._injector, key, pull_directory)
                self._wait_for_executions()
            finally:
                stop_event.set()
        sync_task.result()

    def _wait_for_executions(self):
        """Waits twice, because a duplicate trigger in the background can start another execution."""
        self.harness.wait_for_executions()
        wait_until(lambda: not self._injector.has_background_tasks())
        self.harness.wait_for_executions()

    def _check_accounts(self, accounts):
        for account in accounts:
            for job in self._select_unchecked_executions(account.list_jobs()):
                self._check_outcome(job, "job")
                if job["status"] == "succeeded":
                    check_full_export(account, job)
            for run in self._select_unchecked_executions(account.list_runs()):
                self._check_outcome(run, "run")
            # Before the requested run, which would make up for anything that hourly runs have missed.
            if account.get_warehouse()["frequency"] == "hourly":
                check_hourly_run(account)
        for account, run_id in [(account, account.start_run()) for account in accounts]:
            assert {run["status"] for run in account.complete_runs(run_id)} == {"succeeded"}
            check_warehouse(account)
            check_tables(account)
            self._mirrors_by_account_id[account.id].check_equals_source()
        assert not self.harness.scan_records(ErasureNotice)
        assert not self.harness.scan_records(Lock)

    def _select_unchecked_executions(self, executions):
        return [execution for execution in executions if execution["id"] not in self._outcomes_by_execution_id]

    def _check_outcome(self, execution, execution_kind):
        """An execution may fail only if it was aborted, or if the faults outnumbered or outlasted its retries."""
        outcome = execution["error"]["code"] if execution["error"] else execution["status"]
        suffix = ", not consistent" if execution.get("consistent") is False else ""
        self._outcomes_by_execution_id[execution["id"]] = f"{execution_kind} {outcome}{suffix}"
        faults = [fault for fault in self.injected_faults if fault.execution_id == execution["id"]]
        match outcome:
            case "WORKFLOW_STOPPED" if self._injector.severity >= _MIN_FATAL_OUTAGE_SECONDS:
                pass
            case "WORKFLOW_STOPPED":
                was_aborted = any(fault.kind == ABORT_EXECUTION for fault in faults)
                assert was_aborted or len(faults) >= _MIN_FATAL_FAULT_COUNT, (execution, faults)
            case "CANCELLED":
                # A repeated request replaces a job if a person was erased in between.
                assert "has replaced this one" in execution["error"]["message"], execution
            case "QUERY_FAILED":
                # The tables of a run never continue in a second snapshot.
                assert f"each of {MAX_ATTEMPTS} attempts" in execution["error"]["message"], execution
            case "STORE_UNAVAILABLE":
                round_faults = self.injected_faults[self._round_start_index :]
                assert any(fault.kind.service == "store" for fault in round_faults), execution
            case _:
                assert outcome == "succeeded", (execution, faults)
