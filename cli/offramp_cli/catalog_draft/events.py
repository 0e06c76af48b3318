"""Detect the table of analytics events, and map its columns to the warehouse export's fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offramp.catalog.event_fields import EVENT_FIELDS, REQUIRED_FIELDS, EventFieldType
from offramp.catalog.names import find_name
from offramp.catalog.schema import Column, Relation
from offramp_cli.catalog_draft.naming import build_word_set, get_base_name, get_last_word, has_suffix, split_words
from offramp_cli.catalog_draft.proposals import PLACEHOLDER
from offramp_cli.catalog_draft.references import INTEGER_TYPES, TableReference, is_unique_key
from offramp_cli.catalog_draft.scope_set import ScopeSet
from offramp_cli.catalog_draft.scopes import ScopeFormatter, Settings
from offramp_cli.catalog_draft.secret_detection import is_grant_table
from offramp_cli.catalog_draft.tables import TableDraft

_PAGE_VIEW_TABLE_WORDS = build_word_set("pageview hit")
_EVENT_TABLE_WORDS = _PAGE_VIEW_TABLE_WORDS | build_word_set("event view")
_SESSION_TABLE_WORDS = build_word_set("session visit visitor device")
_APP_TABLE_WORDS = build_word_set("app application site website project property")
_COLUMN_ALIASES = {
    "id": "event_id uuid",
    "ts": "timestamp occurred_at happened_at event_time event_at time created_at inserted_at",
    "type": "event_type kind",
    "name": "event_name event",
    "visitor_id": "anonymous_id distinct_id device_id",
    "session_id": "visit_id",
    "path": "url_path pathname page_path",
    "url": "page_url",
    "title": "page_title",
    "referrer": "referer",
    "referrer_domain": "referring_domain referrer_host",
    "country": "country_code",
    "device_type": "device",
    "os": "operating_system os_name",
    "browser": "browser_name",
    "screen_w": "screen_width",
    "screen_h": "screen_height",
    "locale": "language",
    "value": "revenue",
    "properties": "props event_data",
    "received_at": "ingested_at inserted_at created_at",
}
# Audit logs, webhooks and calendars also have tables named `events`, but without these columns.
_ANALYTICS_FIELDS = {"visitor_id", "session_id", "path", "referrer", "utm_source", "browser", "os", "properties"}
_TIME_TYPES = ("timestamp with time zone", "timestamp without time zone", "bigint")
# The fields that an event takes from its session's row, if its own row lacks them.
_SESSION_FIELDS = (
    *("visitor_id", "user_id", "referrer", "referrer_domain", "country", "region", "city", "platform", "device_type"),
    *("os", "browser", "app_version", "screen_w", "screen_h", "locale"),
    *(field for field in EVENT_FIELDS if field.startswith("utm_")),
)


@dataclass(frozen=True)
class EventsDraft:
    """A draft of the [events] section. With a `review_reason`, it is written as a commented-out proposal."""

    settings: Settings
    fields: dict[str, str]  # the entries of [events.fields]
    withheld_fields: dict[str, str]  # the entries to add once their columns are reviewed
    review_reason: str | None


@dataclass(frozen=True)
class _FieldSource:
    draft: TableDraft
    column: str


def draft_events(drafts: Sequence[TableDraft], scope_set: ScopeSet, formatter: ScopeFormatter) -> EventsDraft | None:
    """Return the [events] section for the scoped table in `drafts` with the most analytics fields, if there is one."""
    drafts_by_name = {draft.relation.name: draft for draft in drafts if scope_set.is_exclusive(draft.relation)}
    candidates = [
        _EventsTable(draft, drafts_by_name, scope_set)
        for draft in drafts_by_name.values()
        if get_last_word(get_base_name(draft.relation)) in _EVENT_TABLE_WORDS
    ]
    best = max(candidates, key=_EventsTable.compute_score, default=None)
    return best.build_draft(formatter) if best and best.compute_score() else None


class _EventsTable:
    """A candidate table of events, joined with its table of sessions if that has the app's id or further fields."""

    def __init__(self, draft: TableDraft, drafts: Mapping[str, TableDraft], scope_set: ScopeSet) -> None:
        self._draft = draft
        self._scope_set = scope_set
        self._sources = {field: _FieldSource(draft, name) for field, name in _map_event_fields(draft.relation).items()}
        self._session_reference = next(
            (
                reference
                for reference in scope_set.graph.outgoing[draft.relation.name]
                if reference.parent.name in drafts and _is_session_reference(reference)
            ),
            None,
        )
        self._app_reference = self._find_app_reference(draft.relation)
        if self._session_reference:
            session_draft = drafts[self._session_reference.parent.name]
            session_columns = _map_event_fields(session_draft.relation)
            self._sources |= {
                field: _FieldSource(session_draft, session_columns[field])
                for field in _SESSION_FIELDS
                if field in session_columns and field not in self._sources
            }
            if self._app_reference is self._session_reference:
                self._app_reference = self._find_app_reference(session_draft.relation)
        if self._app_reference:
            self._sources["app_id"] = _FieldSource(
                drafts[self._app_reference.child.name], self._app_reference.columns[0]
            )

    def compute_score(self) -> int:
        """Return the number of signs that the table holds analytics events, or 0 if no column can be `app_id`."""
        if self._app_reference is None:
            return 0
        is_named_like_page_views = has_suffix(get_base_name(self._draft.relation), _PAGE_VIEW_TABLE_WORDS)
        return len(_ANALYTICS_FIELDS & self._sources.keys()) + is_named_like_page_views

    def build_draft(self, formatter: ScopeFormatter) -> EventsDraft:
        assert self._app_reference is not None, "the score is 0 without it"
        sources, reasons = dict(self._sources), []
        if "received_at" not in sources and "ts" in sources:
            sources["received_at"] = sources["ts"]
            reasons.append(f"Confirm that your server, not the device, sets {sources['ts'].column}.")
        safe_sources = {
            field: source for field, source in sources.items() if source.column in source.draft.columns.safe
        }
        if missing_fields := [field for field in REQUIRED_FIELDS if field not in safe_sources]:
            reasons.append(f"No exported column matches the required {' or '.join(missing_fields)}.")
        drafts = {source.draft.relation.name: source.draft for source in safe_sources.values()}
        reasons += [f"Reads {name}, which is under review." for name, draft in drafts.items() if draft.review_reason]

        fields = dict.fromkeys(missing_fields, PLACEHOLDER)
        settings: Settings
        if any(draft is not self._draft for draft in drafts.values()):
            # The export withholds a column of the query for as long as it is under review.
            select_list = [
                self._format_select_item(field, sources[field], formatter) for field in EVENT_FIELDS if field in sources
            ]
            settings, withheld_fields = {"query": self._format_query(select_list, formatter)}, {}
        else:
            settings = {"table": self._draft.relation.name}
            renamed_columns = {
                field: source.column
                for field, source in sources.items()
                if source.draft is self._draft and find_name(field, self._draft.relation.columns) != source.column
            }
            fields |= {field: column for field, column in renamed_columns.items() if field in safe_sources}
            # Without an entry, a column that has the field's name but an unsuitable type would be used.
            fields |= {
                field: "null"
                for field in EVENT_FIELDS
                if field not in fields and field not in sources and find_name(field, self._draft.relation.columns)
            }
            withheld_fields = {field: column for field, column in renamed_columns.items() if field not in safe_sources}
        app_table, app_columns = self._app_reference.parent, self._app_reference.parent_columns
        settings["apps"] = formatter.format_values_query(app_table, app_columns, self._scope_set.scopes)
        # The query repeats the draft's scope for `app_table`, from which an existing catalog may differ.
        is_confirmed = not (
            app_table.name in self._scope_set.classifications or self._scope_set.is_under_review(app_table)
        )
        if not (is_confirmed or reasons or self._scope_set.graph.accounts.find_kind(app_table)):
            reasons.append(f"Confirm that apps selects the account's rows of {app_table.name}.")
        if unowned_reason := self._draft.settings.get("unowned"):
            settings["unowned"] = unowned_reason
        return EventsDraft(settings, fields, withheld_fields, " ".join(reasons) or None)

    def _find_app_reference(self, relation: Relation) -> TableReference | None:
        """Return the reference from `relation` to a table of apps, or else the only reference to its owner."""
        app_references = [
            reference
            for reference in self._scope_set.graph.outgoing[relation.name]
            if get_last_word(get_base_name(reference.parent)) in _APP_TABLE_WORDS
            and reference.is_named_after_parent
            and reference.is_required
            and not reference.ambiguity
            and self._scope_set.is_exclusive(reference.parent)
        ]
        branches = self._scope_set.scopes[relation.name].branches
        if len(branches) == 1 and not (branches[0].is_reversed or branches[0].row_filter):
            app_references.append(branches[0].reference)
        return next((reference for reference in app_references if len(reference.columns) == 1), None)

    def _format_select_item(self, field: str, source: _FieldSource, formatter: ScopeFormatter) -> str:
        column_sql = formatter.format_column("e" if source.draft is self._draft else "s", source.column)
        return column_sql if source.column == field else f"{column_sql} as {field}"

    def _format_query(self, select_list: Sequence[str], formatter: ScopeFormatter) -> str:
        reference, app_reference = self._session_reference, self._app_reference
        assert reference is not None and app_reference is not None, "only the session's fields need a query"
        column_pairs = dict(zip(reference.parent_columns, reference.columns, strict=True))
        session_app_reference = self._find_app_reference(reference.parent)
        if (
            session_app_reference
            and app_reference.child is reference.child
            and session_app_reference.parent is app_reference.parent
        ):
            # A client may send the id of another app's session.
            column_pairs[session_app_reference.columns[0]] = app_reference.columns[0]
        condition = " and ".join(
            f"{formatter.format_column('s', session_column)} = {formatter.format_column('e', column)}"
            for session_column, column in column_pairs.items()
        )
        return "\n".join(
            [
                "select",
                ",\n".join(f"    {sql}" for sql in select_list),
                f"from {formatter.format_table(reference.child)} e",
                f"left join {formatter.format_table(reference.parent)} s on {condition}",
            ]
        )


