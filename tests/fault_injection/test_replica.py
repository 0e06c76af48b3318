"""Both exports from a streaming standby. The running stack switches to it when the database's secret changes."""

import pytest

from tests.fault_injection.checks import check_full_export, check_warehouse
from tests.fault_injection.product import READER_ROLE, Product
from tests.support.polling import wait_until


@pytest.fixture
def standby(fault_harness):
    """The role in the warm workers' cached secret can no longer log in, as after a rotation."""
    primary = fault_harness.product
    role, _ = primary.create_role("in role pg_read_all_data, pg_read_all_stats")
    primary.execute_sql(f"alter role {READER_ROLE} nologin")
    try:
        with primary.server.run_standby() as server:
            fault_harness.stack.use_database(server.build_dsn(primary.name, role, role))
            yield Product(server, primary.name)
    finally:
        primary.execute_sql(f"alter role {READER_ROLE} login")
        fault_harness.stack.use_database(primary.reader_dsn)


def wait_for_replay(primary, standby):
    lsn = primary.query_value("select pg_current_wal_lsn()::text")
    wait_until(lambda: standby.query_value("select pg_last_wal_replay_lsn() >= %s", [lsn]))


def test_both_exports_read_a_standby_and_wait_for_it_to_replay_an_erasure(fault_harness, standby):
    primary, account = fault_harness.product, fault_harness.create_account(day_count=1)
    wait_for_replay(primary, standby)
    account.configure_delivery()

    standby.execute_sql("select pg_wal_replay_pause()")
    wait_until(lambda: standby.query_value("select pg_get_wal_replay_pause_state()") == "paused")
    primary.delete_events(account.id, "visitor-1")
    account.report_erasure("visitor-1")
    with standby.block_copies("wallets", account.id):
        job_id, run_id = account.start_job(), account.start_run()
        wait_until(lambda: "REPLICA_LAGGING" in str(fault_harness.stack.logs("full_hold")))
        wait_until(lambda: "REPLICA_LAGGING" in str(fault_harness.stack.logs("warehouse_plan")))
        standby.execute_sql("select pg_wal_replay_resume()")
        primary.transfer_funds(account.id, 1, 2, 5)
        wait_until(lambda: standby.query_value("select count(*) from pg_stat_activity where wait_event = 'PgSleep'"))
        primary.transfer_funds(account.id, 3, 4, 5)
        wait_for_replay(primary, standby)

    job = account.wait_for_job(job_id)
    assert check_full_export(account, job).read_json_rows("tenants")[0]["version"] < 2
    assert job["consistent"] is True
    assert account.wait_for_run(run_id)["erasures"] == 1
    check_warehouse(account)
