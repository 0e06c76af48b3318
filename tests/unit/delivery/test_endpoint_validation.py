"""Endpoint validation with a fake resolver. No test in this module opens a connection."""

import socket

import pytest
from urllib3.util import connection

from offramp.delivery.endpoint_validation import EndpointValidator
from offramp.errors import Code, OfframpError
from tests.support.delivery import capture_upload_error

pytestmark = pytest.mark.usefixtures("no_network")

DESTINATION = {"store": "minio", "endpoint": "https://store.example", "bucket": "data", "accessKeyId": "key"}
PUBLIC_ADDRESS = "93.184.216.34"
NON_PUBLIC_ADDRESSES = {
    "loopback": ["127.0.0.1", "127.8.9.10", "::1"],
    "unspecified": ["0.0.0.0", "::"],
    "private": [
        "10.0.0.5",
        "172.31.0.1",
        "192.168.1.1",
        "100.64.0.1",
        "192.0.0.192",
        "198.18.0.1",
        "fd00::5",
        "fec0::1",
    ],
    "link-local": ["169.254.0.7", "fe80::1", "fe80::1%eth0"],
    "IPv4 embedded in IPv6": [
        "::ffff:10.0.0.5",
        f"::ffff:{PUBLIC_ADDRESS}",
        "::10.0.0.5",
        "64:ff9b::a00:5",
        "2002:a00:5::",
        "2001::1",
    ],
    "multicast and broadcast": ["224.0.0.1", "255.255.255.255", "ff0e::1"],
}


@pytest.fixture
def attempted_addresses(monkeypatch):
    """The addresses of all connection attempts. Each attempt fails without opening a socket."""
    addresses = []

    def record_attempt(address, *_, **__):
        addresses.append(address[0])
        raise ConnectionRefusedError

    monkeypatch.setattr(connection, "create_connection", record_attempt)
    return addresses


@pytest.mark.parametrize("address", [address for addresses in NON_PUBLIC_ADDRESSES.values() for address in addresses])
def test_host_with_any_non_public_address_is_rejected(open_test_bucket, address):
    bucket = open_test_bucket(DESTINATION, allow_loopback=False, resolver=lambda _: [PUBLIC_ADDRESS, address])
    error = capture_upload_error(bucket)
    assert (error.code, error.store_code) == (Code.ENDPOINT_REFUSED, "EndpointNotPublic")
    assert address not in error.message


@pytest.mark.parametrize(
    "endpoint",
    ["http://localhost:9000", "https://127.1", "https://2130706433", "https://0xa.0.0.5", "https://[::ffff:10.0.0.5]"],
)
def test_non_public_literal_in_any_notation_is_rejected_without_lookup(open_test_bucket, endpoint):
    with pytest.raises(OfframpError) as raised:
        open_test_bucket(DESTINATION | {"endpoint": endpoint}, allow_loopback=False)
    assert raised.value.code is Code.ENDPOINT_REFUSED


def test_allow_loopback_exempts_only_loopback_addresses(open_test_bucket):
    private_bucket = open_test_bucket(DESTINATION, resolver=lambda _: ["10.0.0.5"])
    assert capture_upload_error(private_bucket).code is Code.ENDPOINT_REFUSED
    http_bucket = open_test_bucket(DESTINATION | {"endpoint": "http://localhost"}, resolver=lambda _: [PUBLIC_ADDRESS])
    assert capture_upload_error(http_bucket).code is Code.ENDPOINT_REFUSED


def test_dns_rebinding_to_private_address_is_rejected(open_test_bucket, attempted_addresses):
    lookup_results = iter([[PUBLIC_ADDRESS], ["10.0.0.5"]])
    bucket = open_test_bucket(DESTINATION, allow_loopback=False, resolver=lambda _: next(lookup_results))
    assert capture_upload_error(bucket).store_code == "ConnectionFailed"
    assert capture_upload_error(bucket).code is Code.ENDPOINT_REFUSED
    assert attempted_addresses == [PUBLIC_ADDRESS]


def test_second_address_is_tried_if_first_is_unreachable(open_test_bucket, attempted_addresses):
    addresses = ["2606:2800:220:1::1", PUBLIC_ADDRESS]
    assert capture_upload_error(open_test_bucket(DESTINATION, resolver=lambda _: addresses)).is_retryable
    assert attempted_addresses == addresses


def test_dns64_form_of_public_address_is_accepted():
    addresses = [f"64:ff9b::{PUBLIC_ADDRESS}", PUBLIC_ADDRESS]
    validator = EndpointValidator(allow_loopback=False, resolver=lambda _: addresses)
    assert validator.resolve_addresses(DESTINATION["endpoint"]) == addresses


def test_failed_lookup_is_reported_as_name_not_resolved(open_test_bucket):
    def fail_lookup(_):
        raise socket.gaierror

    error = capture_upload_error(open_test_bucket(DESTINATION, resolver=fail_lookup))
    assert (error.code, error.store_code) == (Code.STORE_UNAVAILABLE, "NameNotResolved")
