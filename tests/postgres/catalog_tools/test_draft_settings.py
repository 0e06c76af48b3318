"""The [events], [account] and [database] sections that `offramp catalog init` drafts."""

import gzip
import json

import pytest

from offramp.catalog.loader import load_catalog
from offramp_cli.catalog_draft.proposals import list_proposals
from offramp_cli.export.events import export_events
from tests.support.service import get_noon_days_ago

SITES_SQL = """
create table sites (id int primary key, account_id bigint not null references accounts);
insert into sites values (10, 1), (20, 2);
"""


def export_event_rows(catalog_project, account_id):
    """Export the events of the last two days, and return them sorted by id."""
    output_directory = catalog_project.path.parent / "events"
    catalog = load_catalog(catalog_project.path)
    export_events(catalog_project.database.dsn, catalog, account_id, get_noon_days_ago(2).date(), output_directory)
    lines = b"".join(gzip.decompress(path.read_bytes()) for path in output_directory.glob("events/*/*/*.gz"))
    return sorted(map(json.loads, lines.splitlines()), key=lambda event: event["id"])


def list_proposed_settings(catalog_project):
    return {proposal.key: proposal.toml for proposal in list_proposals(catalog_project.path.read_text())}


def test_primary_key_beside_a_type_column_is_not_polymorphic(catalog_project):
    catalog = catalog_project.draft_catalog(f"""{SITES_SQL}
        create table hits (event_id int primary key, event_type text, site_id int not null, created_at timestamptz);
    """)
    assert catalog["tables"]["hits"]["via"] == "site_id -> sites"
    assert catalog["events"]["fields"] == {
        "app_id": "site_id", "id": "event_id", "ts": "created_at", "type": "event_type", "received_at": "created_at"
    }  # fmt: skip
    assert catalog_project.check_catalog().errors == []


@pytest.mark.parametrize("site_column", ["", "site_id int not null default 10,"])
@pytest.mark.long
def test_events_are_joined_with_their_sessions(catalog_project, site_column):
    catalog_project.draft_catalog(f"""{SITES_SQL}
        create table visits (id int primary key, site_id int not null, browser text, country text, ip inet);
        create table events (id int, visit_id int not null, {site_column} path text, props jsonb,
            created_at timestamptz);
        insert into visits values (1, 10, 'Firefox', 'DE'), (2, 20, 'Safari', 'FR');
        insert into events (id, visit_id, path, props, created_at) values (1, 1, '/', '{{}}', '{get_noon_days_ago(2)}');
        {"" if site_column else f"insert into events values (2, 2, '/', null, '{get_noon_days_ago(2)}')"}
    """)
    catalog = catalog_project.accept_proposals()
    assert "left join visits s on s.id = e.visit_id" in catalog["events"]["query"]
    assert ("s.site_id = e.site_id" in catalog["events"]["query"]) == bool(site_column)
    assert "e.props as properties" in catalog["events"]["query"]
    [event] = export_event_rows(catalog_project, "1")
    assert [event[field] for field in ("app_id", "id", "browser", "properties")] == ["10", "1", "Firefox", None]
    assert catalog_project.check_catalog().errors == []


def test_event_fields_are_null_while_their_columns_are_under_review(catalog_project):
    catalog = catalog_project.draft_catalog(f"""{SITES_SQL}
        create table events (id int, site_id int not null, path text, url text, props jsonb, created_at timestamptz);
        insert into events values (1, 10, '/', '/reset?token=abc', '{{}}', '{get_noon_days_ago(2)}');
    """)
    assert set(catalog["events"]["fields"]) == {"app_id", "ts", "received_at"}
    assert catalog_project.last_additions.events.withheld_fields == {"properties": "props"}
    [event] = export_event_rows(catalog_project, "1")
    assert [event[field] for field in ("path", "url", "properties")] == ["/", None, None]


def test_events_without_an_id_are_an_incomplete_proposal(catalog_project):
    catalog_project.draft_catalog("create table hits (account_id bigint, created_at timestamptz)")
    [proposal] = list_proposals(catalog_project.path.read_text())
    assert (proposal.key, proposal.is_complete) == (("events",), False)


@pytest.mark.parametrize(
    ("columns_sql", "expected_identity"),
    [
        ("slug uuid primary key, created_at timestamptz", None),
        ("slug text unique, id int primary key, created_at timestamptz", "id"),
        ("slug text primary key, created_at timestamptz", "created_at"),
        ("slug text primary key", "fill_this_in"),
    ],
)
def test_identity_is_only_proposed(catalog_project, columns_sql, expected_identity):
    setup_sql = f"drop table accounts; create table accounts ({columns_sql})"
    assert "identity" not in catalog_project.draft_catalog(setup_sql, account_key="slug")["account"]
    expected_proposals = {("account", "identity"): f'identity = "{expected_identity}"\n'} if expected_identity else {}
    assert list_proposed_settings(catalog_project) == expected_proposals


@pytest.mark.parametrize(
    ("database_zone", "setup_sql", "expected_zone"),
    [
        ("Etc/UTC", "alter table accounts add created_at timestamp", None),
        ("Europe/Berlin", "alter table accounts add created_at timestamptz", None),
        ("Europe/Berlin", "alter table accounts add created_at timestamp", "Europe/Berlin"),
        ("Europe/Berlin", "alter table accounts add at timestamp; create table _prisma_migrations ()", "UTC"),
    ],
)
@pytest.mark.long
def test_ambiguous_time_zone_is_only_proposed(catalog_project, database_zone, setup_sql, expected_zone):
    database_sql = f"alter database {catalog_project.database.name} set timezone = '{database_zone}'"
    assert "database" not in catalog_project.draft_catalog(f"{database_sql}; {setup_sql}")
    assert any("database.timezone" in error for error in catalog_project.check_catalog().errors) == bool(expected_zone)
    assert catalog_project.accept_proposals().get("database", {}).get("timezone") == expected_zone
    assert catalog_project.check_catalog().errors == []


@pytest.mark.long
def test_events_of_an_app_table_under_review_are_only_proposed(catalog_project):
    assert "events" not in catalog_project.draft_catalog("""
        create table sites (id int primary key);
        create table links (account_id bigint not null, record_type text, record_id int);
        create table hits (id int, account_id bigint not null, site_id int not null, created_at timestamptz);
        insert into sites values (1);
        insert into links values (1, 'Site', 1);
    """)
    assert "record_type = 'Site'" in catalog_project.accept_proposals()["events"]["apps"]


def test_warehouse_section_is_commented_out_and_lists_the_scoped_tables_except_the_events(catalog_project):
    catalog = catalog_project.draft_catalog(f"""{SITES_SQL}
        create table hits (event_id int primary key, event_type text, site_id int not null, created_at timestamptz);
        create table unrelated (name text);
    """)
    assert "warehouse" not in catalog
    text = catalog_project.path.read_text()
    catalog_project.path.write_text(text.replace("# [warehouse]\n# tables", "[warehouse]\ntables"))
    assert load_catalog(catalog_project.path).warehouse.tables == ("accounts", "sites")

    catalog = catalog_project.draft_catalog("create table goals (id int primary key, site_id int references sites)")
    assert catalog["warehouse"]["tables"] == ["accounts", "sites"]
    assert catalog_project.last_additions.warehouse_candidates == ["goals"]
