"""The table `export_files`, which has a row for each attachment. Its name, fields and statuses are public."""

from collections.abc import Collection
from enum import StrEnum

from offramp.engine.full.manifest import TableEntry
from offramp.engine.full.service_tables import ServiceTable


class FileStatus(StrEnum):
    INCLUDED = "included"
    MISSING = "missing"
    TOO_LARGE = "too_large"


FILE_TABLE = ServiceTable(
    "export_files",
    "The account's uploaded files. Each ZIP file has the rows of the files that it contains.",
    [
        ("table", "text", "The table whose row names the file."),
        ("attachment", "text", "Which of that table's attachments the file is."),
        ("row", "json", "That row's primary key, as an object; null if the table has no exported key."),
        ("path", "text", "The file's path in the ZIP file; null unless it is included."),
        ("size", "bigint", "The file's size in bytes; null if it is missing."),
        ("sha256", "text", "The SHA-256 of the file, in hexadecimal; null unless it is included."),
        ("status", "text", "included; missing, if the storage has no such file; or too_large."),
    ],
)


def build_file_table_entry(reserved_names: Collection[str]) -> TableEntry:
    """Return the manifest entry. Its name is prefixed with `offramp_` until it is not in `reserved_names`."""
    entry = FILE_TABLE.build_entry(reserved_names)
    *fields, status = entry.fields
    fields.append(status.copy_with_changes(values=tuple(member.value for member in FileStatus)))
    return entry.copy_with_changes(description=FILE_TABLE.description, primary_key=None, fields=fields)
