"""Rows of the service tables in a full export: jobs, keys and the audit log."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from offramp.accounts.actors import ActorIdentity, ActorKind
from offramp.accounts.audit import Action, AuditEntry
from offramp.accounts.keys import ExportKey, Key, ReadKey
from offramp.aws.record_store import RecordT
from offramp.context import ServiceContext
from offramp.engine.full.service_tables import AUDIT_LOG, JOBS, KEYS, MAX_SERVICE_ROWS, ServiceRows
from offramp.executions.models import Job

Row = dict[str, Any]


def load_service_rows(context: ServiceContext, account: str, *unsaved_entries: AuditEntry) -> ServiceRows:
    """Return the rows of each service table, sorted by id, from the newest `MAX_SERVICE_ROWS` records of each type.

    `unsaved_entries` count as the newest entries of the audit log.
    """

    def query_newest(record_type: type[RecordT]) -> Iterator[RecordT]:
        return context.records.query_records(record_type, account, newest_first=True, limit=MAX_SERVICE_ROWS)

    now = context.clock()
    audit_entries = [*unsaved_entries, *query_newest(AuditEntry)][:MAX_SERVICE_ROWS]
    job_rows = [_build_job_row(job, now) for job in query_newest(Job)]
    # A direct download has no job record, only an audit entry.
    job_rows += [
        _build_direct_download_row(entry)
        for entry in audit_entries
        if entry.action is Action.JOB_STARTED and entry.details.get("direct")
    ]
    keys = sorted([*query_newest(ExportKey), *query_newest(ReadKey)], key=lambda key: key.id)[-MAX_SERVICE_ROWS:]
    rows_by_table = {
        JOBS.name: job_rows,
        KEYS.name: [_build_key_row(key) for key in keys],
        AUDIT_LOG.name: [_build_audit_row(entry) for entry in audit_entries],
    }
    return {table_name: sorted(rows, key=lambda row: row["id"]) for table_name, rows in rows_by_table.items()}


def _build_audit_row(entry: AuditEntry) -> Row:
    return {
        "id": entry.id,
        "at": entry.at,
        "action": entry.action,
        "details": entry.details,
        **_build_actor_columns("actor", entry.actor),
    }


def _build_job_row(job: Job, now: datetime) -> Row:
    return {
        "id": job.id,
        "kind": "job",
        "created_at": job.created_at,
        "finished_at": job.finished_at,
        **_build_actor_columns("started_by", job.started_by),
        "status": job.get_status(now),
    }


def _build_direct_download_row(entry: AuditEntry) -> Row:
    return {"id": entry.id, "kind": "direct", "created_at": entry.at, **_build_actor_columns("started_by", entry.actor)}


def _build_key_row(key: Key) -> Row:
    return {
        "id": key.id,
        "name": key.name,
        "created_by": key.created_by.id,
        "created_at": key.created_at,
        "expires_at": key.expires_at,
        "revoked_at": key.revoked_at,
        "kind": ActorKind.READ_KEY if isinstance(key, ReadKey) else ActorKind.EXPORT_KEY,
    }


def _build_actor_columns(column_prefix: str, identity: ActorIdentity) -> Row:
    return {
        f"{column_prefix}_kind": identity.kind,
        f"{column_prefix}_id": identity.id,
        f"{column_prefix}_name": identity.name,
    }
