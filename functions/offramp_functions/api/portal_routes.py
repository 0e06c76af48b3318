"""The host's routes for creating portal links and ending portal sessions."""

from typing import Any

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter

from offramp.accounts.portal_sessions import LinkRequest, PortalLink
from offramp_functions.api.authentication import authenticate_host
from offramp_functions.api.parameters import ACCOUNT_PATH
from offramp_functions.api.responses import EMPTY_RESPONSES, build_empty_response, build_json_response
from offramp_functions.bootstrap import get_service_context

router = APIGatewayHttpRouter()
LINKS_PATH = f"{ACCOUNT_PATH}/portal-links"


@router.post(
    LINKS_PATH,
    operation_id="create_portal_link",
    summary="Create a link that opens the portal for the acting user",
    status_code=201,
)
def create_portal_link(account: str, request: LinkRequest) -> Response[PortalLink]:
    caller = authenticate_host(router.current_event, account)
    return build_json_response(201, get_service_context().portal_sessions.create_link(caller, request.return_url))


@router.delete(
    LINKS_PATH,
    operation_id="end_portal_sessions",
    summary="End all of the account's portal links and sessions",
    responses=EMPTY_RESPONSES,
)
def end_portal_sessions(account: str) -> Response[Any]:
    caller = authenticate_host(router.current_event, account)
    get_service_context().portal_sessions.end_sessions(caller)
    return build_empty_response()
