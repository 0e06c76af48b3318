"""The purpose, timeout, memory and permissions of each Lambda function."""

from dataclasses import dataclass, replace

from offramp.common.deployment import (
    FULL_PREFIX,
    LEDGER_PREFIX,
    TABLE_STATE_DIRECTORY,
    TEMPORARY_PREFIX,
    WAREHOUSE_PREFIX,
    FunctionGrants,
    FunctionPermission,
)

# API Gateway times out after 30 seconds.
API_TIMEOUT_SECONDS = 29
MAX_TIMEOUT_SECONDS = 900
DEFAULT_MEMORY_MB = 1024
# Lambda allocates one vCPU for every 1,769 MB of memory. New AWS accounts are limited to 3,008 MB.
BUILDER_MEMORY_MB = 3008


@dataclass(frozen=True, kw_only=True)
class FunctionSpec:
    name: str
    """The handler is `offramp_functions.<name>.handler`."""
    description: str
    timeout_seconds: int = MAX_TIMEOUT_SECONDS
    permissions: FunctionPermission = FunctionPermission.NONE
    read_prefixes: tuple[str, ...] = ()
    write_prefixes: tuple[str, ...] = ()
    delete_prefixes: tuple[str, ...] = ()
    builds_files: bool = False
    """Whether the function gets the pyarrow layer, and more memory and ephemeral storage."""
    spools_rows: bool = False
    """Whether the function gets that ephemeral storage without building files."""

    @property
    def construct_id(self) -> str:
        """Determines the logical id. Changing it replaces the function, which breaks the executions in progress."""
        return self.name.title().replace("_", "")

    @property
    def memory_mb(self) -> int:
        return BUILDER_MEMORY_MB if self.builds_files else DEFAULT_MEMORY_MB

    @property
    def grants(self) -> FunctionGrants:
        return FunctionGrants(self.permissions, self.read_prefixes, self.write_prefixes, self.delete_prefixes)


_API_PERMISSIONS = FunctionPermission.READ_DATABASE | FunctionPermission.PUBLISH_EVENTS
_ADMIN_MAIL_PERMISSIONS = FunctionPermission.READ_DATABASE | FunctionPermission.SEND_MAIL

_ALL_PREFIXES = (FULL_PREFIX, WAREHOUSE_PREFIX, TEMPORARY_PREFIX, LEDGER_PREFIX)
# A step whose job or run is no longer active deletes its files, because it may have written one after the cleanup.
_JOB_PREFIXES = (FULL_PREFIX, TEMPORARY_PREFIX)
_RUN_PREFIXES = (WAREHOUSE_PREFIX, TEMPORARY_PREFIX, LEDGER_PREFIX)
# Withdrawing an app's hosted files rewrites their manifests, and a bucket that missed notices gets the hosted ones.
_RUN_MANIFESTS = f"{WAREHOUSE_PREFIX}*/runs/"
_ERASURE_FILES = f"{WAREHOUSE_PREFIX}*/erasures/"
_TABLE_FILES = f"{WAREHOUSE_PREFIX}*/tables/"
_TABLE_STATES = f"{WAREHOUSE_PREFIX}*/{TABLE_STATE_DIRECTORY}"

