"""A property: if a generated catalog is not refused, its exports have no row or value of another account.

`check` is not consulted, so this is stronger than a guarantee for catalogs that pass it.
"""

import random
import re

import pytest

from offramp.catalog.diagnostics import CatalogError
from offramp.catalog.loader import parse_catalog
from offramp.postgres.events import describe_events
from tests.postgres.isolation.generator import ACCOUNT_IDS, CaseGenerator, build_schema_sql, generate_tables
from tests.postgres.isolation.shop import get_source_database, read_table_rows
from tests.support.drivers import CATALOG_HEADER

CASES_PER_SCHEMA = 25


def read_exported_rows(database, case, account):
    if case.table_name:
        return read_table_rows(database, case.sections, case.table_name, account)
    with get_source_database(database.dsn).open_session() as session:
        events = describe_events(session, parse_catalog(CATALOG_HEADER + case.sections), account)
        select_list = ", ".join(column.sql for column in events.selection.columns)
        from_clause = events.selection.build_from_clause(events.build_app_condition(account))
        return session.query_rows(f"select {select_list} {from_clause}", "events")


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 100), marks=pytest.mark.long)], ids=str)
def test_catalog_that_is_not_rejected_exports_only_the_data_of_the_account(database, seeds):
    exported_count = 0
    for seed in seeds:
        rng = random.Random(seed)
        tables = generate_tables(rng)
        database.execute_sql(schema_sql := build_schema_sql(rng, tables))
        generator = CaseGenerator(rng, tables)
        for _ in range(CASES_PER_SCHEMA):
            case, account = generator.generate_case(), str(rng.choice(ACCOUNT_IDS))
            if case.setup_sql:
                database.execute_sql(case.setup_sql)
            try:
                rows = read_exported_rows(database, case, account)
            except CatalogError:
                continue
            owners = set(re.findall(r"owner(\d)", str(rows)))
            assert owners <= {account}, (
                f"seed={seed}, account={account}\n{case.setup_sql}\n{case.sections}\n{schema_sql}"
            )
            exported_count += bool(owners)
    # An analysis that refused everything would have the property too.
    assert exported_count >= len(seeds) * CASES_PER_SCHEMA // 5
