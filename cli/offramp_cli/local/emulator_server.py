"""The emulator's process: MiniStack on two inherited sockets, one for AWS's services and one for Offramp's API."""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
from typing import Any

from hypercorn.asyncio import serve
from hypercorn.config import Config
from ministack.app import app as ministack

from offramp_cli.local import names


def main(aws_fd: int, api_fd: int) -> None:
    # By default, the garbage collector repeatedly scans the service models that MiniStack loads.
    gc.set_threshold(100_000)
    with socket.socket(fileno=os.dup(api_fd)) as api_socket:
        api_port = api_socket.getsockname()[1]

    async def handle_request(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            is_api_request = scope["server"][1] == api_port
            is_portal_request = is_api_request and scope["path"].startswith("/portal")
            if _is_cross_site_request(dict(scope["headers"]), is_portal_request=is_portal_request):
                await send({"type": "http.response.start", "status": 403, "headers": []})
                await send({"type": "http.response.body", "body": b"The local stack rejects cross-site requests.\n"})
                return
            if is_api_request:
                # MiniStack selects the API by a host name under .localhost, which few clients can resolve.
                headers = [(name, value) for name, value in scope["headers"] if name != b"host"]
                scope = {**scope, "headers": [*headers, (b"host", f"{names.API_ID}.execute-api.localhost".encode())]}
        await ministack(scope, receive, send)

    config = Config()
    config.bind = [f"fd://{aws_fd}", f"fd://{api_fd}"]
    config.keep_alive_timeout = 3600
    config.keep_alive_max_requests = sys.maxsize
    config.backlog = socket.SOMAXCONN
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    asyncio.run(serve(handle_request, config))


def _is_cross_site_request(headers: dict[bytes, bytes], *, is_portal_request: bool) -> bool:
    """Return whether `headers` show a request from another website, other than a link to the portal.

    The emulator's credentials are well known, and any page that is open in a browser can send requests to loopback.
    """
    host = headers.get(b"host", b"").partition(b":")[0].decode("latin-1")
    is_cross_site = headers.get(b"sec-fetch-site") == b"cross-site"
    is_portal_navigation = is_portal_request and headers.get(b"sec-fetch-mode") == b"navigate"
    return host not in (names.HOST, "localhost") or (is_cross_site and not is_portal_navigation)


def _exit_with_parent() -> None:
    """Kill the process group, with all function workers, once stdin closes. Any exit of the parent closes it."""
    sys.stdin.read()
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
