"""Preview one account's export: the row count of each table, and the keys in its JSON columns."""

from collections.abc import Iterator

from offramp.catalog.diagnostics import Diagnostic, format_key_path
from offramp.postgres.selection import SelectedField, Selection
from offramp.postgres.session import Session
from offramp_cli.catalog_check.findings import TablePreview
from offramp_cli.catalog_draft.secret_detection import detect_secret_name

JSON_SAMPLE_ROW_COUNT = 1_000
MAX_JSON_KEYS = 1_000
_MAX_KEYS_IN_WARNING = 10

_RECURSIVE_KEYS_JSONPATH = """'strict $.** ? (@.type() == "object").keyvalue().key'"""


def build_table_preview(session: Session, table_name: str, selection: Selection) -> TablePreview:
    [(row_count,)] = session.query_rows(f"select count(*) {selection.build_from_clause()}", selection.subject)
    json_keys = {
        column.name: keys
        for column in selection.columns
        if column.type.is_nested and (keys := query_json_keys(session, selection, column))
    }
    return TablePreview(table_name, row_count, json_keys)


def check_json_keys(key_path: str, preview: TablePreview) -> Iterator[Diagnostic]:
    """Yield a warning for each column of `preview` with JSON keys that are named like secrets."""
    for column_name, keys in preview.json_keys.items():
        if secret_keys := [key for key in keys if detect_secret_name(key)]:
            key_list = ", ".join(secret_keys[:_MAX_KEYS_IN_WARNING])
            if len(secret_keys) > _MAX_KEYS_IN_WARNING:
                key_list += ", …"
            remediation = f"To omit keys, set {format_key_path('fields', column_name, 'sql')}."
            yield Diagnostic(key_path, f"{column_name} has keys named like secrets: {key_list}. {remediation}")


def query_json_keys(session: Session, selection: Selection, column: SelectedField) -> list[str]:
    """Return the distinct keys, at any depth, in a sample of the values of `column`."""
    value_sql = column.type.build_select_expression(column.sql)
    from_clause = selection.build_from_clause(f"{column.sql} is not null")
    sample = f"select {value_sql}::text as value {from_clause} limit {JSON_SAMPLE_ROW_COUNT}"
    # jsonb rejects the escapes of NUL and of unpaired surrogates, which json accepts.
    jsonb_sql = r"regexp_replace(value, '(\\u)(0000|d[89a-f]..)', '\1fffd', 'gi')::jsonb"
    query = (
        f"select distinct key #>> '{{}}' from ({sample}) sample, "
        f"jsonb_path_query({jsonb_sql}, {_RECURSIVE_KEYS_JSONPATH}) key order by 1 limit {MAX_JSON_KEYS}"
    )
    return [key for (key,) in session.query_rows(query, selection.subject)]
