"""Names, types and comments of a manifest stay text, or the export is refused."""

import pytest

from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.errors import OfframpError
from offramp_cli.load import load_export
from offramp_cli.load.manifest import ManifestField, ManifestType
from offramp_cli.load.sql_types import ArrayType, BuiltinType, OtherType, TypeParser
from tests.postgres.load.targets import list_tables, update_manifest

SIMPLE_SQL = "create table t (a text, b text); insert into t values ('1', '2');"
SQL_TEXTS = ['x"); drop table kept; --', "x\\'); drop table kept; --", "%s {0} $1 ? $$", "a\n;b\u00a0\x1b[2J"]


def test_names_labels_and_comments_stay_text(export_schema, target):
    names, texts = map(quote_identifier, SQL_TEXTS), list(map(quote_literal, SQL_TEXTS))
    statements = (
        f"""create type "e{index}'""; --" as enum ({", ".join(texts)});
        create type c{index} as ({name} "e{index}'""; --");
        create table {name} ({name} "e{index}'""; --" primary key, c c{index});
        comment on table {name} is {text};
        insert into {name} values ({text}, row({text}));"""
        for index, (name, text) in enumerate(zip(names, texts, strict=True))
    )
    target.execute_sql("create table kept (id int)")
    assert load_export(export_schema("".join(statements)), target.dsn).notes == []
    assert list_tables(target) == sorted(["accounts", "kept", *SQL_TEXTS])
    for text, name in zip(SQL_TEXTS, map(quote_identifier, SQL_TEXTS), strict=True):
        assert target.query_rows(f"select {name}::text, (c).{name}::text from {name}") == [(text, text)]


def test_type_that_is_sql_becomes_text(export_schema, target):
    sql_types = [
        "int); drop table kept; --",
        "int default 1",
        "numeric(1,kept)",
        "serial",
        "regclass",
        "kept",
        "cyclic",
        "checked",
        "\x1b[2J",
    ]
    columns = ", ".join(f"'1' as c{index}" for index in range(len(sql_types)))
    directory = export_schema(f"create table t as select {columns}")

    def set_types(manifest):
        for field, sql_type in zip(manifest["tables"][1]["fields"], sql_types, strict=True):
            field["sqlType"] = sql_type
        manifest["types"] = [
            {"name": "cyclic", "kind": "domain", "baseType": "cyclic"},
            {"name": "checked", "kind": "domain", "baseType": "int check (pg_sleep(1) is null)"},
        ]

    update_manifest(directory, set_types)
    target.execute_sql("create table kept (id int)")
    notes = load_export(directory, target.dsn).notes
    assert len(notes) == len(sql_types)
    assert all(map(str.isprintable, notes))
    assert target.query_rows("select * from t") == [("1",) * len(sql_types)]
    assert list_tables(target) == ["accounts", "kept", "t"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "é" * 32}, "would truncate"),
        ({"name": "kept\0x"}, "contains NUL"),
        ({"name": "accounts"}, "twice"),
        ({"name": "pg_catalog.pg_class", "schema": "pg_catalog"}, "reserved schema"),
        ({"name": "postgres.kept", "schema": "postgres"}, "reserved schema"),
        ({"name": "public.accounts", "schema": "public"}, "two tables"),
        ({"primaryKey": ["a); drop table kept; --"]}, "primaryKey"),
        ({"foreignKeys": [{"fields": ["a"], "table": "kept", "referencedFields": ["id"]}]}, "foreign key"),
        ({"fields": [{"name": "b", "type": "text"}, {"name": "a", "type": "text"}]}, "header differs"),
        ({"fields": [{"name": "a", "type": "text"}]}, "does not have 1 field"),
        ({"fields": []}, "not a valid manifest"),
    ],
)
@pytest.mark.long
def test_invalid_table_is_rejected(export_schema, postgres_target, changes, message):
    directory = export_schema(SIMPLE_SQL)
    update_manifest(directory, lambda manifest: manifest["tables"][1].update(changes))
    postgres_target.execute_sql("create table kept (id int primary key)")
    with pytest.raises(OfframpError, match=message):
        load_export(directory, postgres_target.dsn, replace=True)
    assert list_tables(postgres_target) == ["kept"]


def test_field_name_over_63_bytes_is_rejected_by_postgres_only(export_schema, postgres_target, duckdb_target):
    name = "n" * 64
    section = f'[tables.v]\nglobal = true\ncolumns = ["{name}"]\nfields.{name}.sql = "1"'
    directory = export_schema("create view v as select 1 as id", extra_toml=section)
    with pytest.raises(OfframpError, match="would truncate"):
        load_export(directory, postgres_target.dsn)
    load_export(directory, duckdb_target.dsn)
    assert duckdb_target.query_rows(f"select {name} from v") == [(1,)]


@pytest.mark.parametrize("sql", ['create table "Accounts" (id int)', 'create table t (id int, "ID" int)'])
def test_names_that_differ_only_in_case_are_rejected_by_duckdb_only(export_schema, postgres_target, duckdb_target, sql):
    directory = export_schema(sql)
    with pytest.raises(OfframpError, match="differs only in case"):
        load_export(directory, duckdb_target.dsn, replace=True)
    assert load_export(directory, postgres_target.dsn).table_count == 2


def test_unknown_time_zone_is_rejected(export_schema, duckdb_target):
    directory = export_schema(SIMPLE_SQL)
    update_manifest(directory, lambda manifest: manifest.update(timezone="UTC'; --"))
    with pytest.raises(OfframpError, match="does not know its timezone"):
        load_export(directory, duckdb_target.dsn)


def test_definitions_that_expand_exponentially_are_cut_off():
    definitions = [
        ManifestType(
            name=f"t{depth}", kind="composite", fields=[{"name": name, "sqlType": f"t{depth + 1}"} for name in "abcdef"]
        )
        for depth in range(30)
    ]
    parser = TypeParser(definitions)
    assert parser.parse_field_type(ManifestField(name="a", type="json", sqlType="t0")).members[-1][1] == OtherType()
    next_field = ManifestField(name="b", type="json", sqlType="numeric(5,-2)[]")
    assert parser.parse_field_type(next_field) == ArrayType(BuiltinType("numeric", (5, -2)))
