"""The official Delta Sharing client for Python, against the local stack."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.programs import DELTA_SHARING_PYTHON, require_program
from tests.support.service import get_noon_days_ago

pytestmark = pytest.mark.long

SOURCE_QUERIES = {
    "users": "select id, email, name from users where id in (select user_id from memberships where tenant_id = %s)",
    "billing_invoices": "select id, tenant_id, total, currency, issued_on from billing.invoices where tenant_id = %s",
    "campaigns": "select id, name from campaigns where channel_id in (select id from channels where tenant_id = %s)",
}


def load_shared_tables(key):
    """Return the Arrow table that the client loads for each table that it lists."""
    with tempfile.TemporaryDirectory() as directory:
        profile_path = Path(directory, "profile.share")
        profile_path.write_text(json.dumps(key.profile))
        script_path = Path(__file__).parents[1] / "support" / "read_shared_tables.py"
        command = [require_program(DELTA_SHARING_PYTHON), "-I", script_path, profile_path, directory]
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        subprocess.run(command, env=environment, check=True, timeout=240)
        return {path.stem: pq.read_table(path) for path in Path(directory).glob("*.parquet")}


def assert_tables_equal_the_source(account, key):
    tables = load_shared_tables(key)
    assert tables.keys() == SOURCE_QUERIES.keys()
    with account.database.open_connection() as connection:
        for name, query in SOURCE_QUERIES.items():
            cursor = connection.execute(query, [account.id])
            rows = tables[name].select([column.name for column in cursor.description]).to_pylist()
            assert sorted(tuple(row.values()) for row in rows) == sorted(cursor.fetchall()), name


def test_client_loads_tables_equal_to_the_source_before_and_after_changes(stack_account):
    account, key = stack_account, stack_account.create_read_key()
    invoice_ids = account.add_invoices(1000)
    account.configure_warehouse(get_noon_days_ago(1), tables=["users", "billing.invoices", "campaigns"])
    account.complete_runs()
    assert_tables_equal_the_source(account, key)

    account.database.execute_sql("update billing.invoices set total = 19.90 where id = %s", [invoice_ids[0]])
    account.database.execute_sql("delete from billing.invoices where id = any(%s)", [list(invoice_ids[500:])])
    account.database.execute_sql("update users set name = 'Zoë' where email = %s", [account.get_email_address("admin")])
    account.add_invoices(3)
    account.complete_runs()
    assert_tables_equal_the_source(account, key)
