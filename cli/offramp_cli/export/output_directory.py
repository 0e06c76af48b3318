"""An export's output directory. A file is written to a staging directory, synced to disk, and then renamed."""

import errno
import os
import posixpath
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from filelock import FileLock, Timeout

from offramp.common.timers import run_periodically
from offramp.errors import Code, OfframpError

SYNC_STATE_DIRECTORY = ".offramp-sync"

_STAGING_PREFIX = ".unfinished-"
_MAX_NAME_BYTES = 255
_APP_DIRECTORY_PREFIX = "app="
# A journaling file system commits concurrent fsync calls together, so threads make many small files cheap to sync.
_SYNC_THREAD_COUNT = 32
_SYNC_INTERVAL_SECONDS = 0.2
# Windows and some network file systems cannot open or sync a directory, and a parent directory may be unreadable.
_DIRECTORY_SYNC_UNSUPPORTED = (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP)


@dataclass(frozen=True)
class OutputDirectory:
    root: Path
    staging_directory: Path

    def get_staging_path(self, name: str | int) -> Path:
        return self.staging_directory / str(name)

    def publish_files(self, staging_paths: Mapping[str, Path]) -> None:
        """Move each file of `staging_paths` to its key, a path relative to the root.

        On return, the files and the directory entries that lead to them are on disk, so that a file published later
        cannot survive a power failure without them.
        """
        for path in staging_paths:
            _validate_app_directory_name(path)
        _sync_concurrently(_sync_file, list(staging_paths.values()))
        directories = [self.root / directory for directory in _list_parent_directories(staging_paths)]
        for directory in directories:
            directory.mkdir(exist_ok=True)
        for path, staging_path in staging_paths.items():
            staging_path.replace(self.root / path)
        _sync_concurrently(_sync_directory, directories)

    def write_file(self, path: str, content: bytes) -> None:
        """Atomically and durably write `content` to `path`, which is relative to the root."""
        self.write_files({path: content})

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Call `write_file` for each item of `contents`, in no particular order."""
        staging_paths = {path: self.get_staging_path(f"file-{index}") for index, path in enumerate(contents)}
        for path, staging_path in staging_paths.items():
            staging_path.write_bytes(contents[path])
        self.publish_files(staging_paths)


@contextmanager
def open_output_directory(root: Path) -> Iterator[OutputDirectory]:
    """Create `root` if necessary, with a staging directory that is deleted on exit.

    Also deletes the staging directories that killed processes left in `root`.
    """
    if root.exists() and not root.is_dir():
        raise OfframpError(Code.INVALID_REQUEST, f"{root} is a file; --out takes a directory.")
    new_directories = [directory for directory in (root, *root.parents) if not directory.exists()]
    root.mkdir(parents=True, exist_ok=True)
    for directory in new_directories:
        _sync_directory(directory.parent)
    for path in root.glob(f"{_STAGING_PREFIX}*"):
        if path.is_dir():
            with suppress(Timeout, PermissionError), _lock_and_delete_on_exit(path):
                pass
    staging_directory = root / f"{_STAGING_PREFIX}{secrets.token_hex(4)}"
    # Locked before it exists, so that no other process can take it for abandoned.
    with _lock_and_delete_on_exit(staging_directory):
        staging_directory.mkdir(mode=0o700)
        yield OutputDirectory(root, staging_directory)


@contextmanager
def open_large_file(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing. It is synced while it is written, so that publishing it need not wait for the disk."""
    with (
        path.open("wb") as file,
        # Opened separately, because Linux reports a write error only once for each descriptor.
        path.open("r+b") as sync_file,
        run_periodically(partial(os.fsync, sync_file.fileno()), _SYNC_INTERVAL_SECONDS),
    ):
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _lock_and_delete_on_exit(staging_directory: Path) -> Iterator[None]:
    """Raises Timeout if a running process has the lock. The operating system releases the lock of a killed one."""
    lock_path = Path(f"{staging_directory}.lock")
    lock = FileLock(lock_path).acquire(blocking=False)
    try:
        with lock:
            try:
                yield
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
    finally:
        lock_path.unlink(missing_ok=True)


def _list_parent_directories(paths: Iterable[str]) -> list[str]:
    """Return every directory above one of the relative `paths`, each after its parent. The root is ""."""
    directories: set[str] = set()
    for path in paths:
        while (path := posixpath.dirname(path)) not in directories:
            directories.add(path)
    return sorted(directories)


def _sync_concurrently(sync_path: Callable[[Path], None], paths: Sequence[Path]) -> None:
    def sync_batch(start: int) -> None:
        for path in paths[start::_SYNC_THREAD_COUNT]:
            sync_path(path)

    with ThreadPoolExecutor(_SYNC_THREAD_COUNT) as executor:
        list(executor.map(sync_batch, range(min(len(paths), _SYNC_THREAD_COUNT))))


def _sync_file(path: Path) -> None:
    # Windows can sync only a descriptor that is open for writing.
    _sync_path(path, os.O_RDWR)


def _sync_directory(path: Path) -> None:
    try:
        _sync_path(path, os.O_RDONLY)
    except OSError as error:
        if error.errno not in _DIRECTORY_SYNC_UNSUPPORTED:
            raise


def _sync_path(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _validate_app_directory_name(path: str) -> None:
    for name in path.split("/"):
        if name.startswith(_APP_DIRECTORY_PREFIX) and len(name) > _MAX_NAME_BYTES:
            encoded_app_id = name.removeprefix(_APP_DIRECTORY_PREFIX)
            raise OfframpError(
                Code.INVALID_REQUEST,
                f"events.apps: the id of the app {unquote(encoded_app_id)!r} is {len(encoded_app_id)} bytes once "
                f"percent-encoded; its length in a directory name is limited to "
                f"{_MAX_NAME_BYTES - len(_APP_DIRECTORY_PREFIX)}. "
                "Map events.apps and events.fields.app_id to a shorter id, or exclude the app.",
            )
