"""Intercepts the proxy's calls, runs commands, and injects each armed fault where it matches."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from threading import Lock

from offramp.errors import OfframpError
from offramp.executions.models import Job, OutputFile, Run
from offramp.warehouse_export.models import WarehouseConfig
from tests.fault_injection.faults import (
    COMMAND_OUTPUT,
    DOWNLOAD_STEPS,
    FULL_STEPS,
    MAP_STEPS,
    STEPS,
    FaultKind,
    FaultNotApplicableError,
)
from tests.support.commands import OFFRAMP_EXECUTABLE
from tests.support.polling import wait_until

_COMMAND_TIMEOUT_SECONDS = 900


@dataclass(eq=False)
class ArmedFault:
    kind: FaultKind
    step: str
    writes_only: bool
    skip_count: int
    """How many matching calls, or polls of a command's output, pass before the fault is injected."""

    @classmethod
    def choose_target(cls, kind, rng):
        """Return a fault of `kind` at a random step and call."""
        if kind.max_skip_count is not None:
            return cls(kind, rng.choice(kind.steps), False, rng.randint(0, kind.max_skip_count))
        # A step's first call only identifies its execution, and most failure modes are at writes.
        writes_only = kind.service == "store" or rng.random() < 0.75
        return cls(kind, rng.choice(kind.steps), writes_only, rng.randint(0, 3 if writes_only else 8))

    def is_target(self, call):
        return (
            call.worker.function_name == self.step
            and self.kind.service in (None, call.service)
            and (call.is_write or not self.writes_only)
        )


@dataclass(frozen=True)
class InjectedFault:
    kind: FaultKind
    step: str
    workload: str
    """What the step was doing, for the report."""
    execution_id: str | None = None


