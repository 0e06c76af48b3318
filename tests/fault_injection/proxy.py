"""A loopback proxy in front of the emulator, for the functions and for `offramp` commands. It identifies the worker
behind each call, and lets a test intercept the call.
"""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from offramp_cli.local import names

CUSTOMER_BUCKET = "customer"
ATTACHMENT_BUCKET = "uploads"
_SERVICES_BY_PATH_ROOT = {CUSTOMER_BUCKET: "store", ATTACHMENT_BUCKET: "attachments", "v1": "api"}
_HOP_BY_HOP_HEADERS = ("connection", "content-length", "expect", "transfer-encoding")
_READ_OPERATIONS = ("GET", "HEAD", "GetItem", "BatchGetItem", "Query", "Decrypt", "GetSecretValue", "DescribeExecution")


@dataclass(frozen=True)
class Response:
    status: int
    headers: dict
    body: bytes
    is_truncated: bool = False
    """Whether the connection is closed after half of `body`."""


class Call:
    """One HTTP request from a function or a command."""

    def __init__(self, connection):
        self._connection = connection
        self.method, self.path, self.headers = connection.command, connection.path, connection.headers
        self.body = connection.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.operation = self.headers.get("X-Amz-Target", self.method).rpartition(".")[2]

    @property
    def worker(self):
        """None if the calling process has exited or is neither a function's worker nor a registered command."""
        return self._connection.worker

    @property
    def service(self):
        """One of `_SERVICES_BY_PATH_ROOT`, "link" for a signed link, or the AWS service in the request's signature."""
        if service := _SERVICES_BY_PATH_ROOT.get(urlsplit(self.path).path.split("/")[1]):
            return service
        if "X-Amz-Signature=" in self.path:
            return "link"
        return self.headers.get("Authorization", "").partition("/aws4_request")[0].rpartition("/")[2]

    @property
    def is_write(self):
        return self.operation not in _READ_OPERATIONS

    @cached_property
    def json(self):
        return json.loads(self.body)

    def forward_request(self):
        """Send the call to the emulator, and return the response."""
        upstream = self._connection.api_upstream if self.service == "api" else self._connection.aws_upstream
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _HOP_BY_HOP_HEADERS}
        upstream.request(self.method, self.path, self.body, headers)
        upstream_response = upstream.getresponse()
        response = Response(upstream_response.status, dict(upstream_response.getheaders()), upstream_response.read())
        if response.status < 300:
            for observer in self._connection.server.observers:
                observer(self)
        return response


class _ConnectionHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @cached_property
    def aws_upstream(self):
        return HTTPConnection(urlsplit(self.server.stack.emulator.url).netloc)

    @cached_property
    def api_upstream(self):
        return HTTPConnection(urlsplit(self.server.stack.url).netloc)

    @cached_property
    def worker(self):
        return self.server.workers.find_worker(self.client_address[1], self.server.server_port)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()
        self.aws_upstream.close()
        self.api_upstream.close()

    def do_POST(self):
        call = Call(self)
        is_complete = len(call.body) == int(self.headers.get("Content-Length", 0))
        if not is_complete or (response := self.server.interceptor(call)) is None:
            self.close_connection = True
            return
        self.send_response_only(response.status)
        for name, value in response.headers.items():
            if name.lower() not in _HOP_BY_HOP_HEADERS:
                self.send_header(name, value)
        stated_length = next((value for name, value in response.headers.items() if name.lower() == "content-length"), 0)
        self.send_header("Content-Length", stated_length if self.command == "HEAD" else len(response.body))
        self.end_headers()
        if response.is_truncated:
            self.wfile.write(response.body[: len(response.body) // 2])
            self.close_connection = True
        elif self.command != "HEAD":
            self.wfile.write(response.body)

    do_GET = do_HEAD = do_PUT = do_DELETE = do_POST


class Proxy(ThreadingHTTPServer):
    """`interceptor(call)` returns the response, or None to close the connection.

    Each of `observers` is called with every call that the emulator accepted.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__((names.HOST, 0), _ConnectionHandler)
        self.url = f"http://{names.HOST}:{self.server_port}"
        self.stack = self.workers = None
        self.interceptor = Call.forward_request
        self.observers = []

    @contextmanager
    def intercept_calls(self, interceptor):
        self.interceptor = interceptor
        try:
            yield
        finally:
            self.interceptor = Call.forward_request


@contextmanager
def start_proxy():
    with Proxy() as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
