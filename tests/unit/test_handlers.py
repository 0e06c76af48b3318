"""What all Lambda handlers share: the log context, and the mapping of exceptions to responses."""

import importlib
import json
import pkgutil
from contextlib import suppress

import pytest

import offramp_functions
from offramp.aws.errors import AwsError
from offramp.aws.telemetry import logger
from offramp.errors import Code, OfframpError
from offramp_functions import bootstrap
from offramp_functions.api.errors import build_error_response
from offramp_functions.portal.form_results import FormResult

FUNCTION_NAMES = sorted(
    {module.name for module in pkgutil.iter_modules(offramp_functions.__path__)} - {"api", "bootstrap"}
)


class SettingsRequestedError(Exception):
    """Stops a handler before it can call AWS."""


@pytest.fixture
def stale_log_context(monkeypatch):
    """Adds the log keys of a previous invocation, and makes the service context unavailable."""

    def raise_settings_requested(config_directory):
        raise SettingsRequestedError

    monkeypatch.setattr(bootstrap, "load_settings", raise_settings_requested)
    bootstrap.get_service_context.cache_clear()
    logger.append_keys(account="previous-account", work="previous-job", piece=3)
    yield
    logger.clear_state()


def test_all_functions_are_discovered():
    assert len(FUNCTION_NAMES) == 18


@pytest.mark.parametrize("function_name", FUNCTION_NAMES)
@pytest.mark.usefixtures("stale_log_context")
def test_handler_clears_the_log_keys_of_the_previous_invocation(function_name):
    handler = importlib.import_module(f"offramp_functions.{function_name}").handler

    with suppress(SettingsRequestedError):
        handler({"source": "aws.events"}, None)

    assert logger.get_current_keys().keys().isdisjoint({"account", "work", "piece"})
    assert "service" in logger.get_current_keys()


def test_aws_error_returns_503_with_retry_after():
    response = build_error_response(AwsError("ThrottlingException", "GetItem"))

    assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
    assert json.loads(response.body)["error"]["code"] == "SERVICE_UNAVAILABLE"


def test_unexpected_exception_returns_500_without_its_message():
    response = build_error_response(ValueError("a row's value"))

    assert response.status_code == 500
    assert "a row's value" not in response.body


def test_api_prefixes_the_field_and_the_portal_marks_it():
    error = OfframpError(Code.INVALID_REQUEST, "Enter the secret.", field="secretAccessKey")

    assert json.loads(build_error_response(error).body) == {
        "error": {"code": "INVALID_REQUEST", "message": "secretAccessKey: Enter the secret."}
    }
    assert FormResult.from_error("Not saved.", error, "Acme").field_errors == {"secretAccessKey": "Enter the secret."}


def test_portal_does_not_derive_a_field_from_the_message():
    error = OfframpError(Code.INVALID_REQUEST, "Note: this error has no field.")

    form_result = FormResult.from_error("Not saved.", error, "Acme")

    assert (form_result.field_errors, form_result.message) == ({}, error.message)
