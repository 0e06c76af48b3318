"""HTML and redirect responses, with security headers."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.shared.cookies import Cookie
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from offramp.aws.object_store import Link
from offramp.common import deployment
from offramp.engine.full.plan import DIRECT_LIMIT
from offramp_functions.bootstrap import get_service_context
from offramp_functions.portal.filters import FILTERS, FORMAT_LABELS
from offramp_functions.portal.requests import PortalRequest

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
# The query parameters that select what the page displays. Links and forms preserve them.
_VIEW_PARAMETERS = ("runsAfter", "run", "filesFrom", "jobsFrom", "logAfter", "logRoutine")
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Strict-Transport-Security": "max-age=31536000",
    "X-Content-Type-Options": "nosniff",
}


def render_template(
    template_name: str, status: int, return_url: str | None = None, **variables: object
) -> Response[str]:
    base_variables = {
        "product": get_service_context().catalog.product,
        "portal_path": get_portal_path(),
        "return_url": return_url,
    }
    body = _get_template_environment().get_template(template_name).render(base_variables | variables)
    headers = {**_SECURITY_HEADERS, "Content-Security-Policy": _build_content_security_policy()}
    return Response(status, "text/html; charset=utf-8", body, headers)


def build_redirect(url: str, *cookies: Cookie) -> Response[str]:
    return Response(303, None, "", {**_SECURITY_HEADERS, "Location": url}, list(cookies))


def build_download_response(request: PortalRequest, link: Link) -> Response[str]:
    """The script gets `link` as JSON, because it cannot read a redirect to another origin."""
    if request.is_from_script:
        return Response(200, "application/json", link.model_dump_json(), dict(_SECURITY_HEADERS))
    return build_redirect(link.url)


def build_view_query(query: Mapping[str, str], **changes: str | None) -> str:
    """Return the query string for the view parameters in `query` with `changes`. An empty change removes its key."""
    parameters = {name: query.get(name) for name in _VIEW_PARAMETERS} | changes
    query_string = urlencode({name: value for name, value in parameters.items() if value})
    return f"?{query_string}" if query_string else ""


def build_view_url(query: Mapping[str, str], **changes: str | None) -> str:
    return get_portal_path() + build_view_query(query, **changes)


def get_portal_path() -> str:
    return urlsplit(get_service_context().portal_sessions.portal_url).path


@cache
def _get_template_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORY),
        auto_reload=False,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(FILTERS)
    environment.globals.update(
        style=Markup(_read_asset("portal.css")),
        script=Markup(_read_asset("portal.js")),
        daily_run_time=f"{deployment.DAILY_RUN_HOUR_UTC:02}:00 UTC",
        full_retention_days=deployment.FULL_RETENTION_DAYS,
        warehouse_retention_days=deployment.WAREHOUSE_RETENTION_DAYS,
        format_labels=FORMAT_LABELS,
        direct_row_limit=DIRECT_LIMIT.row_count,
        direct_byte_limit=DIRECT_LIMIT.byte_count,
    )
    return environment


@cache
def _build_content_security_policy() -> str:
    # A download comes from the service's bucket: in a frame, or after a redirect to which form-action also applies.
    context = get_service_context()
    bucket_url = urlsplit(context.objects.create_link("any", context.clock()).url)
    bucket_origin = f"{bucket_url.scheme}://{bucket_url.netloc}"
    return (
        f"default-src 'none'; style-src {_hash_asset('portal.css')}; script-src {_hash_asset('portal.js')}; "
        f"img-src data:; connect-src 'self'; form-action 'self' {bucket_origin}; frame-src {bucket_origin}; "
        "base-uri 'none'; frame-ancestors 'none'"
    )


def _read_asset(file_name: str) -> str:
    return (_TEMPLATE_DIRECTORY / file_name).read_text(encoding="utf-8")


def _hash_asset(file_name: str) -> str:
    """Return the hash source that allows the inline asset `file_name` in a content security policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(_read_asset(file_name).encode()).digest()).decode()}'"
