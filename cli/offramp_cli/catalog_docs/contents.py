"""Read the tables and fields that the register lists, with the same code that describes them in a manifest."""

from dataclasses import dataclass
from urllib.parse import quote

from offramp.catalog.diagnostics import format_key_path
from offramp.catalog.event_fields import EVENT_FIELDS, EventFieldType
from offramp.catalog.model import Catalog
from offramp.catalog.resolver import Exclusion, ExportedAttachment
from offramp.engine.full.attachments.file_table import build_file_table_entry
from offramp.engine.full.file_names import build_file_names, build_file_stems
from offramp.engine.full.manifest import FieldEntry, TableEntry
from offramp.engine.full.service_tables import SERVICE_TABLES
from offramp.engine.full.table_entries import build_table_entries
from offramp.engine.warehouse.paths import get_table_directory
from offramp.postgres.events import describe_events
from offramp.postgres.resolution import find_account_relation, read_resolved_catalog, read_resolved_events
from offramp.postgres.selection import build_table_selection
from offramp.postgres.session import Session
from offramp_cli.catalog_check.account_ids import choose_probe_account_ids

_EVENT_TYPE_NAMES = {
    EventFieldType.STRING: "string",
    EventFieldType.MILLISECONDS: "epoch milliseconds",
    EventFieldType.INTEGER: "integer",
    EventFieldType.NUMBER: "number",
    EventFieldType.NESTED: "json",
}
_EVENT_FIELD_DESCRIPTIONS = {
    "app_id": "The app or site that sent the event.",
    "id": "Identifies the event within its app.",
    "ts": "When it happened.",
    "type": "The kind of event.",
    "name": "Its name.",
    "visitor_id": "The browser or device.",
    "user_id": "The person, where the app has identified one.",
    "session_id": "The visit.",
    "path": "The path of the page or screen.",
    "url": "The page's address.",
    "title": "The page's title.",
    "referrer": "The address that the visitor came from.",
    "referrer_domain": "That address's domain.",
    **{name: f"The campaign link's {name} parameter." for name in EVENT_FIELDS if name.startswith("utm_")},
    **{name: f"The visitor's {name}." for name in ("country", "region", "city", "browser", "locale")},
    "platform": "What the app runs on.",
    "device_type": "The kind of device.",
    "os": "The operating system.",
    "app_version": "The app's version.",
    "screen_w": "The screen's width.",
    "screen_h": "The screen's height.",
    "value": "An amount that goes with the event.",
    "a11y": "Accessibility settings.",
    "properties": "Whatever else the app sent with the event.",
    "received_at": "When the server received it.",
}


@dataclass(frozen=True)
class RegisterContents:
    tables: list[TableEntry]
    exclusions: list[Exclusion]
    attachments: dict[str, tuple[ExportedAttachment, ...]]  # by table name, for each table that has any
    file_table_name: str | None  # None if there are no attachments
    event_fields: list[FieldEntry]
    warehouse_directories: dict[str, str]  # by the name in `tables`, for each table that customers may pick
    anchors: dict[str, str]  # HTML ids, by `table` and by `table.field`, the format of `FieldEntry.references`


def read_register_contents(session: Session, catalog: Catalog) -> RegisterContents:
    resolved = read_resolved_catalog(session, catalog).require_valid()
    account_relation = find_account_relation(session, catalog.account)
    account_id = choose_probe_account_ids(session, account_relation, catalog.account)[0]

    time_zone = catalog.database.timezone
    selections = [build_table_selection(session, table, account_id, time_zone) for table in resolved.tables]
    entries = build_table_entries(session, resolved.tables, selections)
    reserved_names = {table.name for table in resolved.tables}
    entries += [service_table.build_entry(reserved_names) for service_table in SERVICE_TABLES]
    attachments = {table.name: table.attachments for table in resolved.tables if table.attachments}
    file_table = build_file_table_entry(reserved_names) if attachments else None
    entries += [file_table] if file_table else []
    entries.sort(key=lambda entry: resolved.get_sort_key(entry.name))
    file_stems = build_file_stems(entry.name for entry in entries)
    tables = [
        entry.copy_with_changes(files=build_file_names(stem)) for entry, stem in zip(entries, file_stems, strict=True)
    ]

    event_fields = _describe_event_fields(session, catalog, account_id) if catalog.events else []
    names_by_key = {table.key: table.name for table in resolved.tables}
    directories = {
        names_by_key[format_key_path("tables", name)]: get_table_directory(name) for name in catalog.warehouse.tables
    }
    return RegisterContents(
        tables=tables,
        exclusions=resolved.exclusions,
        attachments=attachments,
        file_table_name=file_table.name if file_table else None,
        event_fields=event_fields,
        warehouse_directories=directories,
        anchors=_build_anchors(tables),
    )


def _build_anchors(tables: list[TableEntry]) -> dict[str, str]:
    names = [
        name for table in tables for name in (table.name, *(f"{table.name}.{field.name}" for field in table.fields))
    ]
    return {name: f"t-{quote(name, safe='').replace('%', '~')}" for name in names}


def _describe_event_fields(session: Session, catalog: Catalog, account_id: str) -> list[FieldEntry]:
    null_fields = read_resolved_events(session, catalog).null_fields
    entries = []
    for column in describe_events(session, catalog, account_id).selection.columns:
        name = column.name
        type_name = _EVENT_TYPE_NAMES[EVENT_FIELDS[name]] if name in EVENT_FIELDS else column.type.manifest_name
        description = "Always null." if name in null_fields else _EVENT_FIELD_DESCRIPTIONS.get(name)
        entries.append(FieldEntry(name=name, type=type_name, description=description))
    return entries
