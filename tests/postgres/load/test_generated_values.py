"""A seeded property test: export a generated table, load it, and compare every value with the source."""

import random
import re
from dataclasses import replace
from decimal import Decimal

import duckdb
import pytest

from offramp.catalog.quoting import quote_identifier
from offramp.common.sizing import DataSize
from offramp_cli.load import load_export, reader
from tests.postgres.load.generator import SCALARS, TableGenerator
from tests.support.exports import parse_strict_json, read_full_export

TIME_ZONES = ["Europe/Berlin", "UTC", "america/st_johns"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 25))]
ROW_COUNT = 20


@pytest.fixture
def generated_export(seed, export_schema, monkeypatch):
    """Return the generator and the export's directory. There are several parts, and several batches."""
    monkeypatch.setattr(reader, "BATCH_BYTES", 20_000)
    generator, time_zone = TableGenerator(random.Random(seed), ROW_COUNT, 12), TIME_ZONES[seed % len(TIME_ZONES)]
    directory = export_schema(
        ";".join(generator.statements),
        extra_toml=f'[database]\ntimezone = "{time_zone}"',
        limit=DataSize(ROW_COUNT // 2 + 1, 2**30),
    )
    return generator, directory


@pytest.mark.parametrize("seed", SEEDS)
def test_postgres_gets_every_type_and_value(database, postgres_target, generated_export):
    generator, directory = generated_export
    assert load_export(directory, postgres_target.dsn).notes == []
    # A domain column is exported with its base type, to which CASE converts it.
    columns = [f"case when true then c{index} end" for index in range(len(generator.types))]
    query = f"select {', '.join(f'{sql}::text, pg_typeof({sql})::text' for sql in columns)} from t order by id"
    actual_rows = postgres_target.query_rows(query)
    assert len(actual_rows) == ROW_COUNT
    assert actual_rows == database.query_rows(query)
    query = f"""
        select format_type(atttypid, atttypmod) from pg_attribute
        where attrelid = 't'::regclass and attnum between 1 and {1 + 2 * len(SCALARS)} order by attnum"""
    assert postgres_target.query_rows(query) == database.query_rows(query)


@pytest.mark.parametrize("seed", SEEDS)
def test_duckdb_gets_every_value(database, duckdb_target, generated_export):
    generator, directory = generated_export
    notes = load_export(directory, duckdb_target.dsn).notes
    type_names = [row[1] for row in duckdb_target.query_rows("describe t")[1:]]
    for index, (expected_name, _) in enumerate(SCALARS.values()):
        assert type_names[index].startswith(expected_name or "VARCHAR")
        assert any(note.startswith(f"t.c{index} is VARCHAR") for note in notes) == (expected_name is None)

    columns = [build_text_sql(f"c{index}", duckdb.dtype(name)) for index, name in enumerate(type_names)]
    actual_rows = duckdb_target.query_rows(f"select {', '.join(columns)} from t order by id")
    exported_rows = sorted(read_full_export(directory).read_json_rows("t"), key=lambda row: row["id"])
    with database.open_connection() as connection:
        for source_row, exported_row, actual_row in zip(generator.rows, exported_rows, actual_rows, strict=True):
            for index, column_type in enumerate(generator.types):
                source, exported, actual = source_row[index], exported_row[f"c{index}"], actual_row[index]
                if type_names[index] == "JSON" and column_type.base_type.kind != "scalar":
                    assert any(note.startswith(f"t.c{index} is JSON") for note in notes)
                    assert (actual and parse_strict_json(actual)) == exported
                else:
                    assert_same_value(connection, column_type, source, exported, actual)


def build_text_sql(sql, duckdb_type, depth=0):
    """Return DuckDB SQL for the value `sql` with each scalar as text."""
    if duckdb_type.id == "list":
        return f"list_transform({sql}, lambda x{depth}: {build_text_sql(f'x{depth}', duckdb_type.child, depth + 1)})"
    if duckdb_type.id == "struct":
        members = (
            build_text_sql(f"({sql}).{quote_identifier(name)}", member_type, depth)
            for name, member_type in duckdb_type.children
        )
        return f"case when {sql} is not null then row({', '.join(members)}) end"
    return f"'\\x' || hex({sql})" if duckdb_type.id == "blob" else f"{sql}::varchar"


def assert_same_value(connection, value_type, source, exported, actual):
    """Compare `actual`, from DuckDB, with `source`. PostgreSQL parses the text of both sides' scalars."""
    value_type = value_type.base_type
    if source is None or actual is None:
        assert source is actual
    elif value_type.kind == "composite":
        for arguments in zip(value_type.inner_types, source, exported.values(), actual, strict=True):
            assert_same_value(connection, *arguments)
    elif value_type.kind == "array":
        item_type = replace(value_type, dimension_count=1)
        item_type = item_type if value_type.dimension_count == 2 else value_type.inner_types[0]
        for arguments in zip(source, exported, actual, strict=True):
            assert_same_value(connection, item_type, *arguments)
    elif value_type.sql in ("tsrange", "tsmultirange"):
        assert actual == exported  # text keeps the export's UTC offsets
    else:
        if value_type.sql.startswith(("date", "timestamp")):
            actual = re.sub(r" \(BC\)(.*)", r"\1 BC", actual)
        query = f"select %s::text::{value_type.sql}::text, %s::text::{value_type.sql}::text"
        expected_text, actual_text = connection.execute(query, [source, actual]).fetchone()
        if value_type.sql == "numeric" and expected_text != actual_text:
            expected_text, actual_text = Decimal(expected_text), Decimal(actual_text)
        assert actual_text == expected_text, value_type.sql
