"""The composition root: constructs the objects of `aws`, `accounts` and `executions`."""

import os
from collections.abc import Callable
from functools import cached_property

from offramp.accounts.audit import AuditTrail
from offramp.accounts.bindings import BindingRepository
from offramp.accounts.keys import EXPORT_KEYS, READ_KEYS, KeyManager
from offramp.accounts.lookup import AccountLookup
from offramp.accounts.mail_outbox import MailOutbox
from offramp.accounts.portal_forms import PortalFormStore
from offramp.accounts.portal_sessions import PortalSessionManager
from offramp.aws.clients import AwsClients
from offramp.aws.database_connector import DatabaseConnector
from offramp.aws.encryption import SecretCipher
from offramp.aws.leases import LeaseManager
from offramp.aws.messaging import EventPublisher, MailSender
from offramp.aws.object_store import ObjectStore
from offramp.aws.rate_limiter import RateLimiter
from offramp.aws.record_store import RecordStore
from offramp.aws.settings import Settings
from offramp.aws.state_machines import StateMachines
from offramp.catalog.model import Catalog
from offramp.common.clock import Clock, utc_now
from offramp.common.connection_slots import ConnectionPools
from offramp.executions.attempts import AttemptCoordinator
from offramp.executions.models import Job, Run
from offramp.executions.repository import ExecutionRepository
from offramp.executions.step_runner import StepRunner


def _exit_process() -> None:
    os._exit(1)


class ServiceContext:
    """The dependencies of the use cases and workflow steps. One instance serves a process.

    Each member is constructed on first use. `stop_process` is called when a lease cannot be renewed in time.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Clock = utc_now,
        stop_process: Callable[[], object] = _exit_process,
        clients: AwsClients | None = None,
    ) -> None:
        self.settings = settings
        self.clock = clock
        self._stop_process = stop_process
        self._clients = clients or AwsClients()

    def create_unfenced_copy(self) -> "ServiceContext":
        """Return a context that shares only the AWS clients, and that a lost lease does not stop."""
        return ServiceContext(self.settings, self.clock, stop_process=lambda: None, clients=self._clients)

    @cached_property
    def catalog(self) -> Catalog:
        # Imported late: the loader imports sqlglot, which would slow the cold start of every function.
        from offramp.catalog.loader import load_catalog

        return load_catalog(self.settings.config_directory / "catalog.toml")

    @cached_property
    def connection_pools(self) -> ConnectionPools:
        return ConnectionPools.from_cap(self.settings.connection_cap)

    @cached_property
    def records(self) -> RecordStore:
        return RecordStore(self._clients, self.settings.records_table, self.settings.transient_table, self.clock)

    @cached_property
    def objects(self) -> ObjectStore:
        return ObjectStore(self._clients, self.settings.bucket)

    @cached_property
    def leases(self) -> LeaseManager:
        return LeaseManager(self.records, self.clock, self._stop_process)

    @cached_property
    def rate_limiter(self) -> RateLimiter:
        return RateLimiter(self.records, self.clock)

    @cached_property
    def encryption(self) -> SecretCipher:
        return SecretCipher(self._clients, self.settings.secrets_key)

    @cached_property
    def database_connector(self) -> DatabaseConnector:
        return DatabaseConnector(self._clients, self.settings, self.leases, self.connection_pools.lookups)

    @cached_property
    def event_publisher(self) -> EventPublisher:
        return EventPublisher(self._clients, self.settings.event_bus)

    @cached_property
    def mail_sender(self) -> MailSender:
        return MailSender(self._clients, self.settings.sender)

    @cached_property
    def state_machines(self) -> StateMachines:
        arns = {Job.WORKFLOW: self.settings.full_workflow, Run.WORKFLOW: self.settings.warehouse_workflow}
        return StateMachines(self._clients, arns)

    @cached_property
    def bindings(self) -> BindingRepository:
        return BindingRepository(self.records, self.clock)

    @cached_property
    def accounts(self) -> AccountLookup:
        return AccountLookup(
            self.records,
            self.bindings,
            self.database_connector.lookup_database,
            lambda: self.catalog,
            self.settings.data_region,
            self.clock,
        )

    @cached_property
    def audit_trail(self) -> AuditTrail:
        return AuditTrail(self.records, self.event_publisher, self.clock)

    @cached_property
    def mail_outbox(self) -> MailOutbox:
        return MailOutbox(self.records, self.mail_sender, self.accounts, self.clock)

    @cached_property
    def export_keys(self) -> KeyManager:
        return KeyManager(EXPORT_KEYS, self.records, self.audit_trail, self.accounts, self.rate_limiter, self.clock)

    @cached_property
    def read_keys(self) -> KeyManager:
        return KeyManager(READ_KEYS, self.records, self.audit_trail, self.accounts, self.rate_limiter, self.clock)

    @cached_property
    def portal_sessions(self) -> PortalSessionManager:
        return PortalSessionManager(self.records, self.settings.public_url, self.clock)

    @cached_property
    def portal_forms(self) -> PortalFormStore:
        return PortalFormStore(self.records, self.encryption, self.clock)

    @cached_property
    def executions(self) -> ExecutionRepository:
        return ExecutionRepository(self.records, self.objects, self.state_machines, self.clock)

    @cached_property
    def attempts(self) -> AttemptCoordinator:
        return AttemptCoordinator(self.executions, self.records, self.clock)

    @cached_property
    def step_runner(self) -> StepRunner:
        return StepRunner(self.executions, self.clock)
