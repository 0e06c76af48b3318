"""Constants that the library and the CDK stack must agree on.

This module imports only the standard library: the local stack's template cache key hashes it, but not its imports.
"""

import json
from dataclasses import dataclass
from enum import Flag, auto
from typing import Final, Literal, Self, get_args

# The first segment of every S3 key. Lifecycle rules and IAM statements match on it.
RetentionClass = Literal["full", "warehouse", "work", "ledgers"]
RETENTION_CLASSES: tuple[RetentionClass, ...] = get_args(RetentionClass)

FULL_PREFIX: Final = "full/"
WAREHOUSE_PREFIX: Final = "warehouse/"
TEMPORARY_PREFIX: Final = "work/"
LEDGER_PREFIX: Final = "ledgers/"
# Under a run's prefix in WAREHOUSE_PREFIX: the index and the ledger of its tables, which expire with their files.
TABLE_STATE_DIRECTORY: Final = "table-state/"

# Ledgers never expire.
FULL_RETENTION_DAYS: Final = 7
WAREHOUSE_RETENTION_DAYS: Final = 30
TEMPORARY_RETENTION_DAYS: Final = 3

# The records table's global secondary index, which lists records across accounts.
QUEUE_INDEX_NAME: Final = "queue"

# The daily workflow starts a few minutes after this hour.
DAILY_RUN_HOUR_UTC: Final = 4
# The hourly workflow starts this often, each time for another share of the accounts.
HOURLY_SLOT_MINUTES: Final = 5

# Routes under this path require an IAM signature.
MANAGEMENT_PATH_PREFIX: Final = "/v1/accounts"
# Routes under these paths require a read key.
HOSTED_COPY_PATH_PREFIX: Final = "/v1/warehouse"
DELTA_SHARING_PATH_PREFIX: Final = "/v1/delta-sharing"

DEFAULT_CONNECTION_CAP: Final = 16
DEFAULT_RECHECK_EVENTS_PER_DAY: Final = 100_000_000

# The CloudWatch metrics that the functions emit. Each has an alarm of the same name.
MetricName = Literal[
    "JobsFailed",
    "RunsFailed",
    "RunsLate",
    "RechecksOverdue",
    "ErasuresUndelivered",
    "CatalogDrift",
    "AccountsReassigned",
]

# The environment variable that contains a function's `FunctionGrants`.
GRANTS_VARIABLE: Final = "OFFRAMP_GRANTS"
# A function whose event has this key probes its grants instead of calling its handler.
PROBE_REQUEST_KEY: Final = "offrampProbeRequest"


class FunctionPermission(Flag):
    NONE = 0
    READ_DATABASE = auto()
    READ_QUEUES = auto()
    """Query the queue index, which lists records across accounts."""
    SCAN_RECORDS = auto()
    """Scan the records table, to find every account that has stored state."""
    ENCRYPT = auto()
    """Encrypt the secret of a customer's bucket."""
    DELIVER = auto()
    """Decrypt that secret, or assume the customer's role."""
    SEND_MAIL = auto()
    PUBLISH_EVENTS = auto()
    START_FULL_WORKFLOW = auto()
    START_WAREHOUSE_WORKFLOW = auto()
    DESCRIBE_EXECUTIONS = auto()
    READ_ATTACHMENTS = auto()
    """Read the stores that the catalog's attachments name."""
    ABORT_UPLOADS = auto()
    """Abort a multipart upload of a full export's file."""
    USE_WORKFLOWS = START_FULL_WORKFLOW | START_WAREHOUSE_WORKFLOW | DESCRIBE_EXECUTIONS


@dataclass(frozen=True)
class FunctionGrants:
    """What a function's role allows besides the two tables. `offramp deployment check` probes each grant."""

    permissions: FunctionPermission
    read_prefixes: tuple[str, ...]
    write_prefixes: tuple[str, ...]
    delete_prefixes: tuple[str, ...]

    def is_deletable(self, prefix: str) -> bool:
        return prefix.startswith(self.delete_prefixes)

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"permissions": [permission.name for permission in self.permissions]})

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        permissions = FunctionPermission.NONE
        for name in fields.pop("permissions"):
            permissions |= FunctionPermission[name]
        return cls(permissions, **{name: tuple(prefixes) for name, prefixes in fields.items()})


# Begins the actor id with which `offramp deployment check` starts its job.
CHECK_ACTOR_ID_PREFIX = "deployment-check-"
