"""Starts or resumes a job, waits for it, downloads the missing parts and verifies the export."""

import ssl
from collections.abc import Sequence
from concurrent.futures import as_completed
from contextlib import closing
from functools import partial
from pathlib import Path

from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.errors import Code, OfframpError
from offramp_cli.client.api import ExportApiClient, Job
from offramp_cli.client.download import FileDownloader, open_thread_pool
from offramp_cli.client.pull_directory import PullDirectory, lock_pull_directory
from offramp_cli.formatting import escape_unprintable
from offramp_cli.verification.files import verify_size_and_hash
from offramp_cli.verification.full import has_full_export, verify_parts
from offramp_cli.verification.manifests import FullManifest, Part, parse_manifest
from offramp_cli.verification.report import VerificationError, VerificationReport

INITIAL_POLL_INTERVAL_SECONDS = 0.5
MAX_POLL_INTERVAL_SECONDS = 10


class PullListener:
    """Receives a pull's progress events. `on_download_progress` is called from several threads."""

    def on_resume(self, job: Job) -> None: ...

    def on_poll(self, job: Job) -> None: ...

    def on_download_start(self, parts: Sequence[Part]) -> None: ...

    def on_download_progress(self, part: Part, byte_count: int) -> None: ...

    def on_verification_start(self) -> None: ...


def pull(
    url: str,
    key: str,
    out: Path,
    *,
    parallel: int = 4,
    listener: PullListener | None = None,
    verify: ssl.SSLContext | bool = True,
) -> VerificationReport:
    """Download the parts and manifest.json of a full export into the directory `out`, or raise OfframpError.

    A second call with the same `out` resumes the same job. `parallel` is the number of concurrent downloads, and
    `verify` is httpx's option for TLS certificates.
    """
    listener = listener or PullListener()
    with closing(ExportApiClient(url, key, verify)) as client, lock_pull_directory(out) as directory:
        job = _resume_job(client, directory, listener) or _start_job(client, directory)
        job = _wait_for_job(client, job, listener)
        manifest_content = client.get_manifest(job.id)
        try:
            manifest = parse_manifest(FullManifest, manifest_content)
        except VerificationError as error:
            message = escape_unprintable(f"The service's {MANIFEST_NAME} {error}.")
            raise OfframpError(Code.VERIFICATION_FAILED, message) from None
        listener.on_download_start(manifest.parts)
        with open_thread_pool(client, parallel) as pool:
            download_part = partial(_download_part, client, directory, job.id, listener)
            for future in as_completed([pool.submit(download_part, part) for part in manifest.parts]):
                future.result()
        listener.on_verification_start()
        report = verify_parts(out, manifest)
        report.raise_if_invalid()
        directory.write_manifest(manifest_content)
        return report


def _resume_job(client: ExportApiClient, directory: PullDirectory, listener: PullListener) -> Job | None:
    """Return the job saved in `directory`, or None if a new job is needed.

    Raises if a new job is needed but the directory contains export files: two exports must never be mixed.
    """
    cause = "already contains an export"
    if job_id := directory.load_job_id():
        try:
            job = client.get_job(job_id)
        except OfframpError as error:
            if error.code not in (Code.NOT_FOUND, Code.EXPIRED):
                raise
            cause = "contains files of a job that this key cannot access"
        else:
            if job.status not in ("failed", "expired"):
                listener.on_resume(job)
                return job
            cause = f"contains files of a job that has {job.status}"
    if has_full_export(directory.path):
        raise OfframpError(Code.CONFLICT, f"{directory.path} {cause}. Pull into a new directory.")
    return None


def _start_job(client: ExportApiClient, directory: PullDirectory) -> Job:
    job = client.start_job()
    directory.save_job_id(job.id)
    return job


def _wait_for_job(client: ExportApiClient, job: Job, listener: PullListener) -> Job:
    """Poll until `job` has succeeded, and return it. Raises if it ends with another status."""
    poll_interval = INITIAL_POLL_INTERVAL_SECONDS
    while job.status in ("queued", "running"):
        listener.on_poll(job)
        client.sleep_unless_cancelled(poll_interval)
        poll_interval = min(poll_interval * 1.2, MAX_POLL_INTERVAL_SECONDS)
        job = client.get_job(job.id)
    if job.error:
        raise job.error.to_error(message_prefix=f"The job {job.id} failed: ")
    if job.status != "succeeded":
        raise OfframpError(Code.EXPIRED, f"The job {job.id} has {job.status}. Run the command again for a new one.")
    return job


def _download_part(
    client: ExportApiClient, directory: PullDirectory, job_id: str, listener: PullListener, part: Part
) -> None:
    """Store the verified part under its final name, unless a valid copy is already there."""
    final_path, partial_path = directory.path / part.name, directory.get_partial_path(part)
    on_progress = partial(listener.on_download_progress, part)
    try:
        verify_size_and_hash(final_path, part)
        on_progress(part.size)
    except VerificationError:
        open_response = partial(client.open_part, job_id, part.number)
        FileDownloader(client, part.name, part, partial_path, open_response, on_progress).download_file()
        directory.publish_part(part)
