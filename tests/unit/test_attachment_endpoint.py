"""A store's address, and TLS."""

import ssl

import pytest
import trustme

from offramp.attachment_stores.endpoint import resolve_endpoint
from offramp.attachment_stores.reader import StoreReader
from offramp.catalog.model import StoreSection
from offramp.errors import OfframpError
from tests.support.stores import run_fake_store


@pytest.mark.parametrize(
    ("bucket", "expected_url"),
    [
        ("uploads", "https://uploads.s3.eu-west-1.amazonaws.com"),
        ("uploads.example", "https://s3.eu-west-1.amazonaws.com/uploads.example"),
    ],
)
def test_address_on_amazon_s3_is_regional(bucket, expected_url):
    """Resolving sends no request."""
    endpoint = resolve_endpoint("stores.uploads", StoreSection(bucket=bucket, key_trusted=True, region="eu-west-1"))
    assert endpoint.bucket_url.geturl().rstrip("/") == expected_url


def test_certificate_is_verified(tmp_path, monkeypatch):
    authority, tls_context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls_context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with run_fake_store((200, {}, b"content"), tls_context) as server:
        store = StoreSection(bucket="uploads", key_trusted=True, endpoint=f"https://127.0.0.1:{server.port}")
        with (
            StoreReader("untrusted", store, "1") as reader,
            pytest.raises(OfframpError, match="certificate is invalid"),
        ):
            reader.read_start("key", 100)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        with StoreReader("trusted", store, "1") as reader:
            assert reader.read_start("key", 100).content == b"content"
