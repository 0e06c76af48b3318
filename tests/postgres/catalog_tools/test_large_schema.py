import json
import zipfile

import pytest

from offramp.catalog.loader import load_catalog
from offramp_cli.catalog_check import check_catalog
from offramp_cli.catalog_draft import write_draft
from offramp_cli.export.events import export_events
from offramp_cli.export.full import export_full
from tests.postgres.catalog_tools.large_schema import (
    SECRET_MARKERS,
    PrismaStyle,
    RailsStyle,
    build_insert_sql,
    build_schema_sql,
    parse_tables,
)
from tests.support.service import get_noon_days_ago

EXPECTED_REVIEW_TABLES = """
users template_installs task_labels transfers referrals comments attachments attachment_previews drafts
draft_blocks member_notes saved_filters jira_links sessions plans feature_flags task_comment_reactions
"""


@pytest.mark.parametrize(("style", "drafted_with_rows"), [(RailsStyle(), False), (PrismaStyle(), True)])
@pytest.mark.long
def test_unedited_draft_leaks_nothing_and_scopes_most_tables(database, tmp_path, style, drafted_with_rows):
    path = tmp_path / "catalog.toml"
    event_time = get_noon_days_ago(2)
    insert_sql = build_insert_sql(style, event_time)
    database.execute_sql(build_schema_sql(style))
    database.execute_sql(insert_sql if drafted_with_rows else "")
    write_draft(database.dsn, path, style.format_table_name("accounts"))
    database.execute_sql("" if drafted_with_rows else insert_sql)

    catalog = load_catalog(path)
    assert len(parse_tables()) == 100
    assert set(catalog.review) == {style.format_table_name(name) for name in EXPECTED_REVIEW_TABLES.split()}
    assert len(catalog.tables) >= 80

    export_full(database.dsn, catalog, "2", tmp_path / "full")
    [part] = (tmp_path / "full").glob("*.zip")
    with zipfile.ZipFile(part) as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    assert [name for name, text in files.items() if any(marker in text for marker in SECRET_MARKERS)] == []
    row_markers = [
        row["marker"] for name in files if name.endswith(".json") for row in json.loads(files[name]) if "marker" in row
    ]
    assert set(row_markers) == {"of account 2"}
    assert all(len(json.loads(files[f"json/{name}.json"])) == 1 for name in catalog.tables)

    manifests = export_events(database.dsn, catalog, "2", event_time.date(), tmp_path / "events")
    assert sum(manifest.row_count for manifest in manifests) == 1

    errors = [error for error in check_catalog(database.dsn, path).errors if not error.startswith("account.identity")]
    assert len(errors) == len(catalog.review) + sum(len(table.review) for table in catalog.tables.values())
