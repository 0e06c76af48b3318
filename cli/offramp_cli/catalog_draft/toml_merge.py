"""Add entries to an edited catalog, preserving its comments, formatting and line order."""

from collections.abc import Mapping
from typing import Any

import tomlkit
from tomlkit.items import Comment, Table, Whitespace

from offramp_cli.catalog_draft.tables import ColumnsDraft
from offramp_cli.catalog_draft.toml_writer import render_attachment_comment, render_reasons_section


def merge_entries(
    text: str, reasons_by_section: Mapping[str, Mapping[str, str]], new_columns: Mapping[str, ColumnsDraft]
) -> str:
    """Return the catalog `text` with the new entries. A missing section of `reasons_by_section` is appended.

    The keys of `new_columns` must equal the keys under [tables] in `text`.
    """
    document: Any = tomlkit.parse(text)
    new_sections = []
    for section_name, reasons in reasons_by_section.items():
        if section_name in document:
            for table_name, reason in reasons.items():
                insert_entry(document[section_name], table_name, reason)
        elif reasons:
            new_sections.append(render_reasons_section(section_name, reasons))
    for table_key, draft in new_columns.items():
        section = document["tables"][table_key]
        section["columns"].extend(draft.safe)
        for column, reason in draft.under_review.items():
            item = tomlkit.item(reason)
            item.trivia.trail += render_attachment_comment(draft, column)
            if "review" in section:
                insert_entry(section["review"], column, item)
            else:
                insert_entry(section, tomlkit.key(["review", column]), item)
    return "\n".join([document.as_string().removesuffix("\n") + "\n", *new_sections])


def insert_entry(section: Any, key: Any, value: object) -> None:
    """Insert `key` above the trailing comments of `section`.

    Those comments may be a proposed section. A key below them would belong to that section once it is uncommented.
    """
    body = section.value.body if isinstance(section, Table) else []
    trailing_items = []
    while body and isinstance(body[-1][1], Comment | Whitespace):
        trailing_items.append(body.pop())
    if isinstance(section, Table):
        section.append(key, value)
    else:
        section[key] = value
    body.extend(reversed(trailing_items))
