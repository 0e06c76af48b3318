"""Parsing a DSN. No error message contains any part of its password, also if libpq splits it in the wrong place."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from offramp.errors import Code, OfframpError

_MALFORMED_MESSAGE = (
    "The DSN is malformed; write it as postgresql://user:password@host:5432/database, and percent-encode the special "
    "characters of the user and the password: @ as %40, / as %2F, % as %25."
)
_UNKNOWN_PARAMETER = re.compile(r'(?:invalid URI query parameter:|invalid connection option) "([\w.-]+)"\s*')
# libpq ends the password at the first @ or /, so the text before a later @ can be a part of it.
_LATE_AT_SIGN = re.compile(r"\w+://[^@/]*[@/].*@", re.DOTALL)
_LATE_AT_SIGN_BEFORE_QUERY = re.compile(r"\w+://[^@/]*[@/][^?]*@")


def parse_dsn(dsn: str) -> dict[str, Any]:
    """Return the libpq parameters of `dsn`. Raises INVALID_REQUEST, without libpq's message, which quotes the DSN."""
    dsn = dsn.strip()
    try:
        parameters = conninfo_to_dict(dsn)
    except (psycopg.ProgrammingError, UnicodeError) as error:
        match = _UNKNOWN_PARAMETER.fullmatch(str(error))
        message = _describe_unknown_parameter(dsn, match[1]) if match else _MALFORMED_MESSAGE
        raise OfframpError(Code.INVALID_REQUEST, message) from None
    # Connecting would send that part to a name server, and quote it in the error.
    if _LATE_AT_SIGN_BEFORE_QUERY.match(dsn):
        raise OfframpError(Code.INVALID_REQUEST, _MALFORMED_MESSAGE)
    return parameters


def _describe_unknown_parameter(dsn: str, name: str) -> str:
    if _LATE_AT_SIGN.match(dsn):
        return _MALFORMED_MESSAGE
    if re.search(rf"password\s*=\s*[^\s'&]*[\s&]+{re.escape(name)}\s*=", dsn):
        return (
            "The DSN has an unknown parameter directly after the password. Remove it; if it is a part of the password, "
            "put that in single quotes or, in a URI, percent-encode it."
        )
    return f"The DSN has the parameter {name}, which PostgreSQL's client library does not know. Remove it."
