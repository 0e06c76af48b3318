"""Makes every form safe to repeat: its action runs once, and the response is a redirect to the page with the result."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.utilities.data_classes.common import BaseProxyEvent
from pydantic import ValidationError

from offramp.accounts.portal_forms import ReuseCondition
from offramp.aws.object_store import Link
from offramp.errors import Code
from offramp_functions.api.errors import log_failed_request, translate_exception
from offramp_functions.bootstrap import get_service_context
from offramp_functions.portal.cookies import CookieName, build_cookie, read_cookie
from offramp_functions.portal.form_results import FormResult, Section
from offramp_functions.portal.forms import extract_storable_values
from offramp_functions.portal.requests import PortalRequest
from offramp_functions.portal.responses import build_download_response, build_redirect, build_view_url


def submit_form(
    request: PortalRequest, path: str, section: Section, failure_title: str, action: Callable[[], FormResult]
) -> Response[str]:
    """Call `action`, unless the same form with the same values was already submitted from the same page.

    The result appears in `section`; an error appears under `failure_title`.
    """
    # The form contains the page's idempotency token. A request without one is never taken for a repetition.
    submission_id = _hash_values(path, {"idempotencyToken": secrets.token_hex(16), **request.form})

    def build_result() -> FormResult:
        result = _call_action(action, section, failure_title)
        return result.copy_with_changes(
            submitted_values=extract_storable_values(request) if result.keeps_input else {},
            confirmation=result.confirmation and result.confirmation.copy_with_changes(path=path),
        )

    _store_result_once(request, submission_id, build_result, ReuseCondition())
    return _redirect_to_result(request, submission_id)


def submit_download(request: PortalRequest, section: Section, create_link: Callable[[], Link]) -> Response[str]:
    """Respond with the link from `create_link`. Every request gets a new link, and its own entry in the audit log."""
    try:
        return build_download_response(request, create_link())
    except Exception as exception:
        result, submission_id = (
            _translate_failure(exception, section, "No download."),
            _hash_values(secrets.token_hex()),
        )
    _store_result_once(request, submission_id, lambda: result, ReuseCondition())
    return _redirect_to_result(request, submission_id)


def submit_joined_download(
    request: PortalRequest, path: str, section: Section, reuse_condition: ReuseCondition, build_file: Callable[[], str]
) -> Response[str]:
    """Respond with a link to the object key from `build_file`.

    If the session is building that file or has built it, the request gets that one if it meets `reuse_condition`.
    """
    context, submission_id = get_service_context(), _hash_values(path)
    result = _store_result_once(
        request,
        submission_id,
        lambda: _call_action(lambda: FormResult(object_key=build_file()), section, "No download."),
        reuse_condition,
    )
    if result.object_key is None:
        return _redirect_to_result(request, submission_id)
    return build_download_response(request, context.objects.create_link(result.object_key, context.clock()))


def find_form_result(event: BaseProxyEvent, request: PortalRequest) -> FormResult | None:
    """Return the result of the submission that redirected to `request`."""
    submission_id = request.query.get("result", "") if request.is_from_script else read_cookie(event, CookieName.RESULT)
    if not re.fullmatch("[0-9a-f]{64}", submission_id):
        return None
    result_json = get_service_context().portal_forms.find_result(request.session, submission_id)
    return FormResult.model_validate_json(result_json) if result_json else None


def _redirect_to_result(request: PortalRequest, submission_id: str) -> Response[str]:
    # A navigation gets the id in a cookie that the page deletes, so that a reload does not display the result again.
    # The script gets it in the URL, because its concurrent requests would share a cookie.
    if request.is_from_script:
        return build_redirect(build_view_url(request.query, result=submission_id))
    return build_redirect(build_view_url(request.query), build_cookie(CookieName.RESULT, submission_id))


def _store_result_once(
    request: PortalRequest, submission_id: str, build_result: Callable[[], FormResult], reuse_condition: ReuseCondition
) -> FormResult:
    result_json = get_service_context().portal_forms.run_action_once(
        request.session, submission_id, lambda: build_result().model_dump_json(), reuse_condition
    )
    return FormResult.model_validate_json(result_json)


def _call_action(action: Callable[[], FormResult], section: Section, failure_title: str) -> FormResult:
    try:
        result = action()
    except Exception as exception:
        return _translate_failure(exception, section, failure_title)
    return result.copy_with_changes(section=result.section or section)


def _translate_failure(exception: Exception, section: Section, title: str) -> FormResult:
    """Raises FORBIDDEN again, because the page has no section for an action that the user may not take."""
    if isinstance(exception, ValidationError):
        return FormResult.from_validation_error(title, exception).copy_with_changes(section=section)
    error = translate_exception(exception)
    if error.code is Code.FORBIDDEN:
        raise error
    log_failed_request(error)
    product_name = get_service_context().catalog.product.display_name
    return FormResult.from_error(title, error, product_name).copy_with_changes(section=section)


def _hash_values(*values: object) -> str:
    """A form includes the session's CSRF token, which is not stored, so the hash reveals nothing about a secret."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
