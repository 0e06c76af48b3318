"""Keys, comments, fallback types, --replace and failures, in both kinds of target."""

import zipfile
from decimal import Decimal
from threading import Event

import pytest
from typer.testing import CliRunner

from offramp.errors import Code, OfframpError
from offramp_cli.load import load_export, reader
from offramp_cli.main import app
from tests.postgres.load.targets import DuckDbTarget, list_keys, list_tables, update_manifest

SHOP_SQL = """
create type state as enum ('open', 'paid');
create table staff (id int primary key, manager_id int references staff, email text not null unique);
create table orders (shop int, number int, state state, staff_email text references staff (email),
                     primary key (shop, number));
create table lines (id int primary key, number int, shop int,
                    foreign key (number, shop) references orders (number, shop));
comment on table orders is 'It''s a \\ table.';
comment on column orders.state is 'Where it stands.';
insert into staff values (1, 3, 'a'), (2, null, 'b'), (3, 2, 'c');
insert into orders values (1, 7, 'paid', 'a'), (2, 7, null, null);
insert into lines values (1, 7, 2), (2, null, 9);
"""
SHOP_KEYS = {
    ("accounts", "id"),
    ("staff", "id"),
    ("orders", "shop number"),
    ("lines", "id"),
    ("staff", "manager_id", "staff", "id"),
    ("orders", "staff_email", "staff", "email"),
    ("lines", "shop number", "orders", "shop number"),
}


def list_foreign_keys(target):
    return {key for key in list_keys(target) if len(key) == 4}


def test_keys_comments_and_not_null_constraints_are_loaded(export_schema, target):
    report = load_export(export_schema(SHOP_SQL), target.dsn)
    assert (report.table_count, report.row_count, report.notes) == (4, 8, [])
    keys = list_keys(target)
    if isinstance(target, DuckDbTarget):
        comments_query = (
            "select t.comment, c.comment from duckdb_tables() t join duckdb_columns() c using (table_name) "
        )
        comments_query += "where column_name = 'state'"
    else:
        comments_query = "select obj_description('orders'::regclass), col_description('orders'::regclass, 3)"
    assert keys == SHOP_KEYS
    assert target.query_rows(comments_query) == [("It's a \\ table.", "Where it stands.")]
    assert target.query_rows("select * from staff order by id") == [(1, 3, "a"), (2, None, "b"), (3, 2, "c")]
    for statement in ("insert into staff values (4, null, null)", "insert into lines values (3, 8, 1)"):
        with pytest.raises(Exception, match=r"(?i)constraint"):
            target.execute_sql(statement)


def test_nothing_is_overwritten_without_replace(export_schema, target):
    directory = export_schema(SHOP_SQL)
    target.execute_sql("create table other as select 1 as id")
    load_export(directory, target.dsn)
    target.execute_sql("delete from lines")
    with pytest.raises(OfframpError, match="--replace") as raised:
        load_export(directory, target.dsn)
    assert raised.value.code is Code.CONFLICT
    load_export(directory, target.dsn, schema="Second copy")
    assert target.query_rows("select count(*) from lines") == [(0,)]
    load_export(directory, target.dsn, replace=True)
    for table_name, row_count in (("lines", 2), ('"Second copy".lines', 2), ("other", 1)):
        assert target.query_rows(f"select count(*) from {table_name}") == [(row_count,)]
    assert list_keys(target) == SHOP_KEYS


@pytest.mark.long
def test_replace_does_not_drop_what_depends_on_a_table(export_schema, target):
    directory = export_schema(SHOP_SQL)
    load_export(directory, target.dsn)
    target.execute_sql("create table badges (staff_id int references staff (id)); delete from lines where id = 1")
    with pytest.raises(OfframpError, match="badges"):
        load_export(directory, target.dsn, replace=True)
    assert target.query_rows("select id from lines") == [(2,)]
    assert list_keys(target) == SHOP_KEYS | {("badges", "staff_id", "staff", "id")}