_PORTAL_SPEC = FunctionSpec(
    name="portal",
    description="Serves the customers' export page.",
    timeout_seconds=API_TIMEOUT_SECONDS,
    permissions=(
        _API_PERMISSIONS
        | FunctionPermission.START_FULL_WORKFLOW
        | FunctionPermission.START_WAREHOUSE_WORKFLOW
        | FunctionPermission.ENCRYPT
        | FunctionPermission.DELIVER
    ),
    read_prefixes=(FULL_PREFIX, WAREHOUSE_PREFIX),
    write_prefixes=(_RUN_MANIFESTS,),
    delete_prefixes=_ALL_PREFIXES,
)
FUNCTION_SPECS = (
    FunctionSpec(
        name="key_api",
        description="Handles requests that are authenticated by an export key.",
        timeout_seconds=API_TIMEOUT_SECONDS,
        permissions=_API_PERMISSIONS | FunctionPermission.START_FULL_WORKFLOW,
        read_prefixes=(FULL_PREFIX,),
    ),
    FunctionSpec(
        name="read_api",
        description="Handles requests that are authenticated by a read key, including Delta Sharing.",
        timeout_seconds=API_TIMEOUT_SECONDS,
        permissions=_API_PERMISSIONS,
        read_prefixes=(WAREHOUSE_PREFIX,),
    ),
    replace(
        _PORTAL_SPEC,
        name="management_api",
        description="Handles the host application's requests.",
        # An erasure reads the ledger of a renamed account's former id.
        read_prefixes=(*_PORTAL_SPEC.read_prefixes, LEDGER_PREFIX),
    ),
    _PORTAL_SPEC,
    FunctionSpec(
        name="direct_download",
        description="Builds a small account's export as one ZIP.",
        timeout_seconds=API_TIMEOUT_SECONDS,
        permissions=_API_PERMISSIONS | FunctionPermission.READ_ATTACHMENTS,
        read_prefixes=(TEMPORARY_PREFIX,),
        write_prefixes=(TEMPORARY_PREFIX,),
        delete_prefixes=(TEMPORARY_PREFIX,),
        builds_files=True,
    ),
    FunctionSpec(
        name="full_hold",
        description="Holds the snapshot that a job's parts share.",
        permissions=FunctionPermission.READ_DATABASE,
        delete_prefixes=_JOB_PREFIXES,
    ),
    FunctionSpec(
        name="full_plan",
        description="Splits a full export into parts.",
        permissions=FunctionPermission.READ_DATABASE,
        write_prefixes=(TEMPORARY_PREFIX,),
        delete_prefixes=_JOB_PREFIXES,
        spools_rows=True,
    ),
    FunctionSpec(
        name="full_part",
        description="Builds one part of a full export.",
        permissions=(
            FunctionPermission.READ_DATABASE | FunctionPermission.READ_ATTACHMENTS | FunctionPermission.ABORT_UPLOADS
        ),
        read_prefixes=(TEMPORARY_PREFIX,),
        write_prefixes=(FULL_PREFIX, TEMPORARY_PREFIX),
        delete_prefixes=_JOB_PREFIXES,
        builds_files=True,
    ),
    FunctionSpec(
        name="full_finish",
        description="Writes a full export's manifest.",
        timeout_seconds=300,
        permissions=_ADMIN_MAIL_PERMISSIONS | FunctionPermission.ABORT_UPLOADS,
        read_prefixes=(TEMPORARY_PREFIX,),
        write_prefixes=(FULL_PREFIX, TEMPORARY_PREFIX),
        delete_prefixes=_JOB_PREFIXES,
    ),
    FunctionSpec(
        name="daily_list",
        description="Lists the accounts that are due for a daily run, an hourly run or a re-check.",
        timeout_seconds=300,
        permissions=FunctionPermission.READ_QUEUES,
        read_prefixes=(TEMPORARY_PREFIX,),
        write_prefixes=(TEMPORARY_PREFIX,),
    ),
    FunctionSpec(
        name="daily_begin",
        description="Creates an account's scheduled run or re-check.",
        timeout_seconds=60,
    ),
    FunctionSpec(
        name="warehouse_plan",
        description="Finds the events that a run must export.",
        permissions=FunctionPermission.READ_DATABASE,
        read_prefixes=(LEDGER_PREFIX, _TABLE_STATES),
        write_prefixes=(LEDGER_PREFIX, TEMPORARY_PREFIX),
        delete_prefixes=_RUN_PREFIXES,
    ),
    FunctionSpec(
        name="warehouse_chunk",
        description="Writes and delivers a large file of events, or several small ones.",
        permissions=FunctionPermission.READ_DATABASE | FunctionPermission.DELIVER,
        read_prefixes=(TEMPORARY_PREFIX,),
        write_prefixes=(WAREHOUSE_PREFIX, LEDGER_PREFIX),
        delete_prefixes=_RUN_PREFIXES,
        builds_files=True,
    ),
    FunctionSpec(
        name="warehouse_hold",
        description="Holds the snapshot that the tasks of a run's large tables share.",
        permissions=FunctionPermission.READ_DATABASE,
        delete_prefixes=_RUN_PREFIXES,
    ),
    FunctionSpec(
        name="warehouse_tables",
        description="Finds the changes of a run's tables, and writes and delivers their files.",
        permissions=FunctionPermission.READ_DATABASE | FunctionPermission.DELIVER,
        read_prefixes=(TEMPORARY_PREFIX, _TABLE_FILES, _TABLE_STATES),
        write_prefixes=(TEMPORARY_PREFIX, _TABLE_FILES, _TABLE_STATES),
        delete_prefixes=_RUN_PREFIXES,
        builds_files=True,
    ),
    FunctionSpec(
        name="warehouse_finish",
        description="Writes a run's erasures and manifest, and commits it.",
        timeout_seconds=300,
        permissions=FunctionPermission.DELIVER | FunctionPermission.PUBLISH_EVENTS,
        read_prefixes=(TEMPORARY_PREFIX, LEDGER_PREFIX, _ERASURE_FILES),
        write_prefixes=(WAREHOUSE_PREFIX, LEDGER_PREFIX),
        delete_prefixes=_RUN_PREFIXES,
    ),
    FunctionSpec(
        name="work_failed",
        description="Marks a job or run as failed and releases its lock.",
        timeout_seconds=120,
        permissions=_ADMIN_MAIL_PERMISSIONS,
        delete_prefixes=(FULL_PREFIX, WAREHOUSE_PREFIX, TEMPORARY_PREFIX),
    ),
    FunctionSpec(
        name="reconciler",
        description="Fails stuck jobs and runs, and deletes expired files.",
        timeout_seconds=280,
        permissions=(
            _ADMIN_MAIL_PERMISSIONS
            | FunctionPermission.PUBLISH_EVENTS
            | FunctionPermission.READ_QUEUES
            | FunctionPermission.SCAN_RECORDS
            | FunctionPermission.USE_WORKFLOWS
        ),
        read_prefixes=(_RUN_MANIFESTS,),
        write_prefixes=(_RUN_MANIFESTS,),
        delete_prefixes=_ALL_PREFIXES,
    ),
)
