"""The requests that the bucket client sends to each type of store, and how it interprets the responses."""

import socket
import ssl
import threading
import time
from contextlib import suppress

import pytest
import trustme

from offramp.delivery import bucket as bucket_module
from offramp.delivery import transport
from offramp.errors import Code, OfframpError
from tests.support.delivery import capture_upload_error
from tests.support.stores import (
    FakeStore,
    accept_only_plain_uploads,
    accept_upload,
    accept_upload_like_google,
    build_error_response,
    run_fake_store,
)

GOOGLE_DESTINATION = {"store": "gcs", "bucket": "data", "accessKeyId": "GOOG1E"}
R2_DESTINATION = GOOGLE_DESTINATION | {"store": "r2", "endpoint": f"{'0' * 32}.r2.cloudflarestorage.com"}
B2_DESTINATION = GOOGLE_DESTINATION | {"store": "b2", "endpoint": "s3.us-west-004.backblazeb2.com"}
REJECTED, UNAVAILABLE = Code.DELIVERY_REFUSED, Code.STORE_UNAVAILABLE


@pytest.mark.parametrize(
    ("overrides", "bucket_url", "region"),
    [
        ({"store": "s3", "region": "eu-west-1"}, "https://data.s3.eu-west-1.amazonaws.com", "eu-west-1"),
        (
            {"store": "s3", "region": "us-east-1", "bucket": "a.b"},
            "https://s3.us-east-1.amazonaws.com/a.b",
            "us-east-1",
        ),
        ({"store": "s3", "region": "eusc-de-east-1"}, "https://data.s3.eusc-de-east-1.amazonaws.eu", "eusc-de-east-1"),
        ({"store": "gcs"}, "https://storage.googleapis.com/data", "auto"),
    ],
)
def test_upload_is_one_put_to_bucket_url(open_test_bucket, recorded_transport, overrides, bucket_url, region):
    bucket = open_test_bucket({"bucket": "data", "folder": "x", "accessKeyId": "key"} | overrides)
    bucket.put_object("events/app=a%2Fb/f.gz", b"")
    (request,) = recorded_transport.requests
    assert (request.method, request.url) == ("PUT", f"{bucket_url}/x/events/app%3Da%252Fb/f.gz")
    assert f"/{region}/s3/aws4_request" in request.headers["Authorization"]


def test_upload_succeeds_if_store_rejects_checksum_headers(open_test_bucket):
    with run_fake_store(accept_only_plain_uploads) as store:
        open_test_bucket(store.build_destination()).put_object("part.gz", b"x" * 1_000_000)
    assert store.objects == {"part.gz": b"x" * 1_000_000}


def test_empty_html_response_of_google_is_a_success(open_test_bucket):
    with run_fake_store(accept_upload_like_google) as store:
        bucket = open_test_bucket(store.build_destination())
        bucket.put_object("part.gz", b"x" * 100_000)
        assert bucket.check_connection("acme").deleted
    assert store.objects["part.gz"] == b"x" * 100_000


@pytest.mark.parametrize(
    ("fields", "status", "store_code", "message", "code", "expected_text"),
    [
        (R2_DESTINATION, 401, "Unauthorized", "Unauthorized", REJECTED, "does not recognize"),
        (R2_DESTINATION, 403, "NotEntitled", "", REJECTED, "no subscription"),
        (R2_DESTINATION, 403, "ObjectLockedByBucketPolicy", "", REJECTED, "lock rule"),
        (R2_DESTINATION, 400, "ClientDisconnect", "", UNAVAILABLE, "failing"),
        (R2_DESTINATION, 429, "TooManyRequests", "", UNAVAILABLE, "overloaded"),
        (B2_DESTINATION, 403, "InvalidAccessKeyId", "Malformed Access Key Id", REJECTED, "master key"),
        (B2_DESTINATION, 403, "AccessDenied", "not entitled", REJECTED, "s3:PutObject"),
        (B2_DESTINATION, 403, "AccessDenied", "Cannot upload files, storage cap exceeded.", REJECTED, "quota"),
        (B2_DESTINATION, 503, "ServiceUnavailable", "", UNAVAILABLE, "overloaded"),
        (GOOGLE_DESTINATION, 403, "InvalidSecurity", "", REJECTED, "does not recognize"),
    ],
)
def test_error_of_a_specific_store_is_translated(
    open_test_bucket, recorded_transport, fields, status, store_code, message, code, expected_text
):
    recorded_transport.responses["PUT"] = build_error_response(status, store_code, message)
    error = capture_upload_error(open_test_bucket(fields))
    assert (error.code, error.store_code) == (code, store_code)
    assert expected_text in error.message


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_redirect_is_not_followed(open_test_bucket, status):
    with (
        run_fake_store() as redirect_target,
        run_fake_store((status, {"Location": f"http://127.0.0.1:{redirect_target.port}/"}, b"")) as store,
    ):
        error = capture_upload_error(open_test_bucket(store.build_destination()))
    assert (error.code, error.store_code) == (REJECTED, f"Http{status}")
    assert (len(store.requests), redirect_target.requests) == (1, [])


