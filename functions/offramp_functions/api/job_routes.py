"""The host's routes for full exports."""

from typing import Any

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter

from offramp.aws.object_store import Link
from offramp.common.models import JsonModel
from offramp.full_export import jobs
from offramp.full_export.jobs import JobView
from offramp_functions.api.authentication import authenticate_host
from offramp_functions.api.parameters import (
    ACCOUNT_PATH,
    PageCursor,
    PageSize,
    Redirect,
    parse_file_number,
    parse_record_id,
)
from offramp_functions.api.responses import (
    LINK_RESPONSES,
    MANIFEST_RESPONSES,
    build_json_response,
    build_link_response,
    build_manifest_response,
    describe_start_responses,
)
from offramp_functions.bootstrap import get_service_context

router = APIGatewayHttpRouter()
JOBS_PATH = f"{ACCOUNT_PATH}/full-jobs"


class JobList(JsonModel):
    jobs: list[JobView]


@router.post(
    JOBS_PATH, operation_id="start_job", summary="Start a full export", responses=describe_start_responses(JobView)
)
def start_job(account: str) -> Response[JobView]:
    caller = authenticate_host(router.current_event, account)
    job, is_new = jobs.start_job(get_service_context(), caller)
    return build_json_response(202 if is_new else 200, job)


@router.get(JOBS_PATH, operation_id="list_jobs", summary="List jobs, newest first")
def list_jobs(account: str, after: PageCursor = None, limit: PageSize = 20) -> JobList:
    caller = authenticate_host(router.current_event, account)
    return JobList(jobs=jobs.list_jobs(get_service_context(), caller, after=after, limit=limit))


@router.get(f"{JOBS_PATH}/<job>", operation_id="get_job", summary="Get a job's status")
def get_job(account: str, job: str) -> JobView:
    caller = authenticate_host(router.current_event, account)
    return jobs.get_job(get_service_context(), caller, parse_record_id(job))


@router.delete(
    f"{JOBS_PATH}/<job>", operation_id="stop_job", summary="Cancel a running job, or withdraw a finished one"
)
def stop_job(account: str, job: str) -> JobView:
    caller = authenticate_host(router.current_event, account)
    return jobs.stop_job(get_service_context(), caller, parse_record_id(job))


@router.get(
    f"{JOBS_PATH}/<job>/parts/<number>", operation_id="get_part", summary="Download a part", responses=LINK_RESPONSES
)
def get_part(account: str, job: str, number: str, redirect: Redirect = True) -> Response[Link]:
    caller = authenticate_host(router.current_event, account)
    link = jobs.create_part_link(get_service_context(), caller, parse_record_id(job), parse_file_number(number))
    return build_link_response(link, redirect)


@router.get(
    f"{JOBS_PATH}/<job>/manifest.json",
    operation_id="get_manifest",
    summary="Get a job's manifest",
    responses=MANIFEST_RESPONSES,
)
def get_manifest(account: str, job: str, redirect: Redirect = True) -> Response[Any]:
    caller = authenticate_host(router.current_event, account)
    return build_manifest_response(jobs.get_manifest_key(get_service_context(), caller, parse_record_id(job)), redirect)
