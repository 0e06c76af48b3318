"""The service's records of an account, as tables of its export. The names and descriptions are public."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offramp.engine.full.manifest import FieldEntry, TableEntry

ServiceRows = Mapping[str, Sequence[Mapping[str, Any]]]  # by table name

# These rows are embedded in the plan. Without a limit, an export key that downloads in a loop could grow the audit
# log until no export of its account fits in memory.
MAX_SERVICE_ROWS = 100_000
_TIMESTAMP_TYPE = "timestamp with time zone"


@dataclass(frozen=True)
class ServiceTable:
    name: str
    description: str
    fields: Sequence[tuple[str, str, str]]  # name, type, description

    def build_entry(self, reserved_names: Collection[str]) -> TableEntry:
        """Return the manifest entry. Its name is prefixed with `offramp_` until it is not in `reserved_names`."""
        table_name = self.name
        while table_name in reserved_names:
            table_name = f"offramp_{table_name}"
        fields = [
            FieldEntry(name=name, type=type_, sql_type=type_, nullable=name != "id", description=text)
            for name, type_, text in self.fields
        ]
        description = f"{self.description} At most the newest {MAX_SERVICE_ROWS:,}."
        return TableEntry(name=table_name, description=description, primary_key=("id",), fields=fields)


def _build_actor_fields(prefix: str, verb: str) -> list[tuple[str, str, str]]:
    return [
        (f"{prefix}_kind", "text", f"What {verb}: user, api_token, export_key, read_key, host or schedule."),
        (f"{prefix}_id", "text", "The id of that user, token or key."),
        (f"{prefix}_name", "text", "Its name, where known."),
    ]


JOBS = ServiceTable(
    "export_jobs",
    "The account's full exports, this one included.",
    [
        ("id", "text", "The export's id."),
        ("kind", "text", "job for a background job, direct for a direct download."),
        ("status", "text", "Where a background job stood when this export was planned."),
        ("created_at", _TIMESTAMP_TYPE, "When it was started."),
        ("finished_at", _TIMESTAMP_TYPE, "When it succeeded or failed."),
        *_build_actor_fields("started_by", "started it"),
    ],
)
KEYS = ServiceTable(
    "export_keys",
    "The account's export keys and read keys, without their secrets.",
    [
        ("id", "text", "The key's id."),
        ("name", "text", "The name its creator gave it."),
        ("created_at", _TIMESTAMP_TYPE, "When it was created."),
        ("created_by", "text", "The id of the user who created it."),
        ("expires_at", _TIMESTAMP_TYPE, "When its validity ends."),
        ("revoked_at", _TIMESTAMP_TYPE, "When it was revoked."),
        ("kind", "text", "export_key for the full export, read_key for the hosted warehouse export."),
    ],
)
AUDIT_LOG = ServiceTable(
    "export_audit_log",
    "Who set up, started or fetched which export.",
    [
        ("id", "text", "The entry's id."),
        ("at", _TIMESTAMP_TYPE, "When it happened."),
        ("action", "text", "What happened."),
        *_build_actor_fields("actor", "did it"),
        ("details", "json", "The job, run, key or file concerned."),
    ],
)
SERVICE_TABLES = (JOBS, KEYS, AUDIT_LOG)
