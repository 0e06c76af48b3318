"""The file names of a full export. Those derived from table names are safe to extract on any operating system."""

import re
from collections.abc import Iterable

MANIFEST_NAME = "manifest.json"

_UNSAFE_CHARACTER = re.compile(
    r"""[\x00-\x1f\x7f/\\:*?"<>|%~]   # not allowed in Windows, or used by the escapes below
      | ^\. | \.(?=\d{4,}$)           # a hidden file, or ambiguous with a sequence number
      | ^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).   # a device name in Windows""",
    re.VERBOSE | re.IGNORECASE,
)


def build_file_stems(table_names: Iterable[str]) -> list[str]:
    """Return a unique file stem for each of `table_names`, with unsafe characters percent-encoded.

    Names that differ only in case get a `~N` suffix, because they would overwrite each other on macOS and Windows.
    """
    stems, stem_counts = [], dict[str, int]()
    for table_name in table_names:
        stem = _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", table_name)
        count = stem_counts[stem.casefold()] = stem_counts.get(stem.casefold(), 0) + 1
        stems.append(stem if count == 1 else f"{stem}~{count}")
    return stems


def build_file_names(stem: str, sequence: int = 1) -> tuple[str, str]:
    """Return the JSON and CSV paths of a table's slice number `sequence`, counted from 1."""
    name = stem if sequence == 1 else f"{stem}.{sequence:04}"
    return f"json/{name}.json", f"csv/{name}.csv"