class Injector:
    def __init__(self, harness, rng):
        self.harness, self.rng = harness, rng
        self.armed_faults, self.injected_faults = [], []
        self.fire_last_trigger = None
        """Fires the schedule again for the time for which it last fired."""
        self.database_lock = Lock()
        self._armed_faults_lock = Lock()
        self._events_by_pid, self._responders_by_request, self._outages_by_service = {}, {}, {}
        self._background_tasks, self._interceptor_errors = [], []

    @contextmanager
    def arm_faults(self, faults, severity):
        """Inject `faults` during the block.

        `severity` is both the duration in seconds of a stall or an outage, and the number of failed attempts of a call.
        """
        self.armed_faults, self.severity = list(faults), severity
        with self.harness.proxy.intercept_calls(self._intercept_call), ThreadPoolExecutor(16) as self._thread_pool:
            yield
            self.armed_faults = []
        if self._interceptor_errors:
            raise self._interceptor_errors[0]
        self._responders_by_request, self._outages_by_service = {}, {}

    def is_fault_armed(self, steps):
        return any(fault.step in steps for fault in list(self.armed_faults))

    def run_command(self, step, arguments, output=None, key=""):
        """Run `offramp` with `arguments` as `step`, and return its exit code. It must not crash.

        `output.is_being_written(process)` is polled if a COMMAND_OUTPUT fault is armed for `step`.
        """
        command, environment = [OFFRAMP_EXECUTABLE, *arguments], os.environ | {"OFFRAMP_KEY": key}
        # Not `start_command`, whose polling of all processes would slow the proxy.
        with (
            subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            ) as process,
            self.harness.proxy.workers.register_command(step, process.pid),
        ):
            try:
                if fault := self._claim_output_fault(step):
                    self._inject_output_fault(fault, process, output)
                text, _ = process.communicate(timeout=_COMMAND_TIMEOUT_SECONDS)
            finally:
                process.kill()
        exit_code = process.returncode
        print(f"{step} exited with {exit_code}: {text.strip()[-300:]}")
        assert exit_code in (0, 1, 3, -signal.SIGKILL), text
        assert "Traceback" not in text, text
        return exit_code

    def has_background_tasks(self):
        return not all(task.done() for task in self._background_tasks)

    def run_in_background(self, action, *arguments):
        task = self._thread_pool.submit(action, *arguments)
        self._background_tasks.append(task)
        return task

    def invoke_in_background(self, function_name, event, wait_seconds):
        """Invoke the function, and wait up to `wait_seconds` for it to finish."""

        def invoke_function():
            with suppress(OfframpError):  # Another fault can be injected into this invocation.
                self.harness.stack.invoke_function(function_name, event)

        wait([self.run_in_background(invoke_function)], wait_seconds)

    def intercept_retries(self, call, responder, retry_count):
        self._responders_by_request[call.method, call.path, call.body] = [responder] * retry_count

    def start_outage(self, service, responder, duration_seconds):
        self._outages_by_service[service] = responder, time.monotonic() + duration_seconds

    def _intercept_call(self, call):
        """Also records any exception, because one raised in the proxy's thread would not fail the test."""
        try:
            return self._handle_call(call)
        except Exception as error:
            self._interceptor_errors.append(error)
            raise

    def _handle_call(self, call):
        responder, outage_end = self._outages_by_service.get(call.service, (None, 0))
        if time.monotonic() < outage_end:
            return responder(call)
        with suppress(KeyError, IndexError):
            return self._responders_by_request[call.method, call.path, call.body].pop()(call)
        step = call.worker and call.worker.function_name
        event = self._infer_event(call) if step in STEPS else None
        if (event or step in DOWNLOAD_STEPS) and (fault := self._claim_due_fault(call)):
            with suppress(FaultNotApplicableError):
                return self._inject_call_fault(fault, call, event)
            self.armed_faults.append(fault)
        return call.forward_request()

    def _inject_call_fault(self, fault, call, event):
        injected_fault = InjectedFault(fault.kind, fault.step, fault.step)
        if event:
            execution = self._get_active_execution(call, event)
            injected_fault = InjectedFault(fault.kind, fault.step, self._describe_workload(execution), execution.id)
            if fault.step in ("full_hold", "full_plan"):
                event = event | {"jobAttempt": execution.attempt_number}
            elif fault.step == "warehouse_hold":
                event = event | {"tableAttempt": execution.attempt_number}
            elif fault.step == "full_part" and execution.attachment_phase:
                event = event | {"piece": 0}  # An account's documents fit in one task.
        response = fault.kind.inject_fault(self, call, event)
        self.injected_faults.append(injected_fault)
        return response

    def _describe_workload(self, execution):
        if isinstance(execution, Job):
            return "job, attachments" if execution.attachment_phase else "job, tables"
        config = self.harness.records.get_record(WarehouseConfig, execution.account)
        return f"run, {config.frequency}, {config.event_format}"

    def _claim_output_fault(self, step):
        with self._armed_faults_lock:
            for fault in self.armed_faults:
                if (fault.step, fault.kind.service) == (step, COMMAND_OUTPUT):
                    self.armed_faults.remove(fault)
                    return fault
        return None

    def _inject_output_fault(self, fault, process, output):
        """If `process` finishes writing before the fault is due, the fault is armed again for an earlier poll."""
        poll_count = 0

        def is_fault_due():
            nonlocal poll_count
            poll_count += output.is_being_written(process)
            return poll_count > fault.skip_count

        wait_until(lambda: process.poll() is not None or is_fault_due(), _COMMAND_TIMEOUT_SECONDS, 0.005)
        if poll_count > fault.skip_count:
            fault.kind.inject_fault(process, output)
            self.injected_faults.append(InjectedFault(fault.kind, fault.step, fault.step))
        else:
            fault.skip_count = self.rng.randint(0, max(poll_count - 1, 0))
            self.armed_faults.append(fault)

    def _claim_due_fault(self, call):
        with self._armed_faults_lock:
            for fault in [fault for fault in self.armed_faults if fault.is_target(call)]:
                fault.skip_count -= 1
                if fault.skip_count < 0:
                    self.armed_faults.remove(fault)
                    return fault
        return None

    def _get_active_execution(self, call, event):
        execution_type = Job if call.worker.function_name in FULL_STEPS else Run
        execution = self.harness.records.get_record(execution_type, event["account"], event["id"])
        if not (execution and execution.is_active):
            raise FaultNotApplicableError
        return execution

    def _infer_event(self, call):
        """Return the event with which the worker was invoked, inferred from the records that it has read."""
        pid = call.worker.process.pid
        if call.operation == "GetItem":
            key = call.json["Key"]
            account, (kind, *id_segments) = key["pk"]["S"].partition("#")[2], key["sk"]["S"].split("#")
            if kind in (Job.KIND, Run.KIND) and self._events_by_pid.get(pid, {}).get("id") != id_segments[0]:
                self._events_by_pid[pid] = {"account": account, "id": id_segments[0]}
            elif kind == OutputFile.KIND and call.worker.function_name in MAP_STEPS:
                execution_id = id_segments[0].partition(".")[0]  # A job's later attempts add their number.
                self._events_by_pid[pid] = {"account": account, "id": execution_id, "piece": int(id_segments[1]) - 1}
        return self._events_by_pid.get(pid)
