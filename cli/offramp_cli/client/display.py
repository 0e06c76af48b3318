"""Displays a progress bar on a terminal. Elsewhere a pull prints one line for each step, and a sync nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from offramp.common.formatting import format_count
from offramp_cli.client.api import Job
from offramp_cli.client.pull_job import PullListener
from offramp_cli.client.sync_runs import SyncListener
from offramp_cli.verification.manifests import Part


class _PullProgressListener(PullListener):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._description = "Requesting an export"
        self._task_id = progress.add_task(self._description, total=None)
        self._byte_counts_by_part: dict[int, int] = {}

    def on_resume(self, job: Job) -> None:
        self._progress.console.print(f"Resuming job {job.id}, which an earlier pull into this directory started.")

    def on_poll(self, job: Job) -> None:
        self._start_step(f"Job {job.id} is {job.status}", total=None)
        if job.progress and job.progress.parts_total:
            self._progress.update(self._task_id, total=job.progress.parts_total, completed=job.progress.parts_done)

    def on_download_start(self, parts: Sequence[Part]) -> None:
        total_bytes = sum(part.size for part in parts)
        self._byte_counts_by_part = {part.number: 0 for part in parts}
        self._start_step(f"Fetching {format_count(len(parts), 'part')}, {decimal(total_bytes)}", total=total_bytes)

    def on_download_progress(self, part: Part, byte_count: int) -> None:
        self._progress.advance(self._task_id, byte_count - self._byte_counts_by_part[part.number])
        self._byte_counts_by_part[part.number] = byte_count

    def on_verification_start(self) -> None:
        self._start_step("Verifying", total=None)

    def _start_step(self, description: str, total: int | None) -> None:
        if description != self._description:
            self._progress.remove_task(self._task_id)
            self._description, self._task_id = description, self._progress.add_task(description, total=total)
            if self._progress.disable:
                self._progress.console.print(description)


class _SyncProgressListener(SyncListener):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task_id = progress.add_task("Connecting", total=None)
        self._byte_counts_by_path: dict[str, int] = {}

    def on_step_start(self, description: str, total_bytes: int | None = None) -> None:
        self._progress.remove_task(self._task_id)
        self._task_id, self._byte_counts_by_path = self._progress.add_task(description, total=total_bytes), {}

    def on_download_progress(self, path: str, byte_count: int) -> None:
        self._progress.advance(self._task_id, byte_count - self._byte_counts_by_path.get(path, 0))
        self._byte_counts_by_path[path] = byte_count


@contextmanager
def show_pull_progress(console: Console | None = None) -> Iterator[PullListener]:
    """Yield a listener that writes to `console`, by default to stderr."""
    with _create_progress(console) as progress:
        yield _PullProgressListener(progress)


@contextmanager
def show_sync_progress(console: Console | None = None) -> Iterator[SyncListener]:
    with _create_progress(console) as progress:
        yield SyncListener() if progress.disable else _SyncProgressListener(progress)


def _create_progress(console: Console | None) -> Progress:
    console = console or Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    description_column = TextColumn("{task.description}", markup=False)
    columns = (SpinnerColumn(), description_column, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
