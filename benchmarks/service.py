"""The Lambda functions' imports, and the API calls with which other suites drive the local stack."""

import pkgutil
import statistics
import subprocess
import sys
import time
from typing import Any

import httpx

import offramp_functions
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset
from benchmarks.measurement import print_table
from offramp_cli.local.stack import LocalStack

_IMPORT_SCRIPT = (
    "import sys, time; start_time = time.perf_counter(); import {}; "
    "print(time.perf_counter() - start_time, 'pyarrow' in sys.modules)"
)
# These functions import their builder on first use.
_LATE_IMPORTS = {"full_part": "offramp.engine.full.builder", "warehouse_chunk": "offramp.engine.warehouse.builder"}
_NON_HANDLER_MODULES = {"api", "bootstrap"}
_RUN_TIMEOUT_SECONDS = 30 * 60
_POLL_INTERVAL_SECONDS = 0.5


def run_imports_suite(config: BenchmarkConfig) -> None:
    print("## Each function's cold import")
    function_names = {module.name for module in pkgutil.iter_modules(offramp_functions.__path__)} - _NON_HANDLER_MODULES
    rows = (_measure_import(name, config.round_count) for name in sorted(function_names))
    print_table(["Function", "s", "loads pyarrow"], rows)


def _measure_import(function_name: str, round_count: int) -> list[str]:
    module_names = ", ".join(filter(None, [f"offramp_functions.{function_name}", _LATE_IMPORTS.get(function_name)]))
    command = [sys.executable, "-c", _IMPORT_SCRIPT.format(module_names)]
    outputs = [subprocess.check_output(command).split() for _ in range(round_count)]
    median_seconds = statistics.median(float(seconds) for seconds, _ in outputs)
    imports_pyarrow = outputs[0][1] == b"True"
    return [function_name, f"{median_seconds:.2f}", "yes" if imports_pyarrow else ""]


def reset_warehouse(stack: LocalStack, dataset: Dataset) -> None:
    call_api(stack, dataset, "DELETE", "/warehouse")
    call_api(stack, dataset, "PUT", "/warehouse", json={"startDay": str(dataset.first_day)})


def complete_runs(stack: LocalStack, dataset: Dataset) -> list[dict[str, Any]]:
    """Start a run, and return it and all its successors once they have succeeded."""
    runs = [run_execution(stack, dataset, "/warehouse/runs", "warehouse")]
    while next_run_id := runs[-1]["next"]:
        runs.append(_wait_for_run(stack, dataset, next_run_id))
    return runs


def _wait_for_run(stack: LocalStack, dataset: Dataset, run_id: str) -> dict[str, Any]:
    deadline = time.monotonic() + _RUN_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        run: dict[str, Any] = call_api(stack, dataset, "GET", f"/warehouse/runs/{run_id}").json()
        if run["finishedAt"] is not None:
            assert run["status"] == "succeeded", run
            return run
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise TimeoutError(f"The run {run_id} did not finish within {_RUN_TIMEOUT_SECONDS} seconds.")


def call_api(stack: LocalStack, dataset: Dataset, method: str, path: str, **options: Any) -> httpx.Response:
    response = stack.manage(method, dataset.account, path, **options)
    assert not response.is_error, response.text
    return response


def run_execution(stack: LocalStack, dataset: Dataset, path: str, workflow: str) -> dict[str, Any]:
    """Start a job or run with a POST to `path`, and return its JSON once `workflow` has succeeded."""
    execution_id = call_api(stack, dataset, "POST", path).json()["id"]
    stack.wait_for(stack.get_execution_arn(workflow, execution_id))
    execution: dict[str, Any] = call_api(stack, dataset, "GET", f"{path}/{execution_id}").json()
    assert execution["status"] == "succeeded", execution
    return execution
