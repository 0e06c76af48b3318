"""The host's routes for the warehouse export."""

from typing import Annotated, Any

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.openapi.params import Query
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter

from offramp.aws.object_store import Link
from offramp.common.models import JsonModel
from offramp.delivery.bucket import ConnectionCheck
from offramp.warehouse_export import configuration, erasures, hosted_files, overview, removal, runs
from offramp.warehouse_export.configuration_requests import ConnectionRequest, SetupRequest
from offramp.warehouse_export.erasures import ErasureReceipt, ErasureRequest
from offramp.warehouse_export.hosted_files import FileView
from offramp.warehouse_export.overview import WarehouseView
from offramp.warehouse_export.recipes import Recipe
from offramp.warehouse_export.runs import RunRequest, RunView
from offramp_functions.api.authentication import authenticate_host
from offramp_functions.api.parameters import (
    ACCOUNT_PATH,
    FileCursor,
    PageCursor,
    PageSize,
    Redirect,
    parse_file_number,
    parse_record_id,
)
from offramp_functions.api.responses import (
    EMPTY_RESPONSES,
    LINK_RESPONSES,
    MANIFEST_RESPONSES,
    build_empty_response,
    build_json_response,
    build_link_response,
    build_manifest_response,
    describe_start_responses,
)
from offramp_functions.bootstrap import get_service_context

router = APIGatewayHttpRouter()
WAREHOUSE_PATH = f"{ACCOUNT_PATH}/warehouse"
RUNS_PATH = f"{WAREHOUSE_PATH}/runs"


class RunList(JsonModel):
    runs: list[RunView]


class FileList(JsonModel):
    files: list[FileView]


class RecipeList(JsonModel):
    recipes: list[Recipe]


@router.get(WAREHOUSE_PATH, operation_id="get_warehouse", summary="Get the export's settings and state")
def get_warehouse(account: str) -> WarehouseView:
    caller = authenticate_host(router.current_event, account)
    return overview.get_warehouse(get_service_context(), caller)


@router.put(WAREHOUSE_PATH, operation_id="save_warehouse", summary="Create or update the export's settings")
def save_warehouse(account: str, request: SetupRequest) -> WarehouseView:
    caller = authenticate_host(router.current_event, account)
    return configuration.save_warehouse(get_service_context(), caller, request)


@router.delete(WAREHOUSE_PATH, operation_id="remove_warehouse", summary="Remove the export", responses=EMPTY_RESPONSES)
def remove_warehouse(account: str) -> Response[Any]:
    caller = authenticate_host(router.current_event, account)
    removal.remove_warehouse(get_service_context(), caller)
    return build_empty_response()


@router.post(
    f"{WAREHOUSE_PATH}/connection-test",
    operation_id="check_connection",
    summary="Test a destination, or the saved one if the body is empty",
)
def check_connection(account: str, request: ConnectionRequest) -> ConnectionCheck:
    caller = authenticate_host(router.current_event, account)
    return configuration.check_connection(get_service_context(), caller, request)


@router.get(f"{WAREHOUSE_PATH}/recipes", operation_id="get_recipes", summary="Get the account's load recipes")
def get_recipes(account: str) -> RecipeList:
    caller = authenticate_host(router.current_event, account)
    return RecipeList(recipes=overview.get_recipes(get_service_context(), caller))


@router.post(RUNS_PATH, operation_id="request_run", summary="Start a run", responses=describe_start_responses(RunView))
def request_run(account: str, request: RunRequest) -> Response[RunView]:
    caller = authenticate_host(router.current_event, account)
    run, is_new = runs.request_run(get_service_context(), caller, recheck=request.recheck)
    return build_json_response(202 if is_new else 200, run)


@router.get(RUNS_PATH, operation_id="list_runs", summary="List runs, newest first")
def list_runs(account: str, after: PageCursor = None, limit: PageSize = 20) -> RunList:
    caller = authenticate_host(router.current_event, account)
    return RunList(runs=runs.list_runs(get_service_context(), caller, after=after, limit=limit))


@router.get(f"{RUNS_PATH}/<run>", operation_id="get_run", summary="Get a run's status")
def get_run(account: str, run: str) -> RunView:
    caller = authenticate_host(router.current_event, account)
    return runs.get_run(get_service_context(), caller, parse_record_id(run))


@router.get(f"{RUNS_PATH}/<run>/files", operation_id="list_files", summary="List a run's hosted files")
def list_files(
    account: str,
    run: str,
    after: FileCursor = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
) -> FileList:
    caller = authenticate_host(router.current_event, account)
    files = hosted_files.list_files(get_service_context(), caller, parse_record_id(run), after=after, limit=limit)
    return FileList(files=files)


@router.get(
    f"{RUNS_PATH}/<run>/files/<number>",
    operation_id="get_file",
    summary="Download a hosted file",
    responses=LINK_RESPONSES,
)
def get_file(account: str, run: str, number: str, redirect: Redirect = True) -> Response[Link]:
    caller = authenticate_host(router.current_event, account)
    link = hosted_files.create_file_link(get_service_context(), caller, parse_record_id(run), parse_file_number(number))
    return build_link_response(link, redirect)


@router.get(
    f"{RUNS_PATH}/<run>/manifest.json",
    operation_id="get_run_manifest",
    summary="Get a run's manifest",
    responses=MANIFEST_RESPONSES,
)
def get_run_manifest(account: str, run: str, redirect: Redirect = True) -> Response[Any]:
    caller = authenticate_host(router.current_event, account)
    manifest_key = hosted_files.get_manifest_key(get_service_context(), caller, parse_record_id(run))
    return build_manifest_response(manifest_key, redirect)


@router.post(
    f"{ACCOUNT_PATH}/erasures",
    operation_id="report_erasure",
    summary="Report that a person's events were erased",
    status_code=202,
)
def report_erasure(account: str, request: ErasureRequest) -> Response[ErasureReceipt]:
    caller = authenticate_host(router.current_event, account)
    return build_json_response(202, erasures.report_erasure(get_service_context(), caller, request))
