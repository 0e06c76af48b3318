"""Links that are signed in bulk, against those of the S3 client."""

from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

import pytest
from botocore import auth

from offramp.aws.clients import AwsClients
from offramp.aws.object_store import ObjectStore

NOW = datetime(2026, 10, 18, 9, 15, tzinfo=UTC)


@pytest.mark.parametrize("environment", [{"AWS_SESSION_TOKEN": "a+b/c=="}, {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}])
def test_links_equal_those_of_the_client(monkeypatch, environment):
    monkeypatch.setattr(auth, "get_current_datetime", lambda: NOW)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    clients = AwsClients()
    keys = ["warehouse/account=a%23b/tables/Line~20Items/part-1.parquet", "a b+c/ü&?#*'//./x"]
    links = ObjectStore(clients, "bucket").create_links([(key, None) for key in keys], NOW)
    for key, link in zip(keys, links, strict=True):
        url = clients.s3.generate_presigned_url("get_object", Params={"Bucket": "bucket", "Key": key}, ExpiresIn=300)
        actual, expected = urlsplit(link.url), urlsplit(url)
        assert (actual[:3], parse_qs(actual.query)) == (expected[:3], parse_qs(expected.query))
