"""Runs a full export through the management API, verifies it, and withdraws it."""

import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from pydantic import AliasPath, Field
from tenacity import retry, retry_if_exception, stop_after_attempt, stop_after_delay, wait_fixed

from offramp.common.formatting import format_count
from offramp.common.probe_models import Check, Finding
from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.errors import Code, OfframpError
from offramp_cli.client.api import Job
from offramp_cli.deployment_check.api import ManagementApiClient, translate_connection_errors
from offramp_cli.deployment_check.report import Report
from offramp_cli.verification.full import verify_parts
from offramp_cli.verification.manifests import FullManifest, parse_manifest
from offramp_cli.verification.report import VerificationError

_JOBS_PATH = "/full-jobs"
_POLL_INTERVAL_SECONDS = 0.5
_ACTIVE_STATUSES = ("queued", "running")
# Windows has no SIGHUP.
_EXIT_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class _Job(Job):
    actor_id: str = Field(validation_alias=AliasPath("startedBy", "id"))


class ExportCheck:
    """`deadline` is a `time.monotonic` value. It does not apply to the withdrawal."""

    def __init__(self, api: ManagementApiClient, report: Report, deadline: float) -> None:
        self._api = api
        self._report = report
        self._deadline = deadline
        self._signal_number: int | None = None
        self._has_requested_job = False
        self._part_urls: list[str] = []

    def run_check(self) -> None:
        """Add and print the findings. After Ctrl-C or SIGTERM, exit once the export is withdrawn."""
        with self._capture_exit_signals():
            try:
                self._report.add_findings(Check.EXPORT, [self._check_export()])
            finally:
                # Nothing is printed first, because that fails if the terminal or the pipe was closed.
                if findings := self._check_withdrawal():
                    self._report.add_findings(Check.WITHDRAWAL, findings)
                self._report.print_findings()

    @contextmanager
    def _capture_exit_signals(self) -> Iterator[None]:
        """An exception from a signal could interrupt the request that starts the job, or the one that withdraws it."""

        def record_signal(signal_number: int, _frame: object) -> None:
            self._signal_number = signal_number

        with ExitStack() as stack:
            for exit_signal in _EXIT_SIGNALS:
                stack.callback(signal.signal, exit_signal, signal.signal(exit_signal, record_signal))
            yield
        if self._signal_number:
            sys.exit(128 + self._signal_number)

    def _check_export(self) -> Finding:
        try:
            job = self._find_or_start_job()
            if job.actor_id != self._api.actor_id:
                message = f"The account's job {job.id} is {job.status}. The check neither reads nor withdraws it."
                return Finding.from_skip(message, "Run the check again when it has ended, or pass another account.")
            self._wait_for_job(job)
            return self._verify_export(job.id)
        except OfframpError as error:
            return (Finding.from_skip if self._signal_number else Finding.from_failure)(error.message)

    def _find_or_start_job(self) -> _Job:
        """Look for an active job first, because a POST cancels one that is older than an erasure."""
        if active_job := next((job for job in self._list_jobs() if job.status in _ACTIVE_STATUSES), None):
            return active_job
        self._raise_if_stopped("The probes left no time for an export. Raise --timeout.")
        self._has_requested_job = True
        return self._request_job("POST", _JOBS_PATH)

    def _wait_for_job(self, job: _Job) -> None:
        while job.status in _ACTIVE_STATUSES:
            self._raise_if_stopped(
                f"The job {job.id} was still {job.status} at the timeout. Read the Step Functions execution of that "
                "name. A job stays queued while other jobs hold all snapshot slots, or while a replica lags."
            )
            time.sleep(_POLL_INTERVAL_SECONDS)
            job = self._request_job("GET", f"{_JOBS_PATH}/{job.id}")
        if job.error:
            raise job.error.to_error(f"The job {job.id} failed: ")

    def _verify_export(self, job_id: str) -> Finding:
        job_path = f"{_JOBS_PATH}/{job_id}"
        with tempfile.TemporaryDirectory(prefix="offramp-check-") as directory:
            manifest = self._fetch_manifest(f"{job_path}/{MANIFEST_NAME}")
            for part in manifest.parts:
                redirect = self._api.call_management_api("GET", f"{job_path}/parts/{part.number}")
                self._part_urls.append(redirect.headers["Location"])
                with Path(directory, part.name).open("wb") as file:
                    file.writelines(self._download_blocks(self._part_urls[-1]))
            verification = verify_parts(Path(directory), manifest)
        if verification.errors:
            return Finding.from_failure(verification.errors[0], "Look for a proxy that changes downloads.")
        if not manifest.consistent:
            return Finding.from_failure(
                f"The job {job_id} has consistent: false, so its functions did not share one snapshot.",
                "Unless a migration was running, set databaseHost to one instance, not to a reader endpoint.",
            )
        row_count, part_count = verification.row_count, len(manifest.parts)
        return Finding.from_success(
            f"Downloaded and verified {format_count(row_count, 'row')} in {format_count(part_count, 'part')}."
        )

    def _fetch_manifest(self, path: str) -> FullManifest:
        response = self._api.call_management_api("GET", path)
        blocks = self._download_blocks(response.headers["Location"]) if response.is_redirect else [response.content]
        try:
            return parse_manifest(FullManifest, b"".join(blocks))
        except VerificationError as error:
            raise OfframpError(Code.VERIFICATION_FAILED, f"{MANIFEST_NAME} {error}.") from None

    def _download_blocks(self, url: str) -> Iterator[bytes]:
        with translate_connection_errors(), self._api.http.stream("GET", url) as response:
            if not response.is_success:
                raise OfframpError(
                    Code.SERVICE_UNAVAILABLE,
                    f"A signed link returned {response.status_code}. "
                    "Look for a policy that limits s3:GetObject to a VPC or to source addresses.",
                )
            for block in response.iter_bytes():
                self._raise_if_stopped("The download exceeded the timeout. Pass a smaller account, or raise --timeout.")
                yield block

    def _raise_if_stopped(self, timeout_message: str) -> None:
        if self._signal_number:
            raise OfframpError(Code.CANCELLED, "The check was interrupted.")
        if time.monotonic() > self._deadline:
            raise OfframpError(Code.CANCELLED, timeout_message)

    def _check_withdrawal(self) -> list[Finding]:
        try:
            if not self._has_requested_job or (job := self._stop_job()) is None:
                return []
            with translate_connection_errors():
                is_downloadable = any(map(self._is_downloadable, self._part_urls))
        except OfframpError as error:
            remediation = (
                f"If {self._api.actor_id} started a job, withdraw it with "
                f"DELETE {self._api.account_path}{_JOBS_PATH}/ID, or on the account's portal page."
            )
            return [Finding.from_failure(error.message, remediation)]
        if is_downloadable:
            return [Finding.from_failure(f"A part of {job.id} is still in the bucket.", "Delete it there.")]
        action = "withdrawn" if job.status == "expired" else "stopped"
        return [Finding.from_success(f"The job {job.id} is {action}, and its files are deleted.")]

    @retry(
        retry=retry_if_exception(lambda error: isinstance(error, OfframpError) and error.is_retryable),
        stop=stop_after_attempt(3) | stop_after_delay(10),
        wait=wait_fixed(1),
        reraise=True,
    )
    def _stop_job(self) -> _Job | None:
        """Cancel or withdraw the job that this check started, if any. A request that failed can have started it."""
        job = next((job for job in self._list_jobs() if job.actor_id == self._api.actor_id), None)
        return job and self._request_job("DELETE", f"{_JOBS_PATH}/{job.id}")

    def _is_downloadable(self, url: str) -> bool:
        with self._api.http.stream("GET", url) as response:
            return response.status_code == httpx.codes.OK

    def _list_jobs(self) -> Iterator[_Job]:
        return map(_Job.model_validate, self._api.call_management_api("GET", _JOBS_PATH).json()["jobs"])

    def _request_job(self, method: str, path: str) -> _Job:
        return _Job.model_validate_json(self._api.call_management_api(method, path).content)
