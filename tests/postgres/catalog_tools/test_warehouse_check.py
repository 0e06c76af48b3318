"""What `offramp catalog check` reports about [warehouse]."""

import pytest

from offramp.catalog.loader import parse_catalog_structure
from offramp.common.sizing import DataSize
from offramp_cli.catalog_check import warehouse
from offramp_cli.catalog_check.findings import Findings
from tests.support.drivers import CATALOG_HEADER

SETUP_SQL = """
create table notes (id uuid primary key, account_id bigint not null, created_at timestamptz not null, "Due Date" date);
create index on notes (account_id);
insert into notes select gen_random_uuid(), 1, now() from generate_series(1, 200);
analyze notes
"""


def build_sections(columns, extra="", offered='["notes"]'):
    dropped = "".join(f'dropped."{name}" = "Unused."\n' for name in {"created_at", "Due Date"} - {*columns})
    return f"""
        [warehouse]
        tables = {offered}
        [tables.notes]
        where = "account_id = :account"
        columns = {["id", "account_id", *columns]}
        {dropped}{extra}
    """


def test_large_table_is_reported_if_it_has_a_random_key_or_must_be_read_whole(catalog_project, monkeypatch):
    assert catalog_project.check_catalog(SETUP_SQL, build_sections([])).warnings == []
    monkeypatch.setattr(warehouse, "TABLE_FILE_LIMIT", DataSize(100, 2**20))
    [warning] = catalog_project.check_catalog().warnings
    assert warning.startswith("tables.notes: the warehouse export splits it by id.")
    assert catalog_project.check_catalog(sections=build_sections([], offered="[]")).warnings == []
    assert catalog_project.check_catalog(sections=build_sections(["created_at"])).warnings == []

    sections = build_sections(["created_at", "Due Date"], """fields."Due Date".sql = '"Due Date" - current_date'""")
    findings = catalog_project.check_catalog(sections=sections)
    assert findings.errors == []
    assert findings.notes == ["tables.notes: the warehouse export writes Due Date as Due_Date."]
    volatile_warning, read_warning = findings.warnings
    assert "uses current_date, so a warehouse run can rewrite every file" in volatile_warning
    assert "reads all of an account's rows" in read_warning


@pytest.mark.parametrize(
    ("plan", "settings", "expected_start"),
    [
        (None, 'hourly_plans = "pro"', "warehouse: has no effect"),
        (None, 'tables = "accounts"\nplans = "pro"', "account.plan: is not set, so no account has the warehouse"),
        ("plan", 'tables = "accounts"\nplans = "pro"\nhourly_plans = ["Pro", "max"]', "warehouse.hourly_plans: lists"),
        ("plan", 'tables = "accounts"\nhourly_plans = "max"', ""),
    ],
)
def test_plans_without_effect_are_reported(plan, settings, expected_start):
    catalog = parse_catalog_structure(f"{CATALOG_HEADER}\n[warehouse]\n{settings}", "catalog.toml")
    catalog = catalog.model_copy(update={"account": catalog.account.model_copy(update={"plan": plan})})
    warehouse.check_plans(catalog, findings := Findings())
    assert [warning[: len(expected_start)] for warning in findings.warnings] == [expected_start] * bool(expected_start)


@pytest.mark.parametrize(("plans", "warning_count"), [('["free", "Pro"]', 1), ('"Pro"', 0)])
def test_plans_that_get_events_despite_events_plans_are_reported(plans, warning_count):
    events = '[events]\ntable = "events"\napps = "select :account"\nplans = "pro"'
    catalog = parse_catalog_structure(f"{CATALOG_HEADER}\n[warehouse]\nplans = {plans}\n{events}", "catalog.toml")
    catalog = catalog.model_copy(update={"account": catalog.account.model_copy(update={"plan": "plan"})})
    warehouse.check_plans(catalog, findings := Findings())
    assert ["get events too: free." in warning for warning in findings.warnings] == [True] * warning_count
