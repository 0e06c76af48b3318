"""The customer bucket client against MinIO."""

import random

import pytest

from offramp.errors import Code, OfframpError
from tests.support.delivery import capture_upload_error

LARGE_BODY = random.Random(1).randbytes(20_000_000)


@pytest.fixture(scope="module")
def write_only_customer(minio):
    return minio.create_customer("s3:PutObject")


def test_put_permission_is_sufficient(minio, open_test_bucket, tmp_path):
    customer = minio.create_customer("s3:PutObject")
    bucket = open_test_bucket(customer.build_destination(folder="exports"), customer.secret)
    with (tmp_path / "part").open("w+b") as file:
        file.write(LARGE_BODY)
        bucket.put_object("events/part.ndjson.gz", file)
    bucket.put_object("runs/1.json", b"first")
    bucket.put_object("runs/1.json", b"second")
    result = bucket.check_connection("acme")

    objects = minio.read_objects(customer.bucket)
    assert objects.pop(result.key).startswith(b"acme can write")
    assert objects == {"exports/events/part.ndjson.gz": LARGE_BODY, "exports/runs/1.json": b"second"}
    assert (result.key, result.deleted) == ("exports/_acme/connection-check.txt", False)
    metadata = minio.s3.head_object(Bucket=customer.bucket, Key="exports/events/part.ndjson.gz")
    assert metadata["ContentType"] == "application/gzip"
    assert "ContentEncoding" not in metadata


def test_connection_test_deletes_its_object_if_permitted(minio, open_test_bucket):
    customer = minio.create_customer("s3:PutObject", "s3:DeleteObject")
    assert open_test_bucket(customer.build_destination(), customer.secret).check_connection("acme").deleted
    assert minio.read_objects(customer.bucket) == {}


def test_special_characters_in_keys_are_preserved(minio, open_test_bucket, write_only_customer):
    customer = write_only_customer
    prefix, path = "Données & <b>co/it's 100%+~", "events/app=a%2Fb%20c/dt=2026-01-01/part-0-1.ndjson.gz"
    open_test_bucket(customer.build_destination(folder=prefix), customer.secret).put_object(path, b"x")
    assert minio.read_objects(customer.bucket)[f"{prefix}/{path}"] == b"x"


@pytest.mark.parametrize("body", [b"small", LARGE_BODY], ids=["small", "large"])
@pytest.mark.parametrize(
    ("overrides", "secret_override", "store_code", "remediation"),
    [
        ({}, "a-wrong-secret", "SignatureDoesNotMatch", "Enter the secret again"),
        ({"accessKeyId": "unknown"}, None, "InvalidAccessKeyId", "create a new key"),
        ({"bucket": "other-bucket"}, None, "AccessDenied", "s3:PutObject on other-bucket/*"),
    ],
)
def test_rejected_upload_reports_store_code_and_remediation(
    open_test_bucket, write_only_customer, body, overrides, secret_override, store_code, remediation
):
    secret = secret_override or write_only_customer.secret
    with pytest.raises(OfframpError) as raised:
        open_test_bucket(write_only_customer.build_destination(**overrides), secret).put_object("runs/1.json", body)
    assert (raised.value.code, raised.value.store_code) == (Code.DELIVERY_REFUSED, store_code)
    assert remediation in raised.value.message
    assert secret not in repr(raised.value)


def test_aws_and_proxy_environment_variables_are_ignored(minio, open_test_bucket, write_only_customer, monkeypatch):
    customer = write_only_customer
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, "not an address")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"):
        monkeypatch.setenv(name, "service-credential")
    open_test_bucket(customer.build_destination(), customer.secret).put_object("environment.txt", b"x")
    monkeypatch.undo()
    assert minio.read_objects(customer.bucket)["environment.txt"] == b"x"


def test_plain_http_port_is_reported_as_not_https(minio, open_test_bucket, write_only_customer):
    destination = write_only_customer.build_destination(endpoint=minio.address)
    error = capture_upload_error(open_test_bucket(destination, write_only_customer.secret))
    assert (error.code, error.store_code) == (Code.ENDPOINT_REFUSED, "NotHttps")
