"""Generated clients use the operation ids and the schema names."""

from offramp_functions.api.openapi import build_openapi_document
from tests.compatibility.released_state import read_json

RELEASED_NAMES = read_json("api_names.json")


def test_every_released_operation_keeps_its_id():
    operation_ids = {
        f"{method.upper()} {path}": operation["operationId"]
        for path, operations in build_openapi_document()["paths"].items()
        for method, operation in operations.items()
    }
    assert RELEASED_NAMES["operations"].items() <= operation_ids.items()


def test_every_released_schema_keeps_its_name_and_its_members():
    schemas = build_openapi_document()["components"]["schemas"]
    for name, members in RELEASED_NAMES["schemas"].items():
        assert set(members) <= set(schemas[name].get("properties", schemas[name].get("enum", []))), name
