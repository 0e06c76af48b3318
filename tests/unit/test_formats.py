"""Content types and text hashes."""

import pytest

from offramp.formats.content_types import get_content_type
from offramp.formats.hashing import hash_text


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("full/shop-export-001.zip", "application/zip"),
        ("events/app=a.json/part-0-1.ndjson.gz", "application/gzip"),
        ("runs/run-1.json", "application/json"),
        ("test.txt", "text/plain; charset=utf-8"),
        ("ledgers/1.json.gz.final", "application/octet-stream"),
    ],
)
def test_content_type_follows_last_suffix(path, expected):
    assert get_content_type(path) == expected


def test_text_hash_is_hexadecimal_sha256():
    """Stored export keys and portal sessions are matched by this hash."""
    assert hash_text("abc") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
