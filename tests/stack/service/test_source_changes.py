"""Source rows that change between a run's plan step and its write step."""

from tests.support.service import get_noon_days_ago


def test_event_that_was_filtered_out_during_the_write_step_is_exported_by_the_next_run(in_process, account):
    event_id = account.add_event(get_noon_days_ago(1))
    account.configure_warehouse(get_noon_days_ago(1))
    first_run_id = account.start_run()
    in_process.invoke_step("warehouse_plan", account.id, first_run_id)
    account.database.execute_sql("update events set type = 'replay' where id = %s", [event_id])
    assert account.download_event_ids(*account.complete_runs(first_run_id)) == []
    account.database.execute_sql("update events set type = 'click' where id = %s", [event_id])
    assert account.download_event_ids(*account.complete_runs()) == [event_id]
    assert len([key for key in account.list_object_keys() if key.startswith("ledgers/") and ".json.gz" in key]) == 1
