"""The lock monitor's polling thread."""

from threading import Semaphore

from offramp.aws.errors import AwsError
from offramp.postgres import lock_monitor


def test_monitor_keeps_polling_after_a_failed_poll(monkeypatch):
    monkeypatch.setattr(lock_monitor, "POLL_INTERVAL_SECONDS", 0.01)
    connection_attempts = Semaphore(0)

    def fail_connection():
        connection_attempts.release()
        raise AwsError("ServiceUnavailable", "GetSecretValue")

    with lock_monitor.terminate_if_blocking(None, fail_connection):
        assert all(connection_attempts.acquire(timeout=60) for _ in range(2))
