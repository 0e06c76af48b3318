"""Fixtures for loading: an export of `database`, and the two kinds of target."""

import json

import pytest

from offramp.engine.full.plan import PART_LIMIT
from offramp.postgres.database import Database as SourceDatabase
from offramp.postgres.introspection import read_schema
from tests.postgres.load.targets import DuckDbTarget
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section, plan_full_export
from tests.support.postgres import Database


@pytest.fixture
def postgres_target(postgres):
    target = Database.create_database(postgres)
    yield target
    target.drop_database()


@pytest.fixture
def duckdb_target(tmp_path):
    # A schema of the same name makes two-part names ambiguous.
    return DuckDbTarget(tmp_path / "billing.duckdb")


@pytest.fixture(
    params=["postgres_target", pytest.param("duckdb_target", marks=pytest.mark.long)], ids=["postgres", "duckdb"]
)
def target(request, postgres):
    return request.getfixturevalue(request.param)


@pytest.fixture
def export_schema(database, tmp_path):
    """Return a function that runs SQL in `database`, exports every table whole, and returns the export's directory."""

    def export_schema(sql, *, extra_toml="", limit=PART_LIMIT):
        database.execute_sql(f"{ACCOUNTS_SCHEMA} {sql}")
        with SourceDatabase.from_dsn(database.dsn).open_session() as session:
            relations = read_schema(session).relations
        sections = [
            build_table_section(name, *relation.columns, where=None, extra_toml="global = true")
            for name, relation in relations.items()
            if name != "accounts" and relation.stores_rows
        ]
        with plan_full_export(database.dsn, "".join([*sections, extra_toml]), limit=limit) as driver:
            manifest = driver.finish_export().manifest
        directory = tmp_path / "export"
        directory.mkdir()
        for part, content in zip(manifest["parts"], driver.part_contents, strict=True):
            (directory / part["name"]).write_bytes(content)
        (directory / "manifest.json").write_text(json.dumps(manifest))
        return directory

    return export_schema
