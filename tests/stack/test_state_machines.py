"""The state machines' control flow and limits, with scripted_step.py replacing every handler."""

import json
import os
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest

from offramp_cli.example import CATALOG
from offramp_infra.function_specs import FUNCTION_SPECS
from offramp_infra.packaging import write_zip
from tests.support.stack import start_stack

MAX_PAYLOAD_BYTES = 256 * 1024
MAX_HISTORY_EVENTS = 25_000
EXPORT_STEPS = [
    "full_hold",
    "full_plan",
    "full_part",
    "full_finish",
    "warehouse_plan",
    "warehouse_chunk",
    "warehouse_finish",
]


@pytest.fixture(scope="module")
def scripted_stack(tmp_path_factory):
    stub_path = Path(__file__).with_name("scripted_step.py")
    contents = {f"offramp_functions/{spec.name}.py": stub_path for spec in FUNCTION_SPECS}
    contents["offramp_functions/__init__.py"] = Path(os.devnull)
    code = write_zip(tmp_path_factory.mktemp("code") / "code.zip", contents).read_bytes()
    with start_stack("postgresql://unused@127.0.0.1/unused", CATALOG, wait_scale=0) as stack:
        for function in stack.functions.values():
            stack.client("lambda").update_function_code(FunctionName=function, ZipFile=code)
        for task_count in (2, 1000):
            put_items(stack, f"work/{task_count}.json", list(range(task_count)))
        yield stack


def put_items(stack, key, items):
    stack.client("s3").put_object(Bucket=stack.bucket, Key=key, Body=json.dumps(items))


def run_workflow(stack, workflow, script):
    execution_id = str(uuid.uuid4())
    payload = json.dumps({"account": script, "id": execution_id})
    stack.client("stepfunctions").start_execution(
        stateMachineArn=stack.workflows[workflow], name=execution_id, input=payload
    )
    return execution_id, stack.wait_for(stack.get_execution_arn(workflow, execution_id))


def list_invocations(stack, step, execution_id):
    return [json.loads(line) for line in stack.logs(step) if line.startswith("{") and execution_id in line]


def assert_within_limits(stack, execution_arn, item_count):
    """The emulator enforces no limit, so check the history and payload sizes against those of AWS."""
    client = stack.client("stepfunctions")
    history = client.get_paginator("get_execution_history").paginate(executionArn=execution_arn).build_full_result()
    [map_run] = client.list_map_runs(executionArn=execution_arn)["mapRuns"]
    children = client.get_paginator("list_executions").paginate(mapRunArn=map_run["mapRunArn"]).build_full_result()
    child_executions = [
        client.describe_execution(executionArn=child["executionArn"]) for child in children["executions"]
    ]

    assert [child["status"] for child in child_executions] == ["SUCCEEDED"] * item_count
    # Neither grows with the number of items, so both bounds are far below the limits.
    assert len(history["events"]) < MAX_HISTORY_EVENTS / 250
    assert max(len(json.dumps(event, default=str)) for event in history["events"]) < MAX_PAYLOAD_BYTES / 100
    total_output_bytes = sum(len(child["output"]) + len(",") for child in child_executions)
    assert total_output_bytes / item_count * 80_000 < MAX_PAYLOAD_BYTES


def test_a_waiting_step_is_invoked_again_and_the_next_step_gets_a_clean_payload(scripted_stack):
    execution_id, status = run_workflow(scripted_stack, "full", "full_plan=wait full_part=wait")
    assert status == "SUCCEEDED"
    plan_events = list_invocations(scripted_stack, "full_plan", execution_id)
    assert [event.get("attempt") for event in plan_events] == [None, 1, 2]
    part_events = list_invocations(scripted_stack, "full_part", execution_id)
    part_attempts = sorted((event["piece"], event.get("attempt", 0)) for event in part_events)
    assert part_attempts == [(task_index, attempt) for task_index in (0, 1) for attempt in (0, 1, 2)]
    finish_events = list_invocations(scripted_stack, "full_finish", execution_id)
    assert [set(event) for event in finish_events] == [{"account", "id"}]
    assert list_invocations(scripted_stack, "work_failed", execution_id) == []


def test_a_job_that_lost_its_snapshot_repeats_both_branches(scripted_stack):
    execution_id, status = run_workflow(scripted_stack, "full", "full_plan=lost")
    assert status == "SUCCEEDED"
    for step in ("full_hold", "full_plan"):
        assert sorted(event["jobAttempt"] for event in list_invocations(scripted_stack, step, execution_id)) == [1, 2]
    assert len(list_invocations(scripted_stack, "full_part", execution_id)) == 2


@pytest.mark.parametrize(
    ("step", "action"),
    [
        # Each crash restarts a worker five times.
        pytest.param(step, action, marks=[pytest.mark.long] if action == "crash" and step != "full_part" else [])
        for action in ("stop", "crash")
        for step in EXPORT_STEPS
    ],
)
def test_a_step_that_stops_or_crashes_ends_in_a_recorded_failure(scripted_stack, step, action):
    execution_id, status = run_workflow(scripted_stack, step.partition("_")[0], f"{step}={action}")
    assert status == "FAILED"
    failure_events = list_invocations(scripted_stack, "work_failed", execution_id)
    assert failure_events == [{"account": f"{step}={action}", "id": execution_id}]
    attempts = [event for event in list_invocations(scripted_stack, step, execution_id) if not event.get("piece")]
    assert len(attempts) == (5 if action == "crash" else 1)