@pytest.mark.parametrize("failing_step", [pytest.param("Loading staff", marks=pytest.mark.long), "lines"])
def test_interrupted_load_leaves_the_target_as_it_was(export_schema, target, tmp_path, failing_step):
    directory = export_schema(SHOP_SQL)

    def raise_interrupt(text):
        if text in (failing_step, f"Writing {failing_step}", f"Adding the foreign keys of {failing_step}"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_export(directory, target.dsn, show_progress=raise_interrupt)
    assert [path.name for path in tmp_path.iterdir()] == ["export"]
    assert list_tables(target) == []
    target.execute_sql("create table orders as select 'mine' as note")
    with pytest.raises(KeyboardInterrupt):
        load_export(directory, target.dsn, replace=True, show_progress=raise_interrupt)
    assert (list_tables(target), target.query_rows("select * from orders")) == (["orders"], [("mine",)])


def test_damaged_export_is_rejected(export_schema, postgres_target):
    directory = export_schema(SHOP_SQL)
    [part_path] = directory.glob("*.zip")
    part_path.write_bytes(part_path.read_bytes()[:-1])
    with pytest.raises(OfframpError, match="is truncated"):
        load_export(directory, postgres_target.dsn)
    assert list_tables(postgres_target) == []


def test_nothing_is_committed_before_the_verification_has_passed(export_schema, target, monkeypatch):
    directory, is_loaded = export_schema(SHOP_SQL), Event()
    update_manifest(directory, lambda manifest: manifest["parts"][0].update(sha256="0" * 64))
    verify = reader.verify_parts_directory
    monkeypatch.setattr(reader, "verify_parts_directory", lambda path: is_loaded.wait(60) and verify(path))
    with pytest.raises(OfframpError, match="SHA-256 does not match"):
        load_export(directory, target.dsn, show_progress=lambda text: text.startswith("Verifying") and is_loaded.set())
    assert list_tables(target) == []


def test_values_that_csv_or_json_alone_would_lose(export_schema, target, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", 7)
    directory = export_schema(r"""
        create table single (v text);
        insert into single values ('\.'), (null), (''), (U&'\FEFFa'), ('=1'), ('''=1'), ('''''=1'),
            (E'"\n\\.\n"'), ('@');
        create table documents (id int, body jsonb);
        insert into documents values (1, null), (2, 'null'), (3, '"null"');
        create table empty (id int primary key);""")
    load_export(directory, target.dsn)
    expected_values = ["\\.", None, "", "\ufeffa", "=1", "'=1", "''=1", '"\n\\.\n"', "@"]
    assert [value for (value,) in target.query_rows("select v from single")] == expected_values
    assert target.query_rows("select body::text from documents order by id") == [(None,), ("null",), ('"null"',)]
    assert target.query_rows("select * from empty") == []


def test_inconsistent_export_keeps_every_row_and_reports_what_it_violates(export_schema, target, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", 16)
    directory = export_schema("""
        create table parents (id int, amount numeric, note text, code text);
        create table children (id int primary key, parent_id int, account_id int);
        insert into parents values (1, 1.5, 'a', '1'), (2, 2.5, 'b', '2'), (2, 2.125, null, 'x');
        insert into children values (1, 1, 1), (2, 2, 2);""")

    def describe_earlier_schema(manifest):
        manifest["consistent"] = False
        _, children, parents = manifest["tables"]
        parents["primaryKey"] = ["id"]
        _, amount, note, code = parents["fields"]
        amount["sqlType"], note["nullable"], code["sqlType"] = "numeric(5,1)", False, "integer"
        _, parent_id, account_id = children["fields"]
        parent_id["references"], account_id["references"] = "parents.id", "accounts.id"

    update_manifest(directory, describe_earlier_schema)
    result = CliRunner().invoke(app, ["load", str(directory), "--to", target.dsn])
    assert result.exit_code == 3
    for text in (
        "as integer.",
        "parents.note is nullable",
        "parents has no primary key (id), because its values are repeated",
        "children has no foreign key (parent_id) to parents, because the values that it refers to are not unique",
        "children has no foreign key (account_id) to accounts, because a row refers to one that is not in the export",
        "Loaded 6 rows into 3 tables.",
    ):
        assert text in result.stdout
    rows = target.query_rows("select id, amount::text, code from parents")
    expected_rows = [(1, Decimal("1.5"), "1"), (2, Decimal("2.5"), "2"), (2, Decimal("2.125"), "x")]
    assert [(id_, Decimal(amount), code) for id_, amount, code in rows] == expected_rows
    assert list_keys(target) == {("accounts", "id"), ("children", "id")}


@pytest.mark.parametrize(
    ("sql_type", "value", "expected_type", "expected_text"),
    [
        ("numeric(10,2)", "NaN", "VARCHAR", "NaN"),
        ("numeric", "-0.500", "DECIMAL(18,3)", "-0.500"),
        ("timestamptz", "294276-01-01", "VARCHAR", "294276-01-01T00:00:00+00:00"),
        ("timetz", "01:02:03+00:00:05", "VARCHAR", "01:02:03+00:00:05"),
        ("json", '"\\ud800"', "VARCHAR", '"\\ud800"'),
        ("int[]", "{{{1}}}", "JSON", "[[[1]]]"),
        ("int2vector", "1 2", "JSON", "[1,2]"),
    ],
)
@pytest.mark.long
def test_duckdb_gets_text_for_a_value_that_it_cannot_hold(
    export_schema, duckdb_target, sql_type, value, expected_type, expected_text
):
    directory = export_schema(f"create table t (v {sql_type}); insert into t values ('{value}')")
    notes = load_export(directory, duckdb_target.dsn).notes
    assert duckdb_target.query_rows("select typeof(v), v::text from t") == [(expected_type, expected_text)]
    assert len(notes) == (0 if expected_type.startswith("DECIMAL") else 1)


@pytest.mark.long
def test_foreign_keys_that_only_postgres_supports_are_reported(export_schema, postgres_target, duckdb_target):
    directory = export_schema("""
        create schema billing;
        create table teams (id bigint primary key, lead_id bigint);
        create table people (id bigint primary key, team_id bigint references teams,
                             partner_id bigint references people, former_team_id int references teams);
        alter table teams add foreign key (lead_id) references people;
        create table billing.invoices (id interval primary key, team_id bigint references teams);
        create table "a.b" (id int);
        insert into teams values (1, null);
        insert into people values (1, 1, 2, 1), (2, 1, 1, null);
        update teams set lead_id = 2;""")
    assert load_export(directory, postgres_target.dsn).notes == []
    assert len(list_foreign_keys(postgres_target)) == 5
    notes = "\n".join(load_export(directory, duckdb_target.dsn).notes)
    for cause in ("cannot index", "between schemas", "same types", "in a cycle", "tables that refer to each other"):
        assert cause in notes
    assert list_foreign_keys(duckdb_target) == {("people", "team_id", "teams", "id")}
    assert postgres_target.query_rows('select from billing.invoices, public."a.b"') == []
    assert duckdb_target.query_rows('select 1 from billing.billing.invoices, main."a.b"') == []


@pytest.mark.long
def test_postgres_uses_the_extensions_that_the_target_has(export_schema, postgres_target):
    extension_sql = """
        create type label;
        create function label_in(cstring, oid, int) returns label as 'varcharin' language internal strict immutable;
        create function label_out(label) returns cstring as 'varcharout' language internal strict immutable;
        create type label (input = label_in, output = label_out, like = text,
                           typmod_in = varchartypmodin, typmod_out = varchartypmodout);
        alter extension plpgsql add type label;"""
    directory = export_schema(f"""{extension_sql}
        create table t (one label(2), many label[]);
        insert into t values ('ab', '{{c}}')""")
    notes = load_export(directory, postgres_target.dsn).notes
    assert [note.split(",")[0] for note in notes] == ["t.one is text", "t.many is text[]"]
    postgres_target.execute_sql(extension_sql)
    assert load_export(directory, postgres_target.dsn, replace=True).notes == []
    assert postgres_target.query_rows("select one::text, many[1]::text from t") == [("ab", "c")]
    query = "select format_type(atttypid, atttypmod) from pg_attribute where attrelid = 't'::regclass and attnum > 0"
    assert postgres_target.query_rows(query) == [("label(2)",), ("label[]",)]


@pytest.mark.long
def test_row_type_of_an_exported_table_gets_another_name(export_schema, postgres_target):
    directory = export_schema("""
        create domain short as varchar(9);
        create table address (street short);
        create table t (home address);
        insert into t values (row('Main'))""")
    for _ in range(2):
        assert load_export(directory, postgres_target.dsn, replace=True).notes == []
    assert postgres_target.query_rows("select (home).street, pg_typeof(home)::text from t") == [
        ("Main", "address_type")
    ]


def test_direct_download_is_loaded(export_schema, postgres_target, tmp_path):
    directory = export_schema(SHOP_SQL)
    update_manifest(directory, lambda manifest: manifest.update(parts=[]))
    [zip_path] = directory.glob("*.zip")
    with zipfile.ZipFile(zip_path, "a") as archive:
        archive.write(directory / "manifest.json", "manifest.json")
    assert load_export(zip_path.rename(tmp_path / "export.zip"), postgres_target.dsn).row_count == 8
    assert list_keys(postgres_target) == SHOP_KEYS


@pytest.mark.parametrize(
    "target_text",
    [
        "mysql://user:secret@host/name",
        "user:secret@127.0.0.1:5432/name.db",
        "Host=127.0.0.1;Database=name;Password=secret",
        "database_name",
        ":memory:",
        "",
    ],
)
def test_unknown_kind_of_target_is_rejected(tmp_path, target_text):
    with pytest.raises(OfframpError, match="must be a DSN") as raised:
        load_export(tmp_path, target_text)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("name", ["notes.csv", "notes.txt"])
@pytest.mark.long
def test_file_that_is_not_a_duckdb_database_is_left_alone(export_schema, tmp_path, name):
    (tmp_path / name).write_text("a,b\n1,2\n")
    with pytest.raises(OfframpError, match="DuckDB database"):
        load_export(export_schema(""), str(tmp_path / name), replace=True)
    assert (tmp_path / name).read_text() == "a,b\n1,2\n"
