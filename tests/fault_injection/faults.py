"""The kinds of fault. Each is injected while a step is running: at one of its calls, or while a command writes."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from tests.fault_injection.proxy import Response

FULL_STEPS = ("full_hold", "full_plan", "full_part", "full_finish")
_DELIVERY_STEPS = ("warehouse_tables", "warehouse_chunk", "warehouse_finish")
WAREHOUSE_STEPS = ("warehouse_plan", "warehouse_hold", *_DELIVERY_STEPS)
STEPS = FULL_STEPS + WAREHOUSE_STEPS
MAP_STEPS = ("full_part", "warehouse_chunk")
# Each run of one of these commands counts as a step.
DOWNLOAD_STEPS = ("sync", "pull")
POSTGRES_LOAD_STEP, DUCKDB_LOAD_STEP = "load into PostgreSQL", "load into DuckDB"
# In place of a service: the fault is injected while a command writes its output, and not at a call.
COMMAND_OUTPUT = "output"
_S3_STEPS = tuple(step for step in STEPS if not step.endswith("_hold"))


class FaultNotApplicableError(Exception):
    """The fault would have no effect at this call, so it stays armed for a later one."""


@dataclass(frozen=True)
class FaultKind:
    name: str
    inject_fault: Callable
    """Takes the injector, the call and the step's event. Returns the response, or None to close the connection.

    For COMMAND_OUTPUT, it takes the command's process and its output.
    """
    steps: tuple = STEPS
    service: str | None = None
    """If set, the fault is injected only at calls to this service."""
    max_skip_count: int | None = None
    """If set, reads are targets too, and up to this many calls or polls of a command's output pass before the fault."""


def kill_worker(injector, call, event):
    """Kill the worker just before or just after `call` takes effect."""
    process = call.worker.process
    if injector.rng.random() < 0.6:
        call.forward_request()
    with suppress(psutil.NoSuchProcess):
        process.kill()


def kill_worker_at_download(injector, call, event):
    """Kill the worker when it requests a file, as opposed to a listing or a size."""
    if call.method != "GET" or "list-type=" in call.path:
        raise FaultNotApplicableError
    return kill_worker(injector, call, event)


def kill_command(process, output):
    process.kill()


def restart_target_database(process, target):
    target.database.server.restart_server()


def stall_worker(injector, call, event):
    time.sleep(injector.severity)
    return call.forward_request()


def restart_database(injector, call, event):
    product = injector.harness.product
    with injector.database_lock:
        if not product.count_sessions():
            raise FaultNotApplicableError
        product.server.restart_server()
    return call.forward_request()


def rewrite_table(injector, call, event):
    """After the rewrite, an older snapshot reads the table as empty, without an error."""
    product = injector.harness.product
    with injector.database_lock:
        if not product.count_sessions("backend_xmin is not null"):
            raise FaultNotApplicableError
        product.execute_sql("alter table transfers alter amount type integer using amount + 0")
    return call.forward_request()


def deliver_duplicate_step(injector, call, event):
    """Run a duplicate of the step concurrently. The original may be delayed until the duplicate has finished."""
    if call.worker.function_name in MAP_STEPS and "piece" not in event:
        raise FaultNotApplicableError
    wait_seconds = injector.rng.choice([0, injector.severity])
    injector.invoke_in_background(call.worker.function_name, event, wait_seconds)
    return call.forward_request()


def deliver_duplicate_trigger(injector, call, event):
    stack = injector.harness.stack
    if call.worker.function_name in FULL_STEPS:
        injector.run_in_background(stack.manage, "POST", event["account"], "/full-jobs")
    else:
        injector.fire_last_trigger()
    return call.forward_request()


def abort_execution(injector, call, event):
    """Abort the workflow. Its worker keeps running, possibly until the next job or run has started."""
    stack = injector.harness.stack
    stepfunctions = stack.client("stepfunctions")
    workflow = "full" if call.worker.function_name in FULL_STEPS else "warehouse"
    execution_arn = stack.get_execution_arn(workflow, event["id"])
    if stepfunctions.describe_execution(executionArn=execution_arn)["status"] != "RUNNING":
        raise FaultNotApplicableError
    stepfunctions.stop_execution(executionArn=execution_arn)
    return stall_worker(injector, call, event)


def build_call_fault(responder):
    """Return a fault that passes `severity` attempts of one call to `responder`. A worker makes at most four."""

    def inject_fault(injector, call, event):
        injector.intercept_retries(call, responder, injector.severity - 1)
        return responder(call)

    return inject_fault


