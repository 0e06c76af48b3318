"""Fixtures for tests of the customer bucket client."""

import socket
from types import SimpleNamespace

import pytest

from offramp.delivery import transport
from offramp.delivery.bucket import open_bucket
from offramp.delivery.destination_request import parse_destination
from offramp.errors import OfframpError


def capture_upload_error(bucket):
    """Return the error that an upload to `bucket` raises."""
    with pytest.raises(OfframpError) as raised:
        bucket.put_object("runs/1.json", b"{}")
    return raised.value


@pytest.fixture
def open_test_bucket():
    """A function that opens a bucket client from the JSON fields of a destination."""

    def open_from_fields(fields, secret="the-secret", **options):
        defaults = {"external_id": "external-1", "service_aws_account": "111111111111", "allow_loopback": True}
        return open_bucket(parse_destination(fields), secret=secret, **defaults | options)

    return open_from_fields


@pytest.fixture
def no_network(monkeypatch):
    """Fails the test before any DNS lookup or connection."""

    def fail_test(*arguments, **_):
        pytest.fail(f"unexpected network access with arguments {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", fail_test)
    monkeypatch.setattr(socket.socket, "connect", fail_test)


@pytest.fixture
def recorded_transport(monkeypatch, no_network):
    """Appends requests to `.requests` instead of sending them. Set `.responses[method]` to override the response."""

    def record_request(validator, method, url, headers, body, deadline):
        recording.requests.append(SimpleNamespace(method=method, url=url, headers=headers))
        return transport.Response(*recording.responses.get(method, (200, {"ETag": '"stored"'}, b"")))

    recording = SimpleNamespace(requests=[], responses={})
    monkeypatch.setattr(transport, "send_request", record_request)
    return recording
