"""The direct download's routes, for an export key and for the host."""

import time

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter

from offramp.accounts.callers import Caller
from offramp.aws.object_store import Link
from offramp.full_export.direct_download import create_direct_download
from offramp_functions.api.authentication import authenticate_host, authenticate_key
from offramp_functions.api.parameters import ACCOUNT_PATH, Redirect
from offramp_functions.api.responses import LINK_RESPONSES, build_link_response
from offramp_functions.bootstrap import Event, get_service_context

# API Gateway times out after 29 seconds, including any cold start.
RESPONSE_TIMEOUT_SECONDS = 25

router = APIGatewayHttpRouter()


@router.get(
    "/v1/exports/full.zip",
    operation_id="download_directly_with_key",
    summary="Download a small account as one ZIP",
    responses=LINK_RESPONSES,
)
def download_zip_with_key(redirect: Redirect = True) -> Response[Link]:
    caller = authenticate_key(router.current_event)
    return build_link_response(create_download_link(caller, router.current_event.raw_event), redirect)


@router.get(
    f"{ACCOUNT_PATH}/full.zip",
    operation_id="download_directly",
    summary="Download a small account as one ZIP",
    responses=LINK_RESPONSES,
)
def download_zip(account: str, redirect: Redirect = True) -> Response[Link]:
    caller = authenticate_host(router.current_event, account)
    return build_link_response(create_download_link(caller, router.current_event.raw_event), redirect)


def create_download_link(caller: Caller, event: Event) -> Link:
    """Build the direct download within RESPONSE_TIMEOUT_SECONDS of when API Gateway received `event`."""
    context = get_service_context()
    object_key = create_direct_download(context, caller, RESPONSE_TIMEOUT_SECONDS - get_elapsed_seconds(event))
    return context.objects.create_link(object_key, context.clock())


def get_elapsed_seconds(event: Event) -> float:
    """Return the time since API Gateway received `event`."""
    return max(0.0, time.time() - float(event["requestContext"]["timeEpoch"]) / 1000)
