"""Reads back a log that `delta_log` wrote, to find out which files and columns a reader would see."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from offramp.formats.delta_log import POINTER_NAME

_OBJECT_NAME = re.compile(r"([0-9]{20})\.(json|checkpoint\.parquet)")


class InvalidLogError(Exception):
    """The message follows the name of the log's directory, as in "lacks version 7"."""


@dataclass(frozen=True)
class LoggedTable:
    fields: list[tuple[str, str]]  # name and type
    sizes_by_path: dict[str, int]  # the paths are relative to the table's directory


def find_latest_version(log_directory: Path) -> int | None:
    matches = (_OBJECT_NAME.fullmatch(path.name) for path in log_directory.glob("*"))
    return max((int(match[1]) for match in matches if match), default=None)


def list_version_objects(log_directory: Path, version: int) -> list[Path]:
    """Return the checkpoint and the entries of `version`, in order. Raises InvalidLogError if one is absent."""
    paths = []
    while not (checkpoint_path := log_directory / f"{version:020}.checkpoint.parquet").is_file():
        paths.append(log_directory / f"{version:020}.json")
        if not paths[-1].is_file():
            raise InvalidLogError(f"lacks version {version}")
        version -= 1
    return [checkpoint_path, *reversed(paths)]


def read_version(log_directory: Path, version: int) -> LoggedTable:
    """Replay the log up to `version`. Raises InvalidLogError."""
    fields: list[tuple[str, str]] = []
    sizes_by_path = {}
    for path in list_version_objects(log_directory, version):
        try:
            for action in _read_actions(path):
                if metadata := action.get("metaData"):
                    fields = [
                        (field["name"], field["type"]) for field in json.loads(metadata["schemaString"])["fields"]
                    ]
                if added_file := action.get("add"):
                    sizes_by_path[unquote(added_file["path"])] = added_file["size"]
                if removed_file := action.get("remove"):
                    sizes_by_path.pop(unquote(removed_file["path"]), None)
        except (ValueError, KeyError, TypeError, AttributeError, OSError, RecursionError):
            raise InvalidLogError(f"has a corrupt {path.name}") from None
    return LoggedTable(fields, sizes_by_path)


def validate_pointer(log_directory: Path) -> None:
    """Raise InvalidLogError if `_last_checkpoint` names a checkpoint that does not exist, which stops some readers."""
    pointer_path = log_directory / POINTER_NAME
    if pointer_path.exists():
        try:
            checkpoint_name = f"{json.loads(pointer_path.read_bytes())['version']:020d}.checkpoint.parquet"
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InvalidLogError(f"has a corrupt {POINTER_NAME}") from None
        if not (log_directory / checkpoint_name).is_file():
            raise InvalidLogError(f"lacks {checkpoint_name}, which {POINTER_NAME} names")


def _read_actions(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        if path.suffix == ".json":
            yield from map(json.loads, file)
            return
        import pyarrow.parquet as pq  # only a checkpoint needs this slow import

        for batch in pq.ParquetFile(file).iter_batches(use_threads=False):
            yield from batch.to_pylist()
