"""The probes of the database and the catalog, run in the test process against a real PostgreSQL."""

import pytest
import trustme
from psycopg.conninfo import make_conninfo

from offramp.common.deployment import FunctionGrants, FunctionPermission
from offramp.common.probe_models import Check, Outcome, ProbeResponse
from offramp.common.sizing import DataSize
from offramp.probes import catalog as catalog_probes
from offramp.probes.function import handle_probe_request
from tests.support.in_process import start_in_process_stack
from tests.support.network import open_silent_port, run_tls_proxy

CATALOG = """
[product]
name = "shop"
[account]
table = "tenants"
key = "id"
admins = "select a.email from admins a where a.tenant_id = :account"
[tables.tenants]
where = "id = :account"
columns = ["id"]
[tables.orders]
where = "tenant_id = :account"
columns = ["id", "tenant_id"]
[excluded]
admins = "Only for mail."
"""
SCHEMA = """
create table tenants (id int primary key);
create table orders (id int primary key, tenant_id int references tenants);
create table admins (tenant_id int references tenants, email text);
insert into tenants values (1);
insert into orders values (1, 1), (2, 1);
"""
GRANTS = FunctionGrants(FunctionPermission.READ_DATABASE, (), (), ())


class ProbedDatabase:
    """A correctly configured database and role, into which a test injects a fault."""

    def __init__(self, stack, database, catalog_path):
        self.stack, self.database, self.catalog_path = stack, database, catalog_path
        self.role, self.dsn = database.create_role("connection limit 20")
        database.execute_sql(f"{SCHEMA} grant select on tenants, orders, admins to {self.role}")

    def execute_sql(self, sql):
        self.database.execute_sql(sql.format(role=self.role, database=self.database.name))

    def run_probes(self, *, account="1", timeout_seconds=60, authority=None, **parameters):
        """Return the findings by check. `parameters` override the DSN; `authority` turns on verify-full."""
        dsn = make_conninfo(self.dsn, **parameters)
        settings = {"grants": GRANTS.to_json()} | ({"database_sslmode": "verify-full"} if authority else {})
        with start_in_process_stack(self.stack, dsn, self.catalog_path, **settings) as in_process:
            if authority:
                authority.cert_pem.write_to_path(in_process.context.settings.config_directory / "database-ca.pem")
            request = {"account": account, "timeoutSeconds": timeout_seconds}
            return ProbeResponse.model_validate(handle_probe_request(in_process.context, request, 900)).findings


@pytest.fixture
def probed(stack, database, tmp_path):
    catalog_path = tmp_path / "catalog.toml"
    catalog_path.write_text(CATALOG)
    return ProbedDatabase(stack, database, catalog_path)


def describe_findings(findings, outcome):
    """Map each check that has findings with `outcome` to their messages and remediations."""
    texts = {
        check: " ".join(f"{item.message} {item.remediation}" for item in items if item.outcome is outcome)
        for check, items in findings.items()
    }
    return {check: text for check, text in texts.items() if text}


def assert_only_failure(findings, check, *expected_texts):
    failures = describe_findings(findings, Outcome.FAILED)
    assert list(failures) == [check], failures
    assert [text for text in expected_texts if text not in failures[check]] == [], failures


def test_a_correct_database_passes_over_verified_tls(probed):
    authority = trustme.CA()
    with run_tls_proxy(probed.database.server, authority.issue_cert("127.0.0.1")) as port:
        findings = probed.run_probes(port=port, authority=authority)

    assert {item.outcome for items in findings.values() for item in items} == {Outcome.PASSED}
    messages = describe_findings(findings, Outcome.PASSED)
    assert "TLS (sslmode=verify-full)" in messages[Check.CONNECTION]
    assert "3 rows" in messages[Check.EXPORT_SIZE]


def test_each_tls_fault_has_its_remediation(probed):
    authority, server = trustme.CA(), probed.database.server
    with run_tls_proxy(server, trustme.CA().issue_cert("127.0.0.1")) as port:
        findings = probed.run_probes(port=port, authority=authority)
    assert_only_failure(findings, Check.CONNECTION, "certificate verify failed", "databaseCaBundle")
    assert set(describe_findings(findings, Outcome.SKIPPED)) == {
        Check.ROLE,
        Check.ACCOUNT,
        Check.CATALOG,
        Check.EXPORT_SIZE,
    }

    with run_tls_proxy(server, authority.issue_cert("database.example")) as port:
        findings = probed.run_probes(port=port, authority=authority)
    assert_only_failure(findings, Check.CONNECTION, "database.example", "Set databaseHost")

    assert_only_failure(probed.run_probes(authority=authority), Check.CONNECTION, "Enable TLS")


