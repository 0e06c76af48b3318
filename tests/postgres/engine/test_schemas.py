"""The full export of many kinds of schema, and of schemas that no longer match their catalog."""

import pytest

from offramp.catalog.quoting import quote_identifier
from offramp.common.sizing import DataSize
from offramp.engine.full.service_tables import SERVICE_TABLES
from offramp.errors import Code, OfframpError
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section, plan_full_export, run_full_export
from tests.support.exports import count_rows, query_json_rows

SMALL_PART_LIMIT = DataSize(row_count=100, byte_count=2**30)
SELECT_ROWS = "select 1 + n % 2 as account_id, n from generate_series(1, 700) n"


def count_rows_by_part(export):
    return [
        sum(export.files[name].count(b"\n{") for name in part["files"] if name.startswith("json/"))
        for part in export.manifest["parts"]
    ]


@pytest.mark.parametrize(
    "create_sql",
    [
        f"create table t as {SELECT_ROWS}; alter table t add primary key (n)",
        f"create table t as select *, md5(n::text)::uuid as k from ({SELECT_ROWS}) r;alter table t add primary key (k)",
        f"create table t as select *, n % 7 a, 'a''\\' || n b from ({SELECT_ROWS}) r;"
        "alter table t add primary key (a, b)",
        f"create table t as select *, n::text::char(5) as k from ({SELECT_ROWS}) r; alter table t add primary key (k)",
        f"create table t as select *, n::text::bytea as k from ({SELECT_ROWS}) r; alter table t add primary key (k)",
        f"create table t as select *, n / 7.0::float8 as k from ({SELECT_ROWS}) r; alter table t add primary key (k)",
        f"create table t as select *, row(n)::accounts as k from ({SELECT_ROWS}) r; alter table t add primary key (k)",
        f"create table t as {SELECT_ROWS}",
        f"create table t as select *, nullif(n / 9, 3) as id from ({SELECT_ROWS}) r",
        f"create table t as select *, case when n < 50 then n end as id from ({SELECT_ROWS}) r",
        f"create table t as select account_id, 0 as n, '{{}}'::json as j from ({SELECT_ROWS}) r",
        f"create table base as {SELECT_ROWS}; create view t as select * from base",
        f"create materialized view t as {SELECT_ROWS}",
        "create table t (account_id int, n int) partition by range (n);"
        "create table t1 partition of t for values from (0) to (300); create table t2 partition of t default;"
        f"insert into t {SELECT_ROWS}",
        "create table t (account_id int, n int primary key); create table child () inherits (t);"
        f"insert into child {SELECT_ROWS}; insert into t {SELECT_ROWS}",
    ],
    ids=[
        *("integer key", "uuid key", "composite key", "char key", "bytea key", "float key", "record key", "no key"),
        *("duplicates and nulls", "mostly nulls", "identical rows", "view", "materialized", "partitioned", "inherited"),
    ],
)
def test_table_of_any_shape_is_split_into_parts(database, create_sql):
    database.execute_sql(ACCOUNTS_SCHEMA + create_sql)
    export = run_full_export(database.dsn, build_table_section("t", "account_id", "n"), limit=SMALL_PART_LIMIT)
    assert count_rows(export.read_json_rows("t")) == count_rows(
        query_json_rows(database, "select account_id, n from t where account_id = 1")
    )
    assert [int(n) for _, n in export.read_csv_rows("t")] == [row["n"] for row in export.read_json_rows("t")]
    assert export.get_table_entry("t")["files"][:4] == [
        "json/t.json",
        "csv/t.csv",
        "json/t.0002.json",
        "csv/t.0002.csv",
    ]
    assert max(count_rows_by_part(export)) <= 100
    assert export.manifest["consistent"]
    assert {entry["table"] for entry in export.manifest["excluded"]} <= {"base"}