def _is_session_reference(reference: TableReference) -> bool:
    return (
        get_last_word(get_base_name(reference.parent)) in _SESSION_TABLE_WORDS
        and not (reference.ambiguity or reference.row_filter or is_grant_table(reference.parent))
        and is_unique_key(reference.parent, reference.parent_columns)
    )


def _map_event_fields(relation: Relation) -> dict[str, str]:
    """Return, for each event field that has one, the column of `relation` with a matching name and type."""
    columns_by_words = {split_words(name): column for name, column in relation.columns.items()}
    columns_by_field: dict[str, str] = {}
    for field, field_type in EVENT_FIELDS.items():
        for name in (field, *_COLUMN_ALIASES.get(field, "").split()):
            if (column := columns_by_words.get(split_words(name))) and _has_compatible_type(column, field_type):
                columns_by_field.setdefault(field, column.name)
    return columns_by_field


def _has_compatible_type(column: Column, field_type: EventFieldType) -> bool:
    match field_type:
        case EventFieldType.MILLISECONDS:
            return column.type in _TIME_TYPES
        case EventFieldType.INTEGER:
            return column.type in INTEGER_TYPES
        case EventFieldType.NUMBER:
            return column.type in (*INTEGER_TYPES, "numeric", "real", "double precision", "money")
        case EventFieldType.NESTED:
            return column.type in ("json", "jsonb")
        case _:
            return True
