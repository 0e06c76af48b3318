"""Renders the table of docs/limits.md from the code's constants. `python -m tests.support.limits_table` prints it."""

from datetime import timedelta

from offramp.accounts import keys, portal_sessions
from offramp.accounts.audit import AUDIT_RETENTION
from offramp.accounts.status import CLOSURE_GRACE_PERIOD, MAX_ACCESS_AFTER_CLOSURE
from offramp.aws.object_store import LINK_TTL
from offramp.catalog.loader import MAX_CATALOG_BYTES
from offramp.common.connection_slots import MIN_CONNECTION_CAP
from offramp.common.deployment import WAREHOUSE_RETENTION_DAYS
from offramp.delivery.bucket import CONNECTION_TEST_TIMEOUT_SECONDS, DELIVERY_TIMEOUT_SECONDS
from offramp.delivery.destination_request import MAX_PREFIX_BYTES
from offramp.engine.full.attachments.paths import MAX_FILENAME_BYTES
from offramp.engine.full.attachments.plan import ATTACHMENT_PART_LIMIT, MAX_FILE_BYTES, MAX_FILE_COUNT
from offramp.engine.full.attempts import MAX_ATTEMPTS
from offramp.engine.full.plan import DIRECT_LIMIT, PART_LIMIT
from offramp.engine.full.service_tables import MAX_SERVICE_ROWS
from offramp.engine.warehouse.event_planner import MAX_APPS, MAX_HISTORY_YEARS
from offramp.engine.warehouse.ledger import LATE_COMMIT_DAYS, MAX_DAYS_PER_RUN
from offramp.engine.warehouse.plan import FILE_LIMIT, SMALL_HISTORY_EVENTS
from offramp.engine.warehouse.table_plan import TABLE_FILE_LIMIT
from offramp.executions.models import Job, Run
from offramp.executions.step_runner import MAX_QUEUE_TIME
from offramp.full_export.attachment_steps import MAX_COPY_SECONDS
from offramp.full_export.direct_download import DIRECT_DOWNLOAD_RATE_LIMIT, MAX_DIRECT_FILE_COUNT
from offramp.full_export.jobs import JOB_START_RATE_LIMIT
from offramp.postgres.accounts import MAX_ACCOUNT_ID_BYTES
from offramp.postgres.row_size import MAX_ROW_BYTES
from offramp.postgres.session import MAX_SNAPSHOT_SECONDS, MAX_STATEMENT_SECONDS
from offramp.warehouse_export import erasures
from offramp.warehouse_export.bulk_links import MAX_LINKS_PER_REQUEST
from offramp.warehouse_export.configuration import CONNECTION_TEST_RATE_LIMIT
from offramp.warehouse_export.delta_sharing import query as sharing_query
from offramp.warehouse_export.rechecks import MAX_UNCHECKED_AGE
from offramp_functions.api.app import MAX_BODY_BYTES
from offramp_functions.api.authentication import MAX_HEADER_LENGTH
from offramp_functions.api.direct_routes import RESPONSE_TIMEOUT_SECONDS


def _format_duration(duration):
    """Format `duration`, a timedelta or a number of seconds, in the largest unit that divides it."""
    total_seconds = int(duration.total_seconds()) if isinstance(duration, timedelta) else duration
    for unit, unit_seconds in (("day", 86_400), ("hour", 3_600), ("minute", 60), ("second", 1)):
        if total_seconds % unit_seconds == 0:
            return f"{total_seconds // unit_seconds} {unit}{'s' * (total_seconds != unit_seconds)}"
    raise ValueError(f"duration={duration} is not a whole number of seconds")


def _format_mib(byte_count):
    return f"{byte_count // 2**20:,} MiB"


def _format_data_size(size):
    return f"{size.row_count:,} rows, about {_format_mib(size.byte_count)} before compression"


def _format_rate_limit(limit):
    return f"{limit.max_count} in {_format_duration(limit.window_seconds)}"


