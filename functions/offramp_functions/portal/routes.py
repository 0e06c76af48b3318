"""The routes of the portal page and its forms. Each form calls use cases, which check the actor's capabilities."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter

from offramp.accounts.actors import Capability
from offramp.accounts.keys import KeyManager, KeyRequest
from offramp.aws.errors import AwsError
from offramp.aws.object_store import Link
from offramp.context import ServiceContext
from offramp.errors import Code, OfframpError
from offramp.executions.models import Status
from offramp.full_export import jobs
from offramp.warehouse_export import configuration, hosted_files, overview, removal, runs
from offramp_functions.api.parameters import parse_file_number, parse_record_id
from offramp_functions.bootstrap import get_service_context
from offramp_functions.portal.cookies import CookieName, build_cookie, read_cookie
from offramp_functions.portal.form_results import FormResult, Section
from offramp_functions.portal.forms import is_settings_form, parse_connection_request, parse_setup_request
from offramp_functions.portal.page import render_page
from offramp_functions.portal.requests import PortalRequest, authenticate_request
from offramp_functions.portal.responses import build_redirect, get_portal_path
from offramp_functions.portal.settings_results import build_saved_result, find_settings_question
from offramp_functions.portal.submissions import find_form_result, submit_download, submit_form

router = APIGatewayHttpRouter()
FormAction = Callable[..., FormResult]
DownloadAction = Callable[..., Link]


def route_form(path: str, section: Section, failure_title: str) -> Callable[[FormAction], FormAction]:
    """Register the decorated action for POST requests to `path` under /portal. See `submit_form`."""

    def register_action(action: FormAction) -> FormAction:
        @router.post(f"/portal{path}")
        def handle_form(**path_parameters: str) -> Response[str]:
            request = authenticate_request(router.current_event)
            request_path = router.current_event.path.removeprefix("/portal")
            bound_action = partial(action, get_service_context(), request, **path_parameters)
            return submit_form(request, request_path, section, failure_title, bound_action)

        return action

    return register_action


def route_download(path: str, section: Section) -> Callable[[DownloadAction], DownloadAction]:
    """Register the decorated action for POST requests to `path` under /portal. See `submit_download`."""

    def register_action(action: DownloadAction) -> DownloadAction:
        @router.post(f"/portal{path}")
        def handle_download(**path_parameters: str) -> Response[str]:
            request = authenticate_request(router.current_event)
            return submit_download(request, section, partial(action, get_service_context(), request, **path_parameters))

        return action

    return register_action


@router.get("/portal/enter")
def open_session() -> Response[str]:
    sessions = get_service_context().portal_sessions
    session_token = sessions.open_session(router.current_event.query_string_parameters.get("link", ""))
    return build_redirect(
        get_portal_path(),
        build_cookie(CookieName.SESSION, session_token),
        build_cookie(CookieName.RETURN_URL, sessions.get_session(session_token).return_url),
    )


@router.get("/portal")
def get_page() -> Response[str]:
    event = router.current_event
    request = authenticate_request(event)
    response = render_page(request, find_form_result(event, request) or FormResult())
    if read_cookie(event, CookieName.RESULT) and not request.is_from_script:
        response.cookies.append(build_cookie(CookieName.RESULT, None))
    return response


@route_form("/warehouse", "settings", "Not saved.")
def save_settings(context: ServiceContext, request: PortalRequest) -> FormResult:
    caller = request.caller
    caller.require_capability(Capability.MANAGE_WAREHOUSE)
    setup_request, old_view = parse_setup_request(request.form), overview.get_warehouse(context, caller)
    is_current = setup_request.revision in (None, old_view.revision)
    if (
        is_current
        and not request.is_confirmed
        and (question := find_settings_question(request, old_view, setup_request))
    ):
        return question
    try:
        view = configuration.save_warehouse(context, caller, setup_request, test_connection=True)
    except OfframpError as error:
        if error.code is not Code.CONFLICT:
            raise
        message = (
            "The settings were changed elsewhere after this page was loaded. "
            "The form now has those changes. Check it, and save yours again."
        )
        return FormResult(title="Not saved.", message=message, status=error.code.status)
    is_restarted = view.restarted_at != old_view.restarted_at
    is_run_started = False
    if (is_restarted and (view.has_events or view.table_names)) or {*view.table_names} - {*old_view.table_names}:
        # The settings are saved either way, and the schedule starts a run that cannot be started now.
        with suppress(OfframpError, AwsError):
            _, is_run_started = runs.request_run(context, caller)
    return build_saved_result(old_view, view, is_run_started=is_run_started)


@route_form("/warehouse/connection-test", "settings", "The connection failed.")
def check_connection(context: ServiceContext, request: PortalRequest) -> FormResult:
    request.caller.require_capability(Capability.MANAGE_WAREHOUSE)
    check = configuration.check_connection(context, request.caller, parse_connection_request(request.form))
    return FormResult(title="The connection works.", message=f"{check.message} Nothing is saved yet.", keeps_input=True)


@route_form("/warehouse/remove", "warehouse", "Not removed.")
def remove_warehouse(context: ServiceContext, request: PortalRequest) -> FormResult:
    request.caller.require_capability(Capability.MANAGE_WAREHOUSE)
    if not request.is_confirmed:
        consequence = "The runs stop, and the settings are deleted."
        if context.catalog.events:
            consequence += " So are undelivered erasure notices, with the files of their apps that are kept here."
        return FormResult.request_confirmation("Remove the warehouse export?", consequence, "Remove it", "Keep it")
    removal.remove_warehouse(context, request.caller)
    return FormResult(title="Removed.", message="Files in your own bucket stay where they are.")


@route_form("/runs", "warehouse", "No run was started.")
def request_run(context: ServiceContext, request: PortalRequest) -> FormResult:
    recheck = "recheck" in request.form
    _, is_new = runs.request_run(context, request.caller, recheck=recheck)
    title = "Run started." if is_new else "A run is already in progress."
    message = "The re-check follows it." if recheck and not is_new else "Its result appears below."
    return FormResult(title=title, message=message, reports_progress=True, keeps_input=is_settings_form(request.form))


@route_download("/runs/<run_id>/files/<number>", "warehouse")
def download_file(context: ServiceContext, request: PortalRequest, run_id: str, number: str) -> Link:
    return hosted_files.create_file_link(context, request.caller, parse_record_id(run_id), parse_file_number(number))


@route_download("/runs/<run_id>/manifest.json", "warehouse")
def download_run_manifest(context: ServiceContext, request: PortalRequest, run_id: str) -> Link:
    manifest_key = hosted_files.get_manifest_key(context, request.caller, parse_record_id(run_id))
    return context.objects.create_link(manifest_key, context.clock())


@route_form("/jobs", "full", "No export was started.")
def start_job(context: ServiceContext, request: PortalRequest) -> FormResult:
    _, is_new = jobs.start_job(context, request.caller)
    title = "Export started." if is_new else "An export is already in progress."
    return FormResult(title=title, message="You can close this page and come back later.", reports_progress=True)


@route_form("/jobs/<job_id>/cancel", "full", "Not cancelled.")
def cancel_job(context: ServiceContext, request: PortalRequest, job_id: str) -> FormResult:
    job = jobs.get_job(context, request.caller, parse_record_id(job_id))
    if job.status in (Status.QUEUED, Status.RUNNING):
        if not request.is_confirmed:
            consequence = "The parts that are already built are deleted."
            return FormResult.request_confirmation("Cancel this export?", consequence, "Cancel export", "Let it finish")
        job = jobs.stop_job(context, request.caller, job.id, withdraw=False)
    if job.status is Status.SUCCEEDED:
        return FormResult(title="That export is ready.", message="It finished before it could be cancelled.")
    if job.error and job.error.code is Code.CANCELLED:
        return FormResult(title="Export cancelled.")
    return FormResult(title="That export had already ended.")


@route_form("/jobs/<job_id>/delete", "full", "Not deleted.")
def delete_job_files(context: ServiceContext, request: PortalRequest, job_id: str) -> FormResult:
    job = jobs.get_job(context, request.caller, parse_record_id(job_id))
    if not request.is_confirmed:
        consequence = "Nobody can download them afterwards, not even with an export key."
        return FormResult.request_confirmation("Delete this export's files?", consequence, "Delete files", "Keep them")
    jobs.stop_job(context, request.caller, job.id)
    return FormResult(title="Deleted.", message="That export can no longer be downloaded.")


@route_download("/jobs/<job_id>/parts/<number>", "full")
def download_part(context: ServiceContext, request: PortalRequest, job_id: str, number: str) -> Link:
    return jobs.create_part_link(context, request.caller, parse_record_id(job_id), parse_file_number(number))


@route_download("/jobs/<job_id>/manifest.json", "full")
def download_job_manifest(context: ServiceContext, request: PortalRequest, job_id: str) -> Link:
    manifest_key = jobs.get_manifest_key(context, request.caller, parse_record_id(job_id))
    return context.objects.create_link(manifest_key, context.clock())


def route_key_forms(
    section: Section, get_manager: Callable[[ServiceContext], KeyManager], revocation_note: str
) -> None:
    """Register the forms of one kind of key under /portal/`section`."""

    @route_form(f"/{section}", section, "No key was created.")
    def create_key(context: ServiceContext, request: PortalRequest) -> FormResult:
        manager = get_manager(context)
        request.caller.require_capability(manager.kind.capability)
        key_request = KeyRequest.model_validate({name: request.form.get(name, "") for name in ("name", "validDays")})
        key, secret = manager.create_key(request.caller, key_request)
        try:
            context.portal_forms.save_secret(request.session, key.id, secret)
        except Exception:
            # Nobody will ever see the secret.
            manager.revoke_key(request.caller, key.id)
            raise
        return FormResult(title=f"Key “{key.name}” created.")

    @route_form(f"/{section}/<key_id>/dismiss", section, "The key is still shown.")
    def delete_displayed_secret(context: ServiceContext, request: PortalRequest, key_id: str) -> FormResult:
        request.caller.require_capability(get_manager(context).kind.capability)
        context.portal_forms.delete_secret(request.session, parse_record_id(key_id))
        return FormResult(title="The key is hidden.", message="It cannot be shown again.")

    @route_form(f"/{section}/<key_id>/revoke", section, "Not revoked.")
    def revoke_key(context: ServiceContext, request: PortalRequest, key_id: str) -> FormResult:
        manager = get_manager(context)
        key = next((key for key in manager.list_keys(request.caller) if key.id == key_id), None)
        if key and not request.is_confirmed:
            question, consequence = f"Revoke the key “{key.name}”?", f"It stops working at once. {revocation_note}"
            return FormResult.request_confirmation(question, consequence, "Revoke key", "Keep it")
        key = manager.revoke_key(request.caller, parse_record_id(key_id))
        context.portal_forms.delete_secret(request.session, key.id)
        return FormResult(title=f"Key “{key.name}” revoked.", message="It no longer works.")


route_key_forms("keys", lambda context: context.export_keys, "Exports that it started stay available to other keys.")
route_key_forms("read-keys", lambda context: context.read_keys, "Links that it was given last up to an hour.")
