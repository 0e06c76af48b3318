"""Compares the single query over all accounts with the rows that each account's own export selects."""

import json
from collections import Counter

import pytest

from offramp.catalog.loader import parse_catalog_structure
from offramp.catalog.placeholder import bind_account
from offramp.postgres.database import Database as SourceDatabase
from offramp.postgres.resolution import read_resolved_catalog
from offramp_cli.catalog_check.all_accounts import build_accounts_cte
from offramp_cli.catalog_check.row_ownership import build_ownership_check
from tests.support.catalog_project import CATALOG_HEADER
from tests.support.postgres import Database

ACCOUNT_IDS = [str(number) for number in range(1, 41)]
# No column has an index. Each column also has values that match no account, and `n` identifies a row for the test only.
SCHEMA_SQL = """
create table accounts as select id::bigint from generate_series(1, 40) id;
create table sites as select id, nullif(id % 45, 7) as account_id, id % 3 = 0 as is_public
    from generate_series(1, 90) id;
create table pages as select id, id % 100 as site_id, nullif(id / 3, 0) as parent_id from generate_series(1, 200) id;
create table grants as select id % 47 as account_id, id * 7 % 120 as page_id from generate_series(1, 150) id;
create table items as select n, nullif(n % 50, 3) as account_id, n * 7 % 60 as reader_id, (n % 44)::text as tenant,
    n % 230 as page_id, n % 95 as site_id, array[n % 70, n % 90] as reader_ids, n % 11 = 0 as is_public,
    json_build_object('team', n % 55) as data, (array['Site', 'Page'])[n % 2 + 1] as kind, n % 4 as "end"
    from generate_series(1, 600) n;
insert into items select * from items where n % 5 = 0;
create view item_view as select * from items;
create table item_partitions (like items) partition by range (n);
create table first_partition partition of item_partitions for values from (0) to (300);
create table second_partition partition of item_partitions default;
insert into item_partitions table items;
create function has_owner(item anyelement, account int) returns boolean language plpgsql
    as 'begin return item.account_id = account; end';
analyze;
"""
SITES = "select s.id from sites s where s.account_id = :account"
# `{table}` stands for the name of the relation.
JOINABLE_SCOPES = [
    "account_id = :account",
    "tenant = :account -- a text column, and a bigint key",
    "data->>'team' = :account",
    "concat('t', :account) = 't' || tenant",
    "account_id = :account or reader_id = :account",
    "account_id = :account or is_public",
    ":account in (account_id, reader_id)",
    ":account = any(reader_ids)",
    'n between 10 and 400 and account_id = :account and {table}.end < 3 or "end" = 3 and reader_id = :account',
    "case when is_public or n > 9 and n < 99 then reader_id else account_id end = :account",
    f"site_id in ({SITES})",
    f"site_id = any({SITES}) or account_id = :account",
    f"site_id = any(array({SITES}))",
    f"site_id in ({SITES} or s.is_public and s.id < 9)",
    f"page_id in (select distinct p.id from pages p where p.site_id in ({SITES}) order by 1)",
    f"page_id in (select g.page_id from grants g where g.account_id = :account union ({SITES}))",
    "(account_id, page_id) in (select g.account_id, g.page_id from grants g where g.account_id = :account)",
    "exists (select * from grants g join pages p on p.id = g.page_id "
    "where p.id = {table}.page_id and g.account_id = :account)",
    f"(kind = 'Site' and site_id in ({SITES})) or (kind = 'Page' and reader_id = :account)",
    f"site_id in (select d.id from ({SITES}) as d)",
]
OTHER_SCOPES = [
    "reader_ids @> array[:account]::int[]",
    f"site_id not in ({SITES}) and account_id = :account",
    f"not site_id in ({SITES}) and reader_id = :account",
    f"account_id = :account and not exists ({SITES} and s.id = site_id)",
    f"site_id in ({SITES} order by s.id limit 1)",
    f"site_id in ({SITES} except select 3)",
    "site_id in (select max(s.id) from sites s where s.account_id = :account or s.id = :account)",
    "site_id in (select distinct on (s.is_public) s.id from sites s where s.account_id = :account "
    "order by s.is_public, s.id desc)",
    "site_id in (select d.a from (select s.id as a from sites s where s.account_id = :account "
    "union select g.page_id from grants g where g.account_id = :account) d)",
    "(select s.account_id from sites s where s.id = {table}.site_id) = :account",
    f"page_id in (with recursive tree as (select p.id from pages p where p.site_id in ({SITES}) "
    "union select c.id from pages c join tree on c.parent_id = tree.id) select tree.id from tree)",
    "has_owner({table}, :account)",
    "public.{table}.account_id = :account",
    "is_public",
    "account_id = :account and now() in (select now() from sites s where s.account_id = :account)",
    " and ".join(["(account_id = :account or reader_id = :account)"] * 7),
]
PARENTS_TOML = """
[assertions]
unique = ["accounts(id)", "sites(id)", "pages(id)"]
[tables.sites]
via = "account_id -> accounts(id)"
columns = ["id"]
[tables.pages]
via = ["site_id -> sites(id)", "id <- grants(page_id)"]
columns = ["id"]
[tables.grants]
where = "account_id = :account"
columns = ["page_id"]
"""
VIAS = [
    ["page_id -> pages(id)"],
    ["site_id -> sites(id) when kind = 'Site'", "site_id -> pages(id) when kind = 'Page'"],
]
RELATION_NAMES = ["items", "item_view", "item_partitions"]


