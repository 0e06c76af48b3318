"""A destination in a request is normalized or rejected. A stored destination is checked for its types only."""

import json

import pytest
from pydantic import ValidationError

from offramp.delivery.destination import Destination
from offramp.delivery.destination_request import DestinationRequest, parse_destination
from offramp.warehouse_export.configuration_requests import ConnectionRequest, SetupRequest
from offramp.warehouse_export.models import WarehouseConfig
from offramp.warehouse_export.overview import WarehouseView

R2_ENDPOINT = "https://0123456789abcdef0123456789abcdef.eu.r2.cloudflarestorage.com"
ROLE_ARN = "arn:aws:iam::222222222222:role/export-writer"
MINIO = {"store": "minio", "bucket": "data", "folder": "a/b", "endpoint": "https://m.example", "accessKeyId": "key"}
S3 = {"store": "s3", "endpoint": None, "region": "eu-west-1"}
RULE_VIOLATIONS = [
    {"folder": "a/*"},
    {"folder": "a" * 2000},
    {"bucket": "x"},
    {"store": "r2"},
    {"accessKeyId": None},
    {"fieldOfLaterRelease": 1},
]


def build_destination(**overrides):
    return parse_destination(MINIO | overrides)


def parse_stored_config(destination_fields):
    body = {
        "account": "shop",
        "startDay": "2026-01-01",
        "settledAt": "2026-01-02T04:00:00+00:00",
        "destination": destination_fields,
    }
    return WarehouseConfig.model_validate_json(json.dumps(body))


@pytest.mark.parametrize(
    ("field", "raw_value"),
    [
        ("store", " MinIO "),
        *[("bucket", bucket) for bucket in (" data\n", "Data", "s3://data/", "arn:aws:s3:::data")],
        *[("folder", prefix) for prefix in ("/a/b/", " a / b ", "a//b", "a/b\r\n")],
        *[("endpoint", url) for url in ("https://m.example/", "m.example", " HTTPS://M.Example.:443/data/ ")],
        *[("region", region) for region in (None, "", " US-East-1 ")],
        ("accessKeyId", "\u00a0key \t"),
        ("roleArn", " "),
    ],
)
def test_equivalent_inputs_normalize_to_same_destination(field, raw_value):
    assert build_destination(**{field: raw_value}) == build_destination()


@pytest.mark.parametrize(
    ("overrides", "expected_endpoint", "expected_region"),
    [
        (S3 | {"endpoint": "s3.eu-west-1.amazonaws.com"}, None, "eu-west-1"),
        ({"store": "gcs", "endpoint": ""}, "https://storage.googleapis.com", "auto"),
        ({"store": "r2", "endpoint": f"{R2_ENDPOINT}/data", "region": "WEUR"}, R2_ENDPOINT, "auto"),
        (
            {"store": "b2", "endpoint": "s3.us-west-004.backblazeb2.com"},
            "https://s3.us-west-004.backblazeb2.com",
            "us-west-004",
        ),
    ],
)
def test_store_defaults_are_applied_and_survive_round_trip(overrides, expected_endpoint, expected_region):
    destination = build_destination(**overrides)
    assert (destination.endpoint, destination.region) == (expected_endpoint, expected_region)
    assert Destination.model_validate_json(destination.model_dump_json()) == destination
    assert parse_destination(destination.model_dump(mode="json")) == destination


