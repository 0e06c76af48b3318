"""Path and query parameters that several routes share."""

import re
from typing import Annotated

from aws_lambda_powertools.event_handler.openapi.params import Query

from offramp.common.deployment import MANAGEMENT_PATH_PREFIX
from offramp.common.ids import ID_PATTERN
from offramp.errors import Code, OfframpError

ACCOUNT_PATH = f"{MANAGEMENT_PATH_PREFIX}/<account>"

Redirect = Annotated[
    bool, Query(description="false returns the link as JSON, for clients that would forward the key on a redirect.")
]
PageCursor = Annotated[str | None, Query(pattern=ID_PATTERN, description="The last id of the previous page.")]
FileCursor = Annotated[int, Query(ge=0, le=999_999_999, description="The last file number of the previous page.")]
PageSize = Annotated[int, Query(ge=1, le=100)]


def parse_record_id(raw_value: str) -> str:
    """Return `raw_value` if it is a well-formed id. A malformed id is reported like one that does not exist."""
    if not re.fullmatch(ID_PATTERN, raw_value, re.ASCII):
        raise OfframpError(Code.NOT_FOUND, "The account has nothing with this id. Check it.")
    return raw_value


def parse_file_number(raw_value: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", raw_value):
        raise OfframpError(Code.NOT_FOUND, "Files and parts are identified by their number, starting at 1.")
    return int(raw_value)
