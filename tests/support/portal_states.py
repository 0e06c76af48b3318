"""The portal's page in each account and export state.

The states are made of the real view models. Only the use cases that load them are replaced.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import cache
from types import SimpleNamespace

import pytest
from aws_lambda_powertools.utilities.data_classes import APIGatewayProxyEventV2

from offramp.accounts.actors import SCHEDULE_IDENTITY, Actor, ActorIdentity, ActorKind
from offramp.accounts.audit import Action, AuditEvent
from offramp.accounts.callers import Caller
from offramp.accounts.keys import ExportKey
from offramp.accounts.portal_sessions import PortalSession
from offramp.accounts.status import AccountStatus
from offramp.aws.object_store import Link
from offramp.catalog.loader import load_catalog
from offramp.common.ids import generate_id
from offramp.common.models import Failure
from offramp.delivery.destination import Destination, Store
from offramp.errors import Code, OfframpError
from offramp.executions.models import Status
from offramp.full_export.jobs import AttachmentProgress, JobView, PartView, Progress
from offramp.postgres.accounts import Account
from offramp.warehouse_export.hosted_files import FileView
from offramp.warehouse_export.missed_notices import MissedErasures
from offramp.warehouse_export.overview import OfferedTable, RoleTrust, WarehouseView
from offramp.warehouse_export.recipes import RecipeOptions, render_recipes
from offramp.warehouse_export.runs import RunView
from offramp_cli.example import CATALOG
from offramp_functions.portal import app, cookies, page, responses
from offramp_functions.portal.form_results import FormResult
from offramp_functions.portal.requests import PortalRequest

NOW = datetime(2026, 3, 31, 12, tzinfo=UTC)
YESTERDAY = date(2026, 3, 30)
RECORD_ID = generate_id(NOW)
SHA256 = "0" * 64

ADMIN = Actor(kind=ActorKind.USER, id="1", name="Ada", role="admin")
READER = Actor(kind=ActorKind.USER, id="reader", role="member", permissions=frozenset({"data.export"}))

KEY_DESTINATION = Destination(
    store=Store.MINIO, bucket="data", prefix="exports", endpoint="https://minio.example", access_key_id="KEY"
)
ROLE_DESTINATION = Destination(
    store=Store.S3, bucket="data", region="eu-central-1", role_arn="arn:aws:iam::123456789012:role/writer"
)
DELIVERY_FAILURE = Failure(code=Code.DELIVERY_REFUSED, message="Access was denied.", store_code="AccessDenied")
SERVER_FAILURE = Failure(code=Code.QUERY_FAILED, message="A message for operators.")
CANCELLATION = Failure(code=Code.CANCELLED, message="The job was cancelled.")
PLAN_FAILURE = Failure(code=Code.PLAN_EXCLUDED, message="The plan has no warehouse export.")


def build_warehouse(state="active", **overrides):
    view = WarehouseView(
        state=state,
        unavailable=None,
        start_day=None if state == "not_set_up" else date(2026, 3, 1),
        earliest_start_day=date(2024, 3, 31),
        role_trust=RoleTrust(
            aws_account="000000000000", principal="arn:aws:iam::000000000000:root", external_id="external-id"
        ),
    )
    return view.copy_with_changes(**overrides)


def build_table_warehouse(table_count, **overrides):
    """Return a view of `table_count` tables. All but the first are selected, and the last is not exported yet."""
    tables = [
        OfferedTable(name=f"table_{index:03}", description="What it holds.", row_count=1200 * index, changed_at=NOW)
        for index in range(table_count - 1)
    ]
    tables.append(OfferedTable(name="<i>unexported</i>"))
    return build_warehouse(offered_tables=tables, table_names=[table.name for table in tables[1:]], **overrides)


def build_hourly_runs(failed_index):
    """Return a run for each of the last 30 hours, the newest first."""
    timestamps = [NOW - timedelta(hours=index) for index in range(30)]
    runs = [build_run(Status.SUCCEEDED, id=generate_id(timestamp), created_at=timestamp) for timestamp in timestamps]
    runs[failed_index] = runs[failed_index].copy_with_changes(status=Status.FAILED, error=DELIVERY_FAILURE)
    return runs


def build_run(status, **overrides):
    has_files = status in (Status.SUCCEEDED, Status.EXPIRED)
    view = RunView(
        id=RECORD_ID,
        status=status,
        created_at=NOW,
        started_by=SCHEDULE_IDENTITY,
        finished_at=NOW if has_files else None,
        expires_at=NOW + timedelta(days=30) if has_files else None,
        days=[date(2026, 3, 29), YESTERDAY] if has_files else [],
        complete_through=YESTERDAY if has_files else None,
        row_count=1200 if has_files else None,
        rows_by_day={YESTERDAY: 1200} if has_files else {},
        file_count=2 if has_files else None,
        erasure_count=1 if has_files else None,
        error=None,
        next_run_id=None,
    )
    return view.copy_with_changes(**overrides)


def build_files(file_count, table_names=()):
    """Return an erasures file, event files that alternate between two apps, and a file for each of `table_names`."""
    paths = [f"erasures/dt={NOW.date()}/erasures-{RECORD_ID}.ndjson.gz"] + [
        f"events/app={('web', 'ios')[index % 2]}/dt={YESTERDAY - timedelta(days=index // 2)}/part-0-{index}.ndjson.gz"
        for index in range(file_count - 1)
    ]
    tables_by_path = dict.fromkeys(paths[:file_count]) | {f"tables/{name}/part-1.parquet": name for name in table_names}
    return [
        FileView(number=number, path=path, row_count=600, size=10**6, sha256=SHA256, table_name=table_name)
        for number, (path, table_name) in enumerate(tables_by_path.items(), start=1)
    ]


def build_job(status, **overrides):
    has_succeeded = status is Status.SUCCEEDED
    is_planned = status is not Status.QUEUED
    view = JobView(
        id=RECORD_ID,
        status=status,
        created_at=NOW,
        started_by=ADMIN.identity,
        finished_at=NOW if has_succeeded else None,
        expires_at=NOW + timedelta(days=7) if has_succeeded else None,
        progress=Progress(
            parts_done=int(is_planned),
            parts_total=2 if is_planned else None,
            rows_done=10 * is_planned,
            rows_total=20 if is_planned else None,
        ),
        consistent=True if has_succeeded else None,
        error=None,
        parts=[PartView(number=1, name="part-001.zip", size=2500, sha256=SHA256)] if has_succeeded else None,
    )
    return view.copy_with_changes(**overrides)


def build_job_with_attachments(status, **overrides):
    job = build_job(status)
    counts = {"files_done": 1200, "files_total": 3000, "bytes_done": 2 * 10**9, "bytes_total": 5 * 10**9}
    attachments = AttachmentProgress(**counts | {"missing_count": 0, "too_large_count": 0} | overrides)
    return job.copy_with_changes(progress=job.progress.copy_with_changes(attachments=attachments))


def build_key(**overrides):
    key = ExportKey(
        account="shop",
        id=RECORD_ID,
        name="Next provider",
        secret_hash=SHA256,
        created_at=NOW,
        created_by=ADMIN.identity,
        expires_at=NOW + timedelta(days=1),
    )
    return key.copy_with_changes(**overrides)


def build_audit_event(actor_kind, **details):
    actor = ActorIdentity(kind=actor_kind, id="actor")
    return AuditEvent(id=RECORD_ID, account="shop", at=NOW, action=Action.DATA_EXPORTED, actor=actor, details=details)


@dataclass(frozen=True)
class PageState:
    expected_text: str
    actor: Actor = ADMIN
    return_url: str | None = "https://app.example"
    closed_at: datetime | None = None
    warehouse: WarehouseView = field(default_factory=lambda: build_warehouse("not_set_up"))
    runs: Sequence[RunView] = ()
    file_count: int = 2
    jobs: Sequence[JobView] = ()
    keys: Sequence[ExportKey] = ()
    read_keys: Sequence[ExportKey] = ()
    audit_events: Sequence[AuditEvent] = ()
    query: Mapping[str, str] = field(default_factory=dict)
    form_result: FormResult = field(default_factory=FormResult)
    secrets: Mapping[str, str] = field(default_factory=dict)
    retry_error: Failure | None = None
    error: OfframpError | None = None  # selects the error page


def build_run_state(expected_text, *runs, **fields):
    warehouse = build_warehouse(complete_through=YESTERDAY, event_counts={YESTERDAY: 1200})
    return PageState(expected_text, warehouse=warehouse, runs=runs, **fields)


WITHOUT_EVENTS = {"has_events": False, "start_day": None, "earliest_start_day": None}
TABLE_RUN = build_run(Status.SUCCEEDED, row_count=0, days=[], erasure_count=0, table_count=3, changed_table_count=1)


PAGE_STATES = {
    "account open": PageState("Account shop · signed in as Ada", return_url=None),
    "account closed": PageState(
        "valid until 29 Apr 2026",
        closed_at=NOW - timedelta(days=1),
        keys=[build_key(expires_at=NOW + timedelta(days=90))],
    ),
    "account past its grace period": build_run_state(
        "access to its data ended on",
        build_run(Status.SUCCEEDED),
        closed_at=NOW - timedelta(days=31),
        jobs=[build_job(Status.SUCCEEDED)],
        keys=[build_key()],
    ),
    "warehouse not_set_up": PageState("Set up export"),
    "warehouse not_set_up for a reader": PageState("An admin of this account can set it up", actor=READER),
    "warehouse unavailable": PageState(
        "Not available", warehouse=build_warehouse("not_set_up", unavailable=PLAN_FAILURE)
    ),
    "warehouse active": PageState("Files go to This page", warehouse=build_warehouse()),
    "warehouse running": PageState(
        "Warehouse export Running", warehouse=build_warehouse("running", active_run_id=RECORD_ID)
    ),
    "warehouse failing": PageState(
        "Access was denied. AccessDenied", warehouse=build_warehouse("failing", last_error=DELIVERY_FAILURE)
    ),
    "bucket missed erasures": PageState(
        "missed erasure notices. Delete the files.",
        warehouse=build_warehouse(missed_erasures=MissedErasures(since=NOW, message="Delete the files.")),
    ),
    "warehouse paused": PageState("After an upgrade", warehouse=build_warehouse("paused", unavailable=PLAN_FAILURE)),
    "destination with an access key": PageState(
        "MinIO data/exports/", warehouse=build_warehouse(destination=KEY_DESTINATION)
    ),
    "destination with a role, for a reader": PageState(
        "Region eu-central-1 Endpoint Amazon S3", actor=READER, warehouse=build_warehouse(destination=ROLE_DESTINATION)
    ),
    "tables not selected": PageState(
        "Pick tables under Settings", warehouse=build_warehouse(offered_tables=[OfferedTable(name="users")])
    ),
    "tables selected": PageState(
        "Last change <i>unexported</i> Not exported yet table_001 1,200 31 Mar 2026, 12:00 UTC",
        warehouse=build_table_warehouse(50, destination=KEY_DESTINATION, complete_through=YESTERDAY),
        runs=[build_run(Status.SUCCEEDED, table_count=49, changed_table_count=2)],
    ),
    "tables for a reader": PageState("3 of 4 selected", actor=READER, warehouse=build_table_warehouse(4)),
    "table files": PageState(
        "1 of 3 tables changed Hide files of the run on 31 Mar 2026, 12:00 UTC Tables, with their unchanged files",
        warehouse=build_table_warehouse(4, destination=KEY_DESTINATION, **WITHOUT_EVENTS),
        runs=[TABLE_RUN],
        file_count=0,
        query={"run": RECORD_ID},
    ),
    "tables without events, not set up": PageState(
        "Your tables, every day", warehouse=build_table_warehouse(4, state="not_set_up", **WITHOUT_EVENTS)
    ),
    "tables without events, failing": PageState(
        "the next run brings the tables up to date",
        warehouse=build_table_warehouse(4, state="failing", last_error=DELIVERY_FAILURE, **WITHOUT_EVENTS),
    ),
    "tables without events, for a reader": PageState(
        "Tables 3 of 4", actor=READER, warehouse=build_table_warehouse(4, **WITHOUT_EVENTS)
    ),
    "hourly": PageState(
        "A day earlier In the last 24 hours, 23 runs succeeded and 1 failed. Go to the last failure",
        warehouse=build_warehouse(
            frequency="hourly",
            is_hourly_allowed=True,
            complete_through=YESTERDAY,
            event_counts={YESTERDAY - timedelta(days=offset): 900 + offset * 70 % 400 for offset in range(-1, 25)},
        ),
        runs=build_hourly_runs(failed_index=9),
    ),
    "hourly before the first run": PageState(
        "The first one starts within an hour", warehouse=build_warehouse(frequency="hourly", is_hourly_allowed=True)
    ),
    "hourly after a downgrade": PageState("so the export runs daily", warehouse=build_warehouse(frequency="hourly")),
    "format switched": PageState(
        "Saved. Install the recipe below.",
        warehouse=build_warehouse(event_format="parquet"),
        form_result=FormResult(section="recipes", title="Saved.", message="Install the recipe below."),
    ),
    "run queued": build_run_state("Queued", build_run(Status.QUEUED)),
    "run running": build_run_state("Running", build_run(Status.RUNNING)),
    "run succeeded": build_run_state(
        "1,200 events · 1 erasure · 29 Mar to 30 Mar 2026 2 files", build_run(Status.SUCCEEDED)
    ),
    "run failed": build_run_state("The cause is on Acme's side", build_run(Status.FAILED, error=SERVER_FAILURE)),
    "run expired": build_run_state("Expired", build_run(Status.EXPIRED)),
    "run skipped": build_run_state("Skipped", build_run(Status.SKIPPED)),
    "run cancelled": build_run_state("Cancelled", build_run(Status.FAILED, error=CANCELLATION)),
    "run with withdrawn files": build_run_state(
        "The files of web were withdrawn", build_run(Status.SUCCEEDED, withdrawn_app_ids=["web"])
    ),
    "run retrying": PageState(
        "Warehouse export Retrying",
        warehouse=build_warehouse("running", active_run_id=RECORD_ID, destination=KEY_DESTINATION),
        runs=[build_run(Status.RUNNING)],
        retry_error=Failure(code=Code.STORE_UNAVAILABLE, message="The store is failing.", store_code="SlowDown"),
    ),
    "run with a re-check": PageState(
        "3 events cannot be exported",
        warehouse=build_warehouse(complete_through=YESTERDAY, rechecked_at=NOW),
        runs=[build_run(Status.SUCCEEDED, recheck=True, unexportable_count=3)],
    ),
    "run expanded": build_run_state(
        "31 Mar 2026 Erasure notices", build_run(Status.SUCCEEDED), query={"run": RECORD_ID}, file_count=5
    ),
    "files paginated": build_run_state(
        "Older files", build_run(Status.SUCCEEDED), query={"run": RECORD_ID}, file_count=page.FILE_PAGE_SIZE + 1
    ),
    "runs paginated": build_run_state(
        "Older runs Newer runs Older runs",
        *(build_run(Status.SUCCEEDED, id=generate_id(NOW)) for _ in range(page.RUN_PAGE_SIZE + 1)),
        query={"runsAfter": RECORD_ID},
    ),
    "job queued": PageState("Waiting to start", jobs=[build_job(Status.QUEUED)]),
    "job running": PageState("1 of 2 parts", jobs=[build_job(Status.RUNNING)]),
    "job started over": PageState("has started over", jobs=[build_job(Status.RUNNING, attempt_number=2)]),
    "job succeeded": PageState("part-001.zip · 2.5 kB", jobs=[build_job(Status.SUCCEEDED)]),
    "job measuring files": PageState(
        "1 of 2 parts, then 3,000 uploaded files", jobs=[build_job_with_attachments(Status.RUNNING, bytes_total=None)]
    ),
    "job copying files": PageState(
        "1,200 of 3,000 uploaded files, 2.0 GB of 5.0 GB", jobs=[build_job_with_attachments(Status.RUNNING)]
    ),
    "job lacking files": PageState(
        "lacks 3 uploaded files. Not found in storage: 2. Too large: 1.",
        jobs=[build_job_with_attachments(Status.SUCCEEDED, missing_count=2, too_large_count=1)],
    ),
    "job inconsistent": PageState("may repeat or be missing", jobs=[build_job(Status.SUCCEEDED, consistent=False)]),
    "job failed": PageState("QUERY_FAILED", jobs=[build_job(Status.FAILED, error=SERVER_FAILURE)]),
    "job cancelled": PageState("Cancelled", jobs=[build_job(Status.FAILED, error=CANCELLATION)]),
    "job expired": PageState("No longer kept", jobs=[build_job(Status.EXPIRED)]),
    "job retrying": PageState(
        "is being repeated. The cause is on Acme's side", jobs=[build_job(Status.QUEUED)], retry_error=SERVER_FAILURE
    ),
    "job started": PageState(
        "Export started.",
        jobs=[build_job(Status.QUEUED)],
        form_result=FormResult(section="full", title="Export started.", reports_progress=True),
    ),
    "jobs paginated": PageState(
        "11 exports Older exports",
        jobs=[build_job(Status.SUCCEEDED, id=generate_id(NOW)) for _ in range(page.JOB_PAGE_SIZE + 1)],
    ),
    "key active": PageState("valid until 1 Apr 2026, 12:00 UTC Revoke", keys=[build_key()]),
    "key expired": PageState("expired on 31 Mar 2026", keys=[build_key(expires_at=NOW)]),
    "key revoked": PageState("revoked on 31 Mar 2026", keys=[build_key(revoked_at=NOW)]),
    "key created": PageState(
        "OFFRAMP_KEY=xk_000",
        keys=[build_key()],
        secrets={RECORD_ID: f"xk_{SHA256}"},
        form_result=FormResult(section="keys", title="Key “Next provider” created."),
    ),
    "read key created": PageState(
        'load_as_pandas("acme.share#acme.main.billing_invoices")',
        warehouse=build_warehouse(offered_tables=[OfferedTable(name="billing.invoices", description=None)]),
        read_keys=[build_key()],
        secrets={RECORD_ID: f"wk_{SHA256}"},
        form_result=FormResult(section="read-keys", title="Key “Next provider” created."),
    ),
    "read key of a removed export": PageState("Create read key Active Next provider", read_keys=[build_key()]),
    "links of a read key in the audit log": PageState(
        "by the read key “actor” · 2 files", audit_events=[build_audit_event(ActorKind.READ_KEY, paths=["a", "b"])]
    ),
    "key form invalid": PageState(
        "Name error.",
        form_result=FormResult(
            section="keys",
            title="No key was created.",
            status=400,
            field_errors={"name": "Name error.", "validDays": "Days error."},
        ),
    ),
    "connection test failed": PageState(
        "Not saved. Access was denied. AccessDenied",
        warehouse=build_warehouse(destination=KEY_DESTINATION),
        form_result=FormResult(
            section="settings",
            title="Not saved.",
            message="Access was denied.",
            error_code="AccessDenied",
            status=422,
            keeps_input=True,
            submitted_values=KEY_DESTINATION.model_dump(exclude_none=True)
            | {"delivery": "bucket", "startDay": "2026-03-01", "isSecretLost": "true", "confirmedFormat": "parquet"},
        ),
    ),
    "confirmation": PageState(
        "Delete the files? They are lost. Keep them Delete files",
        form_result=FormResult.request_confirmation(
            "Delete the files?", "They are lost.", "Delete files", "Keep them"
        ).copy_with_changes(submitted_values={"name": "value"}),
    ),
    "link used": PageState(
        "Open Data export from Acme again. This browser is still signed in. Continue as Ada Go back to Acme",
        error=OfframpError(Code.LINK_EXPIRED, "This link has expired or was already used."),
    ),
    "link used, by a user without a name": PageState(
        "Continue as reader", actor=READER, error=OfframpError(Code.LINK_EXPIRED, "This link has expired.")
    ),
    "forbidden": PageState("The message. Back to the data export", error=OfframpError(Code.FORBIDDEN, "The message.")),
    "server error": PageState(
        "That did not work The data export is not available",
        error=OfframpError(SERVER_FAILURE.code, SERVER_FAILURE.message),
    ),
    "audit log with each actor kind": PageState(
        "by the export key “actor” · 3 rows", audit_events=[build_audit_event(kind, rows=3) for kind in ActorKind]
    ),
    "audit log paginated": PageState(
        "Newer log entries Older log entries",
        audit_events=[build_audit_event(ActorKind.USER)] * (page.AUDIT_PAGE_SIZE + 1),
        query={"logAfter": RECORD_ID},
    ),
}


@cache
def load_example_catalog():
    catalog = load_catalog(CATALOG)
    product = type(catalog.product)(name="acme", title="Acme", register_url="https://acme.example/register")
    return type(catalog).model_validate(dict(catalog) | {"product": product})


def build_context(state, session):
    """Return a stub of the service context, with the records of `state`."""
    retry_status = SimpleNamespace(error=state.retry_error) if state.retry_error else None
    return SimpleNamespace(
        catalog=load_example_catalog(),
        clock=lambda: NOW,
        records=None,
        settings=SimpleNamespace(public_url="https://export.example"),
        objects=SimpleNamespace(create_link=lambda *_: Link(url="https://bucket.example/any", expires_at=NOW)),
        portal_sessions=SimpleNamespace(
            portal_url="https://export.example/portal",
            find_return_url=lambda _: session.return_url,
            get_session=lambda _: session,
        ),
        portal_forms=SimpleNamespace(load_secrets=lambda _: state.secrets),
        read_keys=SimpleNamespace(list_keys=lambda _: list(state.read_keys)),
        export_keys=SimpleNamespace(list_keys=lambda _: list(state.keys)),
        audit_trail=SimpleNamespace(list_events=lambda *_, limit, **__: list(state.audit_events[:limit])),
        executions=SimpleNamespace(find_retry_status=lambda *_: retry_status),
    )


@pytest.fixture
def render_portal_state(monkeypatch):
    """A function that returns the response for a PageState."""

    def render_state(state):
        session = PortalSession(account="shop", actor=state.actor, return_url=state.return_url, expires_at=NOW)
        context = build_context(state, session)
        for module in (app, cookies, page, responses):
            monkeypatch.setattr(module, "get_service_context", lambda: context)
        if state.error:
            return app.render_error_page(APIGatewayProxyEventV2({"headers": {}}), state.error)
        view = state.warehouse
        options = RecipeOptions(
            has_events=view.has_events, is_parquet=view.event_format == "parquet", tables=view.table_names
        )
        recipes = render_recipes(view.destination, "acme", options)
        jobs_by_id = {job.id: job for job in state.jobs}
        monkeypatch.setattr(page, "prefetch_warehouse", lambda *_: nullcontext())
        monkeypatch.setattr(page, "get_warehouse", lambda *_: state.warehouse)
        monkeypatch.setattr(page, "get_recipes", lambda *_: recipes)
        monkeypatch.setattr(page, "list_runs", lambda *_, **__: list(state.runs))
        monkeypatch.setattr(page, "list_files", lambda *_, **__: build_files(state.file_count, view.table_names))
        monkeypatch.setattr(page, "list_current_jobs", lambda *_: list(jobs_by_id.values()))
        monkeypatch.setattr(page, "build_job_view", lambda executions, view, now: view)
        account = Account("shop", plan="pro", region="eu", closed_at=state.closed_at)
        caller = Caller(state.actor, AccountStatus(account, context.catalog, "eu", NOW))
        request = PortalRequest(caller, session, state.query, form={}, form_token="token")
        return page.render_page(request, state.form_result)

    # The policy is cached for the process, and contains the bucket's URL.
    responses._build_content_security_policy.cache_clear()
    yield render_state
    responses._build_content_security_policy.cache_clear()
