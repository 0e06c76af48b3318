"""The parts that the fakes of the service's API share."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, handler_class):
        super().__init__(("127.0.0.1", 0), handler_class)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = {}  # by path: functions that each handle one request instead of the handler
        self.shutdown_event = Event()


class FakeHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.do_GET()

    def send_api_error(self, status, code, message, **headers):
        self.send_json(status, {"error": {"code": code, "message": message}}, **headers)

    def send_json(self, status, document, **headers):
        self.send_body(status, json.dumps(document).encode(), **headers)

    def send_body(self, status, body, max_bytes=None, **headers):
        """Declare the length of all of `body`, but send only its first `max_bytes`."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:max_bytes])

    def log_message(self, *_):
        pass


@contextmanager
def run_fake_server(server):
    with server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown_event.set()
            server.shutdown()
