"""The routes of the Delta Sharing protocol, as PROTOCOL.md of delta-io/delta-sharing specifies them."""

import base64
import json
import re
from typing import Annotated, Any
from urllib.parse import unquote

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.openapi.params import Query
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter
from pydantic import Field

from offramp.accounts.callers import Caller
from offramp.common.deployment import DELTA_SHARING_PATH_PREFIX
from offramp.common.models import JsonModel
from offramp.engine.warehouse.plan import TableEntry
from offramp.warehouse_export.delta_sharing.actions import CAPABILITIES_HEADER, ResponseFormat, encode_end_action
from offramp.warehouse_export.delta_sharing.names import SCHEMA_NAME
from offramp.warehouse_export.delta_sharing.query import (
    TableQuery,
    build_history_error,
    query_table,
    require_current_version,
)
from offramp.warehouse_export.delta_sharing.share import (
    get_share_name,
    get_shared_table,
    list_table_names,
    require_schema,
)
from offramp_functions.api.authentication import authenticate_read_key
from offramp_functions.bootstrap import get_service_context

router = APIGatewayHttpRouter()
SHARES_PATH = f"{DELTA_SHARING_PATH_PREFIX}/shares"
TABLES_PATH = f"{SHARES_PATH}/<share>/schemas/<schema>/tables"
TABLE_PATH = f"{TABLES_PATH}/<table>"

_VERSION_HEADER = "Delta-Table-Version"
_NDJSON_TYPE = "application/x-ndjson"
_VERSION_RESPONSES: Any = {200: {"description": f"No body. The version is in the header {_VERSION_HEADER}."}}
_ACTION_RESPONSES: Any = {
    200: {"description": "One action in each line.", "content": {_NDJSON_TYPE: {"schema": {"type": "string"}}}}
}
_GZIP_PATTERN = re.compile(r"(^|,)gzip(?!;q=0(\.0*)?(,|$))")

MaxResults = Annotated[int | None, Query(alias="maxResults", ge=0, description="By default all items.")]
PageToken = Annotated[str, Query(alias="pageToken", pattern="^[0-9]{0,9}$")]


class SharedObject(JsonModel):
    """A share, a schema or a table."""

    name: str
    schema_name: str | None = Field(default=None, alias="schema", exclude_if=lambda name: name is None)
    share: str | None = Field(default=None, exclude_if=lambda name: name is None)


class SharedObjectPage(JsonModel):
    items: list[SharedObject]
    next_page_token: str | None = Field(default=None, exclude_if=lambda token: token is None)


class ShareResponse(JsonModel):
    share: SharedObject


@router.get(SHARES_PATH, operation_id="list_shares", summary="List the one share")
def list_shares(max_results: MaxResults = None, page_token: PageToken = "") -> SharedObjectPage:
    authenticate_read_key(router.current_event)
    return _build_page([SharedObject(name=get_share_name(get_service_context()))], max_results, page_token)


@router.get(f"{SHARES_PATH}/<share>", operation_id="get_share", summary="Get the share")
def get_share(share: str) -> ShareResponse:
    _authenticate_request(share)
    return ShareResponse(share=SharedObject(name=get_share_name(get_service_context())))


@router.get(f"{SHARES_PATH}/<share>/schemas", operation_id="list_schemas", summary="List the one schema")
def list_schemas(share: str, max_results: MaxResults = None, page_token: PageToken = "") -> SharedObjectPage:
    _authenticate_request(share)
    schema = SharedObject(name=SCHEMA_NAME, share=get_share_name(get_service_context()))
    return _build_page([schema], max_results, page_token)


@router.get(f"{SHARES_PATH}/<share>/all-tables", operation_id="list_all_tables", summary="List the share's tables")
def list_all_tables(share: str, max_results: MaxResults = None, page_token: PageToken = "") -> SharedObjectPage:
    return list_tables(share, SCHEMA_NAME, max_results, page_token)


@router.get(TABLES_PATH, operation_id="list_tables", summary="List the schema's tables")
def list_tables(
    share: str, schema: str, max_results: MaxResults = None, page_token: PageToken = ""
) -> SharedObjectPage:
    caller, context = _authenticate_request(share, schema), get_service_context()
    tables = [
        SharedObject(name=name, schema_name=SCHEMA_NAME, share=get_share_name(context))
        for name in list_table_names(context, caller)
    ]
    return _build_page(tables, max_results, page_token)


