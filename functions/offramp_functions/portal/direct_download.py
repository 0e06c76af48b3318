"""The portal's route for the direct download. It runs in the `direct_download` function, which has pyarrow."""

from datetime import timedelta

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter

from offramp.accounts.actors import Capability
from offramp.accounts.portal_forms import ReuseCondition
from offramp.accounts.state import get_account_state
from offramp.errors import Code, OfframpError
from offramp.full_export.direct_download import create_direct_download
from offramp_functions.api.direct_routes import RESPONSE_TIMEOUT_SECONDS, get_elapsed_seconds
from offramp_functions.bootstrap import get_service_context
from offramp_functions.portal.requests import authenticate_request
from offramp_functions.portal.submissions import submit_joined_download

# The second click of a double click can arrive after the file is built, but before the first response is received.
_JOIN_GRACE_SECONDS = 2
_CUSTOMER_MESSAGES = {
    Code.FULL_EXPORT_TOO_LARGE: "There is too much data for one ZIP. Start a full export instead; it comes in parts.",
    Code.RATE_LIMITED: "Someone else is building a ZIP of this account. Try again in half a minute.",
}

router = APIGatewayHttpRouter()


@router.post("/portal/full.zip")
def download_zip() -> Response[str]:
    context, raw_event = get_service_context(), router.current_event.raw_event
    request = authenticate_request(router.current_event)
    # A request that joins another does not reach the check in `create_direct_download`.
    request.caller.require_data_access(Capability.EXPORT_ALL_DATA)

    def build_archive() -> str:
        timeout_seconds = RESPONSE_TIMEOUT_SECONDS - get_elapsed_seconds(raw_event)
        try:
            return create_direct_download(context, request.caller, timeout_seconds)
        except OfframpError as error:
            error.message = _CUSTOMER_MESSAGES.get(error.code, error.message)
            raise

    not_before = context.clock() - timedelta(seconds=get_elapsed_seconds(raw_event) + _JOIN_GRACE_SECONDS)
    # A file whose build began before the last erasure can contain the erased events.
    last_erasure_at = get_account_state(context.records, request.caller.account).last_erasure_at
    reuse_condition = ReuseCondition(not_before, data_version=last_erasure_at.isoformat() if last_erasure_at else None)
    return submit_joined_download(request, "/full.zip", "full", reuse_condition, build_archive)
