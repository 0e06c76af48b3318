"""Runs MiniStack on loopback, isolated from the user's AWS configuration. Stopping it also kills its workers."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import botocore.session
import httpx
from botocore.config import Config
from botocore.loaders import create_loader

from offramp.errors import Code, OfframpError
from offramp_cli.local import names

START_TIMEOUT_SECONDS = 120
_INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH", "SSL_CERT_FILE")
# A session is not thread-safe, so each client has its own. A shared loader parses each service model only once.
_MODEL_LOADER = create_loader()


@dataclass(frozen=True)
class Emulator:
    url: str
    """The endpoint of the emulated AWS services."""
    api_url: str
    pid: int
    log_path: Path
    _clients: dict[str, Any] = field(default_factory=dict, repr=False)

    def get_client(self, service: str) -> Any:
        """Return a cached boto3 client for `service`, with administrator permissions."""
        if service not in self._clients:
            self._clients[service] = self.create_client(service, names.ACCESS_KEY, names.SECRET_KEY)
        return self._clients[service]

    def create_client(self, service: str, access_key: str, secret_key: str, token: str | None = None) -> Any:
        no_profile = {"profile": (None, None, None, None), "config_file": (None, None, os.devnull, None)}
        session = botocore.session.Session(no_profile)
        session.register_component("data_loader", _MODEL_LOADER)
        return session.create_client(
            service,
            region_name=names.REGION,
            endpoint_url=self.url,
            aws_access_key_id=access_key,
            aws_secret_access_key=secret_key,
            aws_session_token=token,
            config=Config(
                proxies={},
                max_pool_connections=50,
                read_timeout=900,
                signature_version="s3v4" if service == "s3" else None,
            ),
        )

    @property
    def environment(self) -> dict[str, str]:
        """The variables that direct any AWS tool to the emulator, and hide the user's credentials from it."""
        return _build_aws_environment(self.url)


@contextmanager
def run_emulator(
    *, api_port: int = 0, enforce_iam: bool = True, environment: Mapping[str, str] | None = None
) -> Iterator[Emulator]:
    with tempfile.TemporaryDirectory(prefix="offramp-aws-", ignore_cleanup_errors=True) as directory:
        log_path = Path(directory, "emulator.log")
        with _open_listener(0) as aws_socket, _open_listener(api_port) as api_socket, log_path.open("wb") as log_file:
            listeners = (aws_socket, api_socket)
            url, api_url = (f"http://{names.HOST}:{listener.getsockname()[1]}" for listener in listeners)
            descriptors = [listener.fileno() for listener in listeners]
            process = subprocess.Popen(
                [sys.executable, "-m", "offramp_cli.local.emulator_server", *map(str, descriptors)],
                env={**_build_server_environment(url, directory, enforce_iam), **(environment or {})},
                cwd=directory,
                pass_fds=descriptors,
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        with process:
            try:
                _wait_until_ready(url, log_path)
                yield Emulator(url, api_url, process.pid, log_path)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _open_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((names.HOST, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OfframpError(
            Code.INVALID_REQUEST, f"Port {port} cannot be used ({os.strerror(error.errno or 0)}): choose another."
        ) from error
    # Accepted connections inherit this option. Without it, each response waits 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _wait_until_ready(url: str, log_path: Path) -> None:
    # The socket is already listening, so this single request blocks until the server accepts it or exits.
    try:
        httpx.get(f"{url}/_ministack/health", timeout=START_TIMEOUT_SECONDS, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        last_line = " ".join(log_path.read_text(errors="replace").strip().splitlines()[-1:])
        raise OfframpError(Code.SERVICE_UNAVAILABLE, f"The AWS emulator did not start: {last_line or error}") from error


def _build_aws_environment(url: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_REGION": names.REGION,
        "AWS_DEFAULT_REGION": names.REGION,
        "AWS_ACCESS_KEY_ID": names.ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": names.SECRET_KEY,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _build_server_environment(url: str, directory: str, enforce_iam: bool) -> dict[str, str]:
    return {
        **{name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
        **_build_aws_environment(url),
        "AUTH": str(enforce_iam).lower(),
        "GATEWAY_PORT": url.rpartition(":")[2],
        "MINISTACK_REGION": names.REGION,
        "LOG_LEVEL": "WARNING",
        # The functions inherit this environment, and would otherwise use the emulator's LOG_LEVEL.
        "POWERTOOLS_LOG_LEVEL": "INFO",
        "TMPDIR": directory,
        "TZ": "UTC",
        "LAMBDA_WARM_TTL_SECONDS": "120",
        # By default, MiniStack opens further ports and removes Docker containers that it assumes it has created.
        "IOT_MTLS_ENABLED": "0",
        "SFTP_ENABLED": "0",
        "DOCKER_HOST": f"unix://{directory}/no-docker",
    }
