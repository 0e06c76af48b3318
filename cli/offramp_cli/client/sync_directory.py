"""The directory that `offramp sync` maintains, and the state that it keeps there."""

import hashlib
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path, PurePosixPath
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import ValidationError

from offramp.common.models import JsonModel
from offramp.errors import Code, OfframpError
from offramp_cli.export.output_directory import SYNC_STATE_DIRECTORY, OutputDirectory
from offramp_cli.formatting import escape_unprintable
from offramp_cli.verification.files import verify_size_and_hash
from offramp_cli.verification.manifests import RunFile, RunTable
from offramp_cli.verification.report import VerificationError

_STATE_PATH = f"{SYNC_STATE_DIRECTORY}/state.json"
_STAGING_PATH = f"{SYNC_STATE_DIRECTORY}/staging"
_EXPORT_DIRECTORIES = ("runs", "events", "events_parquet", "erasures", "tables")


class SyncedRun(JsonModel):
    manifest_digest: str
    withdrawn_apps: list[str]  # when the manifest was fetched


class SyncedTable(JsonModel):
    entry: RunTable
    log_digests: dict[str, str]  # by path: the last checkpoint, and what was written after it


class SyncState(JsonModel):
    version: Literal[1] = 1
    account: str
    is_tables_only: bool = False
    last_run_id: str | None = None  # the newest run of the last sync that ended
    runs: dict[str, SyncedRun] = {}  # those that are still hosted
    tables: dict[str, SyncedTable] = {}
    # The only files that may be deleted. A path is added before its file is written, and removed after it is deleted.
    table_paths: list[str] = []
    # A hosted file that has not changed since this time of the file system has been verified.
    verified_at_ns: int = 0
    dropped_erasure_count: int
    has_gap: bool = False  # events or erasure notices were missed for good
    missed_days: list[date] = []
    has_unlisted_gap: bool = False  # also some that `missed_days` does not account for


class SyncDirectory:
    """Paths are relative to `root`. A file appears under its name only when it is complete and on disk."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._output = OutputDirectory(root, root / _STAGING_PATH)

    def load_state(self) -> SyncState | None:
        """Return None for a new directory. Raises if it holds an export without a valid state."""
        try:
            return SyncState.model_validate_json((self.root / _STATE_PATH).read_bytes())
        except FileNotFoundError:
            if not (names := [name for name in _EXPORT_DIRECTORIES if any((self.root / name).glob("*"))]):
                return None
            cause = f"already contains {names[0]}/, which offramp sync did not write"
        except ValidationError:
            cause = f"has a {_STATE_PATH} that is damaged or from a later release"
        raise OfframpError(Code.CONFLICT, f"{self.root} {cause}. Sync into a new directory.")

    def save_state(self, state: SyncState) -> None:
        self._output.write_file(_STATE_PATH, state.model_dump_json(by_alias=True).encode())

    def read_clock_ns(self) -> int:
        """Return the file system's time, which on a network share is not that of this machine."""
        path = self._output.get_staging_path("clock")
        path.touch()
        return path.stat().st_mtime_ns

    def get_staging_path(self, path: str) -> Path:
        return self._output.get_staging_path(compute_digest(path.encode()))

    def publish_files(self, paths: Iterable[str]) -> None:
        """Move each of `paths` from its staging path to its final one, in order."""
        self._output.publish_files({path: self.get_staging_path(path) for path in paths})

    def write_file(self, path: str, content: bytes) -> None:
        self._output.write_file(path, content)

    def clear_staging_directory(self) -> None:
        shutil.rmtree(self._output.staging_directory)

    def has_file(self, file: RunFile, verified_at_ns: int) -> bool:
        """Return whether `file` is intact. Its hash is computed only if it has changed since `verified_at_ns`."""
        path = self.root / file.path
        try:
            status = path.lstat()
            if not stat.S_ISREG(status.st_mode):
                raise self._build_path_error(file.path, "is not a regular file")
            # No program can set the ctime back. On Windows it is the time of creation.
            if status.st_size != file.size or max(status.st_ctime_ns, status.st_mtime_ns) >= verified_at_ns:
                verify_size_and_hash(path, file)
        except (FileNotFoundError, VerificationError):
            return False
        return True

    def has_contents(self, digests_by_path: Mapping[str, str]) -> bool:
        try:
            return all(
                compute_digest((self.root / path).read_bytes()) == digest for path, digest in digests_by_path.items()
            )
        except FileNotFoundError:
            return False

    def delete_files(self, paths: Iterable[str]) -> None:
        """Delete `paths` in order, and the directories that this leaves empty."""
        directories: set[PurePosixPath] = set()
        for path in paths:
            (self.root / path).unlink(missing_ok=True)
            directories.update(PurePosixPath(path).parents[:-1])
        for directory in sorted(directories, reverse=True):
            with suppress(OSError):
                (self.root / directory).rmdir()

    def reject_symbolic_links(self, paths: Iterable[str]) -> None:
        """Raise if a directory between the root and one of `paths` is a link, which could lead out of the root."""
        directories = {path.rpartition("/")[0] for path in paths}
        for ancestor in {parent for directory in directories for parent in PurePosixPath(directory, "_").parents[:-1]}:
            if (self.root / ancestor).is_symlink():
                raise self._build_path_error(str(ancestor), "is a symbolic link")

    def _build_path_error(self, path: str, cause: str) -> OfframpError:
        message = f"{self.root / path} {cause}. offramp sync writes only inside its directory: move it away."
        return OfframpError(Code.CONFLICT, escape_unprintable(message))


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextmanager
def lock_sync_directory(root: Path, on_wait: Callable[[], None]) -> Iterator[SyncDirectory]:
    """Create `root` if necessary, and lock it. If another sync has the lock, call `on_wait` and wait for it."""
    if root.exists() and not root.is_dir():
        raise OfframpError(Code.INVALID_REQUEST, f"{root} is a file. Specify a directory.")
    directory = SyncDirectory(root)
    directory.reject_symbolic_links([f"{_STAGING_PATH}/"])
    (root / SYNC_STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
    lock = FileLock(root / SYNC_STATE_DIRECTORY / "lock")
    try:
        held_lock = lock.acquire(blocking=False)
    except Timeout:
        on_wait()
        held_lock = lock.acquire()
    with held_lock:
        (root / _STAGING_PATH).mkdir(exist_ok=True)
        yield directory
