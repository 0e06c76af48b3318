"""The routes with which a read key fetches the hosted copy of the warehouse export."""

from typing import Annotated, Any

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.openapi.params import Query
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter

from offramp.common.deployment import HOSTED_COPY_PATH_PREFIX
from offramp.common.ids import ID_PATTERN
from offramp.warehouse_export import bulk_links, hosted_files, hosted_runs
from offramp.warehouse_export.bulk_links import MAX_LINKS_PER_REQUEST, FileLinkRequest, LinkedFilePage, LinkResults
from offramp.warehouse_export.hosted_runs import MAX_RUNS_PER_PAGE, HostedCopy
from offramp_functions.api.authentication import authenticate_read_key
from offramp_functions.api.parameters import FileCursor, PageCursor, Redirect, parse_record_id
from offramp_functions.api.responses import MANIFEST_RESPONSES, build_manifest_response
from offramp_functions.bootstrap import get_service_context

router = APIGatewayHttpRouter()
RUNS_PATH = f"{HOSTED_COPY_PATH_PREFIX}/runs"


@router.get(RUNS_PATH, operation_id="list_runs_with_key", summary="List the hosted runs and the current tables")
def list_runs_with_key(
    since: Annotated[str | None, Query(pattern=ID_PATTERN, description="The newest run that the client has.")] = None,
    after: PageCursor = None,
    limit: Annotated[int, Query(ge=1, le=MAX_RUNS_PER_PAGE)] = MAX_RUNS_PER_PAGE,
) -> HostedCopy:
    caller = authenticate_read_key(router.current_event)
    return hosted_runs.describe_hosted_copy(get_service_context(), caller, since=since, after=after, limit=limit)


@router.get(
    f"{RUNS_PATH}/<run>/manifest.json",
    operation_id="get_run_manifest_with_key",
    summary="Get a run's manifest",
    responses=MANIFEST_RESPONSES,
)
def get_run_manifest_with_key(run: str, redirect: Redirect = True) -> Response[Any]:
    caller = authenticate_read_key(router.current_event)
    manifest_key = hosted_files.get_manifest_key(get_service_context(), caller, parse_record_id(run))
    return build_manifest_response(manifest_key, redirect)


@router.get(f"{RUNS_PATH}/<run>/files", operation_id="list_files_with_key", summary="List a run's files with links")
def list_files_with_key(
    run: str,
    after: FileCursor = 0,
    limit: Annotated[int, Query(ge=1, le=1000, description="A page can be shorter.")] = MAX_LINKS_PER_REQUEST,
) -> LinkedFilePage:
    caller = authenticate_read_key(router.current_event)
    return bulk_links.list_linked_files(get_service_context(), caller, parse_record_id(run), after=after, limit=limit)


@router.post(f"{HOSTED_COPY_PATH_PREFIX}/links", operation_id="create_links", summary="Get links to files of any runs")
def create_links(request: FileLinkRequest) -> LinkResults:
    caller = authenticate_read_key(router.current_event)
    return bulk_links.create_requested_links(get_service_context(), caller, request)
