"""The messages between `offramp deployment check` and the functions that it invokes."""

from enum import StrEnum
from typing import Self

from offramp.common.models import JsonModel


class Check(StrEnum):
    """The checks, in the order of the report."""

    STACK = "Stack"
    FUNCTIONS = "Functions"
    CONCURRENCY = "Lambda concurrency"
    TABLES = "DynamoDB"
    BUCKET = "S3"
    MULTIPART_UPLOAD = "S3 multipart upload"
    ATTACHMENTS = "Attachment stores"
    SECRET = "Database secret"
    CONNECTION = "Database connection"
    ROLE = "Database role"
    ACCOUNT = "Account"
    CATALOG = "Catalog and grants"
    EXPORT_SIZE = "Export size"
    KMS = "KMS"
    MAIL = "SES"
    MAIL_SANDBOX = "SES sandbox"
    EVENT_BUS = "Event bus"
    WORKFLOWS = "Step Functions"
    STS = "STS"
    OUTBOUND = "Outbound access"
    API = "API"
    EXPORT = "Export"
    WITHDRAWAL = "Withdrawal"


class Outcome(StrEnum):
    PASSED = "ok"
    WARNING = "warning"
    SKIPPED = "skipped"
    FAILED = "FAILED"


class Finding(JsonModel):
    """`message` can name hosts, roles and tables, because only the operator reads it. It has no row and no secret."""

    outcome: Outcome
    message: str
    remediation: str = ""

    @classmethod
    def from_success(cls, message: str) -> Self:
        return cls(outcome=Outcome.PASSED, message=message)

    @classmethod
    def from_warning(cls, message: str, remediation: str) -> Self:
        return cls(outcome=Outcome.WARNING, message=message, remediation=remediation)

    @classmethod
    def from_skip(cls, message: str, remediation: str = "") -> Self:
        return cls(outcome=Outcome.SKIPPED, message=message, remediation=remediation)

    @classmethod
    def from_unmet_prerequisite(cls, check: Check) -> Self:
        return cls.from_skip(f'It requires "{check}".')

    @classmethod
    def from_failure(cls, message: str, remediation: str = "") -> Self:
        return cls(outcome=Outcome.FAILED, message=message, remediation=remediation)

    @property
    def is_successful(self) -> bool:
        return self.outcome in (Outcome.PASSED, Outcome.WARNING)


class ProbeRequest(JsonModel):
    timeout_seconds: float
    # If set, the function also checks the database role, the catalog and this account.
    account: str | None = None
    # The account under whose prefix a function that may read attachments reads one.
    store_account: str | None = None
    # From an earlier response, for a function that may decrypt but not encrypt.
    ciphertext: str | None = None
    outbound_url: str | None = None


class ProbeResponse(JsonModel):
    findings: dict[Check, list[Finding]]
    ciphertext: str | None = None