@pytest.mark.parametrize("type_", ["text", "bytea", "jsonb"])
def test_wide_rows_make_smaller_parts_even_after_many_narrow_rows(database, type_):
    value = "'\"' || case when n <= 2500 then '' else (select string_agg(md5(n || '-' || i), '') from generate_series(1, 4000) i) end || '\"'"  # noqa: E501
    database.execute_sql(f"{ACCOUNTS_SCHEMA} create table t (account_id int, n int primary key, v {type_})")
    database.execute_sql(f"insert into t select 1, n, ({value})::{type_} from generate_series(1, 2600) n")
    export = run_full_export(
        database.dsn, build_table_section("t", "n", "v"), limit=DataSize(row_count=250_000, byte_count=4 * 2**20)
    )
    assert sorted(row["n"] for row in export.read_json_rows("t")) == list(range(1, 2601))
    assert max(len(content) for content in export.files.values()) < 4.5 * 2**20


def test_unusual_names_other_schemas_and_empty_tables(database):
    names = ["Order Items", "order items", "../up/x", 'a"b;c', "t.0002", "aux", "größe", "select"]
    for name in names:
        database.execute_sql(f'create table {quote_identifier(name)} (account_id int, "My ""Col"";" text)')
    database.execute_sql(
        f"{ACCOUNTS_SCHEMA} create schema billing; create table billing.invoices (account_id int, total int)"
    )
    database.execute_sql(
        """insert into "Order Items" values (1, 'x'); insert into billing.invoices values (1, 5), (2, 6)"""
    )
    table_sections = "".join(build_table_section(name, 'My "Col";') for name in names) + build_table_section(
        "Billing.Invoices", "TOTAL"
    )
    export = run_full_export(database.dsn, table_sections)
    assert [entry["name"] for entry in export.manifest["tables"]] == ["accounts", *sorted([*names, "billing.invoices"])]
    assert export.read_json_rows("billing.invoices") == [{"total": 5}]
    assert export.read_json_rows("Order Items") == [{'My "Col";': "x"}]
    assert export.read_csv_rows("Order Items") == [["x"]]
    assert export.read_json_rows("order items") == export.read_csv_rows("order items") == []
    assert {name for name in export.files if name.startswith("json/")} == {
        f"json/{stem}.json"
        for stem in (
            *("accounts", "billing.invoices", "Order Items", "order items~2", "%2E.%2Fup%2Fx", "a%22b;c"),
            *("t%2E0002", "%61ux", "größe", "select"),
        )
    }


def test_via_scopes_by_parent_and_manifest_describes_database(database):
    database.execute_sql(f"""{ACCOUNTS_SCHEMA}
        create table orders (id int primary key, account_id int references accounts, code text unique);
        create table carts (account_id int, n int, primary key (account_id, n));
        create table lines (id int primary key, order_code text references orders (code), cart_account int, cart_n int, cents int);
        create table notes (line_id int, body text);
        comment on table orders is 'Placed orders.'; comment on column orders.code is 'As printed.';
        insert into orders values (1, 1, 'a'), (2, 2, 'b'); insert into carts values (1, 1), (2, 1);
        insert into lines values (1, 'a', null, null, 150), (2, 'b', null, null, 1), (3, null, 1, 1, 5), (4, null, 2, 1, 1), (5, 'a', 1, 1, 0);
        insert into notes values (1, 'ours'), (2, 'theirs')""")  # noqa: E501
    lines_toml = (
        'via = ["order_code -> orders", "cart_account, cart_n -> carts"]\nfields.price.sql = "round(cents / 100.0, 2)"'
    )
    export = run_full_export(
        database.dsn,
        build_table_section("orders", "id", "account_id", "code")
        + build_table_section("carts", "n")
        + build_table_section("lines", "id", "price", where=None, extra_toml=lines_toml)
        + build_table_section("notes", "line_id", "body", where=None, extra_toml='via = "line_id -> lines.id"'),
    )
    assert export.read_csv_rows("lines") == [["1", "1.50"], ["3", "0.05"], ["5", "0.00"]]
    assert export.read_json_rows("notes") == [{"line_id": 1, "body": "ours"}]
    assert export.get_table_entry("notes")["fields"][0]["references"] == "lines.id"
    assert export.get_table_entry("orders") == {
        "name": "orders",
        "description": "Placed orders.",
        "rows": 1,
        "files": ["json/orders.json", "csv/orders.csv"],
        "primaryKey": ["id"],
        "foreignKeys": [{"fields": ["account_id"], "table": "accounts", "referencedFields": ["id"]}],
        "fields": [
            {"name": "id", "type": "integer", "sqlType": "integer", "nullable": False},
            {
                "name": "account_id",
                "type": "integer",
                "sqlType": "integer",
                "nullable": True,
                "references": "accounts.id",
            },
            {"name": "code", "type": "text", "sqlType": "text", "nullable": True, "description": "As printed."},
        ],
    }
    assert "foreignKeys" not in export.get_table_entry("lines")


