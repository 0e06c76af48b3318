"""The transaction log of a Delta Lake table, written with PUT alone: no listing, read or delete.

A version that directly follows the destination's last one is a JSON entry with the difference. Any other version is
self-contained: it begins with a checkpoint, so that it does not depend on which earlier entries have arrived.
"""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote
from uuid import NAMESPACE_URL, uuid5

from offramp.common.clock import to_epoch_ms

LOG_DIRECTORY = "_delta_log/"
POINTER_NAME = "_last_checkpoint"
PROTOCOL = {"minReaderVersion": 1, "minWriterVersion": 2}
# Bounds the number of entries that a reader replays. Spark's default.
CHECKPOINT_INTERVAL = 10

_Action = dict[str, dict[str, Any]]


class DataFile(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def row_count(self) -> int: ...
    @property
    def size(self) -> int: ...


class SchemaField(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def type(self) -> str: ...


class TableState(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def fields(self) -> Sequence[SchemaField]: ...
    @property
    def files(self) -> Sequence[DataFile]: ...


class LogObject(NamedTuple):
    path: str
    content: bytes
    # `_last_checkpoint`, the only object that is overwritten. Readers that list the log do not need it to be current.
    is_pointer: bool = False


def choose_next_version(previous_version: int | None, reserved_version: int | None, now: datetime) -> int:
    """Return the number of a table's next version. The caller stores it before it writes any log object.

    `previous_version` is the last version known to be in the destination, and `reserved_version` the last result of
    this function for the table.
    """
    if previous_version is not None and previous_version == reserved_version:
        return previous_version + 1
    # Athena and Snowflake apply consecutive entries without looking for a newer checkpoint. Skipping a number keeps
    # them from applying this version to an unknown one. The clock keeps numbers unique if `reserved_version` is lost.
    return max((reserved_version or 0) + 2, to_epoch_ms(now))


def build_log_objects(
    directory: str, table: TableState, previous: TableState | None, created_at: datetime
) -> list[LogObject]:
    """Return the objects that make `table` the current version in `directory`, to be written in this order.

    `previous` is the last state of which the destination is known to have every object, or None. Later versions may
    or may not have arrived. After each object, a reader sees either the version before the call or `table`.
    """
    if previous and previous.version == table.version:
        return []
    if previous and previous.version > table.version:
        raise ValueError(f"Table {table.name}: version={table.version} is below previous version={previous.version}.")
    timestamp_ms = to_epoch_ms(created_at)
    # BigQuery requires the protocol in the last entry.
    header: list[_Action] = [{"protocol": PROTOCOL}, {"metaData": build_metadata(table)}]
    adds = {file.path: _build_add_action(directory, file, timestamp_ms) for file in table.files}
    previous_files = previous.files if previous else []
    removes = [_build_remove_action(directory, file, timestamp_ms) for file in previous_files if file.path not in adds]

    is_consecutive = previous is not None and table.version == previous.version + 1
    unchanged_paths = {file.path for file in previous_files} if is_consecutive else set()
    actions = [
        {"commitInfo": {"timestamp": timestamp_ms, "operation": "WRITE", "operationParameters": {}}},
        *header,
        *removes,
        *(action for path, action in adds.items() if path not in unchanged_paths),
    ]
    path_stem = f"{directory}{LOG_DIRECTORY}{table.version:020}"
    entry = LogObject(f"{path_stem}.json", "".join(_to_json(action) + "\n" for action in actions).encode())
    if is_consecutive and table.version % CHECKPOINT_INTERVAL:
        return [entry]

    checkpoint_actions = [*header, *({"add": action["add"] | {"dataChange": False}} for action in adds.values())]
    checkpoint = LogObject(f"{path_stem}.checkpoint.parquet", _encode_checkpoint(checkpoint_actions))
    pointer_content = _to_json({"version": table.version, "size": len(checkpoint_actions)}).encode()
    pointer = LogObject(f"{directory}{LOG_DIRECTORY}{POINTER_NAME}", pointer_content, is_pointer=True)
    # The protocol puts the entry first, but readers reject an entry after a gap until its checkpoint exists.
    return [entry, checkpoint, pointer] if is_consecutive else [checkpoint, entry, pointer]


def build_metadata(table: TableState) -> dict[str, Any]:
    """Return the body of the `metaData` action."""
    fields = [{"name": field.name, "type": field.type, "nullable": True, "metadata": {}} for field in table.fields]
    return {
        # Derived from the name, so that it stays the same in a prefix that is used again.
        "id": str(uuid5(NAMESPACE_URL, f"offramp:table:{table.name}")),
        "name": table.name,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": _to_json({"type": "struct", "fields": fields}),
        "partitionColumns": [],
        "configuration": {},
    }


def build_file_stats(file: DataFile) -> str:
    """Return the `stats` of an `add` action, from which readers answer `count(*)`."""
    return _to_json({"numRecords": file.row_count})


def _build_add_action(directory: str, file: DataFile, timestamp_ms: int) -> _Action:
    details = {"modificationTime": timestamp_ms, "stats": build_file_stats(file)}
    return {"add": _describe_file(directory, file) | details}


def _build_remove_action(directory: str, file: DataFile, timestamp_ms: int) -> _Action:
    return {"remove": _describe_file(directory, file) | {"deletionTimestamp": timestamp_ms}}


def _describe_file(directory: str, file: DataFile) -> dict[str, Any]:
    # The path is a URI reference, which readers decode.
    path = quote(file.path.removeprefix(directory), safe="/=")
    return {"path": path, "partitionValues": {}, "size": file.size, "dataChange": True}


def _to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _encode_checkpoint(actions: Sequence[_Action]) -> bytes:
    # Imported late: most functions have no pyarrow.
    import pyarrow as pa
    import pyarrow.parquet as pq

    string, long, boolean = pa.string(), pa.int64(), pa.bool_()
    string_map = pa.map_(string, string)
    file_fields = {"path": string, "partitionValues": string_map, "size": long, "dataChange": boolean}
    fields_by_action = {
        "txn": {"appId": string, "version": long, "lastUpdated": long},
        "add": file_fields | {"modificationTime": long, "stats": string, "tags": string_map},
        "remove": file_fields | {"deletionTimestamp": long},
        "metaData": {
            "id": string,
            "name": string,
            "description": string,
            "format": pa.struct({"provider": string, "options": string_map}),
            "schemaString": string,
            "partitionColumns": pa.list_(string),
            "configuration": string_map,
            "createdTime": long,
        },
        "protocol": {"minReaderVersion": pa.int32(), "minWriterVersion": pa.int32()},
    }
    schema = pa.schema({name: pa.struct(fields) for name, fields in fields_by_action.items()})
    output = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(actions, schema), output, store_schema=False)
    return bytes(output.getvalue())