@pytest.mark.parametrize(
    ("response", "code", "store_code", "expected_text"),
    [
        (
            build_error_response(301, "PermanentRedirect", headers={"x-amz-bucket-region": "eu-north-1"}),
            REJECTED,
            "PermanentRedirect",
            "region eu-north-1",
        ),
        (
            build_error_response(400, "AuthorizationHeaderMalformed", Region="eu-north-1"),
            REJECTED,
            "AuthorizationHeaderMalformed",
            "region eu-north-1",
        ),
        (build_error_response(404, "NoSuchBucket"), REJECTED, "NoSuchBucket", "Create it"),
        (build_error_response(503, "SlowDown"), UNAVAILABLE, "SlowDown", "overloaded"),
        (build_error_response(400, "RequestTimeout"), UNAVAILABLE, "RequestTimeout", "overloaded"),
        ((502, {}, b"<html><h1>Bad gateway"), UNAVAILABLE, "Http502", "failing"),
        (build_error_response(400, "Odd\n" + "x" * 99, "Two\r\nlines."), REJECTED, "Odd " + "x" * 60, "“Two lines.”"),
        (build_error_response(400, "Huge", "x" * 1_000_000), REJECTED, "Http400", "status 400"),
        ((200, {"Content-Type": "text/html", "ETag": "page"}, b"<p>Sign in"), REJECTED, "Http200", "S3 endpoint"),
        ((200, {}, b"ok"), REJECTED, "Http200", "S3 endpoint"),
    ],
)
def test_error_response_is_translated(open_test_bucket, response, code, store_code, expected_text):
    with run_fake_store(response) as store:
        error = capture_upload_error(open_test_bucket(store.build_destination()))
    assert (error.code, error.store_code) == (code, store_code)
    assert expected_text in error.message
    assert len(store.requests) == 1


def test_unresponsive_store_times_out(open_test_bucket, monkeypatch):
    monkeypatch.setattr(transport, "_IDLE_TIMEOUT_SECONDS", 0.05)
    client_finished = threading.Event()

    def accept_after_client_finishes(request):
        client_finished.wait(timeout=30)
        return accept_upload(request)

    with run_fake_store(accept_after_client_finishes) as store:
        try:
            error = capture_upload_error(open_test_bucket(store.build_destination()))
        finally:
            client_finished.set()
    assert (error.code, error.store_code) == (UNAVAILABLE, "Timeout")


@pytest.mark.parametrize(("status_line", "byte_count"), [(b"200 OK", 1), (b"100 Continue", 100_000)])
def test_slow_response_is_aborted_at_deadline(open_test_bucket, monkeypatch, status_line, byte_count):
    monkeypatch.setattr(bucket_module, "DELIVERY_TIMEOUT_SECONDS", 0.3)
    server_finished = threading.Event()

    def send_header_slowly():
        with server.accept()[0] as connection, suppress(OSError):
            connection.sendall(b"HTTP/1.1 " + status_line + b"\r\nPadding: ")
            for _ in range(1000):
                connection.sendall(b"x")
                time.sleep(0.02)
            server_finished.set()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_header_slowly, daemon=True).start()
        bucket = open_test_bucket(FakeStore(None, port=server.getsockname()[1]).build_destination())
        with pytest.raises(OfframpError) as raised:
            bucket.put_object("part.gz", bytes(byte_count))
    assert (raised.value.code, raised.value.store_code) == (UNAVAILABLE, "Timeout")
    assert not server_finished.is_set()


