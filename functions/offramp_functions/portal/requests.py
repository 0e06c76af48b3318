"""Authenticates a portal request by its session cookie and CSRF token, and parses its form."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from aws_lambda_powertools.utilities.data_classes.common import BaseProxyEvent

from offramp.accounts.callers import Caller
from offramp.accounts.portal_sessions import PortalSession
from offramp.accounts.status import raise_if_error
from offramp.aws.telemetry import logger
from offramp.errors import Code, OfframpError
from offramp_functions.bootstrap import get_service_context
from offramp_functions.portal.cookies import CookieName, read_cookie

# The settings form has a field for each selected table.
MAX_FORM_BYTES = 98_304


@dataclass(frozen=True)
class PortalRequest:
    caller: Caller
    session: PortalSession
    query: Mapping[str, str]
    form: Mapping[str, str] = field(repr=False)
    form_token: str = field(repr=False)
    is_from_script: bool = False  # sent by portal.js, and not by a navigation

    @property
    def is_confirmed(self) -> bool:
        """Whether the form is the one in a confirmation dialog."""
        return "confirmed" in self.form


def authenticate_request(event: BaseProxyEvent) -> PortalRequest:
    """Return the parsed request. Raises if `event` has no valid session, or is a POST without the session's token."""
    context = get_service_context()
    session_token = read_cookie(event, CookieName.SESSION)
    session = context.portal_sessions.get_session(session_token)
    logger.append_keys(account=session.account)
    form_token = hmac.new(session_token.encode(), b"form", hashlib.sha256).hexdigest()
    form = _parse_form(event) if event.http_method == "POST" else None
    if form is not None and not hmac.compare_digest(form.get("token", "").encode(), form_token.encode()):
        raise OfframpError(Code.FORBIDDEN, "This form is out of date, so nothing was changed. Load the page again.")
    caller = context.accounts.create_caller(session.account, session.actor)
    raise_if_error(caller.account_status.service_access_error)
    is_from_script = event.headers.get("x-requested-with") == "fetch"
    return PortalRequest(caller, session, event.query_string_parameters, form or {}, form_token, is_from_script)


def _parse_form(event: BaseProxyEvent) -> dict[str, str]:
    if len(event.body or "") > MAX_FORM_BYTES:
        raise OfframpError(Code.REQUEST_TOO_LARGE, "Something in the form is far too long. Check what you pasted.")
    try:
        return dict(parse_qsl(event.decoded_body or "", errors="strict"))
    except ValueError:
        raise OfframpError(Code.INVALID_REQUEST, "The form is not in UTF-8. Reload the page.") from None
