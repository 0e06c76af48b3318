"""The command line's output directory: name limits, and errors from fsync."""

import errno
import os
import stat
import subprocess
import sys

import pytest

from offramp.errors import OfframpError
from offramp_cli.export.output_directory import open_output_directory


def fail_fsync(monkeypatch, matches_mode, error_number):
    """Make fsync raise `error_number` for each descriptor whose st_mode satisfies `matches_mode`."""

    def sync_descriptor(descriptor):
        if matches_mode(os.fstat(descriptor).st_mode):
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "fsync", sync_descriptor)


def test_app_id_too_long_for_directory_name_is_rejected(tmp_path):
    with open_output_directory(tmp_path) as output:
        output.write_file(f"events/app={'a' * 251}/file", b"")
        with pytest.raises(OfframpError, match=r"the app '東+' is 252 bytes .* limited to 251"):
            output.write_file(f"events/app={'%E6%9D%B1' * 28}/file", b"")


def test_only_the_staging_directory_of_a_killed_process_is_deleted(tmp_path):
    script = (
        "import pathlib, sys; from offramp_cli.export.output_directory import open_output_directory\n"
        "with open_output_directory(pathlib.Path(sys.argv[1])) as output:\n"
        "    output.get_staging_path('rows').touch(); print(flush=True); input()"
    )
    (tmp_path / ".unfinished-without_lock").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        with open_output_directory(tmp_path):
            pass
        assert len(list(tmp_path.glob(".unfinished-*/rows"))) == 1
        process.kill()
    with open_output_directory(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_each_file_and_directory_is_synced_exactly_once(tmp_path, monkeypatch):
    synced_inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.append(os.fstat(descriptor).st_ino))
    with open_output_directory(tmp_path) as output:
        staging_paths = {f"events/dt={index % 40}/{index}": output.get_staging_path(index) for index in range(100)}
        for staging_path in staging_paths.values():
            staging_path.touch()
        output.publish_files(staging_paths)
    assert sorted(synced_inodes) == sorted(path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")])


def test_file_that_cannot_be_synced_is_not_published(tmp_path, monkeypatch):
    fail_fsync(monkeypatch, stat.S_ISREG, errno.ENOSPC)
    with pytest.raises(OSError, match="No space left"), open_output_directory(tmp_path) as output:
        output.write_file("file", b"content")
    assert not list(tmp_path.iterdir())


def test_file_system_without_directory_sync_is_supported(tmp_path, monkeypatch):
    fail_fsync(monkeypatch, stat.S_ISDIR, errno.EINVAL)
    with open_output_directory(tmp_path / "new") as output:
        output.write_file("runs/file", b"content")
    assert (tmp_path / "new/runs/file").read_bytes() == b"content"


def test_io_error_from_directory_sync_is_raised(tmp_path, monkeypatch):
    fail_fsync(monkeypatch, stat.S_ISDIR, errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)), open_output_directory(tmp_path) as output:
        output.write_file("file", b"content")
