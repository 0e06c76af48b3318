"""Connections to the vendor's database: the credentials in Secrets Manager, and the stack's connection cap."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from offramp.aws.clients import AwsClients
from offramp.aws.errors import translate_aws_errors
from offramp.aws.leases import LeaseManager
from offramp.aws.settings import Settings
from offramp.aws.telemetry import logger
from offramp.errors import Code, OfframpError
from offramp.postgres import database
from offramp.postgres.database import Database
from offramp.postgres.session import Connection

if TYPE_CHECKING:
    from aws_lambda_powertools.utilities.parameters import SecretsProvider

_LEASE_GROUP = "connections"
_SLOT_TIMEOUT_SECONDS = 10
_MONITOR_SLOT_TIMEOUT_SECONDS = 1
_LOOKUP_STATEMENT_TIMEOUT_SECONDS = 5
# Longer than a Lambda process lives: only a failed connection refreshes the secret.
_SECRET_MAX_AGE_SECONDS = 30 * 24 * 3600


class DatabaseConnector:
    """Each connection of a `Database` from this class holds the lease on one slot of a pool."""

    def __init__(self, clients: AwsClients, settings: Settings, leases: LeaseManager, lookup_pool: range) -> None:
        self._clients = clients
        self._settings = settings
        self._leases = leases
        self._lookup_pool = lookup_pool
        self._is_cached_secret_valid = False

    def get_database(self, pool: range) -> Database:
        """Return a database on the slots of `pool`, with a lock monitor, for reads that can block a migration."""
        return Database(
            partial(self._open_leased_connection, pool, _SLOT_TIMEOUT_SECONDS),
            partial(self._open_leased_connection, self._lookup_pool, _MONITOR_SLOT_TIMEOUT_SECONDS),
        )

    @property
    def lookup_database(self) -> Database:
        """The database for short queries. It has no lock monitor."""
        return Database(
            partial(self._open_leased_connection, self._lookup_pool, _SLOT_TIMEOUT_SECONDS),
            statement_timeout_seconds=_LOOKUP_STATEMENT_TIMEOUT_SECONDS,
        )

    def open_connection(self) -> Connection:
        """Connect without a lease. If the cached secret fails, fetch it and retry once: it may have been rotated."""
        return self._prepare_connection()()

    def read_connection_parameters(self, *, use_cache: bool) -> dict[str, Any]:
        """Return the libpq parameters, including the password."""
        return self._parse_secret(self._read_secret(force_fetch=not use_cache))

    @contextmanager
    def _open_leased_connection(self, pool: range, timeout_seconds: float) -> Iterator[Connection]:
        # Before the lease, so that no other request waits for the slot while a new process fetches the secret.
        open_connection = self._prepare_connection()
        with (
            self._leases.acquire_lease(_LEASE_GROUP, pool, timeout_seconds=timeout_seconds),
            closing(open_connection()) as connection,
        ):
            yield connection

    def _prepare_connection(self) -> Callable[[], Connection]:
        """Read the secret, and return a function that connects with it."""
        use_cache = self._is_cached_secret_valid
        return partial(self._connect_with_secret, self.read_connection_parameters(use_cache=use_cache), use_cache)

    def _connect_with_secret(self, parameters: dict[str, Any], is_cached: bool) -> Connection:
        try:
            connection = database.open_connection(**parameters)
        except OfframpError as error:
            self._is_cached_secret_valid = False
            if is_cached:
                return self._connect_with_secret(self.read_connection_parameters(use_cache=False), is_cached=False)
            # The message names hosts and roles, so it is logged for the operator and hidden from the customer.
            logger.warning(error.message, code=error.code)
            message = "The database cannot be reached. Try again later."
            raise OfframpError(error.code, message, retry_after=10) from error
        self._is_cached_secret_valid = True
        return connection

    @cached_property
    def _secrets_provider(self) -> "SecretsProvider":
        # Imported late, so that an invocation which never connects does not load Powertools' parameter providers.
        from aws_lambda_powertools.utilities.parameters import SecretsProvider

        return SecretsProvider(boto3_client=self._clients.secretsmanager)

    def _read_secret(self, *, force_fetch: bool) -> Any:
        from aws_lambda_powertools.utilities.parameters import GetParameterError

        with translate_aws_errors("GetSecretValue"):
            try:
                return self._secrets_provider.get(
                    self._settings.database_secret, max_age=_SECRET_MAX_AGE_SECONDS, force_fetch=force_fetch
                )
            except GetParameterError as error:
                # Powertools wraps botocore's error, which has the code.
                raise error.__context__ or error from None

    def _parse_secret(self, secret_json: str) -> dict[str, Any]:
        """Return the libpq parameters. The settings override the host, port and database of `secret_json`."""
        settings = self._settings
        verifies_certificate = settings.database_sslmode.startswith("verify")
        try:
            secret = json.loads(secret_json)
            return {
                "host": settings.database_host or secret["host"],
                "port": settings.database_port or secret.get("port", 5432),
                "dbname": settings.database_name or secret["dbname"],
                "user": secret["username"],
                "password": secret["password"],
                "sslmode": settings.database_sslmode,
                "sslrootcert": str(settings.config_directory / "database-ca.pem") if verifies_certificate else None,
                "connect_timeout": 5,
            }
        except (ValueError, KeyError, TypeError):
            raise OfframpError(
                Code.DATABASE_UNAVAILABLE,
                "The database's secret must be JSON with username, password, host and dbname.",
            ) from None
