"""`JsonModel`, and the shared types that are serialized in it."""

import pytest

from offramp.common.models import Failure, JsonModel
from offramp.common.sizing import DataSize
from offramp.errors import Code, OfframpError
from offramp.formats.fields import Kind
from offramp.postgres.selection import SelectedField, Selection
from offramp.postgres.types import ValueType


class SampleModel(JsonModel):
    row_count: int


class SamplePlan(JsonModel):
    size: DataSize
    selection: Selection


def test_copy_with_changes_does_not_modify_the_original():
    original = SampleModel(row_count=1)
    assert (original.copy_with_changes(row_count=2).row_count, original.row_count) == (2, 1)


@pytest.mark.parametrize("field_name", ["rows", "rowCount"])
def test_copy_with_changes_rejects_an_unknown_field_name(field_name):
    with pytest.raises(TypeError, match=f"SampleModel has no field {field_name}"):
        SampleModel(row_count=1).copy_with_changes(**{field_name: 2})


def test_nested_dataclasses_use_the_json_keys_of_stored_plans():
    column = SelectedField("price", '"t"."price"', ValueType(790, "money", Kind.NUMBER, "{}::numeric"))
    plan = SamplePlan(size=DataSize(row_count=3, byte_count=40), selection=Selection("tables.t", "t", "true", [column]))
    expected_type = {"oid": 790, "name": "money", "kind": "number", "template": "{}::numeric"}
    assert plan.model_dump(mode="json") == {
        "size": {"rows": 3, "size": 40},
        "selection": {
            "subject": "tables.t",
            "source": "t",
            "scope": "true",
            "columns": [{"name": "price", "sql": '"t"."price"', "type": expected_type}],
            "timeZone": None,
        },
    }
    assert SamplePlan.model_validate_json(plan.to_json_bytes()) == plan


@pytest.mark.parametrize(("field", "expected"), [(None, "Enter a date."), ("startDay", "startDay: Enter a date.")])
def test_failure_message_is_prefixed_with_the_field_of_the_error(field, expected):
    assert Failure.from_error(OfframpError(Code.INVALID_REQUEST, "Enter a date.", field=field)).message == expected
