"""Compares the production template with template_snapshot.json, so that a refactoring cannot change a deployment.

After an intended change, regenerate the snapshot and review its diff:

    UPDATE_SNAPSHOTS=1 .venv/bin/pytest tests/infrastructure/test_template_snapshot.py

Regeneration adds logical ids and never removes one. CloudFormation deletes a resource whose logical id disappears:
a replaced bucket or table is empty, and a replaced function breaks the executions that are in progress.
"""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

SNAPSHOT_PATH = Path(__file__).with_name("template_snapshot.json")


def format_value(value):
    """Return a template value as one line, with references written as in `Fn::Sub`."""
    match value:
        case str():
            return value
        case list():
            return ",".join(sorted(map(format_value, value)))
        case {"Fn::Join": [separator, parts]}:
            return separator.join(map(format_value, parts))
        case {"Fn::GetAtt": [logical_id, attribute]}:
            return f"${{{logical_id}.{attribute}}}"
        case {"Ref": logical_id}:
            return f"${{{logical_id}}}"
        case dict():
            return "{" + " ".join(f"{key}={format_value(value[key])}" for key in sorted(value)) + "}"
    return json.dumps(value)


def iterate_statements(value):
    """Yield the statements of every policy document in `value`: identity, trust, bucket and key policies."""
    if isinstance(value, dict):
        yield from value.get("Statement", [])
        yield from iterate_statements(list(value.values()))
    elif isinstance(value, list):
        for element in value:
            yield from iterate_statements(element)


def group_pairs(pairs):
    groups = defaultdict(list)
    for key, member in sorted(pairs):
        groups[key].append(member)
    return dict(groups)


def build_snapshot(template):
    """Summarize `template`. A variable or statement that several resources share is stored once."""
    resources = template["Resources"]
    functions = {
        logical_id: resource["Properties"]
        for logical_id, resource in resources.items()
        if resource["Type"] == "AWS::Lambda::Function"
    }
    function_ids_by_variable = group_pairs(
        (variable, logical_id)
        for logical_id, function in functions.items()
        for variable in function["Environment"]["Variables"]
    )
    return {
        "logical_ids": {logical_id: resource["Type"] for logical_id, resource in resources.items()},
        "handlers": {logical_id: function["Handler"] for logical_id, function in functions.items()},
        "environment_variables": {
            variable: "all functions" if len(function_ids) == len(functions) else function_ids
            for variable, function_ids in function_ids_by_variable.items()
        },
        "iam_statements": group_pairs(
            (format_value(statement), logical_id)
            for logical_id, resource in resources.items()
            for statement in iterate_statements(resource)
        ),
    }


@pytest.fixture(scope="module")
def actual_snapshot(production):
    return build_snapshot(production.template)


@pytest.fixture(scope="module")
def expected_snapshot(actual_snapshot):
    snapshot = json.loads(SNAPSHOT_PATH.read_text())
    if os.environ.get("UPDATE_SNAPSHOTS") == "1":
        snapshot = actual_snapshot | {"logical_ids": actual_snapshot["logical_ids"] | snapshot["logical_ids"]}
        SNAPSHOT_PATH.write_text(json.dumps(snapshot, indent=1, sort_keys=True) + "\n")
    return snapshot


def test_every_released_logical_id_exists_with_the_same_type(actual_snapshot, expected_snapshot):
    missing_ids = dict(expected_snapshot["logical_ids"].items() - actual_snapshot["logical_ids"].items())
    assert missing_ids == {}, "Restore the construct ids of these resources, or CloudFormation deletes them."


@pytest.mark.parametrize("section", ["logical_ids", "handlers", "environment_variables", "iam_statements"])
def test_the_template_matches_the_snapshot(actual_snapshot, expected_snapshot, section):
    assert actual_snapshot[section] == expected_snapshot[section], (
        f"{section} changed. If that is intended, rerun this test with UPDATE_SNAPSHOTS=1."
    )
