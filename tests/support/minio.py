"""A MinIO server on loopback, for tests that need a store that verifies signatures and policies."""

import itertools
import json
import secrets
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import boto3
import httpx
import pytest
from tenacity import retry, stop_after_delay, wait_fixed

from tests.support.programs import require_program

ROOT_USER, ROOT_PASSWORD = "minio-root", "minio-root-password"
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class CustomerBucket:
    """A bucket, and the credentials of a user with permissions on it."""

    endpoint: str
    bucket: str
    access_key_id: str
    secret: str

    def build_destination(self, **overrides):
        """Return the `destination` object of an API request."""
        fields = {"store": "minio", "endpoint": self.endpoint, "bucket": self.bucket, "accessKeyId": self.access_key_id}
        return fields | overrides


class MinioServer:
    def __init__(self, directory: Path):
        self._server_path = require_program("minio")
        # Midnight Commander is also named mc, so use the one in the server's directory.
        self._client_path = require_program(str(Path(self._server_path).with_name("mc")))
        self.directory = directory
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.endpoint = f"http://{self.address}"
        self._environment = {
            "HOME": str(directory),
            "PATH": "/usr/bin:/bin",
            "MINIO_ROOT_USER": ROOT_USER,
            "MINIO_ROOT_PASSWORD": ROOT_PASSWORD,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MC_HOST_store": f"http://{ROOT_USER}:{ROOT_PASSWORD}@{self.address}",
        }
        self.s3 = boto3.Session(ROOT_USER, ROOT_PASSWORD, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint
        )

    def start_server(self):
        with (self.directory / "minio.log").open("ab") as log_file:
            command = [self._server_path, "server", "--quiet", "--address", self.address, self.directory / "data"]
            self._process = subprocess.Popen(command, env=self._environment, stdout=log_file, stderr=log_file)
        self._wait_until_ready()

    def stop_server(self):
        self._process.kill()
        self._process.wait(_TIMEOUT_SECONDS)

    def create_customer(self, *actions, bucket_exists=True):
        """Create a bucket, and a user who is allowed `actions` on it (default: only s3:PutObject)."""
        name = f"customer-{secrets.token_hex(4)}"
        customer = CustomerBucket(self.endpoint, name, f"{name}-key", f"s/{secrets.token_urlsafe(24)}+")
        resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
        statement = {"Effect": "Allow", "Action": actions or ["s3:PutObject"], "Resource": resources}
        self._run_admin_command("user", "add", "store", customer.access_key_id, customer.secret)
        self._attach_policy(name, customer.access_key_id, statement)
        if bucket_exists:
            self.s3.create_bucket(Bucket=name)
        return customer

    @contextmanager
    def deny_uploads(self, customer, key_pattern):
        """Deny the user of `customer` the keys that match `key_pattern` during the block."""
        name, user = f"deny-{secrets.token_hex(4)}", customer.access_key_id
        resource = f"arn:aws:s3:::{customer.bucket}/{key_pattern}"
        self._attach_policy(name, user, {"Effect": "Deny", "Action": ["s3:PutObject"], "Resource": [resource]})
        yield
        self._run_admin_command("policy", "detach", "store", name, "--user", user)

    @contextmanager
    def kill_after_uploads(self, upload_count):
        """Yield the URL of a proxy that forwards one connection at a time, and kills the server after `upload_count`.

        On exit, restart the server if it is not running.
        """
        server, connection_numbers = self, itertools.count(1)

        class ProxyHandler(socketserver.BaseRequestHandler):
            def handle(self):
                with suppress(OSError), socket.create_connection(("127.0.0.1", server.port)) as upstream:
                    _forward_bytes(self.request, upstream)
                if next(connection_numbers) == upload_count:
                    server.stop_server()

        with socketserver.TCPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
            threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{proxy.server_address[1]}"
            finally:
                proxy.shutdown()
                if self._process.poll() is not None:
                    self.start_server()

    def read_objects(self, bucket):
        """Map each key in `bucket` to the object's content."""
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
        return {key: self.s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def _attach_policy(self, name, user, statement):
        policy_path = self.directory / f"{name}.json"
        policy_path.write_text(json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
        self._run_admin_command("policy", "create", "store", name, policy_path)
        self._run_admin_command("policy", "attach", "store", name, "--user", user)

    def _run_admin_command(self, *arguments):
        command = [self._client_path, "admin", *arguments]
        subprocess.run(command, env=self._environment, check=True, capture_output=True, timeout=_TIMEOUT_SECONDS)

    @retry(stop=stop_after_delay(_TIMEOUT_SECONDS), wait=wait_fixed(0.05), reraise=True)
    def _wait_until_ready(self):
        httpx.get(f"{self.endpoint}/minio/health/cluster", trust_env=False).raise_for_status()


def _forward_bytes(client, upstream):
    """Copy bytes in both directions until one socket closes or both are idle for `_TIMEOUT_SECONDS`."""
    peers = {client: upstream, upstream: client}
    while readable := select.select(list(peers), [], [], _TIMEOUT_SECONDS)[0]:
        if not (data := readable[0].recv(65536)):
            return
        peers[readable[0]].sendall(data)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = MinioServer(tmp_path_factory.mktemp("minio"))
    try:
        server.start_server()
        yield server
    finally:
        server.stop_server()
