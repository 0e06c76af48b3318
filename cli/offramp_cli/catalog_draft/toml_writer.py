"""Render a draft as commented TOML for the user to edit."""

import json
from collections.abc import Iterable, Mapping, Sequence

from offramp.catalog.diagnostics import format_key_path
from offramp_cli.catalog_draft.attachments import DEFAULT_STORE_NAME
from offramp_cli.catalog_draft.events import EventsDraft
from offramp_cli.catalog_draft.proposals import PLACEHOLDER
from offramp_cli.catalog_draft.scopes import Settings
from offramp_cli.catalog_draft.settings import SettingProposal
from offramp_cli.catalog_draft.tables import ColumnsDraft, TableDraft
from offramp_cli.formatting import escape_unprintable

MAX_LINE_LENGTH = 120

_HEADER_COMMENT = """\
# Drafted by `offramp catalog init`. Only the listed columns of the tables under [tables] are exported.
#
# Entries marked `review` are not exported, and `offramp catalog check` fails until you have classified them.
# `offramp catalog review` asks about each. To do it in this file:
#   a table:  delete its line under [review], and complete its proposal below or give a reason under [excluded];
#   a column: delete its `review.` line and add it to `columns`, or change `review.` to `dropped.` and give a reason.
# Descriptions and reasons are shown to your customers.
"""
_OPTIONAL_ACCOUNT_SETTINGS = """\
# admins = "select u.email from … where … = :account"  # the recipients of notification mail
# members = "users"  # the table that comes second in an export
"""
_OPTIONAL_WAREHOUSE_SETTINGS = """\
# plans = ["pro", "enterprise"]  # the values of account.plan that have the warehouse export
# hourly_plans = ["enterprise"]  # the values that may choose hourly runs
"""


def render_header(product_name: str) -> str:
    """Return the introductory comment and the [product] section."""
    return f"{_HEADER_COMMENT}\n[product]\n{_render_settings({'name': product_name})}"


def render_database_section(time_zone: SettingProposal) -> str:
    return _render_proposal(f"[database]\n{_render_settings({'timezone': time_zone.value})}", time_zone.question)


def render_account_section(settings: Settings, identity: SettingProposal | None) -> str:
    section = f"[account]\n{_render_settings(settings)}{_OPTIONAL_ACCOUNT_SETTINGS}"
    if identity:
        section += "\n" + _render_proposal(_render_settings({"identity": identity.value}), identity.question)
    return section


def render_reasons_section(section_name: str, reasons_by_table: Mapping[str, str]) -> str:
    return f"[{section_name}]\n{_render_settings(reasons_by_table)}"


def render_table_section(draft: TableDraft) -> str:
    section = "".join(
        (
            f"[tables.{_format_key(draft.relation.name)}]\n",
            _render_comments(draft.evidence),
            _render_settings(draft.settings),
            f"columns = {_format_array(draft.columns.safe)}\n",
            *(
                f"review.{_format_key(name)} = {_format_value(reason)}\n"
                + render_attachment_comment(draft.columns, name)
                for name, reason in draft.columns.under_review.items()
            ),
        )
    )
    return _render_proposal(section, draft.review_reason) if draft.review_reason else section


def render_attachment_comment(columns: ColumnsDraft, column_name: str) -> str:
    """Return the commented-out attachment for `column_name`, or "" if there is no proposal."""
    proposal = columns.attachments.get(column_name)
    return _render_comments([proposal.format_entry()] if proposal else [])


def render_store_section(name: str, settings: Settings) -> str:
    return f"[stores.{_format_key(name)}]\n{_render_settings(settings)}"


def render_store_proposal() -> str:
    section = render_store_section(DEFAULT_STORE_NAME, {"bucket": PLACEHOLDER, "prefix": "{account}/"})
    section += "# key_trusted = true  # for a prefix without {account}, if only the product generates keys\n"
    return _render_proposal(section, "The S3-compatible storage from which the proposed attachments are read.")


def render_events_section(draft: EventsDraft) -> str:
    section = (
        f"[events]\n{_render_settings(draft.settings)}\n[events.fields]\n"
        "# An unlisted field uses the column of its name, or is null. "
        "The server, not the device, must set received_at.\n"
        f"{_render_settings(draft.fields)}"
    ) + _render_comments(
        f"{field} = {_format_value(column)}  # once you have reviewed that column"
        for field, column in draft.withheld_fields.items()
    )
    return _render_proposal(section, draft.review_reason) if draft.review_reason else section


def render_warehouse_section(table_names: list[str]) -> str:
    section = f"[warehouse]\n{_render_settings({'tables': table_names})}{_OPTIONAL_WAREHOUSE_SETTINGS}"
    return _render_proposal(section, "Optional: the tables that customers may pick for their warehouse export.")


def _render_proposal(section: str, review_reason: str) -> str:
    """Return `section` commented out, below a `review_reason` that remains a comment when the block is uncommented."""
    return _render_comments([f"# {review_reason}", *section.removesuffix("\n").split("\n")])


def _render_comments(lines: Iterable[str]) -> str:
    return "".join(f"# {escape_unprintable(line)}".rstrip() + "\n" for line in lines)


def _render_settings(settings: Mapping[str, str | bool | list[str]]) -> str:
    return "".join(f"{_format_key(name)} = {_format_value(value)}\n" for name, value in settings.items())


def _format_key(name: str) -> str:
    return format_key_path(name) if name.isascii() else _format_value(name)


def _format_value(value: str | bool | list[str]) -> str:
    if isinstance(value, list):
        return _format_array(value)
    if (
        isinstance(value, str)
        and "\n" in value
        and value.startswith("select")
        and "'''" not in value
        and value.replace("\n", "").isprintable()
    ):
        return f"'''\n{value}\n'''"
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _format_array(values: Sequence[str]) -> str:
    """Return a TOML array, wrapped so that its lines fit within `MAX_LINE_LENGTH` even when commented out."""
    items = [_format_value(value) for value in values]
    if len(single_line := f"[{', '.join(items)}]") <= MAX_LINE_LENGTH - len("# columns = "):
        return single_line
    lines = [""]
    for item in items:
        if lines[-1] and len(f"#    {lines[-1]} {item},") > MAX_LINE_LENGTH:
            lines.append("")
        lines[-1] += f" {item},"
    return "[\n" + "".join(f"   {line}\n" for line in lines) + "]"