@pytest.mark.parametrize(
    ("parameters", "remediation"),
    [({"password": "SECRET-wrong"}, "username and password"), ({"dbname": "absent"}, "databaseName")],
)
def test_a_wrong_secret_is_named_without_its_password(probed, parameters, remediation):
    findings = probed.run_probes(**parameters)
    assert_only_failure(findings, Check.CONNECTION, remediation)
    assert "SECRET-" not in str(findings)


def test_a_secret_without_a_database_name_fails(probed):
    probed.dsn = probed.dsn.rpartition("/")[0]
    assert_only_failure(probed.run_probes(), Check.SECRET, "dbname")


@pytest.mark.long
@pytest.mark.parametrize("timeout_seconds", [3, 60], ids=["probe timeout", "connect timeout"])
def test_a_database_that_never_responds_fails_with_the_security_group(probed, timeout_seconds):
    with open_silent_port() as port:
        findings = probed.run_probes(port=port, timeout_seconds=timeout_seconds)
    assert_only_failure(findings, Check.CONNECTION, "security group")


@pytest.mark.long
@pytest.mark.parametrize(
    ("sql", "check", "expected_texts"),
    [
        ("alter role {role} nologin", Check.CONNECTION, ["LOGIN"]),
        ("revoke connect on database {database} from public", Check.CONNECTION, ["GRANT CONNECT"]),
        ("alter role {role} connection limit 0", Check.CONNECTION, ["connection limit"]),
        ("alter role {role} connection limit 15", Check.ROLE, ["connectionCap is 16", "CONNECTION LIMIT 20"]),
        ("revoke select on orders from {role}", Check.CATALOG, ["GRANT SELECT ON", "orders"]),
        ("revoke select on admins from {role}", Check.CATALOG, ["account.admins", "permission denied"]),
        ("alter table orders enable row level security", Check.CATALOG, ["orders", "BYPASSRLS"]),
        ("alter table orders rename to purchases", Check.CATALOG, ["no table or view orders"]),
        ("delete from orders; delete from tenants", Check.ACCOUNT, ["no account '1'"]),
    ],
)
def test_a_fault_in_the_database_is_named(probed, sql, check, expected_texts):
    probed.execute_sql(sql)
    assert_only_failure(probed.run_probes(), check, *expected_texts)


@pytest.mark.parametrize("is_rotated", [False, True])
def test_a_clone_role_needs_the_attributes_of_its_original(probed, is_rotated):
    probed.execute_sql("alter role {role} bypassrls; create role {role}_clone login password '{role}' in role {role}")
    clone = f"{probed.role}_clone"
    user = clone if is_rotated else probed.role

    expected_statements = f'ALTER ROLE "{clone}" BYPASSRLS', f'ALTER ROLE "{clone}" CONNECTION LIMIT 20'
    assert_only_failure(probed.run_probes(user=user), Check.ROLE, *expected_statements)

    probed.execute_sql("; ".join(expected_statements))
    assert describe_findings(probed.run_probes(user=user), Outcome.FAILED) == {}


def test_drift_and_a_missing_connection_limit_are_warnings(probed):
    probed.execute_sql("alter role {role} connection limit -1; alter table orders add column note text")
    findings = probed.run_probes()
    warnings = describe_findings(findings, Outcome.WARNING)
    assert describe_findings(findings, Outcome.FAILED) == {}
    assert "no connection limit" in warnings[Check.ROLE]
    assert "orders.note" in warnings[Check.CATALOG]


def test_an_account_over_the_size_limit_is_skipped(probed, monkeypatch):
    monkeypatch.setattr(catalog_probes, "EXPORT_SIZE_LIMIT", DataSize(row_count=2, byte_count=2**20))
    assert "smaller account" in describe_findings(probed.run_probes(), Outcome.SKIPPED)[Check.EXPORT_SIZE]
