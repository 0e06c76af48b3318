"""Loads a full export into PostgreSQL or DuckDB. The export is untrusted: none of its text is run as SQL."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from offramp.errors import Code, OfframpError
from offramp_cli.formatting import escape_unprintable
from offramp_cli.load.attachments import unpack_attachments
from offramp_cli.load.column_types import find_time_zone
from offramp_cli.load.reader import open_export
from offramp_cli.load.tables import build_tables
from offramp_cli.load.target import LoadRequest

__all__ = ["LoadReport", "load_export"]

_POSTGRES_DSN = re.compile(r"\s*(postgres(ql)?://|[a-z_]+\s*=)")
_DUCKDB_SUFFIXES = (".duckdb", ".ddb", ".db")


@dataclass(frozen=True)
class LoadReport:
    table_count: int
    row_count: int
    attachment_count: int  # in the export, whether or not they were unpacked
    consistent: bool  # as in the manifest
    notes: list[str]  # one for each type or key that differs from the manifest's


def load_export(
    path: Path,
    target: str,
    *,
    schema: str | None = None,
    replace: bool = False,
    attachments_directory: Path | None = None,
    cache_mb: int = 64,
    show_progress: Callable[[str], None] = lambda _: None,
) -> LoadReport:
    """Verify the export at `path`, and load it into `target`, a PostgreSQL DSN or the path of a DuckDB file.

    `cache_mb` is DuckDB's memory for rows, in MiB.
    Raises OfframpError, and leaves `target` unchanged, unless every row was loaded.
    """
    load_tables = _select_loader(target, cache_mb)
    with ExitStack() as stack:
        reader = stack.enter_context(open_export(path))
        manifest = reader.manifest
        tables = build_tables(manifest)
        request = LoadRequest(reader, tables, find_time_zone(manifest.timezone), schema, replace, show_progress)
        if attachments_directory:
            request.wait_for_verification()
            show_progress("Unpacking the attachments")
            stack.enter_context(unpack_attachments(reader.list_archive_paths(), attachments_directory, replace=replace))
        show_progress("Connecting")
        notes = load_tables(request)
    return LoadReport(
        table_count=len(tables),
        row_count=sum(table.row_count for table in manifest.tables),
        attachment_count=manifest.attachments.included_count if manifest.attachments else 0,
        consistent=manifest.consistent,
        notes=list(map(escape_unprintable, notes)),
    )


def _select_loader(target: str, cache_mb: int) -> Callable[[LoadRequest], list[str]]:
    if _POSTGRES_DSN.match(target):
        from offramp_cli.load.postgres_target import load_into_postgres

        return partial(load_into_postgres, target)
    path = Path(target).expanduser()
    if "://" in target or not _is_duckdb_path(path):
        # The message must not repeat `target`, which can be a DSN with a password.
        raise OfframpError(
            Code.INVALID_REQUEST,
            "The target must be a DSN, like postgresql://user@host/name, or a DuckDB file. A new file must be in an "
            f"existing directory, and have one of the suffixes {', '.join(_DUCKDB_SUFFIXES)}.",
        )
    from offramp_cli.load.duckdb_target import load_into_duckdb

    return partial(load_into_duckdb, path, cache_mb * 2**20)


def _is_duckdb_path(path: Path) -> bool:
    """A new file needs a suffix, or a database's name or another driver's DSN would be taken for its name."""
    if path.exists():
        return path.is_file()
    return path.suffix.lower() in _DUCKDB_SUFFIXES and path.parent.is_dir()
