"""Warm routes on the local stack, beside those of another checkout. Every figure includes the emulator's overhead."""

import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx

from benchmarks.aws_calls import count_aws_calls
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset, create_mixed_dataset
from benchmarks.measurement import print_table
from benchmarks.service import call_api, complete_runs, run_execution
from offramp_cli.local.emulator import Emulator
from offramp_cli.local.stack import LocalStack, local_stack

Request = Callable[[], object]

# Names a checkout of another commit that has its own .venv.
_BASELINE_VARIABLE = "BENCHMARK_BASELINE"
_BASELINE_SCRIPT = """
import sys
from offramp_cli.example import CATALOG
from offramp_cli.local.stack import local_stack
with local_stack(sys.argv[1], CATALOG) as stack:
    print(stack.emulator.url, stack.url, stack.emulator.pid, flush=True)
    sys.stdin.read()
"""
_ROUND_COUNT = 9
_LISTED_JOB_COUNT = 7


def run_routes_suite(config: BenchmarkConfig) -> None:
    # No route reads the account's tables, so they can be small.
    dataset = create_mixed_dataset(config, "routes", config.scale_row_count(5_000))
    with ExitStack() as exit_stack, ThreadPoolExecutor() as pool:
        stack_contexts = [local_stack(dataset.dsn, dataset.catalog_path)]
        if baseline_directory := os.environ.get(_BASELINE_VARIABLE):
            stack_contexts.append(_run_baseline_stack(Path(baseline_directory), dataset))
        stacks = list(pool.map(exit_stack.enter_context, stack_contexts))
        request_sets = list(pool.map(partial(_prepare_requests, dataset=dataset), stacks))
        medians = {label: measure_requests([requests[label] for requests in request_sets]) for label in request_sets[0]}
        call_counts = list(pool.map(_count_dynamodb_calls, stacks, request_sets))

    def build_row(label: str) -> Iterator[object]:
        yield label
        for milliseconds, counts in zip(medians[label], call_counts, strict=True):
            yield from (f"{milliseconds:.0f}", counts[label])
        if baseline_directory:
            yield f"{medians[label][0] / medians[label][1]:.2f}"

    print("## Routes, warm")
    baseline_header = ["baseline: ms", "DynamoDB calls", "time over the baseline's"] if baseline_directory else []
    print_table(["Route", "ms", "DynamoDB calls", *baseline_header], ([*build_row(label)] for label in medians))


def measure_requests(requests: Sequence[Request]) -> list[float]:
    """Send `requests` in alternation, and return the median milliseconds of each, without the first round."""

    def measure_request(request: Request) -> float:
        start_time = time.perf_counter()
        request()
        return 1000 * (time.perf_counter() - start_time)

    _, *rounds = ([measure_request(request) for request in requests] for _ in range(1 + _ROUND_COUNT))
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


@contextmanager
def _run_baseline_stack(directory: Path, dataset: Dataset) -> Iterator[LocalStack]:
    command = [str(directory / ".venv/bin/python"), "-c", _BASELINE_SCRIPT, dataset.dsn]
    with subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        url, api_url, pid = process.stdout.readline().split()
        with httpx.Client(base_url=api_url, timeout=60, trust_env=False) as http:
            # No route needs the stack's outputs.
            yield LocalStack(Emulator(url, api_url, int(pid), Path(os.devnull)), defaultdict(str), http)


def _prepare_requests(stack: LocalStack, dataset: Dataset) -> dict[str, Request]:
    """Give the account jobs, a run, a key and a portal session, and return a request for each route, by label."""
    call_api(stack, dataset, "PUT", "/warehouse", json={"startDay": str(dataset.first_day)})
    run_id = complete_runs(stack, dataset)[0]["id"]
    job_ids = [run_execution(stack, dataset, "/full-jobs", "full")["id"] for _ in range(_LISTED_JOB_COUNT)]
    job_path = f"/v1/exports/full-jobs/{job_ids[-1]}"
    secret = call_api(stack, dataset, "POST", "/export-keys", json={"name": "bench"}).json()["secret"]
    stack.http.get(call_api(stack, dataset, "POST", "/portal-links", json={}).json()["url"])

    def send_get_request(path: str, **headers: str) -> None:
        response = stack.http.get(path, headers=headers)
        assert response.status_code in (200, 302), response.text

    requests: dict[str, Request] = {
        f"key: GET …/full-jobs/:id{path}": partial(send_get_request, job_path + path, Authorization=f"Bearer {secret}")
        for path in ("", "/parts/1", "/manifest.json")
    }
    requests["no key, so no call to AWS or the database"] = partial(stack.http.get, job_path)
    requests["portal: GET /portal"] = partial(send_get_request, "/portal")
    for method, path, body in [
        *(("GET", path, None) for path in ("/export-keys", "/full-jobs", "/audit-log", "/warehouse")),
        *(("GET", f"/warehouse/{path}", None) for path in ("runs", "recipes", "runs/:id/files", "runs/:id/files/1")),
        ("PUT", "/warehouse", {"startDay": str(dataset.first_day)}),
        ("POST", "/export-keys", {"name": "bench"}),
        ("POST", "/erasures", {"appId": "bikeshop-web", "ids": ["nobody"]}),
        ("POST", "/portal-links", {}),
    ]:
        request_path = path.replace(":id", run_id)
        requests[f"host: {method} …{path}"] = partial(call_api, stack, dataset, method, request_path, json=body)
    return requests


def _count_dynamodb_calls(stack: LocalStack, requests: dict[str, Request]) -> dict[str, int]:
    call_counts = {}
    with count_aws_calls(stack) as counter:
        for label, request in requests.items():
            request()
            call_counts[label] = sum(service == "DynamoDB" for service, _ in counter.collect_counts().elements())
    return call_counts