@pytest.mark.parametrize(
    ("overrides", "field", "expected_text"),
    [
        ({"store": "azure"}, "store", "'s3', 'r2', 'gcs', 'b2' or 'minio'"),
        ({"bucket": "s3://data/exports"}, "bucket", "only the bucket name"),
        ({"bucket": "evil.example?x="}, "bucket", "letters, digits"),
        ({"folder": "a/../b"}, "folder", "segments . or .."),
        ({"folder": "a\nb"}, "folder", "line breaks"),
        ({"folder": "a\ud83d"}, "folder", "string"),
        ({"folder": "s3://data/a"}, "folder", "inside the bucket"),
        ({"folder": "a/*"}, "folder", "special characters"),
        ({"folder": "a/dt=1"}, "folder", "partition"),
        ({"folder": "é" * 129}, "folder", "256 bytes"),
        ({"endpoint": ""}, "endpoint", "requires an endpoint"),
        ({"endpoint": "http://m.example"}, "endpoint", "https://"),
        ({"endpoint": "https://m.example/browser"}, "endpoint", "without a path"),
        ({"endpoint": "https://user:leaked-secret@m.example"}, "endpoint", "user name"),
        ({"endpoint": "https://m example"}, "endpoint", "a URL such as"),
        ({"store": "r2"}, "endpoint", "not an endpoint of Cloudflare R2"),
        (S3 | {"endpoint": "https://m.example"}, "endpoint", "Leave it empty"),
        (S3 | {"region": "Frankfurt"}, "region", "eu-central-1"),
        (S3 | {"region": "evil.example/"}, "region", "eu-central-1"),
        ({"accessKeyId": None}, "accessKeyId", "Enter the ID"),
        ({"accessKeyId": "leaked-secret/x"}, "accessKeyId", "Copy it again"),
        (S3 | {"accessKeyId": "ASIAEXAMPLE"}, "accessKeyId", "temporary"),
        (S3 | {"roleArn": ROLE_ARN}, "accessKeyId", "not both"),
        (S3 | {"roleArn": "export-writer"}, "roleArn", "has the form"),
        ({"roleArn": ROLE_ARN}, "roleArn", "Only Amazon S3"),
        ({"secret": "leaked-secret"}, "secret", "not permitted"),
        ({"prefix": "a"}, "prefix", "not permitted"),
    ],
)
def test_invalid_field_causes_one_error_without_input_value(overrides, field, expected_text):
    with pytest.raises(ValidationError) as raised:
        ConnectionRequest.model_validate({"destination": MINIO | overrides})
    (error,) = raised.value.errors()
    assert error["loc"] == ("destination", field)
    assert expected_text in error["msg"]
    assert "leaked-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "changes_location", "requires_secret"),
    [
        ({"region": "eu-1"}, False, False),
        ({"folder": "a"}, True, False),
        ({"bucket": "other"}, True, False),
        ({"accessKeyId": "other"}, False, True),
        ({"endpoint": "https://m.example:9000"}, True, True),
        (S3, True, True),
        (S3 | {"accessKeyId": None, "roleArn": ROLE_ARN}, True, False),
    ],
)
def test_change_affects_location_and_secret_reuse(overrides, changes_location, requires_secret):
    old_destination, new_destination = build_destination(), build_destination(**overrides)
    assert (new_destination.location != old_destination.location) == changes_location
    assert new_destination.requires_new_secret(old_destination) == requires_secret


def test_omitted_fields_are_reported_by_json_name():
    with pytest.raises(ValidationError) as raised:
        parse_destination({"store": "s3", "bucket": "data"})
    assert [error["loc"] for error in raised.value.errors()] == [("region",), ("accessKeyId",)]


def test_first_access_key_requires_secret():
    assert build_destination().requires_new_secret(None)
    assert build_destination(**S3).requires_new_secret(build_destination(**S3, accessKeyId=None, roleArn=ROLE_ARN))


@pytest.mark.parametrize("overrides", RULE_VIOLATIONS)
def test_input_rules_apply_to_requests_but_not_to_stored_destinations(overrides):
    fields = MINIO | overrides
    with pytest.raises(ValidationError):
        SetupRequest.model_validate({"startDay": "2026-01-01", "destination": fields})

    destination = parse_stored_config(fields).destination
    assert (destination.store, destination.bucket) == (fields["store"], fields["bucket"])
    assert (destination.prefix, destination.access_key_id) == (fields["folder"], fields["accessKeyId"])

    # The API validates its responses, so the view must also accept the stored value.
    view_fields = {
        "state": "active",
        "unavailable": None,
        "earliestStartDay": "2026-01-01",
        "roleTrust": {
            "awsAccount": "111111111111",
            "principal": "arn:aws:iam::111111111111:root",
            "externalId": "external-1",
        },
        "destination": destination.model_dump(),
    }
    assert WarehouseView.model_validate(view_fields).destination == destination


@pytest.mark.parametrize("overrides", [{"store": "azure"}, {"bucket": 7}, {"folder": None}])
def test_stored_destination_with_wrong_type_is_rejected(overrides):
    with pytest.raises(ValidationError):
        parse_stored_config(MINIO | overrides)


def test_published_schema_matches_request_fields_and_limits():
    published_schema, request_schema = Destination.model_json_schema(), DestinationRequest.model_json_schema()
    for schema in (published_schema, request_schema):
        del schema["title"], schema["description"]
        for field_schema in schema["properties"].values():
            field_schema.pop("description", None)
    assert published_schema == request_schema
