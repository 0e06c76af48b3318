"""The routes that accept an export key, except the direct download."""

from typing import Any

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter

from offramp.aws.object_store import Link
from offramp.full_export import jobs
from offramp.full_export.jobs import JobView
from offramp_functions.api.authentication import authenticate_key
from offramp_functions.api.parameters import Redirect, parse_file_number, parse_record_id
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
JOBS_PATH = "/v1/exports/full-jobs"


@router.post(
    JOBS_PATH,
    operation_id="start_job_with_key",
    summary="Start a full export",
    responses=describe_start_responses(JobView),
)
def start_job_with_key() -> Response[JobView]:
    caller = authenticate_key(router.current_event)
    job, is_new = jobs.start_job(get_service_context(), caller)
    return build_json_response(202 if is_new else 200, job)


@router.get(f"{JOBS_PATH}/<job>", operation_id="get_job_with_key", summary="Get a job's status")
def get_job_with_key(job: str) -> JobView:
    caller = authenticate_key(router.current_event)
    return jobs.get_job(get_service_context(), caller, parse_record_id(job))


@router.get(
    f"{JOBS_PATH}/<job>/parts/<number>",
    operation_id="get_part_with_key",
    summary="Download a part",
    responses=LINK_RESPONSES,
)
def get_part_with_key(job: str, number: str, redirect: Redirect = True) -> Response[Link]:
    caller = authenticate_key(router.current_event)
    link = jobs.create_part_link(get_service_context(), caller, parse_record_id(job), parse_file_number(number))
    return build_link_response(link, redirect)


@router.get(
    f"{JOBS_PATH}/<job>/manifest.json",
    operation_id="get_manifest_with_key",
    summary="Get a job's manifest",
    responses=MANIFEST_RESPONSES,
)
def get_manifest_with_key(job: str, redirect: Redirect = True) -> Response[Any]:
    caller = authenticate_key(router.current_event)
    return build_manifest_response(jobs.get_manifest_key(get_service_context(), caller, parse_record_id(job)), redirect)
