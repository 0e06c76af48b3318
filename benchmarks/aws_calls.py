"""Counts the AWS calls of a stack's functions, which botocore's client-side monitoring reports as datagrams."""

import json
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread

from offramp_cli.local import names
from offramp_cli.local.stack import LocalStack

_END_OF_COUNT = b""
_MAX_DATAGRAM_BYTES = 8192
_COUNT_TIMEOUT_SECONDS = 10


class CallCounter:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._results: SimpleQueue[Counter[tuple[str, str]]] = SimpleQueue()
        Thread(target=self._receive_reports, daemon=True).start()

    def collect_counts(self) -> Counter[tuple[str, str]]:
        """Return the calls since the last `collect_counts`, by service and operation."""
        self._listener.sendto(_END_OF_COUNT, self._listener.getsockname())
        return self._results.get(timeout=_COUNT_TIMEOUT_SECONDS)

    def _receive_reports(self) -> None:
        while True:
            reports = map(json.loads, iter(lambda: self._listener.recv(_MAX_DATAGRAM_BYTES), _END_OF_COUNT))
            self._results.put(Counter((call["Service"], call["Api"]) for call in reports if call["Type"] == "ApiCall"))


@contextmanager
def count_aws_calls(stack: LocalStack) -> Iterator[CallCounter]:
    """Turn the monitoring on. It slows each call, and the next invocation of each function is a cold start."""
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind((names.HOST, 0))
        port = str(listener.getsockname()[1])
        monitoring_variables = {"AWS_CSM_ENABLED": "true", "AWS_CSM_HOST": names.HOST, "AWS_CSM_PORT": port}
        client = stack.client("lambda")
        for name in stack.functions.values():
            variables = client.get_function_configuration(FunctionName=name)["Environment"]["Variables"]
            client.update_function_configuration(
                FunctionName=name, Environment={"Variables": variables | monitoring_variables}
            )
        yield CallCounter(listener)
