"""The manual and docs/openapi.json match the code."""

import json
import re

from offramp.accounts.audit import Action, AuditEvent
from offramp.aws.object_store import Link
from offramp.errors import Code
from offramp.full_export.jobs import JobView
from offramp.warehouse_export.hosted_runs import HostedCopy
from offramp_functions.api.errors import ErrorResponse
from offramp_functions.api.openapi import build_openapi_document
from tests.support.limits_table import render_limits_table
from tests.support.manual import read_code_blocks, read_page


def read_json_blocks(page_name):
    return [json.loads(text) for language, text in read_code_blocks(page_name) if language == "json"]


def test_openapi_file_is_current():
    remediation = "regenerate it: python -m offramp_functions.api.openapi > docs/openapi.json"
    assert json.loads(read_page("openapi.json")) == build_openapi_document(), remediation


def test_limits_table_matches_the_constants():
    assert render_limits_table() in read_page("limits.md"), "regenerate it: python -m tests.support.limits_table"


def test_troubleshooting_page_and_openapi_file_list_every_error_code():
    documented_codes = re.findall(r"(?m)^\| `([A-Z_]+)` \| (\d+) \| \w", read_page("troubleshooting.md"))
    assert sorted(documented_codes) == sorted((code, str(code.status)) for code in Code)
    responses = json.loads(read_page("openapi.json"))["components"]["responses"]
    assert all(f"`{code}`" in responses[str(code.status)]["description"] for code in Code)


def test_every_key_route_and_audit_action_is_documented():
    paths = build_openapi_document()["paths"]
    key_paths = [path for path in paths if path.startswith(("/v1/exports/", "/v1/warehouse/"))]
    routes = {f"{method.upper()} {path}" for path in key_paths for method in paths[path]}
    assert set(re.findall(r"(?m)^\| `(\w+ /v1/\S+)`", read_page("api.md"))) == routes
    assert [action for action in Action if f"`{action}`" not in read_page("integrating.md")] == []


def test_sample_responses_match_the_models():
    samples = [*read_json_blocks("api.md"), *read_json_blocks("integrating.md")]
    for model, sample in zip((JobView, HostedCopy, Link, ErrorResponse, AuditEvent), samples, strict=True):
        assert model.model_validate(sample).model_dump(mode="json", exclude_unset=True) == sample
