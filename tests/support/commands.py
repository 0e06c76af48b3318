"""Runs `offramp` as a subprocess, and tracks every process that it starts."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

OFFRAMP_EXECUTABLE = Path(sys.executable).with_name("offramp")


class Command:
    def __init__(self, process, temporary_directory):
        self.process = process
        self.temporary_directory = temporary_directory
        self.output = ""
        self._descendants = set()
        threading.Thread(target=self._collect_descendants, daemon=True).start()

    def read_until_text(self, text):
        """Append output lines to `output`, and return the first that contains `text`."""
        for line in self.process.stdout:
            self.output += line
            if text in line:
                return line
        raise AssertionError(f"The command exited without printing {text!r}:\n{self.output}")

    def wait_for_exit(self):
        """Append the remaining output to `output`, and return the exit code."""
        self.output += self.process.stdout.read()
        return self.process.wait()

    def find_surviving_processes(self):
        """Return the command's descendants that are still running after a grace period."""
        assert self._descendants
        return wait_for_processes(list(self._descendants), timeout_seconds=10)

    def _collect_descendants(self):
        with suppress(psutil.NoSuchProcess):
            root_process = psutil.Process(self.process.pid)
            while self.process.returncode is None:
                self._descendants |= set(root_process.children(recursive=True))
                time.sleep(0.2)


def wait_for_processes(processes, timeout_seconds):
    """Wait up to `timeout_seconds` for `processes` to exit, and return those that are still running."""
    deadline = time.monotonic() + timeout_seconds
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return list(filter(_is_running, processes))


def _is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def start_command(*arguments, program=OFFRAMP_EXECUTABLE, environment=None, cwd=None):
    """Start `program` in a new process group, as a shell does, and with a private TMPDIR."""
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        subprocess.Popen(
            [program, *map(str, arguments)],
            env={**os.environ, "TMPDIR": temporary_directory, **(environment or {})},
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            bufsize=1,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Command(process, Path(temporary_directory))
        finally:
            process.terminate()