_INVALID_REQUEST, _RATE_LIMITED = "`INVALID_REQUEST`", "`RATE_LIMITED`"
_HOSTED_FILE_MARGIN = timedelta(days=WAREHOUSE_RETENTION_DAYS) - Run.FILE_RETENTION
# Each row is (subject, limit, result of exceeding the limit).
_ROWS_BY_SECTION = {
    "Requests": [
        ("A body", _format_mib(MAX_BODY_BYTES), "`REQUEST_TOO_LARGE`"),
        (
            "An account id",
            f"{MAX_ACCOUNT_ID_BYTES} bytes, [without `/ ? # %` or white space at its ends](integrating.md#signing)",
            _INVALID_REQUEST,
        ),
        ("An actor's id, name or role", f"{MAX_HEADER_LENGTH:,} characters", _INVALID_REQUEST),
        ("A signed link", _format_duration(LINK_TTL), "ask for a new one"),
        ("A portal link", f"{_format_duration(portal_sessions.LINK_TTL)}, once", "`LINK_EXPIRED`"),
        ("A portal session", _format_duration(portal_sessions.SESSION_TTL), "`LINK_EXPIRED`"),
    ],
    "Keys": [
        ("Active keys of an account, of each kind", keys.MAX_ACTIVE_KEYS, "`CONFLICT`"),
        ("Validity", f"{keys.MAX_VALID_DAYS} days", _INVALID_REQUEST),
        ("A name", f"{keys.MAX_NAME_LENGTH} characters", _INVALID_REQUEST),
        ("Access after closing", _format_duration(CLOSURE_GRACE_PERIOD), "`ACCOUNT_CLOSED`"),
        ("Access after closing, with `accessUntil`", _format_duration(MAX_ACCESS_AFTER_CLOSURE), "`INVALID_REQUEST`"),
        (
            "Requests, of an account's export keys",
            _format_rate_limit(keys.EXPORT_KEYS.request_limit),
            _RATE_LIMITED,
        ),
        ("New jobs", _format_rate_limit(JOB_START_RATE_LIMIT), _RATE_LIMITED),
        ("Direct downloads", _format_rate_limit(DIRECT_DOWNLOAD_RATE_LIMIT), _RATE_LIMITED),
    ],
    "Read keys": [
        ("Requests, of an account's read keys", _format_rate_limit(keys.READ_KEYS.request_limit), _RATE_LIMITED),
        ("Files in a request for links", MAX_LINKS_PER_REQUEST, _INVALID_REQUEST),
        ("A Delta Sharing link", _format_duration(sharing_query.SHARED_LINK_TTL), "query again"),
        (
            "A Delta Sharing response",
            f"{sharing_query.MAX_TEXT_BYTES / 10**6:g} MB, or {sharing_query.MAX_GZIP_BYTES / 10**6:g} MB with gzip",
            "another page if `maxFiles` was sent, else `INVALID_REQUEST`",
        ),
    ],
    "Full export": [
        ("A part", _format_data_size(PART_LIMIT), "another part"),
        ("The direct download", _format_data_size(DIRECT_LIMIT), "`FULL_EXPORT_TOO_LARGE`"),
        ("Attachments in it, whose bytes count too", f"{MAX_DIRECT_FILE_COUNT:,}", "`FULL_EXPORT_TOO_LARGE`"),
        ("Time to build it", _format_duration(RESPONSE_TIMEOUT_SECONDS), "`FULL_EXPORT_TOO_LARGE`"),
        ("Rows of each of Offramp's own tables", f"the newest {MAX_SERVICE_ROWS:,}", "the host's API has the rest"),
        ("The snapshot's age", _format_duration(MAX_SNAPSHOT_SECONDS), "`consistent: false`"),
        ("Attempts after a lost snapshot", f"{MAX_ATTEMPTS} in all", "`consistent: false`"),
        ("Parts are kept", _format_duration(Job.FILE_RETENTION), "`EXPIRED`"),
    ],
    "Attachments": [
        ("One file", f"{MAX_FILE_BYTES // 2**30} GiB", "the status `too_large`"),
        ("Files of an account", f"{MAX_FILE_COUNT:,}", "`TOO_MANY_ATTACHMENTS`"),
        (
            "A part",
            f"{ATTACHMENT_PART_LIMIT.row_count:,} files and {_format_mib(ATTACHMENT_PART_LIMIT.byte_count)}, "
            "or one larger file",
            "another part",
        ),
        ("Time to copy a part", _format_duration(MAX_COPY_SECONDS), "a retry, then `ATTACHMENTS_UNAVAILABLE`"),
        ("A file's name", f"{MAX_FILENAME_BYTES} bytes", "it is shortened"),
    ],
    "Warehouse export": [
        ("The start day", f"{MAX_HISTORY_YEARS} years back", _INVALID_REQUEST),
        ("New days in a run", MAX_DAYS_PER_RUN, "another run, at once"),
        ("A file", _format_data_size(FILE_LIMIT), "another file"),
        ("From `received_at` to the event's commit", f"{LATE_COMMIT_DAYS} days", "the next re-check finds it"),
        ("History that each daily run re-checks", f"{SMALL_HISTORY_EVENTS:,} events", "re-checked in rotation"),
        ("Time between complete re-checks", _format_duration(MAX_UNCHECKED_AGE), "the alarm `RechecksOverdue`"),
        ("Apps of an account", f"{MAX_APPS:,}", "`EVENTS_INVALID`"),
        ("A table's file", _format_data_size(TABLE_FILE_LIMIT), "split into files of half that size"),
        ("The snapshot of a run's tables", _format_duration(MAX_SNAPSHOT_SECONDS), "`QUERY_FAILED`"),
        ("A bucket's folder", f"{MAX_PREFIX_BYTES} bytes", _INVALID_REQUEST),
        ("Connection tests", _format_rate_limit(CONNECTION_TEST_RATE_LIMIT), _RATE_LIMITED),
        ("The store's time for one", _format_duration(CONNECTION_TEST_TIMEOUT_SECONDS), "`STORE_UNAVAILABLE`"),
        (
            "Its time for a step's files",
            _format_duration(DELIVERY_TIMEOUT_SECONDS),
            "a retry, then `STORE_UNAVAILABLE`",
        ),
        (
            "Hosted files are kept",
            f"{WAREHOUSE_RETENTION_DAYS} days less {_format_duration(_HOSTED_FILE_MARGIN)}",
            "`EXPIRED`",
        ),
    ],
    "Erasures": [
        (
            "Ids in each list of a report",
            f"{erasures.MAX_IDS:,}, of {erasures.MAX_ID_LENGTH} characters each",
            _INVALID_REQUEST,
        ),
        ("The size of its notice", f"{erasures.MAX_NOTICE_BYTES // 1000} kB", "`REQUEST_TOO_LARGE`"),
        ("Notices in a run", f"{erasures.MAX_NOTICES_IN_RUN:,}", "another run, at once"),
    ],
    "Database": [
        ("The catalog file", _format_mib(MAX_CATALOG_BYTES), "`CATALOG_INVALID`"),
        ("A row, as JSON", _format_mib(MAX_ROW_BYTES), "`ROW_TOO_LARGE`"),
        ("A statement", _format_duration(MAX_STATEMENT_SECONDS), "`QUERY_FAILED`"),
        ("Connections of the stack", f"`connectionCap`, at least {MIN_CONNECTION_CAP}", "work waits"),
        ("Waiting to begin", _format_duration(MAX_QUEUE_TIME), "`DATABASE_BUSY`"),
    ],
    "Audit log": [("Entries are kept", _format_duration(AUDIT_RETENTION), "they are deleted")],
}


def render_limits_table():
    lines = [
        f"| {f'**{section}**' if index == 0 else ''} | {subject} | {limit} | {result} |"
        for section, rows in _ROWS_BY_SECTION.items()
        for index, (subject, limit, result) in enumerate(rows)
    ]
    return "\n".join(["| | What | Limit | Beyond it |", "|---|---|---|---|", *lines]) + "\n"


if __name__ == "__main__":
    print(render_limits_table(), end="")