def test_connect_timeout_does_not_apply_during_upload(open_test_bucket, monkeypatch):
    monkeypatch.setattr(transport, "_CONNECT_TIMEOUT_SECONDS", 0.1)
    with run_fake_store(delay_seconds=0.4) as store:
        open_test_bucket(store.build_destination()).put_object("part.gz", bytes(30_000_000))
    assert len(store.objects["part.gz"]) == 30_000_000


def test_missing_google_delete_permission_is_explained(open_test_bucket, recorded_transport):
    response = build_error_response(403, "AccessDenied", Details="writer does not have storage.objects.delete access")
    recorded_transport.responses["DELETE"] = response
    assert "Storage Object User" in open_test_bucket(GOOGLE_DESTINATION).check_connection("acme").message
    recorded_transport.responses["PUT"] = response
    assert "Storage Object User" in capture_upload_error(open_test_bucket(GOOGLE_DESTINATION)).message


def test_ensure_object_ignores_only_a_forbidden_overwrite(open_test_bucket, recorded_transport):
    bucket = open_test_bucket(GOOGLE_DESTINATION)
    details = "writer does not have storage.objects.{} access"
    recorded_transport.responses["PUT"] = build_error_response(403, "AccessDenied", Details=details.format("delete"))
    bucket.ensure_object("tables/users/_delta_log/_last_checkpoint", b"{}")
    recorded_transport.responses["PUT"] = build_error_response(403, "AccessDenied", Details=details.format("create"))
    with pytest.raises(OfframpError, match="denied"):
        bucket.ensure_object("tables/users/_delta_log/_last_checkpoint", b"{}")


@pytest.mark.parametrize("secret", [None, " "])
def test_missing_secret_is_rejected_without_request(open_test_bucket, no_network, secret):
    with pytest.raises(OfframpError, match="secret"):
        open_test_bucket(GOOGLE_DESTINATION, secret)


def test_bucket_repr_omits_secret(open_test_bucket):
    assert "the-secret" not in repr(open_test_bucket(GOOGLE_DESTINATION, "the-secret"))


class TestHttps:
    @pytest.fixture
    def certificate_authority(self):
        return trustme.CA()

    @pytest.fixture
    def store(self, certificate_authority):
        tls_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        certificate_authority.issue_cert("store.example").configure_cert(tls_context)
        with run_fake_store(tls_context=tls_context) as store:
            yield store

    @pytest.fixture
    def trusted_authority(self, certificate_authority, monkeypatch):
        tls_context = ssl.create_default_context()
        certificate_authority.configure_trust(tls_context)
        monkeypatch.setattr(transport, "_get_tls_context", lambda: tls_context)

    @pytest.fixture
    def open_bucket_at_host(self, open_test_bucket, store):
        return lambda host: open_test_bucket(
            store.build_destination(endpoint=f"https://{host}:{store.port}"), resolver=lambda _: ["127.0.0.1"]
        )

    def test_host_name_is_verified_and_sent_when_connecting_by_ip(self, store, trusted_authority, open_bucket_at_host):
        open_bucket_at_host("store.example").put_object("part.gz", b"x" * 100_000)
        assert store.requests[0].headers.get_all("Host") == [f"store.example:{store.port}"]
        assert store.objects == {"part.gz": b"x" * 100_000}

    def test_certificate_for_other_host_is_rejected(self, trusted_authority, open_bucket_at_host):
        assert capture_upload_error(open_bucket_at_host("other.example")).store_code == "CertificateInvalid"

    def test_certificate_from_unknown_authority_is_rejected(self, store, open_bucket_at_host):
        error = capture_upload_error(open_bucket_at_host("store.example"))
        assert (error.code, error.store_code, store.requests) == (Code.ENDPOINT_REFUSED, "CertificateInvalid", [])