@pytest.mark.parametrize(("workflow", "step"), [("full", "full_part"), ("warehouse", "warehouse_chunk")])
@pytest.mark.parametrize(("action", "expected_status"), [("wait", "SUCCEEDED"), ("stop", "FAILED")])
def test_a_single_task_runs_without_a_map(scripted_stack, workflow, step, action, expected_status):
    execution_id, status = run_workflow(scripted_stack, workflow, f"tasks=1 {step}={action}")
    execution_arn = scripted_stack.get_execution_arn(workflow, execution_id)
    assert status == expected_status
    assert scripted_stack.client("stepfunctions").list_map_runs(executionArn=execution_arn)["mapRuns"] == []
    assert {event["piece"] for event in list_invocations(scripted_stack, step, execution_id)} == {0}
    assert len(list_invocations(scripted_stack, "work_failed", execution_id)) == (status == "FAILED")


def test_a_run_with_no_files_finishes_and_starts_the_next(scripted_stack):
    next_run_id = str(uuid.uuid4())
    execution_id, status = run_workflow(scripted_stack, "warehouse", f"tasks=0 next={next_run_id}")
    assert status == "SUCCEEDED"
    assert scripted_stack.wait_for(scripted_stack.get_execution_arn("warehouse", next_run_id)) == "SUCCEEDED"
    assert list_invocations(scripted_stack, "warehouse_chunk", execution_id) == []


@pytest.mark.parametrize("attempt_count", [0, 2])
def test_tables_precede_the_event_files_and_hold_a_snapshot_for_each_attempt(scripted_stack, attempt_count):
    execution_id, status = run_workflow(scripted_stack, "warehouse", f"tables={attempt_count}")
    assert status == "SUCCEEDED"
    assert len(list_invocations(scripted_stack, "warehouse_hold", execution_id)) == attempt_count
    # An attempt has a plan, two tasks and a last step.
    assert len(list_invocations(scripted_stack, "warehouse_tables", execution_id)) == 1 + 4 * attempt_count
    assert len(list_invocations(scripted_stack, "warehouse_chunk", execution_id)) == 2


@pytest.mark.parametrize("script", ["tables=0 warehouse_tables=stop", "tables=1 warehouse_hold=crash"])
@pytest.mark.long
def test_a_failure_of_the_tables_is_recorded_and_starts_the_next_run(scripted_stack, script):
    next_run_id = str(uuid.uuid4())
    execution_id, status = run_workflow(scripted_stack, "warehouse", f"{script} next={next_run_id}")
    assert status == "FAILED"
    assert list_invocations(scripted_stack, "warehouse_finish", f'"id": "{execution_id}"') == []
    scripted_stack.wait_for(scripted_stack.get_execution_arn("warehouse", next_run_id))
    assert list_invocations(scripted_stack, "warehouse_plan", f'"id": "{next_run_id}"')


@pytest.mark.long
def test_one_accounts_failure_does_not_fail_the_daily_workflow(scripted_stack):
    scripts = ["id=a daily_begin=crash", "id=b warehouse_chunk=stop", "id=c daily_begin=skip", "id=d"]
    put_items(scripted_stack, "work/accounts.json", scripts)
    assert scripted_stack.wait_for(scripted_stack.fire_daily()) == "SUCCEEDED"
    runs = scripted_stack.client("stepfunctions").list_executions(stateMachineArn=scripted_stack.workflows["warehouse"])
    statuses = {run["name"]: run["status"] for run in runs["executions"] if len(run["name"]) == 1}
    assert statuses == {"b": "FAILED", "d": "SUCCEEDED"}


def test_rechecks_follow_the_daily_runs_and_fail_separately(scripted_stack):
    put_items(scripted_stack, "work/accounts.json", ["id=daily"])
    scripts = ["id=recheck-1 warehouse_plan=stop", "id=recheck-2"]
    put_items(scripted_stack, "work/rechecks.json", [{"account": script, "events": 7} for script in scripts])
    assert scripted_stack.wait_for(scripted_stack.fire_daily(datetime(2030, 1, 1, tzinfo=UTC))) == "SUCCEEDED"
    runs = scripted_stack.client("stepfunctions").list_executions(stateMachineArn=scripted_stack.workflows["warehouse"])
    daily, failed, succeeded = (
        next(run for run in runs["executions"] if run["name"] == name) for name in ("daily", "recheck-1", "recheck-2")
    )
    assert (failed["status"], succeeded["status"]) == ("FAILED", "SUCCEEDED")
    assert daily["stopDate"] <= min(failed["startDate"], succeeded["startDate"])
    assert [event["events"] for event in list_invocations(scripted_stack, "daily_begin", "recheck-2")] == [7]


@pytest.mark.long
def test_a_job_of_1000_parts_stays_within_the_limits(scripted_stack):
    execution_id, status = run_workflow(scripted_stack, "full", "tasks=1000")
    assert status == "SUCCEEDED"
    assert_within_limits(scripted_stack, scripted_stack.get_execution_arn("full", execution_id), 1000)


@pytest.mark.parametrize("account_count", [30, 10_000])
@pytest.mark.long
def test_a_day_of_many_accounts_stays_within_the_limits(scripted_stack, account_count):
    put_items(scripted_stack, "work/accounts.json", [f"id={uuid.uuid4()} tasks=0" for _ in range(account_count)])
    execution_arn = scripted_stack.fire_daily()
    assert scripted_stack.wait_for(execution_arn, timeout_seconds=1800) == "SUCCEEDED"
    assert_within_limits(scripted_stack, execution_arn, account_count)
