"""The service continues from the records and objects that the release stored."""

import json
from datetime import timedelta

import pytest

from tests.compatibility.released_state import (
    RECORDED_AT,
    START_DAY,
    STATE_DIRECTORY,
    check_migration_of_history,
    insert_late_event,
    is_superset,
    load_source_database,
    read_json,
    reassign_account_id,
    write_upgraded_catalog,
)
from tests.support.exports import read_parts
from tests.support.in_process import start_in_process_stack
from tests.support.service import JOBS_PATH, Account, ExportKeyClient, assert_success, get_error_code
from tests.support.table_exports import TableAccount

IDENTIFIERS = read_json("identifiers.json")
STEP_CALLS = read_json("step_calls.json")
EVENTS_PER_ACCOUNT = 12


@pytest.fixture
def upgraded_stack(stack, database, tmp_path):
    load_source_database(database)
    with start_in_process_stack(stack, database.dsn, write_upgraded_catalog(tmp_path)) as upgraded:
        upgraded.clock.set_time(RECORDED_AT)
        for entry in read_json("items.json"):
            table_name = upgraded.transient_table if entry["transient"] else upgraded.records_table
            upgraded.client("dynamodb").put_item(TableName=table_name, Item=entry["item"])
        bucket_directory = STATE_DIRECTORY / "bucket"
        for path in bucket_directory.rglob("*.*"):
            key = path.relative_to(bucket_directory).as_posix()
            upgraded.client("s3").put_object(Bucket=upgraded.bucket, Key=key, Body=path.read_bytes())
        yield upgraded


def replay_step_calls(stack, function_prefix):
    """Invoke the recorded steps whose function name starts with `function_prefix`, and return the last output."""
    for call in STEP_CALLS:
        if call["function"].startswith(function_prefix):
            output = stack.invoke_function(call["function"], call["input"])
            # The id of the next run is random.
            assert is_superset(
                output, call["output"] | {name: output[name] for name in call["output"].keys() & {"next"}}
            )
    return output


def test_a_released_key_downloads_a_released_job(upgraded_stack):
    key = ExportKeyClient(upgraded_stack, "", IDENTIFIERS["exportKey"])
    job_path = f"{JOBS_PATH}/{IDENTIFIERS['finishedJob']}"

    def fetch_part(part):
        link = assert_success(key.get_path(f"{job_path}/parts/{part['number']}", params={"redirect": "false"}))
        return upgraded_stack.http.get(link["url"]).raise_for_status().content

    assert assert_success(key.get_path(job_path))["status"] == "succeeded"
    export = read_parts(assert_success(key.get_path(f"{job_path}/manifest.json")), fetch_part)
    assert len(export.read_json_rows("items")) == 5


def test_the_next_run_repeats_nothing_and_finds_a_late_event(upgraded_stack, database):
    account = Account(upgraded_stack, database, "finished")
    released_runs = [account.get_run(run_id) for run_id in IDENTIFIERS["finishedRuns"]]
    assert len(account.download_event_ids(*released_runs)) == EVENTS_PER_ACCOUNT
    event_counts = account.get_warehouse()["eventsByDay"]
    assert sum(event_counts.values()) == EVENTS_PER_ACCOUNT

    assert account.download_run_files(*account.complete_runs()) == {}
    assert account.get_warehouse()["eventsByDay"] == event_counts
    late_event_id = insert_late_event(database)
    upgraded_stack.clock.advance_time(days=1)
    assert account.download_event_ids(*account.complete_runs()) == [late_event_id]


def test_a_released_export_sends_no_table_until_one_is_selected(upgraded_stack, database, tmp_path):
    catalog = write_upgraded_catalog(tmp_path)
    catalog.write_text(catalog.read_text() + '[warehouse]\ntables = ["items", "apps"]\n')
    upgraded_stack.use_catalog(catalog)
    account = TableAccount(upgraded_stack, database, "finished")
    assert (account.get_manifest_tables(account.run_export()), account.list_table_keys()) == ({}, [])
    assert account.configure_warehouse(START_DAY)["tables"] == []

    account.configure_warehouse(START_DAY, tables=["items"])
    run = account.run_export()
    assert ({name: len(rows) for name, rows in account.download_tables(run).items()}, run["rows"]) == ({"items": 5}, 0)


