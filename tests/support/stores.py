"""A fake S3-compatible store on loopback, for responses that MinIO cannot produce."""

import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def build_error_response(status, code, message="", headers=None, **extra_elements):
    """Return an S3 error response as (status, headers, body)."""
    elements = {"Code": code, "Message": message, **extra_elements}
    xml = "".join(f"<{name}>{text}</{name}>" for name, text in elements.items())
    return status, headers or {}, f'<?xml version="1.0" encoding="UTF-8"?>\n<Error>{xml}</Error>'.encode()


def accept_upload(request):
    return (204, {}, b"") if request.command == "DELETE" else (200, {"ETag": '"stored"'}, b"")


def accept_upload_like_google(request):
    """The XML API labels its empty responses as HTML."""
    status, headers, body = accept_upload(request)
    return status, headers | {"Content-Type": "text/html; charset=UTF-8"}, body


def accept_only_plain_uploads(request):
    """Reject the checksum headers and chunked trailers of Amazon's SDKs, as older stores do."""
    for name, value in request.headers.items():
        if "checksum" in name.lower() or "trailer" in name.lower() or "chunked" in value or "STREAMING" in value:
            return build_error_response(501, "NotImplemented", f"Header {name} is not implemented")
    return accept_upload(request)


@dataclass
class FakeStore:
    response: object
    port: int = 0
    requests: list = field(default_factory=list)
    objects: dict = field(default_factory=dict)

    def build_destination(self, **overrides):
        """Return the JSON fields of a destination in this store."""
        fields = {"store": "minio", "endpoint": f"http://127.0.0.1:{self.port}", "bucket": "data", "accessKeyId": "key"}
        return fields | overrides


@contextmanager
def run_fake_store(response=accept_upload, tls_context=None, delay_seconds=0):
    """Yield a running store that waits `delay_seconds` before it reads a request body.

    `response` is a (status, headers, body) tuple, or a function that returns one for a request.
    """
    store = FakeStore(response)

    class RequestHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            time.sleep(delay_seconds)
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            store.requests.append(self)
            status, headers, body = store.response(self) if callable(store.response) else store.response
            if status == 200 and self.command == "PUT":
                store.objects[unquote(self.path).removeprefix("/data/")] = content
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body), "Connection": "close"}.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):  # The client truncates a long response and disconnects.
                self.wfile.write(body)

        do_DELETE = do_GET = do_HEAD = do_PUT

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        store.port = server.server_port
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield store
        finally:
            server.shutdown()
