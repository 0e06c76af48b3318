"""Loopback servers that imitate network conditions."""

import select
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress

_SSL_REQUEST_BYTES = 8


@contextmanager
def open_silent_port():
    """Yield a port that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@contextmanager
def run_tls_proxy(server, certificate):
    """Yield the port of a proxy that presents the trustme `certificate`. The embedded `server` has no TLS."""
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(tls_context)

    class ProxyHandler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(_SSL_REQUEST_BYTES)
            self.request.sendall(b"S")
            with (
                suppress(OSError),
                tls_context.wrap_socket(self.request, server_side=True) as client,
                socket.create_connection((server.host, server.port)) as upstream,
            ):
                _forward_until_closed(client, upstream)

    with socketserver.ThreadingTCPServer((server.host, 0), ProxyHandler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


def _forward_until_closed(client, upstream):
    peers = {client: upstream, upstream: client}
    while True:
        for source in select.select(list(peers), [], [])[0]:
            # The buffer exceeds a TLS record, so no decrypted byte remains unseen by select.
            if not (data := source.recv(2**16)):
                return
            peers[source].sendall(data)
