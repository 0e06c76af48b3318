"""`offramp sync` beside curl, on the local stack. The emulator's store answers from memory, with no network latency."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import create_events_dataset
from benchmarks.measurement import Measurement, measure_command, print_table
from benchmarks.service import call_api, complete_runs, reset_warehouse
from offramp.engine.warehouse.plan import RunManifest
from offramp_cli.client.warehouse_api import MAX_LINKS_PER_REQUEST, FileReference, WarehouseApiClient
from offramp_cli.local.stack import LocalStack, local_stack

_FILE_COUNT = 10_000
_DAY_COUNT = 20
_EVENTS_PER_FILE = 200


def run_sync_suite(config: BenchmarkConfig) -> None:
    """Each command runs once, because one curl process for each file takes more than a minute."""
    dataset = create_events_dataset(config, "sync", _DAY_COUNT * _EVENTS_PER_FILE, day_count=_DAY_COUNT)
    with local_stack(dataset.dsn, dataset.catalog_path) as stack:
        reset_warehouse(stack, dataset)
        runs = complete_runs(stack, dataset)
        files = _copy_hosted_files(stack, config.scale_row_count(_FILE_COUNT))
        key = call_api(stack, dataset, "POST", "/warehouse/read-keys", json={"name": "bench"}).json()["secret"]
        print(f"## Syncing {len(files):,} hosted files of {len(runs)} runs")
        print_table(["", "wall s", "client CPU s"], _measure_clients(config, stack.url, key, files))


def _measure_clients(config: BenchmarkConfig, url: str, key: str, files: list[FileReference]) -> Iterator[list[str]]:
    executable = shlex.quote(str(Path(sys.executable).with_name("offramp")))
    sync_command = f"OFFRAMP_KEY={key} {executable} sync --url {url} --out ."
    yield _format_row("offramp sync", [measure_command(config, sync_command)])
    assert sum(1 for _ in config.output_directory.glob("events/*/*/*")) == len(files)
    for label in ("again: hashes the files of the first sync", "again: nothing new"):
        yield _format_row(label, [measure_command(config, sync_command, keep_previous_output=True)])

    links_path = config.temporary_directory / "links"
    curl = "curl --fail --silent --show-error --noproxy '*' --remote-name-all"
    for label, arguments_per_process in (
        ("one curl for each link", 1),
        ("one curl for many links", MAX_LINKS_PER_REQUEST),
    ):
        measurements = []
        with closing(WarehouseApiClient(url, key)) as client:
            # Links expire, so they are requested for each batch, outside the measurement.
            for start in range(0, len(files), MAX_LINKS_PER_REQUEST):
                links = client.create_links(files[start : start + MAX_LINKS_PER_REQUEST])
                links_path.write_text("\n".join(links.values()))
                command = f"xargs -n {arguments_per_process} {curl} < {shlex.quote(str(links_path))}"
                measurements.append(measure_command(config, command))
        yield _format_row(label, measurements)


def _format_row(label: str, measurements: list[Measurement]) -> list[str]:
    wall_seconds = sum(measurement.wall_seconds for measurement in measurements)
    cpu_seconds = sum(measurement.client_cpu_seconds for measurement in measurements)
    return [label, f"{wall_seconds:.1f}", f"{cpu_seconds:.1f}"]


def _copy_hosted_files(stack: LocalStack, file_count: int) -> list[FileReference]:
    """Replace the manifests' files with `file_count` copies under other app ids. Exporting so many takes minutes."""
    s3 = stack.client("s3")

    def read_object(key: str) -> bytes:
        return bytes(s3.get_object(Bucket=stack.bucket, Key=key)["Body"].read())

    manifest_keys = [key for key in stack.objects("warehouse/") if "/runs/" in key]
    references = []
    for run_index, manifest_key in enumerate(manifest_keys):
        manifest = RunManifest.model_validate_json(read_object(manifest_key))
        prefix, original = manifest_key.removesuffix(manifest.path), manifest.files[0]
        content = read_object(prefix + original.path)
        files = [
            original.copy_with_changes(
                path=original.path.replace("/app=", f"/app={index}-").replace(".ndjson", f"{index}.ndjson")
            )
            for index in range(run_index, file_count, len(manifest_keys))
        ]
        for file in files:
            s3.put_object(Bucket=stack.bucket, Key=prefix + file.path, Body=content)
        s3.put_object(
            Bucket=stack.bucket, Key=manifest_key, Body=manifest.copy_with_changes(files=files).to_json_bytes()
        )
        references += [FileReference(manifest.run_id, file.path) for file in files]
    return references
