"""`offramp sync` against the service."""

import gzip
import json
from decimal import Decimal

import httpx
import pyarrow.parquet as pq
import pytest

from offramp.errors import OfframpError
from offramp_cli.client import sync
from offramp_cli.verification import verify_exports
from tests.support.commands import start_command
from tests.support.delta import read_delta_table
from tests.support.fake_server import FakeHandler, FakeServer, run_fake_server
from tests.support.in_process import handle_http_request
from tests.support.service import Account, assert_success, get_noon_days_ago

pytestmark = pytest.mark.long


class InProcessHandler(FakeHandler):
    """Serves the in-process stack on a socket."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = httpx.Request(self.command, self.server.url + self.path, headers=dict(self.headers), content=body)
        response = handle_http_request(request)
        self.send_body(response.status_code, response.content)


def complete_runs(account):
    assert {(run["status"], run["error"]) for run in account.complete_runs()} == {("succeeded", None)}


def read_ndjson_values(root, dataset, name):
    lines = [
        line for path in root.glob(f"{dataset}/**/*.gz") for line in gzip.decompress(path.read_bytes()).splitlines()
    ]
    return sorted(json.loads(line)[name] for line in lines)


def assert_verified(root):
    assert [report.errors for report in verify_exports(root)] == [[]]


def test_the_directory_follows_updates_deletes_and_settings(stack, stack_account, stack_database, tmp_path):
    account, start_day = stack_account, get_noon_days_ago(2)
    invoice_ids = account.add_invoices(50)
    event_id = account.add_event(start_day)
    account.configure_warehouse(start_day, tables=["billing.invoices", "users", "campaigns"])
    key = account.create_read_key().secret

    def run_and_sync():
        complete_runs(account)
        with start_command("sync", "--url", stack.url, "--out", tmp_path, environment={"OFFRAMP_KEY": key}) as command:
            assert (command.wait_for_exit(), command.output) == (0, "")
        assert_verified(tmp_path)
        rows = read_delta_table(tmp_path / "tables/billing.invoices")
        assert sorted((row["id"], row["total"]) for row in rows) == stack_database.query_rows(
            "select id, total from billing.invoices where tenant_id = %s order by id", [account.id]
        )
        return rows

    assert len(run_and_sync()) == 50
    assert len(read_delta_table(tmp_path / "tables/users")) == 3
    assert read_delta_table(tmp_path / "tables/campaigns") == []
    assert read_ndjson_values(tmp_path, "events", "id") == [event_id]

    stack_database.execute_sql("update billing.invoices set total = 19.90 where id = %s", [invoice_ids[0]])
    stack_database.execute_sql("delete from billing.invoices where id = any(%s)", [list(invoice_ids[40:])])
    account.report_erasure("someone")
    assert Decimal("19.90") in [row["total"] for row in run_and_sync()]
    assert sum(pq.read_metadata(path).num_rows for path in tmp_path.glob("tables/billing.invoices/*.parquet")) == 40
    assert read_ndjson_values(tmp_path, "erasures", "ids") == [["someone"]]
    assert sync(stack.url, key, tmp_path).file_count == 0

    account.configure_warehouse(start_day, tables=["billing.invoices"], eventFormat="parquet")
    sync(stack.url, key, tmp_path)
    assert [path.name for path in tmp_path.glob("tables/*")] == ["billing.invoices"]
    assert_verified(tmp_path)
    later_event_id = account.add_event(start_day, received_at=get_noon_days_ago(1))
    run_and_sync()
    parquet_paths = tmp_path.glob("events_parquet/*/*/*")
    assert later_event_id in [row["id"] for path in parquet_paths for row in pq.read_table(path).to_pylist()]

    other_account = Account.create_account(stack, stack_database)
    other_account.configure_warehouse(start_day)
    with pytest.raises(OfframpError, match="holds the data of another account"):
        sync(stack.url, other_account.create_read_key().secret, tmp_path)


def test_expired_runs_are_reported_until_the_export_is_set_up_again(in_process, account, tmp_path):
    start_day, missed_day = get_noon_days_ago(2), get_noon_days_ago(0)
    account.add_invoices(3)
    event_ids = [account.add_event(start_day), account.add_event(missed_day)]
    account.configure_warehouse(start_day, tables=["billing.invoices"])
    complete_runs(account)
    with run_fake_server(FakeServer(InProcessHandler)) as server:

        def sync_directory(name):
            return sync(server.url, account.create_read_key().secret, tmp_path / name)

        assert sync_directory("first").is_complete
        for day_count in (1, 20, 12):
            in_process.clock.advance_time(days=day_count)
            complete_runs(account)
        for name in ("first", "late"):
            result = sync_directory(name)
            assert not result.is_complete
            assert f"{missed_day:%Y-%m-%d}" in result.warnings[0]
            assert len(read_delta_table(tmp_path / name / "tables/billing.invoices")) == 3
            assert_verified(tmp_path / name)

        assert_success(account.send_request("DELETE", "/warehouse"))
        account.configure_warehouse(start_day, tables=["billing.invoices"])
        complete_runs(account)
        assert sync_directory("new").is_complete
        assert read_ndjson_values(tmp_path / "new", "events", "id") == sorted(event_ids)

        account.update_row(plan="free")
        assert "paused" in sync_directory("new").warnings[0]
        assert len(read_delta_table(tmp_path / "new/tables/billing.invoices")) == 3
