"""`offramp catalog init`: draft a catalog from the schema, and mark every ambiguous table and column for review."""

import codecs
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from offramp.catalog.loader import parse_catalog_structure, read_catalog_text
from offramp.errors import Code, OfframpError
from offramp.postgres.database import Database
from offramp_cli.catalog_draft.catalog import CatalogAdditions, draft_new_catalog, extend_catalog
from offramp_cli.catalog_draft.sampling import SAMPLE_TIMEOUT_SECONDS

__all__ = ["CatalogAdditions", "replace_catalog_file", "write_draft"]


def write_draft(
    dsn: str,
    path: Path,
    *account_tables: str,
    account_key: str | None = None,
    account_columns: Sequence[str] = (),
    product_name: str | None = None,
) -> CatalogAdditions:
    """Write a new catalog to `path`, or extend the existing one, and return what was added.

    A new catalog requires one or two `account_tables`. `account_columns` hold the account's id under another name.
    """
    existing_text = read_catalog_text(path) if path.exists() else ""
    if not (existing_text.strip() or account_tables):
        raise OfframpError(
            Code.INVALID_REQUEST,
            "--account-table is required for a new catalog. Pass the table with one row for each customer.",
        )
    with replace(Database.from_dsn(dsn), statement_timeout_seconds=SAMPLE_TIMEOUT_SECONDS).open_session() as session:
        if existing_text.strip():
            text, additions = extend_catalog(session, existing_text, str(path), account_tables, account_columns)
        else:
            text, additions = draft_new_catalog(session, account_tables, account_key, account_columns, product_name)
    if additions:
        parse_catalog_structure(text, f"The draft was not written to {path}")
        replace_catalog_file(path, text)
    return additions


def replace_catalog_file(path: Path, text: str) -> None:
    """Replace `path` atomically, so that an interruption cannot lose the user's edits.

    Keeps its line endings, byte order mark and permissions.
    """
    path = path.resolve()
    old_content = path.read_bytes() if path.exists() else b""
    newline = "\r\n" if b"\r\n" in old_content else "\n"
    encoding = "utf-8-sig" if old_content.startswith(codecs.BOM_UTF8) else "utf-8"
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    temporary_path.write_text(text, encoding, newline=newline)
    if path.exists():
        shutil.copymode(path, temporary_path)
    temporary_path.replace(path)
