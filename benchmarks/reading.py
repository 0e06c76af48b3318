"""The read key's routes and Delta Sharing on the local stack. Every figure includes the emulator's overhead."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import create_mixed_dataset
from benchmarks.measurement import print_table
from benchmarks.routes import measure_requests
from benchmarks.service import call_api, complete_runs
from offramp.warehouse_export.bulk_links import MAX_LINKS_PER_REQUEST
from offramp.warehouse_export.tables.models import TableIndex, build_index_key
from offramp_cli.local.stack import LocalStack, local_stack

_LARGE_TABLE_FILE_COUNT = 5_000


def run_reading_suite(config: BenchmarkConfig) -> None:
    dataset = create_mixed_dataset(config, "reading", 10_000)
    with local_stack(dataset.dsn, dataset.catalog_path) as stack:
        call_api(stack, dataset, "PUT", "/warehouse", json={"startDay": str(dataset.first_day), "tables": ["users"]})
        run_id = complete_runs(stack, dataset)[-1]["id"]
        secret = call_api(stack, dataset, "POST", "/warehouse/read-keys", json={"name": "bench"}).json()["secret"]

        def send_request(path: str, body: object = None) -> Any:
            method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {secret}"}
            return stack.http.request(method, f"/v1/{path}", headers=headers, json=body).raise_for_status()

        share_path = f"delta-sharing/shares/{send_request('delta-sharing/shares').json()['items'][0]['name']}"
        table_path = f"{share_path}/schemas/main/tables/users"
        paths = (f"events/app=web/dt=2026-10-18/part-0-{index}.ndjson.gz" for index in range(MAX_LINKS_PER_REQUEST))
        link_request = {"files": [{"run": run_id, "path": path} for path in paths]}
        calls: dict[str, Callable[[], object]] = {
            "GET …/runs": partial(send_request, "warehouse/runs"),
            "GET …/metadata": partial(send_request, f"{table_path}/metadata"),
            "POST …/query": partial(send_request, f"{table_path}/query", {}),
        }
        other_calls: dict[str, Callable[[], object]] = {
            "GET …/runs/:id/manifest.json": partial(send_request, f"warehouse/runs/{run_id}/manifest.json"),
            "GET …/runs/:id/files": partial(send_request, f"warehouse/runs/{run_id}/files"),
            f"POST …/links, {MAX_LINKS_PER_REQUEST} files": partial(send_request, "warehouse/links", link_request),
            "GET …/all-tables": partial(send_request, f"{share_path}/all-tables"),
        }
        print("## The read key's routes, warm")
        print_table(["Route", "ms"], _measure_routes(calls | other_calls))
        file_count = config.scale_row_count(_LARGE_TABLE_FILE_COUNT)
        _repeat_table_file(stack, build_index_key(dataset.account, run_id), file_count)
        print(f"## With a table of {file_count:,} files")
        print_table(["Route", "ms"], _measure_routes(calls))


def _measure_routes(calls: dict[str, Callable[[], object]]) -> Iterator[list[str]]:
    for label, call in calls.items():
        [milliseconds] = measure_requests([call])
        yield [label, f"{milliseconds:.0f}"]


def _repeat_table_file(stack: LocalStack, index_key: str, file_count: int) -> None:
    """List the table's file `file_count` times in the index. These routes never read a data file."""
    s3 = stack.client("s3")
    index = TableIndex.model_validate_json(s3.get_object(Bucket=stack.bucket, Key=index_key)["Body"].read())
    [table] = index.tables
    file = table.files[0]
    files = [file.copy_with_changes(key=f"{file.key}.{number}") for number in range(file_count)]
    table = table.copy_with_changes(files=files, entry=table.entry.copy_with_changes(files=[file.entry] * file_count))
    s3.put_object(Bucket=stack.bucket, Key=index_key, Body=index.copy_with_changes(tables=[table]).model_dump_json())
