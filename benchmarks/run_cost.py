"""What one scheduled hourly run uses on the local stack: the input of the model in docs/performance.md."""

import statistics
from collections import Counter
from datetime import UTC, datetime, timedelta

import psycopg

from benchmarks.aws_calls import CallCounter, count_aws_calls
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset, create_mixed_dataset
from benchmarks.measurement import measure_database_cpu, print_table
from benchmarks.service import call_api, complete_runs
from offramp.common.deployment import HOURLY_SLOT_MINUTES
from offramp.warehouse_export.schedule import get_slot_index
from offramp_cli.example import APPS
from offramp_cli.local.stack import LocalStack, local_stack

_EVENTS_PER_HOUR = 20_000 // 24


def run_cost_suite(config: BenchmarkConfig) -> None:
    dataset = create_mixed_dataset(config, "run_cost", config.scale_row_count(10_000))
    with local_stack(dataset.dsn, dataset.catalog_path) as stack, count_aws_calls(stack) as counter:
        table_names = [table["name"] for table in call_api(stack, dataset, "GET", "/warehouse").json()["offeredTables"]]
        settings = {"startDay": str(datetime.now(UTC).date() - timedelta(1)), "tables": table_names}
        call_api(stack, dataset, "PUT", "/warehouse", json=settings | {"frequency": "hourly"})
        complete_runs(stack, dataset)
        # The first run is the warm-up.
        _, *runs = (_measure_run(config, stack, dataset, counter, hour) for hour in range(1 + config.round_count))
    print(f"## An hourly run with {_EVENTS_PER_HOUR} new events and {len(table_names)} tables, one of them changed")
    rows = ([name, f"{statistics.median(run.get(name, 0) for run in runs):.3g}"] for name in runs[-1])
    print_table(["", "for each run"], rows)


def _measure_run(
    config: BenchmarkConfig, stack: LocalStack, dataset: Dataset, counter: CallCounter, hour: int
) -> dict[str, float]:
    dataset.execute_sql(
        "insert into events (app_id, id, occurred_at, type, visitor_id, received_at) "
        f"select (array['{APPS[0]}', '{APPS[1]}'])[1 + n % 2], gen_random_uuid(), now(), 'pageview', n::text, now() "
        f"from generate_series(1, {_EVENTS_PER_HOUR}) n",
        "update campaigns set name = name || '.'",
    )
    slot_minute = get_slot_index(dataset.account) * HOURLY_SLOT_MINUTES
    counter.collect_counts()
    initial_usage = _read_database_usage(config, dataset)
    stack.wait_for(stack.fire_hourly(datetime.now(UTC).replace(minute=slot_minute) + timedelta(hours=hour)))
    usage = {name: value - initial_usage[name] for name, value in _read_database_usage(config, dataset).items()}
    usage |= {" ".join(call): call_count for call, call_count in sorted(counter.collect_counts().items())}
    run = call_api(stack, dataset, "GET", "/warehouse/runs").json()["runs"][0]
    assert (run["status"], run["changedTables"]) == ("succeeded", 1), run
    return _read_workflow_usage(stack, run["id"]) | usage


def _read_database_usage(config: BenchmarkConfig, dataset: Dataset) -> dict[str, float]:
    cpu_seconds = measure_database_cpu(config.server)
    with psycopg.connect(config.server.dsn) as connection:
        query = "select sessions, session_time from pg_stat_database where datname = %s"
        [(session_count, milliseconds)] = connection.execute(query, [dataset.dsn.rpartition("/")[2]])
    return {"Database CPU s": cpu_seconds, "Connections": session_count, "Connected s": milliseconds / 1000}


def _read_workflow_usage(stack: LocalStack, run_id: str) -> dict[str, float]:
    """Covers the run's own execution, without the schedule that started it."""
    execution_arn = stack.get_execution_arn("warehouse", run_id)
    events = stack.client("stepfunctions").get_execution_history(executionArn=execution_arn, maxResults=1000)["events"]
    counts = Counter(event["type"] for event in events)
    return {
        "States entered": sum(count for name, count in counts.items() if name.endswith("StateEntered")),
        "Invocations": counts["TaskStateEntered"],
        "Wall s": (events[-1]["timestamp"] - events[0]["timestamp"]).total_seconds(),
    }
