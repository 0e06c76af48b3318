"""Parsing of the portal's settings form."""

from offramp_functions.portal.forms import parse_setup_request


def test_fields_hidden_for_the_selected_store_are_ignored():
    hidden_fields = {"endpoint": "https://minio.example", "region": "x y", "access": "role", "roleArn": "stale value"}
    fields = {"store": "gcs", "bucket": "gs://Data/", "accessKeyId": " GOOG1E ", "secretAccessKey": "secret"}
    request = parse_setup_request({"startDay": "2026-03-01", "delivery": "bucket", **fields, **hidden_fields})
    assert request.destination.model_dump(exclude_none=True) == {
        "store": "gcs",
        "bucket": "data",
        "folder": "",
        "endpoint": "https://storage.googleapis.com",
        "region": "auto",
        "accessKeyId": "GOOG1E",
    }
