"""The host's routes for the audit log, and for closing and deleting an account."""

from typing import Annotated, Any

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.openapi.params import Header, Query
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter

from offramp.accounts.audit import AuditEvent
from offramp.aws.telemetry import logger
from offramp.common.models import JsonModel
from offramp.maintenance import account_lifecycle
from offramp_functions.api.account_paths import parse_account_segment, validate_account_headers
from offramp_functions.api.authentication import authenticate_host, parse_actor
from offramp_functions.api.parameters import ACCOUNT_PATH, PageCursor, PageSize
from offramp_functions.api.responses import EMPTY_RESPONSES, build_empty_response
from offramp_functions.bootstrap import get_service_context

router = APIGatewayHttpRouter()


class AuditLog(JsonModel):
    entries: list[AuditEvent]


@router.get(f"{ACCOUNT_PATH}/audit-log", operation_id="read_audit_log", summary="Read the audit log, newest first")
def read_audit_log(
    account: str,
    after: PageCursor = None,
    limit: PageSize = 50,
    routine: Annotated[
        bool, Query(description="false omits the scheduled runs that succeeded, and downloads with a read key.")
    ] = True,
) -> AuditLog:
    caller = authenticate_host(router.current_event, account)
    audit_trail = get_service_context().audit_trail
    return AuditLog(entries=audit_trail.list_events(caller, after=after, limit=limit, includes_routine=routine))


@router.put(
    f"{ACCOUNT_PATH}/closure",
    operation_id="close_account",
    summary="Close the account; its keys stay valid for 30 more days, or until accessUntil",
    responses=EMPTY_RESPONSES,
)
def close_account(account: str, request: account_lifecycle.Closure) -> Response[Any]:
    caller = authenticate_host(router.current_event, account)
    account_lifecycle.close_account(get_service_context(), caller, request)
    return build_empty_response()


@router.delete(
    f"{ACCOUNT_PATH}/closure", operation_id="reopen_account", summary="Reopen the account", responses=EMPTY_RESPONSES
)
def reopen_account(account: str) -> Response[Any]:
    caller = authenticate_host(router.current_event, account)
    account_lifecycle.reopen_account(get_service_context(), caller)
    return build_empty_response()


@router.delete(
    ACCOUNT_PATH,
    operation_id="delete_account",
    summary="Delete all data that the service stores for the account",
    responses=EMPTY_RESPONSES,
)
def delete_account(
    account: str,
    offramp_delete_account: Annotated[str, Header(description="The account's id again, percent-encoded.")],
) -> Response[Any]:
    # The header is required because a DELETE for another route arrives here if its path was truncated.
    account_id, headers = parse_account_segment(account), router.current_event.headers
    validate_account_headers(headers, account_id)
    logger.append_keys(account=account_id)
    account_lifecycle.delete_account(get_service_context(), parse_actor(headers), account_id)
    return build_empty_response()