def test_manifest_has_complete_types_and_their_definitions(database):
    database.execute_sql(f"""{ACCOUNTS_SCHEMA}
        create schema billing; create type billing."State" as enum ('open', 'paid'); create type unused as enum ('a');
        create domain code as varchar(3); create type item as (code code, states billing."State"[]);
        create table t (account_id int, price numeric(30, 10) not null, code code, tags varchar(9)[], lines item[],
                        cents int not null, hidden unused)""")
    names = ("price", "code", "tags", "lines", "cents")
    export = run_full_export(
        database.dsn, build_table_section("t", *names, extra_toml='fields.cents.sql = "null::date"')
    )
    fields = export.get_table_entry("t")["fields"]
    assert [(field["type"], field["sqlType"], field["nullable"]) for field in fields] == [
        ("numeric", "numeric(30,10)", False),
        ("character varying", "character varying(3)", True),
        ("json", "character varying(9)[]", True),
        ("json", "item[]", True),
        ("date", "date", True),
    ]
    members = [{"name": "code", "sqlType": "code"}, {"name": "states", "sqlType": 'billing."State"[]'}]
    assert export.manifest["types"] == [
        {"name": 'billing."State"', "kind": "enum", "values": ["open", "paid"]},
        {"name": "code", "kind": "domain", "baseType": "character varying(3)"},
        {"name": "item", "kind": "composite", "fields": members},
    ]


def test_unclassified_data_is_omitted_and_listed(database):
    database.execute_sql(f"""{ACCOUNTS_SCHEMA}
        create table t (account_id int, name text, hash text, pending text, totp_secret text);
        create table tokens (v text); create table later (v text); create schema audit; create table audit.log (v text);
        insert into t values (1, 'a', 'SECRET', 'SECRET', 'SECRET'); insert into later values ('SECRET')""")
    extra_toml = 'dropped = { hash = "Sign-in data.", gone = "Gone." }\nreview = { pending = "?" }'
    export = run_full_export(
        database.dsn,
        build_table_section("t", "account_id", "name", extra_toml=extra_toml)
        + '[excluded]\ntokens = "Ours."\n"audit.*" = "Ours too."',
    )
    assert not export.contains_text("SECRET")
    assert [tuple(entry.values()) for entry in export.manifest["excluded"]] == [
        ("audit.log", "Ours too."),
        ("later", "Not yet classified."),
        ("tokens", "Ours."),
    ]
    assert [tuple(entry.values()) for entry in export.manifest["droppedColumns"]] == [
        ("t", "hash", "Sign-in data."),
        ("t", "pending", "Not yet classified: under review."),
        ("t", "totp_secret", "Not yet classified."),
    ]


