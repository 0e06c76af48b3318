"""One account of the suite `features`, with a function that times each feature and checks its result."""

import io
import json
import os
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import duckdb

from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset
from benchmarks.features_dataset import (
    DAY_COUNT,
    WAREHOUSE_TABLES,
    count_past_events,
    count_table_rows,
    insert_current_events,
    update_newest_shipments,
)
from benchmarks.service import call_api, complete_runs
from offramp.common.deployment import HOURLY_SLOT_MINUTES
from offramp.warehouse_export.schedule import get_slot_index
from offramp_cli.local.stack import LocalStack
from tests.support.minio import ROOT_PASSWORD, ROOT_USER, MinioServer

T = TypeVar("T")


@dataclass
class MeasuredAccount:
    """Each public method that returns a float returns the seconds of one feature. Most continue an earlier one."""

    config: BenchmarkConfig
    stack: LocalStack
    minio: MinioServer
    dataset: Dataset

    @cached_property
    def row_counts(self) -> dict[str, int]:
        return count_table_rows(self.dataset)

    @cached_property
    def event_count(self) -> int:
        return count_past_events(self.dataset)

    @property
    def hourly_event_count(self) -> int:
        return max(1, self.event_count // (DAY_COUNT * 24))

    def export_full(self) -> float:
        seconds = self._run_export("full", "full")
        self._check_full_manifest(json.loads((self._get_path("full") / "manifest.json").read_bytes()))
        return seconds

    def run_job(self) -> float:
        self.stack.wait_for(self.stack.get_execution_arn("full", self._call_api("POST", "/full-jobs")["id"]))
        return self.check_newest_job()

    def check_newest_job(self) -> float:
        [job] = self._call_api("GET", "/full-jobs", params={"limit": 1})["jobs"]
        manifest = self._call_api("GET", f"/full-jobs/{job['id']}/manifest.json", follow_redirects=True)
        self._check_full_manifest(manifest)
        return _get_duration_seconds([job])

    def download_directly(self) -> float | None:
        """Returns None if the account exceeds the limit of a direct download."""
        seconds, response = _measure_call(
            lambda: self.stack.manage("GET", self.dataset.account, "/full.zip", follow_redirects=True)
        )
        if response.is_error and response.json()["error"]["code"] == "FULL_EXPORT_TOO_LARGE":
            return None
        with zipfile.ZipFile(io.BytesIO(response.raise_for_status().content)) as archive:
            self._check_full_manifest(json.loads(archive.read("manifest.json")))
        return seconds

    def pull_export(self) -> float:
        key = self._call_api("POST", "/export-keys", json={"name": "bench"})["secret"]
        seconds = run_offramp("pull", "--url", self.stack.url, "--out", self._get_path("pulled"), key=key)
        self._check_full_manifest(json.loads((self._get_path("pulled") / "manifest.json").read_bytes()))
        return seconds

    def verify_full_export(self) -> float:
        return run_offramp("verify", self._get_path("full"))

    def load_postgres(self) -> float:
        target = Dataset(self.config.server.create_database(f"loaded_{self.dataset.account}"))
        seconds = run_offramp("load", self._get_path("full"), "--to", target.dsn)
        self._check_tables({name: target.query_value(f"select count(*) from {name}") for name in self.row_counts})
        return seconds

    def load_duckdb(self) -> float:
        seconds = run_offramp("load", self._get_path("full"), "--to", self._get_path("loaded.duckdb"))
        with duckdb.connect(self._get_path("loaded.duckdb")) as connection:
            self._check_tables({name: len(connection.table(name)) for name in self.row_counts})
        return seconds

    def export_events(self, event_format: str) -> float:
        return self._export_events(event_format, self.event_count)

    def export_recheck(self) -> float:
        # With --hourly, this is the day's first run, so that the next call is an incremental one.
        return self._export_events("ndjson", 0, "--recheck", "--hourly")

    def insert_hour(self) -> None:
        insert_current_events(self.dataset, self.hourly_event_count)

    def export_hour(self) -> float:
        return self._export_events("ndjson", self.hourly_event_count, "--hourly")

    def run_events(self, event_format: str) -> float:
        self._save_warehouse(eventFormat=event_format, frequency="daily", tables=[])
        return self._run_warehouse(rows=self.event_count)

    def run_recheck(self) -> float:
        self._save_warehouse(frequency="hourly")
        run_id = self._call_api("POST", "/warehouse/runs", json={"recheck": True})["id"]
        self.stack.wait_for(self.stack.get_execution_arn("warehouse", run_id))
        return self._check_newest_run(recheck=True, rows=0, next=None)

    def run_hour(self) -> float:
        minute = get_slot_index(self.dataset.account) * HOURLY_SLOT_MINUTES
        self.stack.wait_for(self.stack.fire_hourly(datetime.now(UTC).replace(minute=minute)))
        return self._check_newest_run(recheck=False, rows=self.hourly_event_count)

    def report_erasure(self) -> float:
        body = {"appId": f"{self.dataset.account}/van", "visitorIds": ["driver-1"]}
        seconds, receipt = _measure_call(lambda: self._call_api("POST", "/erasures", json=body))
        _check_equal("queued", receipt["queued"], True)
        return seconds

    def run_erasure(self) -> float:
        return self._run_warehouse(rows=0, erasures=1)

    def deliver_events(self) -> float:
        customer = self.minio.create_customer()
        self._save_warehouse(destination=customer.build_destination(), secretAccessKey=customer.secret)
        seconds = self._run_warehouse(rows=self.event_count)
        manifests = [
            json.load(self.minio.s3.get_object(Bucket=customer.bucket, Key=item["Key"])["Body"])
            for item in self.minio.s3.list_objects_v2(Bucket=customer.bucket, Prefix="runs/")["Contents"]
        ]
        _check_equal("delivered events", sum(manifest["rows"] for manifest in manifests), self.event_count)
        return seconds

    def export_tables(self, changed_table_count: int) -> float:
        seconds = self._run_export("tables", "tables")
        tables = _read_run_manifests(self._get_path("tables"))[-1]["tables"]
        self._check_tables({table["name"]: table["rows"] for table in tables}, WAREHOUSE_TABLES)
        _check_equal("changed tables", sum(table["changed"] for table in tables), changed_table_count)
        return seconds

    def update_rows(self) -> None:
        update_newest_shipments(self.dataset)

    def run_tables(self, changed_table_count: int) -> float:
        self._save_warehouse(tables=WAREHOUSE_TABLES)
        seconds = self._run_warehouse(changedTables=changed_table_count)
        tables = self._call_api("GET", "/warehouse")["offeredTables"]
        self._check_tables({table["name"]: table["rows"] for table in tables}, WAREHOUSE_TABLES)
        return seconds

    def sync_hosted_copy(self) -> float:
        seconds = run_offramp("sync", "--url", self.stack.url, "--out", self._get_path("synced"), key=self._read_key)
        manifests = _read_run_manifests(self._get_path("synced"))
        event_count = sum(manifest["rows"] for manifest in manifests)
        _check_equal("synced events", event_count, self.event_count + self.hourly_event_count)
        self._check_tables({table["name"]: table["rows"] for table in manifests[-1]["tables"]}, WAREHOUSE_TABLES)
        return seconds

    def verify_synced_copy(self) -> float:
        return run_offramp("verify", self._get_path("synced"))

    def query_shared_table(self) -> float:
        headers, path = {"Authorization": f"Bearer {self._read_key}"}, "/v1/delta-sharing/shares"
        share_name = self.stack.http.get(path, headers=headers).json()["items"][0]["name"]
        path = f"{path}/{share_name}/schemas/main/tables/scans/query"
        seconds, response = _measure_call(lambda: self.stack.http.post(path, headers=headers, json={}))
        files = [line["file"] for line in map(json.loads, response.raise_for_status().iter_lines()) if "file" in line]
        self._check_tables({"scans": sum(json.loads(file["stats"])["numRecords"] for file in files)}, ["scans"])
        return seconds

    def delete_account(self) -> float:
        account = self.dataset.account

        def count_objects() -> int:
            return sum(f"account={account}/" in key for key in self.stack.objects())

        assert count_objects(), f"The account {account} has no object to delete."
        headers = {"Offramp-Delete-Account": account}
        seconds, _ = _measure_call(lambda: call_api(self.stack, self.dataset, "DELETE", "", headers=headers))
        _check_equal("remaining objects", count_objects(), 0)
        return seconds

    @cached_property
    def _read_key(self) -> str:
        return self._call_api("POST", "/warehouse/read-keys", json={"name": "bench"})["secret"]

    def _get_path(self, name: str) -> Path:
        return self.config.temporary_directory / f"{self.dataset.account}-{name}"

    def _call_api(self, method: str, path: str, **options: Any) -> Any:
        return call_api(self.stack, self.dataset, method, path, **options).json()

    def _run_export(self, subcommand: str, directory_name: str, *options: object) -> float:
        dataset = self.dataset
        source = ("--dsn", dataset.dsn, "--catalog", dataset.catalog_path, "--account", dataset.account)
        return run_offramp("export", subcommand, *source, "--out", self._get_path(directory_name), *options)

    def _export_events(self, event_format: str, expected_count: int, *options: str) -> float:
        def count_events() -> int:
            return sum(manifest["rows"] for manifest in _read_run_manifests(self._get_path(event_format)))

        initial_count = count_events()
        seconds = self._run_export(
            "events", event_format, "--from", self.dataset.first_day, "--format", event_format, *options
        )
        _check_equal("new events", count_events() - initial_count, expected_count)
        return seconds

    def _save_warehouse(self, **settings: object) -> None:
        self._call_api("PUT", "/warehouse", json={"startDay": str(self.dataset.first_day), **settings})

    def _run_warehouse(self, **expected_totals: int) -> float:
        runs = complete_runs(self.stack, self.dataset)
        _check_equal("totals", {key: sum(run[key] for run in runs) for key in expected_totals}, expected_totals)
        return _get_duration_seconds(runs)

    def _check_newest_run(self, **expected_values: object) -> float:
        [run] = self._call_api("GET", "/warehouse/runs", params={"limit": 1})["runs"]
        _check_equal("the run", {key: run[key] for key in expected_values}, expected_values)
        return _get_duration_seconds([run])

    def _check_tables(self, row_counts: dict[str, int], table_names: Iterable[str] = ()) -> None:
        names = table_names or self.row_counts
        _check_equal("rows", *({name: counts.get(name) for name in names} for counts in (row_counts, self.row_counts)))

    def _check_full_manifest(self, manifest: dict[str, Any]) -> None:
        self._check_tables({table["name"]: table["rows"] for table in manifest["tables"]})
        _check_equal("attachments", manifest.get("attachments", {}).get("count", 0), self.row_counts["documents"])


def run_offramp(*arguments: object, key: str = "") -> float:
    """Run the command `offramp` with `arguments`, and return its seconds. Raises unless it exits with 0."""
    command = [Path(sys.executable).with_name("offramp"), *map(str, arguments)]
    credentials = {"AWS_ACCESS_KEY_ID": ROOT_USER, "AWS_SECRET_ACCESS_KEY": ROOT_PASSWORD, "AWS_SESSION_TOKEN": ""}
    environment = {**os.environ, **credentials, "OFFRAMP_KEY": key}
    seconds, result = _measure_call(lambda: subprocess.run(command, env=environment, capture_output=True, check=False))
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
    return seconds


def _measure_call(call: Callable[[], T]) -> tuple[float, T]:
    start_time = time.perf_counter()
    result = call()
    return time.perf_counter() - start_time, result


def _check_equal(subject: str, actual: object, expected: object) -> None:
    assert actual == expected, f"{subject}: got {actual}, expected {expected}"


def _read_run_manifests(directory: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_bytes()) for path in sorted(directory.glob("runs/*.json"))]


def _get_duration_seconds(executions: list[dict[str, Any]]) -> float:
    """Return the time from the creation of the first of `executions` to the end of the last."""
    _check_equal("status", executions[-1]["status"], "succeeded")
    created_at, finished_at = map(datetime.fromisoformat, (executions[0]["createdAt"], executions[-1]["finishedAt"]))
    return (finished_at - created_at).total_seconds()
