"""The stable error codes, and the exception that carries one."""

from enum import StrEnum
from typing import Self


class Code(StrEnum):
    """An error code, with its HTTP status and its description."""

    status: int
    description: str

    def __new__(cls, name: str, status: int = 500, description: str = "") -> Self:
        code = str.__new__(cls, name)
        code._value_, code.status, code.description = name, status, description
        return code

    INVALID_REQUEST = "INVALID_REQUEST", 400, "A field, header or argument is missing or invalid."
    REQUEST_TOO_LARGE = "REQUEST_TOO_LARGE", 413, "The request body exceeds the size limit."
    KEY_MISSING = "KEY_MISSING", 401, "The request has no export key or read key."
    KEY_INVALID = "KEY_INVALID", 401, "The key is malformed, unknown or of the wrong kind."
    KEY_EXPIRED = "KEY_EXPIRED", 401, "The key has expired."
    KEY_REVOKED = "KEY_REVOKED", 401, "The key was revoked."
    LINK_EXPIRED = "LINK_EXPIRED", 401, "The portal link was already used, or the link or session has expired."
    FORBIDDEN = "FORBIDDEN", 403, "The actor is not authorized for this operation."
    ACCOUNT_CLOSED = "ACCOUNT_CLOSED", 403, "The account is closed."
    PLAN_EXCLUDED = "PLAN_EXCLUDED", 403, "The account's plan does not include the warehouse export."
    WRONG_REGION = "WRONG_REGION", 403, "The account's data region differs from the stack's."
    NOT_FOUND = "NOT_FOUND", 404, "The route, job, run, key or file does not exist for this account."
    ACCOUNT_NOT_FOUND = "ACCOUNT_NOT_FOUND", 404, "The account does not exist in the database."
    WAREHOUSE_NOT_SET_UP = "WAREHOUSE_NOT_SET_UP", 404, "The account has no warehouse export configured."
    METHOD_NOT_ALLOWED = "METHOD_NOT_ALLOWED", 405, "The route does not support this HTTP method."
    NOT_READY = "NOT_READY", 409, "The job or run has not succeeded, so it has no files."
    CONFLICT = "CONFLICT", 409, "The request conflicts with the current state."
    FULL_EXPORT_TOO_LARGE = "FULL_EXPORT_TOO_LARGE", 409, "The account exceeds the direct download's size limit."
    EXPIRED = "EXPIRED", 410, "The files have expired or were withdrawn."
    RATE_LIMITED = "RATE_LIMITED", 429, "A rate limit was exceeded, or a direct download is already in progress."

    CATALOG_INVALID = "CATALOG_INVALID", 500, "The catalog is invalid, or contains SQL that could leak rows."
    SCHEMA_MISMATCH = "SCHEMA_MISMATCH", 500, "A listed table or column is missing, unreadable or of a changed type."
    ROW_SECURITY = "ROW_SECURITY", 500, "Row-level security would hide rows from the export's role."
    EVENTS_INVALID = "EVENTS_INVALID", 500, "An event has no id, ts or received_at."
    ROW_TOO_LARGE = "ROW_TOO_LARGE", 500, "A row or a part exceeds the size limit."
    QUERY_FAILED = "QUERY_FAILED", 500, "A database query failed or timed out."
    TOO_MANY_ATTACHMENTS = "TOO_MANY_ATTACHMENTS", 500, "The account has more attachments than one export can hold."
    ATTACHMENTS_DENIED = "ATTACHMENTS_DENIED", 500, "A store of attachments denied access, or is misconfigured."
    ATTACHMENTS_UNAVAILABLE = "ATTACHMENTS_UNAVAILABLE", 503, "A store of attachments is unreachable or failing."
    DATABASE_UNAVAILABLE = "DATABASE_UNAVAILABLE", 503, "The database is unreachable, or closed the connection."
    DATABASE_BUSY = "DATABASE_BUSY", 503, "The export conflicted with a migration, or all its connections are in use."
    REPLICA_LAGGING = "REPLICA_LAGGING", 503, "The replica has not yet replayed a reported erasure."

    ENDPOINT_REFUSED = "ENDPOINT_REFUSED", 422, "The store's endpoint is not a public HTTPS address."
    ROLE_REFUSED = "ROLE_REFUSED", 422, "The role cannot be assumed, or is not safe to use."
    DELIVERY_REFUSED = "DELIVERY_REFUSED", 422, "The customer's store rejected the file."
    STORE_UNAVAILABLE = "STORE_UNAVAILABLE", 424, "The customer's store is unreachable or failing."

    CANCELLED = "CANCELLED", 409, "The job or run was cancelled."
    WORKFLOW_STOPPED = "WORKFLOW_STOPPED", 500, "The workflow was aborted, timed out or exhausted its retries."
    VERIFICATION_FAILED = "VERIFICATION_FAILED", 500, "An export's files do not match its manifest."
    SERVICE_UNAVAILABLE = "SERVICE_UNAVAILABLE", 503, "An AWS service that Offramp needs is failing or throttling."
    INTERNAL = "INTERNAL", 500, "An unexpected error occurred."


class OfframpError(Exception):
    """An expected failure. `message` states the cause and the remediation, and contains no row value, key or secret.

    `field` is the request field that the error refers to; `message` does not repeat it. `store_code` is the error code
    that the customer's store returned. `retry_after` is in seconds.
    """

    def __init__(
        self,
        code: Code,
        message: str,
        *,
        field: str | None = None,
        store_code: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        # Worker processes pickle errors. Unpickling calls the class with these arguments, then restores the attributes.
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.field = field
        self.store_code = store_code
        self.retry_after = retry_after

    @property
    def is_retryable(self) -> bool:
        """Whether the error is transient, so that a retry can succeed."""
        return self.code.status == 503 or self.code is Code.STORE_UNAVAILABLE

    def __str__(self) -> str:
        return self.message
