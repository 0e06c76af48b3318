"""Loads the data that the caller has access to, and renders the portal page."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import cache, partial
from itertools import groupby
from typing import Any

from aws_lambda_powertools.event_handler import Response

from offramp.accounts.actors import Capability
from offramp.common.models import Failure
from offramp.context import ServiceContext
from offramp.delivery.destination import ENDPOINT_EXAMPLES, Store
from offramp.executions.models import Status
from offramp.full_export.jobs import build_job_view, list_current_jobs
from offramp.warehouse_export.hosted_files import list_files
from offramp.warehouse_export.overview import get_recipes, get_warehouse, prefetch_warehouse
from offramp.warehouse_export.runs import RunView, list_runs
from offramp_functions.api.parameters import parse_file_number, parse_record_id
from offramp_functions.bootstrap import get_service_context
from offramp_functions.portal.chart import build_bars
from offramp_functions.portal.form_results import FormResult
from offramp_functions.portal.forms import build_settings_values, is_settings_form
from offramp_functions.portal.key_sections import load_keys_section, load_read_keys_section
from offramp_functions.portal.pagination import Page, build_offset_page, build_page, query_page
from offramp_functions.portal.requests import PortalRequest
from offramp_functions.portal.responses import build_view_query, build_view_url, render_template
from offramp_functions.portal.run_summary import MAX_SUMMARIZED_RUNS, build_previous_day_cursor, summarize_last_day

RUN_PAGE_SIZE = 5
FILE_PAGE_SIZE = 50
JOB_PAGE_SIZE = 10
AUDIT_PAGE_SIZE = 25


def render_page(request: PortalRequest, form_result: FormResult) -> Response[str]:
    context, caller = get_service_context(), request.caller
    is_admin = caller.actor.has_capability(Capability.EXPORT_ALL_DATA)
    has_warehouse_card = context.catalog.has_warehouse_export or not is_admin
    sections = dict.fromkeys(["warehouse", "read_keys", "full", "export_keys", "audit_log"])
    load_secrets = cache(partial(context.portal_forms.load_secrets, request.session))
    with ThreadPoolExecutor() as pool:
        admin_sections = {"full": _load_full_card, "audit_log": _load_audit_log} if is_admin else {}
        futures = {name: pool.submit(load_section, context, request) for name, load_section in admin_sections.items()}
        if has_warehouse_card:
            with prefetch_warehouse(context.records, caller.account):
                sections["warehouse"] = warehouse = _load_warehouse_card(context, request, form_result)
            if caller.actor.has_capability(Capability.MANAGE_WAREHOUSE):
                sections["read_keys"] = load_read_keys_section(context, request, warehouse["view"], load_secrets)
        if is_admin:
            sections["export_keys"] = load_keys_section(context, request, context.export_keys, load_secrets)
        sections |= {name: future.result() for name, future in futures.items()}
    return render_template(
        "portal.html",
        form_result.status,
        request.session.return_url,
        form_token=request.form_token,
        idempotency_token=secrets.token_hex(16),
        view_query=build_view_query(request.query),
        build_view_url=partial(build_view_url, request.query),
        actor=caller.actor,
        account_status=caller.account_status,
        form_result=form_result,
        **sections,
    )


def _load_warehouse_card(context: ServiceContext, request: PortalRequest, form_result: FormResult) -> dict[str, Any]:
    caller = request.caller
    # Read the runs last: the page stops polling once `view` has no active run, so they must not be older than it.
    view = get_warehouse(context, caller)
    newest_runs = list_runs(context, caller, limit=MAX_SUMMARIZED_RUNS)
    if cursor := _parse_cursor(request, "runsAfter"):
        runs = query_page(partial(list_runs, context, caller), cursor, RUN_PAGE_SIZE)
    else:
        runs = build_page(newest_runs, RUN_PAGE_SIZE)
    is_configured = view.state != "not_set_up"
    now, submitted_values = caller.account_status.now, form_result.submitted_values
    settings = saved_settings = build_settings_values(view, now.date(), None)
    if keeps_input := form_result.keeps_input and is_settings_form(submitted_values):
        settings = build_settings_values(view, now.date(), submitted_values)
    is_hourly = view.frequency == "hourly" and view.is_hourly_allowed
    selected_names = set(view.table_names)
    has_capability = caller.actor.has_capability(Capability.MANAGE_WAREHOUSE)
    return {
        "view": view,
        "is_configured": is_configured,
        "is_busy": view.active_run_id is not None,
        "retry_error": _find_retry_error(context, request, view.active_run_id),
        "can_manage": has_capability and (is_configured or not view.unavailable),
        "settings": settings,
        "has_unsaved_settings": keeps_input and (form_result.section == "settings" or settings != saved_settings),
        "is_hourly": is_hourly,
        "hourly_plans": context.catalog.warehouse.hourly_plans,
        "tables": [table for table in view.offered_tables if table.name in selected_names],
        "stores": [(store, store.label) for store in Store],
        "endpoint_examples": ENDPOINT_EXAMPLES,
        "bars": build_bars(view),
        "run_summary": summarize_last_day(newest_runs, now) if is_hourly else None,
        "previous_day_cursor": build_previous_day_cursor(runs.items[0]) if is_hourly and runs.older_cursor else None,
        "unexportable_count": next((run.unexportable_count for run in newest_runs if run.row_count is not None), 0),
        "runs": runs,
        "expanded_run": _load_expanded_run(context, request, runs),
        "recipes": get_recipes(context, caller) if is_configured else [],
    }


def _load_expanded_run(context: ServiceContext, request: PortalRequest, runs: Page[RunView]) -> dict[str, Any] | None:
    """Return one page of files of the run in the query parameter `run`, if it is among `runs` and can be downloaded.

    A run can have thousands of files, so those of the other runs are not read.
    """
    run_id = request.query.get("run", "")
    has_succeeded = any(run.id == run_id and run.status is Status.SUCCEEDED for run in runs.items)
    if request.caller.account_status.data_access_error or not has_succeeded:
        return None
    files = list_files(context, request.caller, run_id, limit=None)
    # Events and erasures by day, the newest first, and then the tables, whose files have no day.
    files.sort(
        key=lambda file: (-(file.day or date.min).toordinal(), file.app_id or file.table_name or "", -file.number)
    )
    file_page = build_offset_page(files, _parse_offset(request, "filesFrom"), FILE_PAGE_SIZE)
    files_by_day = [(day, list(day_files)) for day, day_files in groupby(file_page.items, lambda file: file.day)]
    return {"id": run_id, "files": file_page, "files_by_day": files_by_day}


def _load_full_card(context: ServiceContext, request: PortalRequest) -> dict[str, Any]:
    jobs = list_current_jobs(context, request.caller)
    job_page = build_offset_page(jobs, _parse_offset(request, "jobsFrom"), JOB_PAGE_SIZE)
    views = [build_job_view(context.executions, job, request.caller.account_status.now) for job in job_page.items]
    # Only the newest job can be active, and it decides whether another can be started.
    active_job_id = next((job.id for job in jobs[:1] if job.status in (Status.QUEUED, Status.RUNNING)), None)
    return {
        "jobs": Page(views, job_page.newer_cursor, job_page.older_cursor),
        "job_count": len(jobs),
        "has_attachments": bool(context.catalog.used_stores),
        "is_busy": active_job_id is not None,
        "retry_error": _find_retry_error(context, request, active_job_id),
    }


def _load_audit_log(context: ServiceContext, request: PortalRequest) -> dict[str, Any]:
    includes_routine = request.query.get("logRoutine") != "hidden"
    list_events = partial(context.audit_trail.list_events, request.caller, includes_routine=includes_routine)
    page = query_page(list_events, _parse_cursor(request, "logAfter"), AUDIT_PAGE_SIZE)
    return {"page": page, "includes_routine": includes_routine}


def _find_retry_error(context: ServiceContext, request: PortalRequest, execution_id: str | None) -> Failure | None:
    retry_status = context.executions.find_retry_status(request.caller.account, execution_id) if execution_id else None
    return retry_status.error if retry_status else None


def _parse_cursor(request: PortalRequest, parameter_name: str) -> str | None:
    return parse_record_id(request.query[parameter_name]) if parameter_name in request.query else None


def _parse_offset(request: PortalRequest, parameter_name: str) -> int:
    return parse_file_number(request.query.get(parameter_name, "0"))
