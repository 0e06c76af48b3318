"""Input validation of the export API's client. No test sends a request."""

from contextlib import closing

import httpx
import pytest

from offramp.errors import OfframpError
from offramp_cli.client.api import ExportApiClient

EXPORT_KEY = "xk_test"


@pytest.mark.parametrize(
    ("url", "key", "expected_message"),
    [
        ("http://exports.invalid", EXPORT_KEY, "must begin with https://"),
        ("ftp://127.0.0.1", EXPORT_KEY, "must have the form"),
        ("", EXPORT_KEY, "must have the form"),
        ("http://127.0.0.1", "xk_a b", "export key is malformed"),
    ],
)
def test_invalid_url_or_key_is_rejected_before_any_request(url, key, expected_message):
    with pytest.raises(OfframpError, match=expected_message):
        ExportApiClient(url, key)


def test_redirect_without_tls_is_rejected():
    client = ExportApiClient("https://exports.invalid", EXPORT_KEY)
    with closing(client), pytest.raises(OfframpError, match="not HTTPS"):
        client._validate_redirect_url(httpx.URL("http://127.0.0.1/part"))
