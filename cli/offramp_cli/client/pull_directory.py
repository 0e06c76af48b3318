"""A pull's output directory. A file gets its final name only when it is complete and on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from offramp.engine.full.file_names import MANIFEST_NAME
from offramp.errors import Code, OfframpError
from offramp_cli.client.api import JobId
from offramp_cli.export.output_directory import OutputDirectory
from offramp_cli.verification.manifests import Part

STATE_DIRECTORY = ".offramp-pull"
_STATE_PATH = f"{STATE_DIRECTORY}/job.json"


class PullState(BaseModel):
    version: Literal[1] = 1
    job: JobId


class PullDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_directory = path / STATE_DIRECTORY
        self._output = OutputDirectory(path, self.state_directory)

    def load_job_id(self) -> str | None:
        """Return the id of the job that an earlier pull started, or None if the state file is missing or invalid."""
        try:
            return PullState.model_validate_json((self.path / _STATE_PATH).read_bytes()).job
        except (FileNotFoundError, ValidationError):
            return None

    def save_job_id(self, job_id: str) -> None:
        """Store `job_id`, and delete the partial downloads of any previous job."""
        for partial_path in self.state_directory.glob("*.partial"):
            partial_path.unlink()
        self._output.write_file(_STATE_PATH, PullState(job=job_id).model_dump_json().encode())

    def get_partial_path(self, part: Part) -> Path:
        return self.state_directory / f"{part.number}.partial"

    def publish_part(self, part: Part) -> None:
        self._output.publish_files({part.name: self.get_partial_path(part)})

    def write_manifest(self, content: bytes) -> None:
        self._output.write_file(MANIFEST_NAME, content)


@contextmanager
def lock_pull_directory(path: Path) -> Iterator[PullDirectory]:
    """Create the directory at `path` if necessary, and lock it against other pulls."""
    if path.exists() and not path.is_dir():
        raise OfframpError(Code.INVALID_REQUEST, f"{path} is a file. Specify a directory.")
    directory = PullDirectory(path)
    directory.state_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory.state_directory / "lock").acquire(blocking=False)
    except Timeout:
        raise OfframpError(Code.CONFLICT, f"Another offramp pull is writing to {path}. Wait for it to end.") from None
    with lock:
        yield directory
