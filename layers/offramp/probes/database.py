"""Probes of the database's secret, the connection, and the attributes of the export's role."""

from collections.abc import Iterator
from contextlib import ExitStack

from offramp.aws.leases import LeaseUnavailableError
from offramp.catalog.quoting import quote_identifier
from offramp.common.probe_models import Check, Finding
from offramp.context import ServiceContext
from offramp.errors import OfframpError
from offramp.postgres.database import Database
from offramp.postgres.roles import Role, query_roles
from offramp.postgres.session import Connection, Session
from offramp.probes.runner import Probe, describe_missing_route

_MIN_MAJOR_VERSION = 14
_ROUTE_REMEDIATION = (
    "Allow inbound traffic from the functions' security group on the database's port, and outbound traffic in that "
    "group. Check the host, the port and the subnets' routes."
)
_DNS_REMEDIATION = "Correct the secret's host or databaseHost. The name must resolve inside the VPC."
_IPV6_REMEDIATION = "If the host has only an IPv6 address, set databaseIpv6 and use dual-stack subnets with a route."
_LIMIT_REMEDIATION = "Raise the role's connection limit or the server's max_connections, or lower connectionCap."
# libpq reports no SQLSTATE for a failed connection, so these are substrings of its messages. The first match applies.
_REMEDIATIONS_BY_MESSAGE = {
    "certificate verify failed": (
        "Put the certificate authority that signed the server's certificate into databaseCaBundle, and deploy. "
        "Check that the certificate has not expired."
    ),
    "does not match host name": "Set databaseHost to a name in the server's certificate, not to an alias or address.",
    "root certificate file": "Put the server's certificate authority into databaseCaBundle as PEM, and deploy.",
    "does not support SSL": "Enable TLS on the server. The functions never connect without it.",
    "password authentication failed": "Correct the secret's username and password, and check that the role exists.",
    "pg_hba.conf": "Add a hostssl line for the role and the functions' subnets to pg_hba.conf.",
    "not permitted to log in": "Run ALTER ROLE … LOGIN.",
    "permission denied for database": "Run GRANT CONNECT ON DATABASE … TO the role.",
    "does not exist": "Correct the secret's dbname and username, or databaseName.",
    "too many c": _LIMIT_REMEDIATION,
    "remaining connection slots": _LIMIT_REMEDIATION,
    "resolve host": _DNS_REMEDIATION,
    "translate host name": _DNS_REMEDIATION,
    "Connection refused": "Nothing listens there. Check the host and the port, and that the server is running.",
    "Network is unreachable": _IPV6_REMEDIATION,
    "Cannot assign requested address": _IPV6_REMEDIATION,
    "Address family not supported": _IPV6_REMEDIATION,
}


def get_probe_database(context: ServiceContext) -> Database:
    """Return the database on all slots: every function connects at once, which would exhaust a single pool."""
    return context.database_connector.get_database(range(context.settings.connection_cap))


def build_secret_probe(context: ServiceContext) -> Probe:
    def check_secret() -> Iterator[Finding]:
        parameters = context.database_connector.read_connection_parameters(use_cache=False)
        yield Finding.from_success("It names {user} at {host}:{port}/{dbname}.".format_map(parameters))

    remediations = {
        "ResourceNotFoundException": "Correct databaseSecretArn and deploy, or store a value in the secret.",
        "marked for deletion": "Restore the secret.",
        "KMS": "Set databaseSecretKeyArn to the secret's key and deploy. That key's policy must allow kms:Decrypt.",
    }
    return Probe(Check.SECRET, check_secret, describe_missing_route("Secrets Manager"), remediations)


def build_connection_probe(context: ServiceContext) -> Probe:
    def check_connection() -> Iterator[Finding]:
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(get_probe_database(context).connection_factory())
            except LeaseUnavailableError:
                yield Finding.from_skip("All connections of connectionCap are in use.", "Run the check again.")
            except OfframpError as error:
                yield _describe_connection_error(str(error.__cause__ or error))
            else:
                yield from _inspect_connection(connection, context.settings.database_sslmode)

    # A connection requires a lease, which is an item in DynamoDB.
    return Probe(Check.CONNECTION, check_connection, _ROUTE_REMEDIATION, prerequisites=(Check.TABLES, Check.SECRET))


def build_role_probe(context: ServiceContext) -> Probe:
    def check_role() -> list[Finding]:
        with get_probe_database(context).open_session() as session:
            roles = query_roles(session)
        findings = [
            finding for role in roles for finding in _validate_role(role, roles, context.settings.connection_cap)
        ]
        names = " and ".join(role.name for role in roles)
        return findings or [Finding.from_success(f"The attributes of {names} fit the stack.")]

    return Probe(Check.ROLE, check_role, "Run the check again.", prerequisites=(Check.CONNECTION,))


def _describe_connection_error(message: str) -> Finding:
    matches = (remediation for substring, remediation in _REMEDIATIONS_BY_MESSAGE.items() if substring in message)
    return Finding.from_failure(message, next(matches, _ROUTE_REMEDIATION))


def _inspect_connection(connection: Connection, sslmode: str) -> Iterator[Finding]:
    version = connection.info.server_version // 10_000
    if version < _MIN_MAJOR_VERSION:
        yield Finding.from_failure(f"The server is PostgreSQL {version}.", f"Upgrade to {_MIN_MAJOR_VERSION} or later.")
        return
    [(is_replica, has_feedback)] = Session(connection).query_metadata(
        "select pg_is_in_recovery(), current_setting('hot_standby_feedback')::boolean"
    )
    encryption = f"TLS (sslmode={sslmode})" if connection.pgconn.ssl_in_use else "no TLS"
    yield Finding.from_success(f"PostgreSQL {version}, {'replica' if is_replica else 'primary'}, {encryption}.")
    if is_replica and not has_feedback:
        yield Finding.from_warning(
            "hot_standby_feedback is off, so the replica will cancel long exports.", "Turn it on for the replica."
        )


def _validate_role(role: Role, rotated_roles: list[Role], connection_cap: int) -> Iterator[Finding]:
    """Compare `role` with `connection_cap`, and with the `rotated_roles` between which the secret alternates."""
    alter_role = f"Run ALTER ROLE {quote_identifier(role.name)}"
    set_limit = f"{alter_role} CONNECTION LIMIT {connection_cap + 4}."
    rotation_note = "Secret rotation alternates between the two, and a clone does not inherit role attributes."
    bypassing_role = next((other for other in rotated_roles if other.bypasses_row_security), None)
    limited_role = next((other for other in rotated_roles if other.connection_limit is not None), None)
    if bypassing_role and not role.bypasses_row_security:
        message = f"{role.name} lacks BYPASSRLS, which {bypassing_role.name} has. {rotation_note}"
        yield Finding.from_failure(message, f"{alter_role} BYPASSRLS.")
    if role.is_superuser:
        yield Finding.from_warning(f"{role.name} is a superuser.", "Use a role that can only read the exported tables.")
    elif role.connection_limit is None and limited_role:
        message = f"{role.name} lacks the connection limit that {limited_role.name} has. {rotation_note}"
        yield Finding.from_failure(message, set_limit)
    elif role.connection_limit is None:
        yield Finding.from_warning(f"{role.name} has no connection limit.", set_limit)
    elif role.connection_limit < connection_cap:
        message = f"{role.name} may open {role.connection_limit} connections, but connectionCap is {connection_cap}."
        yield Finding.from_failure(message, set_limit)
