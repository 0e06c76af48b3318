"""Translation of PostgreSQL errors into `OfframpError`."""

import psycopg
from psycopg import errors

from offramp.errors import Code, OfframpError

# Cardinality violations, data exceptions, exceeded program limits, exceptions that a function raises, and corrupt data.
_ROW_ERROR_SQLSTATES = ("21", "22", "54", "P0", "XX001")
ENCODING_SQLSTATES = ("22021", "22P05")
SIZE_LIMIT_SQLSTATE = "54000"


class RowError(OfframpError):
    """An error that the content of a single row can cause."""

    sqlstate = ""


class InvalidValueError(RowError):
    """A data exception (SQLSTATE class 22), such as a value that is invalid for the type it is cast to."""


class PrivilegeError(OfframpError):
    """The role lacks a privilege on a schema, a table or a function."""


def translate_error(error: psycopg.Error, subject: str, *, no_rows_read: bool = False) -> OfframpError:
    """Return the `OfframpError` for `error`, with `subject` as the prefix of its message.

    Unless `no_rows_read`, only server messages that refer to names are included: the others can quote a row's values.
    """
    sqlstate, server_message = error.sqlstate or "", error.diag.message_primary or ""
    cause = f"{subject}: {server_message}"
    if isinstance(error, errors.InsufficientPrivilege) and error.diag.source_function == "check_enable_rls":
        return OfframpError(
            Code.ROW_SECURITY,
            f"{cause}. Rows would be silently omitted; grant BYPASSRLS to the export's role or, "
            "if the table is read through a view that is not security_invoker, to the view's owner.",
        )
    if isinstance(error, errors.InsufficientPrivilege):
        return PrivilegeError(Code.SCHEMA_MISMATCH, f"{cause}. Grant the export's role USAGE and SELECT.")
    if isinstance(error, errors.UndefinedTable | errors.UndefinedColumn):
        return OfframpError(Code.SCHEMA_MISMATCH, f"{cause}. Update the catalog.")
    if sqlstate.startswith("42") or isinstance(error, errors.ReadOnlySqlTransaction):
        return OfframpError(Code.CATALOG_INVALID, f"{cause}. Correct the catalog's SQL.")
    if isinstance(error, errors.LockNotAvailable):
        return OfframpError(Code.DATABASE_BUSY, f"{subject}: the table is locked, possibly by a migration. Try again.")
    if sqlstate.startswith("40"):
        return OfframpError(Code.DATABASE_BUSY, f"{cause}. Try again; on a replica, enable hot_standby_feedback.")
    if isinstance(error, errors.QueryCanceled):
        return OfframpError(Code.QUERY_FAILED, f"{cause}. `offramp catalog check` lists missing indexes.")
    if isinstance(error, errors.ConfigurationLimitExceeded):
        return OfframpError(
            Code.QUERY_FAILED,
            f"{subject}: the query exceeded a database limit, such as temp_file_limit. "
            "Raise the limit for the export's role; `offramp catalog check` lists missing indexes.",
        )
    if sqlstate.startswith("53"):
        resource = {"53100": "disk space", "53200": "memory", "53300": "connections"}.get(sqlstate, "resources")
        return OfframpError(
            Code.DATABASE_UNAVAILABLE, f"{subject}: the database ran out of {resource}. Free some and try again."
        )
    if not sqlstate or sqlstate.startswith(("08", "57", "25P")):
        return OfframpError(Code.DATABASE_UNAVAILABLE, f"{subject}: the database closed the connection. Try again.")
    error_type = InvalidValueError if sqlstate.startswith("22") else OfframpError
    # An error with a context but no statement position comes from a function, which can read rows during planning.
    if no_rows_read and (error.diag.statement_position or not error.diag.context):
        code = Code.CATALOG_INVALID if error_type is InvalidValueError else Code.QUERY_FAILED
        return error_type(code, f"{cause}. {_get_remediation(error)}")
    failure = f"{subject}: the query failed with {type(error).__name__} (SQLSTATE {sqlstate})"
    if not sqlstate.startswith(_ROW_ERROR_SQLSTATES):
        return OfframpError(Code.QUERY_FAILED, f"{failure}; see the database's log.")
    if sqlstate in ENCODING_SQLSTATES:
        remediation = "A value, name or comment has bytes that cannot be converted to UTF-8. Correct it"
    else:
        remediation = "Correct the row that causes it, or change the catalog's SQL to handle that row"
    row_error_type = InvalidValueError if sqlstate.startswith("22") else RowError
    row_error = row_error_type(Code.QUERY_FAILED, f"{failure}. {remediation}; the database's log has the details.")
    row_error.sqlstate = sqlstate
    return row_error


def _get_remediation(error: psycopg.Error) -> str:
    if isinstance(error, errors.FeatureNotSupported) and error.diag.source_function == "get_relation_info":
        return "A replica has no rows of an unlogged table: make it logged, exclude it, or read from the primary."
    return error.diag.message_hint or "Correct the catalog's SQL."
