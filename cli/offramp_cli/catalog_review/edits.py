"""Apply an answer to a catalog's text, preserving its comments, formatting and line order."""

import re
import tomllib
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tomlkit

from offramp.catalog.names import find_name
from offramp_cli.catalog_draft.attachments import AttachmentProposal
from offramp_cli.catalog_draft.proposals import Proposal, accept_proposal, list_proposals, remove_proposal
from offramp_cli.catalog_draft.scopes import Settings
from offramp_cli.catalog_draft.toml_merge import insert_entry, merge_entries
from offramp_cli.catalog_draft.toml_writer import render_store_section
from offramp_cli.catalog_review.questions import ColumnQuestion, TableQuestion

# The draft writes this line under [events.fields] for a column that is under review.
_WITHHELD_FIELD_PATTERN = re.compile(r"^# (\w+ = .+)  # once you have reviewed that column$", re.MULTILINE)
_OBJECT_KEY_REASON = "Where the file is stored. The file itself is exported."


def export_column(text: str, question: ColumnQuestion) -> str:
    document: Any = tomlkit.parse(text)
    columns = document["tables"][question.table]["columns"]
    if not find_name(question.column, columns):
        columns.append(question.column)
    return _enable_event_fields(_remove_entry(document.as_string(), question.key_path), question.column)


def drop_column(text: str, question: ColumnQuestion, reason: str) -> str:
    document: Any = tomlkit.parse(text)
    section = document["tables"][question.table]
    if "dropped" not in section:
        insert_entry(section, tomlkit.key(["dropped", question.column]), reason)
    elif question.column not in section["dropped"]:
        insert_entry(section["dropped"], question.column, reason)
    appended_text = _remove_entry(document.as_string(), question.key_path)
    # On the question's line, the entry stays with its comments. That is valid only among dotted keys.
    entry = f"{tomlkit.key(['dropped', question.column]).as_string()} = {tomlkit.item(reason).as_string()}"
    same_line_text = _remove_entry(text, question.key_path, entry)
    with suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(same_line_text) == tomllib.loads(appended_text):
            return same_line_text
    return appended_text


def attach_column(text: str, question: ColumnQuestion, proposal: AttachmentProposal, store_name: str) -> str:
    """Drop the question's column, and add `proposal` as an attachment in the store `store_name`."""
    document: Any = tomlkit.parse(_remove_attachment_comment(text, question, proposal))
    section = document["tables"][question.table]
    entry = tomlkit.parse(proposal.format_entry(store_name) + "\n")["attachments"][proposal.name]
    name = question.column if proposal.name in section.get("attachments", {}) else proposal.name
    if "attachments" in section:
        insert_entry(section["attachments"], name, entry)
    else:
        insert_entry(section, tomlkit.key(["attachments", name]), entry)
    return drop_column(document.as_string(), question, _OBJECT_KEY_REASON)


def add_store(text: str, name: str, settings: Settings) -> str:
    """Append the store `name`, and remove the draft's proposal for one."""
    for proposal in list_proposals(text):
        if proposal.key == ("stores", name):
            text = remove_proposal(text, proposal)
    return f"{text.rstrip()}\n\n{render_store_section(name, settings)}"


def exclude_table(text: str, question: TableQuestion, reason: str) -> str:
    if question.proposal:
        text = remove_proposal(text, question.proposal)
    return merge_entries(_remove_entry(text, ("review", question.table)), {"excluded": {question.table: reason}}, {})


def accept_setting(text: str, proposal: Proposal) -> str:
    text = accept_proposal(text, proposal)
    return _enable_event_fields(text) if proposal.key == ("events",) else text


def replace_scope(proposal: Proposal, key: str, value: str | bool) -> Proposal:
    """Return the table's `proposal` with `key = value` as its scope. It keeps `shared`, unless `key` is "global"."""
    document: Any = tomlkit.parse(proposal.toml)
    section = document["tables"][proposal.key[1]]
    for old_key in ("where", "via", "global", "unowned", *(["shared"] if key == "global" else [])):
        section.pop(old_key, None)
    # The comments are the evidence for the old scope.
    header, _, body = re.sub(r"(?m)^#.*\n", "", document.as_string()).partition("\n")
    return replace(proposal, toml=f"{header}\n{tomlkit.dumps({key: value})}{body}", required_tables=())


def replace_value(proposal: Proposal, value: str) -> Proposal:
    """Return `proposal`, which has a single setting, with `value` for it."""
    document: Any = tomlkit.parse(proposal.toml)
    section = document.get(proposal.key[0], document)
    [key] = section
    section[key] = value
    return replace(proposal, toml=document.as_string())


def _remove_attachment_comment(text: str, question: ColumnQuestion, proposal: AttachmentProposal) -> str:
    """Remove the draft's comment below the question. Another table can have the same comment."""
    lines, other_lines = (
        text.splitlines(keepends=True),
        _remove_entry(text, question.key_path).splitlines(keepends=True),
    )
    index = next((index for index, line in enumerate(other_lines) if line != lines[index]), len(other_lines)) + 1
    if lines[index : index + 1] == [f"# {proposal.format_entry()}\n"]:
        del lines[index]
    return "".join(lines)


def _enable_event_fields(text: str, column_name: str | None = None) -> str:
    """Uncomment the withheld event fields whose column is now exported: all of them, or those of `column_name`."""
    catalog = tomllib.loads(text)
    events = catalog.get("events", {})
    exported_columns = catalog.get("tables", {}).get(events.get("table"), {}).get("columns", [])

    def replace_match(match: re.Match[str]) -> str:
        [(field_name, column)] = tomllib.loads(match[1]).items()
        is_mapped = field_name in events.get("fields", {})
        return match[1] if column in exported_columns and column_name in (None, column) and not is_mapped else match[0]

    return _WITHHELD_FIELD_PATTERN.sub(replace_match, text)


def _remove_entry(text: str, key_path: tuple[str, ...], replacement: str = "") -> str:
    """Return `text` with `replacement` in place of the entry at `key_path`. A comment at the end of its line stays."""
    document: Any = tomlkit.parse(text)
    section = document
    for key in key_path[:-1]:
        section = section[key]
    comment = section[key_path[-1]].trivia.comment
    del section[key_path[-1]]
    lines = document.as_string().splitlines(keepends=True)
    if new_line := f"{replacement}  {comment}".strip():
        old_lines = text.splitlines(keepends=True)
        index = next((index for index, line in enumerate(lines) if line != old_lines[index]), len(lines))
        lines.insert(index, f"{new_line}\n")
    return "".join(lines)