@pytest.fixture(scope="module")
def session(postgres):
    database = Database.create_database(postgres)
    database.execute_sql(SCHEMA_SQL)
    with SourceDatabase.from_dsn(database.dsn).open_session() as session:
        yield session
    database.drop_database()


def build_checks(session, key, value):
    """Yield each of RELATION_NAMES as a table whose setting `key` is `value`, with its check."""
    text = CATALOG_HEADER + PARENTS_TOML
    for name in RELATION_NAMES:
        text += f'[tables.{name}]\n{key} = {json.dumps(value).replace("{table}", name)}\ncolumns = ["n"]\n'
    resolved = read_resolved_catalog(session, parse_catalog_structure(text, "catalog.toml"))
    assert resolved.errors == []
    accounts_cte = build_accounts_cte(resolved.schema.relations["accounts"], "id")
    for table in resolved.tables:
        if table.name in RELATION_NAMES:
            yield table, build_ownership_check(session, accounts_cte, table)


def count_rows_by_exporting(session, table):
    """Return the number of all rows, of those that an account gets, and of those that several accounts get."""
    exports = " union all ".join(
        f"select distinct n from {table.name} where {bind_account(table.scope, account_id)}"
        for account_id in ACCOUNT_IDS
    )
    owner_counts = Counter(n for (n,) in session.query_rows(exports, "exports"))
    row_owner_counts = [owner_counts[n] for (n,) in session.query_rows("select n from items", "items")]
    return len(row_owner_counts), *(sum(count >= minimum for count in row_owner_counts) for minimum in (1, 2))


def iter_plan_nodes(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from iter_plan_nodes(child)


@pytest.mark.parametrize(
    ("key", "value"), [*(("where", scope) for scope in JOINABLE_SCOPES + OTHER_SCOPES), *(("via", via) for via in VIAS)]
)
def test_counts_equal_those_of_exporting_each_account(session, key, value):
    checks = list(build_checks(session, key, value))
    expected_counts = count_rows_by_exporting(session, checks[0][0])
    assert 0 < expected_counts[1] < expected_counts[0]
    for table, check in checks:
        [(total_count, owned_count, shared_count, _)] = session.query_rows(check.query, table.key)
        assert (total_count, owned_count, shared_count or 0) == expected_counts, table.name


@pytest.mark.parametrize(
    ("key", "value"), [*(("where", scope) for scope in JOINABLE_SCOPES), *(("via", via) for via in VIAS)]
)
def test_table_without_an_index_is_not_scanned_for_each_account(session, key, value):
    for table, check in build_checks(session, key, value):
        [([explanation],)] = session.query_rows(f"explain (analyze, format json) {check.query}", table.key)
        scans = [node for node in iter_plan_nodes(explanation["Plan"]) if node["Node Type"] in ("Seq Scan", "CTE Scan")]
        assert max(scan["Actual Loops"] for scan in scans) <= 2, table.name
