"""Errors must survive pickling, because worker processes send them to their parent."""

import pickle

import pytest

from offramp.catalog.diagnostics import CatalogError, Diagnostic
from offramp.errors import Code, OfframpError
from offramp.postgres.errors import InvalidValueError


def test_field_is_not_part_of_the_message():
    error = OfframpError(Code.INVALID_REQUEST, "Enter a date.", field="startDay")
    assert (error.field, error.message, str(error)) == ("startDay", "Enter a date.", "Enter a date.")


@pytest.mark.parametrize(
    "error",
    [
        OfframpError(Code.DELIVERY_REFUSED, "Rejected.", field="destination", store_code="SlowDown", retry_after=5),
        InvalidValueError(Code.QUERY_FAILED, "Invalid value."),
        CatalogError("catalog.toml", [Diagnostic("tables.t", "is required")], Code.SCHEMA_MISMATCH),
    ],
    ids=lambda error: type(error).__name__,
)
def test_pickling_preserves_type_and_attributes(error):
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), vars(restored), str(restored)) == (type(error), vars(error), str(error))
    assert restored.code is error.code
