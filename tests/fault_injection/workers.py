"""Finds the process behind a loopback connection.

It reads Linux's /proc directly. psutil would read every process's status, and the socket table once for each
candidate, which on a busy machine delays the proxy until its clients time out.
"""

import os
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

import psutil


@dataclass(frozen=True)
class Worker:
    function_name: str
    """For a command, the name of its step."""
    process: psutil.Process


class WorkerRegistry:
    """The emulator's workers, and the registered commands."""

    def __init__(self, stack):
        self._stack = stack
        self._lock = Lock()
        self._other_pids, self._workers_by_pid = set(), {}

    @contextmanager
    def register_command(self, step, pid):
        with self._lock:
            self._workers_by_pid[pid] = Worker(step, psutil.Process(pid))
        try:
            yield
        finally:
            with self._lock:
                self._workers_by_pid.pop(pid, None)

    def find_worker(self, client_port, server_port):
        """Return the worker that is connected from `client_port` to `server_port`, or None."""
        with self._lock:
            socket_name = _find_socket_name(client_port, server_port)
            self._update_workers()
            # Newest first, because a new connection usually comes from a new worker.
            workers = reversed(self._workers_by_pid.values())
            return next((worker for worker in workers if _has_socket(worker.process.pid, socket_name)), None)

    def _update_workers(self):
        pids = set(psutil.pids())
        self._other_pids &= pids
        self._workers_by_pid = {pid: worker for pid, worker in self._workers_by_pid.items() if pid in pids}
        for pid in pids - self._other_pids - self._workers_by_pid.keys():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.ppid() != self._stack.emulator.pid:
                    self._other_pids.add(pid)
                    continue
                # A child that has not called exec yet matches no function, and is examined again.
                command = " ".join(process.cmdline())
                for name, deployed_name in self._stack.functions.items():
                    if f"-{deployed_name}-" in command:
                        self._workers_by_pid[pid] = Worker(name, process)


def _find_socket_name(client_port, server_port):
    """Return what the client's file descriptor links to, or None if the connection is closed."""
    addresses = f":{client_port:04X} 0100007F:{server_port:04X} 01 "  # 127.0.0.1, in the state ESTABLISHED
    with Path("/proc/net/tcp").open() as socket_table:
        return next((f"socket:[{line.split()[9]}]" for line in socket_table if addresses in line), None)


def _has_socket(pid, socket_name):
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                if str(Path(entry).readlink()) == socket_name:
                    return True
    return False