def build_outage_fault(responder):
    """Return a fault that passes every worker's calls to the service to `responder` for `severity` seconds."""

    def inject_fault(injector, call, event):
        injector.start_outage(call.service, responder, injector.severity)
        return responder(call)

    return inject_fault


def drop_response(call):
    call.forward_request()


def truncate_response(call):
    return replace(call.forward_request(), is_truncated=True)


def truncate_download(injector, call, event):
    if call.method != "GET":
        raise FaultNotApplicableError
    return build_call_fault(truncate_response)(injector, call, event)


def build_s3_responder(status, code):
    body = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>".encode()
    return lambda call: Response(status, {}, body)


def build_dynamodb_responder(status, code):
    body = json.dumps({"__type": f"com.amazonaws.dynamodb.v20120810#{code}", "message": "Injected"}).encode()
    return lambda call: Response(status, {"Content-Type": "application/x-amz-json-1.0"}, body)


_S3_OUTAGE = build_outage_fault(build_s3_responder(500, "InternalError"))
KILL_WORKER = FaultKind("worker killed", kill_worker)
ABORT_EXECUTION = FaultKind("execution aborted", abort_execution)
OUTAGES = (
    FaultKind("S3 down", _S3_OUTAGE, _S3_STEPS, "s3"),
    FaultKind(
        "DynamoDB down", build_outage_fault(build_dynamodb_responder(500, "InternalServerError")), service="dynamodb"
    ),
    FaultKind(
        "customer's store down",
        build_outage_fault(build_s3_responder(503, "ServiceUnavailable")),
        _DELIVERY_STEPS,
        "store",
    ),
    FaultKind("attachment store down", _S3_OUTAGE, ("full_part",), "attachments", 12),
    FaultKind("API down", build_outage_fault(lambda call: Response(502, {}, b"Bad Gateway")), DOWNLOAD_STEPS, "api", 3),
    FaultKind("S3 down for downloads", _S3_OUTAGE, DOWNLOAD_STEPS, "link", 3),
)
FAULT_KINDS = (
    KILL_WORKER,
    FaultKind("worker stalled", stall_worker),
    FaultKind("database restarted", restart_database),
    FaultKind("table rewritten", rewrite_table, ("full_plan", "full_part", "warehouse_tables")),
    FaultKind("S3 throttling", build_call_fault(build_s3_responder(503, "SlowDown")), _S3_STEPS, "s3"),
    FaultKind("S3 response lost", build_call_fault(drop_response), _S3_STEPS, "s3"),
    FaultKind(
        "DynamoDB throttling",
        build_call_fault(build_dynamodb_responder(400, "ProvisionedThroughputExceededException")),
        service="dynamodb",
    ),
    FaultKind("DynamoDB response lost", build_call_fault(drop_response), service="dynamodb"),
    FaultKind("customer's store response lost", build_call_fault(drop_response), _DELIVERY_STEPS, "store"),
    FaultKind("step delivered twice", deliver_duplicate_step),
    FaultKind("trigger delivered twice", deliver_duplicate_trigger),
    ABORT_EXECUTION,
    FaultKind("attachment store slow", stall_worker, ("full_part",), "attachments", 12),
    FaultKind("attachment store response lost", build_call_fault(drop_response), ("full_part",), "attachments", 12),
    FaultKind("attachment store response truncated", truncate_download, ("full_part",), "attachments", 12),
    FaultKind("worker killed while copying attachments", kill_worker_at_download, ("full_part",), "attachments", 12),
    FaultKind("API response lost", build_call_fault(drop_response), DOWNLOAD_STEPS, "api", 3),
    FaultKind("download truncated", truncate_download, DOWNLOAD_STEPS, "link", 3),
    FaultKind("pull killed while downloading", kill_worker, ("pull",), "link", 2),
    FaultKind("sync killed while downloading", kill_worker, ("sync",), "link", 12),
    FaultKind("sync killed while publishing", kill_command, ("sync",), COMMAND_OUTPUT, 8),
    FaultKind("load into PostgreSQL killed", kill_command, (POSTGRES_LOAD_STEP,), COMMAND_OUTPUT, 40),
    FaultKind("load into DuckDB killed", kill_command, (DUCKDB_LOAD_STEP,), COMMAND_OUTPUT, 100),
    FaultKind("target database restarted", restart_target_database, (POSTGRES_LOAD_STEP,), COMMAND_OUTPUT, 40),
    *OUTAGES,
)