@router.get(
    f"{TABLE_PATH}/version",
    operation_id="get_table_version",
    summary="Get a table's version",
    responses=_VERSION_RESPONSES,
)
def get_table_version(share: str, schema: str, table: str) -> Response[Any]:
    entry = _get_table_entry(share, schema, table)
    if "startingTimestamp" in router.current_event.query_string_parameters:
        raise build_history_error("startingTimestamp")
    return Response(200, "text/plain", "", {_VERSION_HEADER: str(entry.version)})


@router.head(
    TABLE_PATH,
    operation_id="head_table",
    summary="Get a table's version, for older clients",
    responses=_VERSION_RESPONSES,
)
def get_table_version_with_head(share: str, schema: str, table: str) -> Response[Any]:
    return get_table_version(share, schema, table)


@router.get(
    f"{TABLE_PATH}/metadata",
    operation_id="get_table_metadata",
    summary="Get a table's schema",
    responses=_ACTION_RESPONSES,
)
def get_table_metadata(share: str, schema: str, table: str, version: int | None = None) -> Response[Any]:
    entry, response_format = _get_table_entry(share, schema, table), _get_response_format()
    require_current_version(entry, version, router.current_event.query_string_parameters.get("timestamp"))
    body = response_format.encode_header(entry) + (encode_end_action() if response_format.has_end_action else b"")
    return _build_action_response(entry.version, response_format, body)


@router.post(
    f"{TABLE_PATH}/query",
    operation_id="query_table",
    summary="List a table's files with links",
    responses=_ACTION_RESPONSES,
)
def list_table_files(share: str, schema: str, table: str, query: TableQuery) -> Response[Any]:
    caller, response_format = _authenticate_request(share, schema), _get_response_format()
    accepted_encodings = router.current_event.headers.get("accept-encoding", "").lower().replace(" ", "")
    accepts_gzip = bool(_GZIP_PATTERN.search(accepted_encodings))
    version, body = query_table(
        get_service_context(), caller, unquote(table), query, response_format, accepts_gzip=accepts_gzip
    )
    return _build_action_response(version, response_format, body, is_compressed=accepts_gzip)


@router.get(f"{TABLE_PATH}/changes", include_in_schema=False)
def reject_change_feed(share: str, schema: str, table: str) -> Response[Any]:
    _get_table_entry(share, schema, table)
    raise build_history_error("changes")


def add_protocol_error_fields(body: str) -> str:
    """Return the API's error `body` with the two top-level keys that the protocol prescribes."""
    error = json.loads(body)["error"]
    return json.dumps({"errorCode": error["code"], "message": error["message"], "error": error})


def _authenticate_request(share: str, schema: str = SCHEMA_NAME) -> Caller:
    caller = authenticate_read_key(router.current_event)
    require_schema(get_service_context(), share, schema)
    return caller


def _get_table_entry(share: str, schema: str, table: str) -> TableEntry:
    return get_shared_table(get_service_context(), _authenticate_request(share, schema), unquote(table)).hosted.entry


def _get_response_format() -> ResponseFormat:
    return ResponseFormat.from_capabilities(router.current_event.headers.get(CAPABILITIES_HEADER, ""))


def _build_page(items: list[SharedObject], max_results: int | None, page_token: str) -> SharedObjectPage:
    start = int(page_token or 0)
    stop = len(items) if max_results is None else start + max_results
    return SharedObjectPage(items=items[start:stop], next_page_token=str(stop) if stop < len(items) else None)


def _build_action_response(
    version: int, response_format: ResponseFormat, body: bytes, *, is_compressed: bool = False
) -> Response[Any]:
    headers = {_VERSION_HEADER: str(version), CAPABILITIES_HEADER: response_format.capabilities}
    if is_compressed:
        # Encoded here, because the resolver's response validation would decode bytes as UTF-8.
        headers["Content-Encoding"], body = "gzip", base64.b64encode(body)
    response = Response(200, f"{_NDJSON_TYPE}; charset=utf-8", body.decode(), headers)
    response.base64_encoded = is_compressed
    return response