def test_a_backfill_before_the_upgrade_is_exported(upgraded_stack, database):
    account = Account(upgraded_stack, database, "finished")
    check_migration_of_history(database, lambda: account.download_event_ids(*account.complete_runs()))


def test_a_job_that_the_release_planned_is_completed(upgraded_stack, database):
    replay_step_calls(upgraded_stack, "full_")
    export = Account(upgraded_stack, database, "unfinished").download_job(IDENTIFIERS["unfinishedJob"])
    assert len(export.read_json_rows("items")) == 5


def test_a_run_that_the_release_planned_is_completed(upgraded_stack, database):
    account = Account(upgraded_stack, database, "unfinished")
    next_run_id = replay_step_calls(upgraded_stack, "warehouse_")["next"]
    assert upgraded_stack.drive_run(account.id, next_run_id) == "SUCCEEDED"

    runs = [account.get_run(run_id) for run_id in (IDENTIFIERS["unfinishedRun"], next_run_id)]
    event_ids = account.download_event_ids(*runs)
    assert len(set(event_ids)) == len(event_ids) == EVENTS_PER_ACCOUNT
    assert [(run["status"], run["erasures"]) for run in runs] == [("succeeded", 1), ("succeeded", 0)]


def test_the_daily_steps_keep_their_payloads(upgraded_stack):
    list_call, begin_call = (
        next(call for call in STEP_CALLS if call["function"] == name) for name in ("daily_list", "daily_begin")
    )
    upgraded_stack.clock.set_time(RECORDED_AT + timedelta(hours=16, minutes=1))
    output = upgraded_stack.invoke_function("daily_list", list_call["input"])
    assert output.keys() >= list_call["output"].keys()
    assert "finished" in json.loads(upgraded_stack.context.objects.get_object(output["accounts"]))
    assert upgraded_stack.invoke_function("daily_begin", begin_call["input"]).keys() >= begin_call["output"].keys()


@pytest.mark.parametrize("first_access", ["key", "host", "reconciler"])
def test_released_state_is_bound_to_the_customer_at_its_first_access(upgraded_stack, database, first_access):
    account, key = (
        Account(upgraded_stack, database, "finished"),
        ExportKeyClient(upgraded_stack, "", IDENTIFIERS["exportKey"]),
    )
    job_path = f"{JOBS_PATH}/{IDENTIFIERS['finishedJob']}"
    match first_access:
        case "key":
            assert_success(key.get_path(job_path))
        case "host":
            assert len(account.list_runs()) == 2
        case "reconciler":
            upgraded_stack.invoke_function("reconciler")
    reassign_account_id(database, account.id)

    assert get_error_code(key.get_path(job_path)) == (404, "ACCOUNT_NOT_FOUND")
    assert (account.list_runs(), account.get_audit_log(), account.get_warehouse()["state"]) == ([], [], "not_set_up")


def test_released_state_without_a_row_is_not_bound_to_the_next_customer(upgraded_stack, database):
    rename_sql = "set session_replication_role = replica; update accounts set id = '{}' where id = '{}'"
    database.execute_sql(rename_sql.format("renamed", "finished"))
    upgraded_stack.invoke_function("reconciler")
    database.execute_sql(rename_sql.format("finished", "unfinished"))

    key = ExportKeyClient(upgraded_stack, "", IDENTIFIERS["exportKey"])
    assert get_error_code(key.start_job()) == (404, "ACCOUNT_NOT_FOUND")
    assert Account(upgraded_stack, database, "finished").list_runs() == []


def test_released_state_survives_a_deployment_without_the_upgrade_step(upgraded_stack, database, tmp_path):
    key = ExportKeyClient(upgraded_stack, "", IDENTIFIERS["exportKey"])
    job_path = f"{JOBS_PATH}/{IDENTIFIERS['finishedJob']}"
    upgraded_stack.use_catalog(STATE_DIRECTORY / "catalog.toml")
    response = key.get_path(job_path)
    assert get_error_code(response) == (500, "CATALOG_INVALID")
    assert "account.identity: is required" in response.text

    upgraded_stack.use_catalog(write_upgraded_catalog(tmp_path))
    assert assert_success(key.get_path(job_path))["status"] == "succeeded"
