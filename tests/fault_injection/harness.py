"""A stack for fault injection: it has a dedicated database server, and every call to AWS passes through a proxy."""

import itertools
import os
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import psutil
import pytest

from offramp.aws.clients import AwsClients
from offramp.aws.leases import Lease
from offramp.aws.record_store import WriteConflictError
from offramp.aws.settings import load_settings
from offramp.common.timers import run_periodically
from offramp.context import ServiceContext
from offramp.executions.models import Lock
from offramp.maintenance.reconciler import reconcile
from offramp.warehouse_export.models import WarehouseConfig
from offramp.warehouse_export.tables.models import get_table_export_state
from offramp_cli.local import names
from offramp_cli.local.postgres import run_embedded_postgres
from tests.fault_injection.account import RetryingAccount
from tests.fault_injection.product import CATALOG, Product
from tests.fault_injection.proxy import CUSTOMER_BUCKET, start_proxy
from tests.fault_injection.workers import WorkerRegistry
from tests.support.polling import wait_until
from tests.support.stack import start_stack


class FaultHarness:
    def __init__(self, stack, proxy, product, connection_cap):
        self.stack, self.proxy, self.product, self.connection_cap = stack, proxy, product, connection_cap
        self.deliveries = []
        """The key and content of each file uploaded to the customer's bucket, in upload order."""
        self.expires_leases_early = True
        """Whether a dead worker's lease expires immediately, instead of after `LEASE_TTL`."""
        self._environment = stack.settings | stack.emulator.environment
        with patch.dict(os.environ, self._environment):
            self._clients, self._settings = AwsClients(), load_settings(CATALOG.parent)
            context = self._create_context()
        self._clients.dynamodb = stack.client("dynamodb")
        self.records, self.connection_pools = context.records, context.connection_pools
        state_machines = stack.client("stepfunctions").list_state_machines()["stateMachines"]
        # The schedules come first: one that ends between two listings has already started its runs.
        self._state_machine_arns = sorted(
            (state_machine["stateMachineArn"] for state_machine in state_machines),
            key=lambda arn: arn in (stack.workflows["full"], stack.workflows["warehouse"]),
        )
        self._leases_by_holder = {}
        self._sequence_numbers = itertools.count(1)
        proxy.stack, proxy.workers, proxy.observers = stack, WorkerRegistry(stack), [self._record_call]
        stack.client("s3").create_bucket(
            Bucket=CUSTOMER_BUCKET, CreateBucketConfiguration={"LocationConstraint": names.REGION}
        )

    def create_account(self, *, wallet_count=20, event_count=30, day_count=2, account_id=None):
        account_id = account_id or f"account-{next(self._sequence_numbers):03}"
        self.product.add_account(account_id, wallet_count=wallet_count, event_count=event_count, day_count=day_count)
        return RetryingAccount(self.stack, self.product, account_id, self, wallet_count, day_count)

    def require_fan_out(self, account):
        """Make the next run of `account` build its tables in a held snapshot, as it does after a large change."""
        self.records.commit(get_table_export_state(self.records, account.id).copy_with_changes(needs_fan_out=True))

    def generate_schedule_time(self):
        """Return the daily trigger's time on a day for which it has not fired yet."""
        return datetime(2020, 1, 1, 4, 2, tzinfo=UTC) + timedelta(days=next(self._sequence_numbers))

    def run_reconciler(self, clock_offset):
        """Run the reconciler in this process, with its clock advanced by `clock_offset`."""
        with patch.dict(os.environ, self._environment):
            reconcile(self._create_context(clock_offset))

    def list_running_workflows(self):
        """Return the ARNs of the running Step Functions executions."""
        stepfunctions = self.stack.client("stepfunctions")
        return [
            execution["executionArn"]
            for arn in self._state_machine_arns
            for execution in stepfunctions.list_executions(stateMachineArn=arn, statusFilter="RUNNING")["executions"]
        ]

    def scan_records(self, record_type):
        """Return the stored records of `record_type` of all accounts, including expired ones."""
        paginator = self.stack.client("dynamodb").get_paginator("scan")
        pages = paginator.paginate(
            TableName=self.stack.transient_table if record_type.TRANSIENT else self.stack.records_table,
            FilterExpression="begins_with(sk, :kind)",
            ExpressionAttributeValues={":kind": {"S": f"{record_type.KIND}#"}},
        )
        return [record_type.model_validate_json(item["body"]["S"]) for page in pages for item in page["Items"]]

    def list_active_leases(self):
        return [lease for lease in self.scan_records(Lease) if lease.expires_at > datetime.now(UTC)]

    def wait_for_executions(self):
        """Wait until no job or run is active. Runs the reconciler whenever one is active without a workflow."""

        def is_every_execution_finished():
            # The present comes first: a run that the reconciler creates must not be dated after the later ones.
            for clock_offset in (timedelta(), timedelta(minutes=5)):
                if self.list_running_workflows():
                    return False
                if not self.scan_records(Lock):
                    return True
                self.run_reconciler(clock_offset)
            return False

        # Polling more often would slow the emulator.
        wait_until(is_every_execution_finished, timeout_seconds=600, poll_interval_seconds=0.4)

    def wait_until_idle(self):
        """Wait until no execution, lease or database session is left."""
        self.wait_for_executions()
        wait_until(lambda: not self.list_active_leases())
        wait_until(lambda: not self.product.count_sessions())

    def expire_leases(self):
        """Expire the leases of dead workers, if `expires_leases_early` is set."""
        for holder, (lease, process) in list(self._leases_by_holder.items()):
            if self.expires_leases_early and not _is_alive(process):
                stored_lease = self.records.get_record(Lease, lease.group, lease.id)
                if stored_lease and stored_lease.holder == holder:
                    with suppress(WriteConflictError):
                        self.records.save_record(stored_lease.copy_with_changes(expires_at=datetime.now(UTC)))
                self._leases_by_holder.pop(holder, None)

    def _record_call(self, call):
        if call.service == "store" and call.method == "PUT":
            self.deliveries.append((call.path.removeprefix(f"/{CUSTOMER_BUCKET}/").replace("%3D", "="), call.body))
        elif call.operation == "PutItem" and call.json["Item"]["sk"]["S"].startswith(f"{Lease.KIND}#") and call.worker:
            lease = Lease.model_validate_json(call.json["Item"]["body"]["S"])
            self._leases_by_holder[lease.holder] = lease, call.worker.process
        now = datetime.now(UTC)
        for holder, (lease, _) in list(self._leases_by_holder.items()):
            if lease.expires_at < now:
                self._leases_by_holder.pop(holder, None)

    def _create_context(self, clock_offset=timedelta()):
        return ServiceContext(
            self._settings, lambda: datetime.now(UTC) + clock_offset, stop_process=lambda: None, clients=self._clients
        )


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def start_fault_harness(connection_cap=16):
    """The workflows' concurrency is that of the default cap, so only the leases enforce a lower `connection_cap`."""
    log_settings = {"log_connections": "on", "log_disconnections": "on", "log_line_prefix": "%p %u "}
    with run_embedded_postgres(log_settings) as server, start_proxy() as proxy:
        product = Product.create_product(server, connection_limit=connection_cap)
        environment = {"AWS_ENDPOINT_URL": proxy.url, "OFFRAMP_CONNECTION_CAP": str(connection_cap)}
        with start_stack(product.reader_dsn, CATALOG, environment=environment) as stack:
            harness = FaultHarness(stack, proxy, product, connection_cap)
            with run_periodically(harness.expire_leases, 0.5):
                yield harness


@pytest.fixture(scope="session")
def session_fault_harness():
    with start_fault_harness(connection_cap=10) as harness:
        yield harness


@pytest.fixture
def fault_harness(session_fault_harness):
    """Removes every warehouse export afterwards, because a later test's daily trigger would run them all."""
    yield session_fault_harness
    for config in session_fault_harness.scan_records(WarehouseConfig):
        session_fault_harness.stack.manage("DELETE", config.account, "/warehouse").raise_for_status()