@pytest.mark.parametrize(
    ("change", "table_sections", "code", "expected"),
    [
        (
            "drop table t",
            build_table_section("t", "v"),
            Code.SCHEMA_MISMATCH,
            "tables.t: the database has no table or view t",
        ),
        ("alter table t drop v", build_table_section("t", "v"), Code.SCHEMA_MISMATCH, "the table has no column v"),
        (
            "revoke select on t from public",
            build_table_section("t", "v"),
            Code.SCHEMA_MISMATCH,
            "the role may not read v",
        ),
        (
            "alter table t drop account_id",
            build_table_section("t", "v"),
            Code.SCHEMA_MISMATCH,
            '"account_id" does not exist',
        ),
        ("alter table t enable row level security", build_table_section("t", "v"), Code.ROW_SECURITY, "BYPASSRLS"),
        (
            "alter table t enable row level security; create view w with (security_invoker) as select * from t;"
            "grant select on w to public",
            build_table_section("w", "v"),
            Code.ROW_SECURITY,
            "tables.w: query would be affected",
        ),
        (
            "",
            build_table_section("t", "v", extra_toml='dropped = { v = "No." }'),
            Code.SCHEMA_MISMATCH,
            "v is also among the columns",
        ),
        ("", build_table_section("t", "v") + '[excluded]\nt = "No."', Code.SCHEMA_MISMATCH, "is also under [tables]"),
        (
            "",
            build_table_section("t", "v") + build_table_section("public.t", "v"),
            Code.SCHEMA_MISMATCH,
            "is the same table as tables.t",
        ),
        (
            "",
            build_table_section("t", "v", extra_toml='fields.v.sql = "v::int"'),
            Code.QUERY_FAILED,
            "v cannot be read as integer",
        ),
        (
            "create table child (v text); alter table t add primary key (account_id, v);"
            "grant select on child to public",
            build_table_section("t", "v")
            + build_table_section("child", "v", where=None, extra_toml='via = "v -> t(v)"'),
            Code.SCHEMA_MISMATCH,
            "v is not unique in t",
        ),
        (
            "alter table t add unique (v); create table child (t_v text, owner int); grant select on child to public",
            build_table_section("t", "v", where="owner = :account")
            + build_table_section("child", "t_v", where=None, extra_toml='via = "t_v -> t(v)"'),
            Code.SCHEMA_MISMATCH,
            'tables.t: column "owner" does not exist',
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_export_that_would_be_incomplete_fails_with_cause(database, change, table_sections, code, expected):
    database.execute_sql(
        f"{ACCOUNTS_SCHEMA} create table t (account_id int, v text); insert into t values (1, 'private')"
    )
    database.execute_sql(f"grant select on t, accounts to public; {change}")
    with pytest.raises(OfframpError) as raised:
        run_full_export(database.create_role()[1], table_sections)
    assert raised.value.code is code
    assert expected in raised.value.message
    assert "private" not in raised.value.message


def test_catalog_sql_cannot_write(database):
    database.execute_sql(f"{ACCOUNTS_SCHEMA} create sequence s")
    with pytest.raises(OfframpError, match="read-only transaction"):
        run_full_export(database.dsn, "fields.id.sql = \"nextval('s')\"")


def test_name_collision_with_service_table_keeps_both_tables(database):
    database.execute_sql(
        f"{ACCOUNTS_SCHEMA} create table export_keys (account_id int); insert into export_keys values (1)"
    )
    service_rows = {table.name: [] for table in SERVICE_TABLES} | {"export_keys": [{"id": "k", "name": "=it's \\ 😀"}]}
    export = run_full_export(database.dsn, build_table_section("export_keys", "account_id"), service_rows=service_rows)
    assert export.read_json_rows("export_keys") == [{"account_id": 1}]
    assert export.read_json_rows("offramp_export_keys")[0]["name"] == "=it's \\ 😀"


def test_service_rows_escape_characters_that_database_cannot_store(postgres, database):
    database.execute_sql(f"create database {database.name}_latin template template0 encoding 'LATIN1' locale 'C'")
    latin = type(database)(postgres, f"{database.name}_latin")
    latin.execute_sql(ACCOUNTS_SCHEMA)
    name = "Büro → 東京 \\u0000 \0"
    service_rows = {table.name: [{"id": "k", "name": name, "details": {"name": name}}] for table in SERVICE_TABLES}
    export = run_full_export(latin.dsn, "", service_rows=service_rows)
    latin.drop_database()
    escaped_name = r"Büro \u2192 \u6771\u4eac \u0000 \u0000"
    assert export.read_json_rows("export_keys")[0]["name"] == escaped_name
    assert export.read_json_rows("export_audit_log")[0]["details"] == {"name": escaped_name}


INHERITED_SCHEMA = """create table t (account_id int, n int); create table child (more text) inherits (t);
    create table grandchild () inherits (child); create table plain () inherits (t);
    insert into plain values (1, 1); insert into child values (1, 2); insert into grandchild values (1, 3)"""
PARTITIONED_SCHEMA = """create table t (account_id int, n int) partition by list (n);
    create table plain partition of t for values in (1);
    create table child partition of t for values in (2, 3) partition by list (n);
    create table grandchild partition of child default; insert into t values (1, 1), (1, 2), (1, 3)"""


@pytest.mark.parametrize(
    ("schema", "exclusion_toml"),
    [
        *(
            (schema, f'[{section}]\nchild = "Ours."')
            for schema in (INHERITED_SCHEMA, PARTITIONED_SCHEMA)
            for section in ("excluded", "review")
        ),
        (INHERITED_SCHEMA, '[excluded]\n"chi*" = "Ours."'),
        (INHERITED_SCHEMA, ""),
    ],
    ids=lambda value: value[-20:],
)
def test_omitted_child_is_not_exported_through_its_parent(database, schema, exclusion_toml):
    database.execute_sql(ACCOUNTS_SCHEMA + schema)
    export = run_full_export(database.dsn, build_table_section("t", "n") + exclusion_toml)
    assert export.read_json_rows("t") == [{"n": 1}]
    assert [entry["table"] for entry in export.manifest["excluded"]] == ["child"]


def test_child_listed_beside_its_parent_is_exported_once(database):
    database.execute_sql(ACCOUNTS_SCHEMA + INHERITED_SCHEMA)
    export = run_full_export(database.dsn, build_table_section("t", "n") + build_table_section("child", "n"))
    assert (export.read_json_rows("t"), export.read_json_rows("child")) == ([{"n": 1}], [{"n": 2}, {"n": 3}])


def test_pattern_cannot_exclude_partitions_of_exported_table(database):
    database.execute_sql(ACCOUNTS_SCHEMA + PARTITIONED_SCHEMA)
    with pytest.raises(OfframpError, match="matches only tables like child, whose rows are exported through"):
        run_full_export(database.dsn, build_table_section("t", "n") + '[excluded]\n"chi*" = "Ours."')


def test_spaces_around_name_are_significant_only_if_database_has_them(database):
    database.execute_sql(
        f'{ACCOUNTS_SCHEMA} create table t (account_id int, "name " int, name int, clean int, "x " int, x int)'
    )
    database.execute_sql("insert into t values (1, 1, 2, 3, 4, 5)")
    extra_toml = 'dropped."x " = "No."\nfields.new.sql = "6"'
    export = run_full_export(
        database.dsn, build_table_section(" t ", "name ", "name", " clean ", "x", "new ", extra_toml=extra_toml)
    )
    assert export.read_json_rows("t") == [{"name ": 1, "name": 2, "clean": 3, "x": 5, "new": 6}]


def test_drift_is_counted_by_exclusion_kind_not_by_reason_text(database):
    database.execute_sql(f"""{ACCOUNTS_SCHEMA}
        create table t (account_id int, dropped text, pending text, unclassified text);
        create table excluded (v text); create table pending (v text); create table unclassified (v text)""")
    extra_toml = 'dropped = { dropped = "Not yet classified." }\nreview = { pending = "?" }'
    sections = build_table_section("t", "account_id", extra_toml=extra_toml)
    sections += '[excluded]\nexcluded = "Not yet classified."\n[review]\npending = "?"'
    with plan_full_export(database.dsn, sections) as driver:
        assert len(driver.inventory.exclusions) == 6
        assert driver.inventory.drift_count == 4


@pytest.mark.parametrize("id_sql", ["gen_random_uuid()", "clock_timestamp()", "now() + n * interval '1 us'"])
def test_view_with_an_unrepeatable_id_is_split_by_its_other_columns(database, id_sql):
    database.execute_sql(
        f"{ACCOUNTS_SCHEMA} create table t as select 1 as account_id, n from generate_series(1, 100) n;"
        f"create view v as select {id_sql} as id, account_id, n from t"
    )
    sections = build_table_section("t", "account_id", "n") + build_table_section("v", "id", "n")
    export = run_full_export(database.dsn, sections, limit=DataSize(30, 2**30))
    assert sorted(row["n"] for row in export.read_json_rows("v")) == list(range(1, 101))
    assert export.manifest["consistent"] and len(export.manifest["parts"]) >= 7
