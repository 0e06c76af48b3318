"""The portal's cookies."""

from enum import StrEnum
from urllib.parse import quote, unquote

from aws_lambda_powertools.shared.cookies import Cookie, SameSite
from aws_lambda_powertools.utilities.data_classes.common import BaseProxyEvent

from offramp_functions.bootstrap import get_service_context


class CookieName(StrEnum):
    SESSION = "offramp"
    RESULT = "offramp-result"  # the id of the form result that the next page displays
    RETURN_URL = "offramp-return"  # outlives the session, for the page that reports its end


def build_cookie(name: CookieName, value: str | None) -> Cookie:
    """Return a cookie that lasts until the browser closes, or one that deletes it if `value` is None."""
    return Cookie(
        _add_prefix(name),
        quote(value or "", safe=""),
        path="/",
        secure=_is_https(),
        http_only=True,
        max_age=-1 if value is None else None,
        # With SameSite=Strict, the browser would omit the cookie after the redirect that began on the host's site.
        same_site=SameSite.LAX_MODE,
    )


def read_cookie(event: BaseProxyEvent, name: CookieName) -> str:
    """Return the value of the cookie, or an empty string if `event` has none."""
    # API Gateway passes the cookies as a list; its emulator leaves them in the header.
    pairs = event.get("cookies") or event.headers.get("cookie", "").split(";")
    values = {cookie_name: value for cookie_name, _, value in (pair.strip().partition("=") for pair in pairs)}
    return unquote(values.get(_add_prefix(name), ""))


def _is_https() -> bool:
    """Return False only on the local stack, where Safari would discard a secure cookie."""
    return not get_service_context().settings.public_url.startswith("http://")


def _add_prefix(name: CookieName) -> str:
    # The __Host- prefix prevents a sibling subdomain from setting the cookie.
    return f"__Host-{name}" if _is_https() else name.value
