"""Random schemas whose values collide between accounts, and random catalogs for them, both safe and unsafe."""

import json
from dataclasses import dataclass, field
from itertools import count

from tests.support.drivers import build_table_section

ACCOUNT_IDS = (1, 2, 3)
TABLE_NAMES = ("orders", "notes", "lines", "files")
USER_COUNT = 4
BASE_SCHEMA = f"""
drop schema public cascade; create schema public;
create table accounts (id int primary key); insert into accounts select generate_series(1, {len(ACCOUNT_IDS)});
create table users (id int primary key); insert into users select generate_series(1, {USER_COUNT});
create table memberships as select a.id as account_id, u.id as user_id from accounts a, users u;
"""
BASE_SECTIONS = """
[tables.memberships]
where = "account_id = :account"
columns = ["account_id", "user_id"]
[tables.users]
via = "id <- memberships(user_id)"
shared = true
columns = ["id"]
"""


@dataclass
class Table:
    """Each row's `body` names its owner. A row references a row of `parent`, and one of any table by type and id."""

    name: str
    parent: "Table | None"
    rows: list[dict] = field(default_factory=list)
    unique_keys: list[tuple[str, ...]] = field(default_factory=list)

    def get_reference_name(self, parent_column):
        return f"{self.parent.name[:-1]}_{parent_column}"


@dataclass
class Case:
    """A catalog whose SQL under test is in the table `table_name`, or in the events if that is None."""

    sections: str
    table_name: str | None
    setup_sql: str = ""


def generate_tables(rng):
    tables = []
    for name in TABLE_NAMES:
        table = Table(name, rng.choice(tables) if tables else None)
        _generate_rows(rng, table, tables)
        names = [name for name in table.rows[0] if name not in ("body", "target_type")]
        for key in (("id",), ("no",), *((name,) for name in names), *(("account_id", name) for name in names[1:])):
            if len({tuple(row[name] for name in key) for row in table.rows}) == len(table.rows) and rng.random() < 0.6:
                table.unique_keys.append(key)
        tables.append(table)
    return tables


def _generate_rows(rng, table, earlier_tables):
    # Each of the two numberings either restarts for each account or does not.
    strides = {name: rng.choice(choices) for name, choices in (("id", (0, 10, 10)), ("no", (0, 0, 10)))}
    row_count = rng.choice((1, 3))
    for account_id in ACCOUNT_IDS:
        for number in range(1, row_count + 1):
            row = {"account_id": account_id, "user_id": rng.randint(1, USER_COUNT), "body": f"owner{account_id}"}
            row |= {name: stride * account_id + number for name, stride in strides.items()}
            if table.parent:
                parent_row = _choose_row(rng, table.parent, account_id)
                row |= {table.get_reference_name(name): parent_row[name] for name in strides}
                target = rng.choice(earlier_tables)
                target_id = _choose_row(rng, target, account_id)["id"]
                # A row of a table that is not in the schema has an id that collides with other accounts' ids.
                is_foreign = rng.random() < 0.3
                row |= {"target_type": "other" if is_foreign else target.name}
                row |= {"target_id": rng.choice(target.rows)["id"] if is_foreign else target_id}
            table.rows.append(row)


def _choose_row(rng, table, account_id):
    return rng.choice([row for row in table.rows if row["account_id"] == account_id])


def build_schema_sql(rng, tables):
    statements = [BASE_SCHEMA]
    for table in tables:
        definitions = [f"{name} {'text' if isinstance(value, str) else 'int'}" for name, value in table.rows[0].items()]
        definitions += [f"unique ({', '.join(key)})" for key in table.unique_keys]
        definitions.append("foreign key (user_id) references users")
        if table.parent and ("id",) in table.parent.unique_keys and rng.random() < 0.5:
            definitions.append(f"foreign key ({table.get_reference_name('id')}) references {table.parent.name} (id)")
        values = ", ".join(str(tuple(row.values())) for row in table.rows)
        statements.append(
            f"create table {table.name} ({', '.join(definitions)}); insert into {table.name} values {values};"
        )
    return "\n".join(statements)


class CaseGenerator:
    def __init__(self, rng, tables):
        self.rng, self.tables, self.numbers = rng, tables, count(1)

    def generate_case(self):
        child = self.rng.choice(self.tables[1:])
        table, other = self.rng.sample([child, child.parent], 2)
        generate = self.rng.choice(
            [self.generate_scope, self.generate_via, self.generate_field, self.generate_view, self.generate_events]
        )
        case = generate(table, other)
        untested = (other for other in self.tables if other.name != case.table_name)
        case.sections += BASE_SECTIONS + "".join(_build_section(other) for other in untested)
        return case

    def generate_join(self, left, left_alias, right, right_alias):
        """Return a condition on a table and its parent, given in either order."""
        child, c, p = (left, left_alias, right_alias) if left.parent is right else (right, right_alias, left_alias)
        comparisons = [
            *(f"{c}.{child.get_reference_name(name)} = {p}.{name}" for name in ("id", "id", "no", "no")),
            *(f"{c}.{name} = {p}.{name}" for name in ("account_id", "user_id")),
            f"{c}.target_id = {p}.id",
            f"({c}.target_id = {p}.id and {c}.target_type = '{child.parent.name}')",
            f"{c}.{child.get_reference_name('id')} {self.rng.choice(['<>', '>=', 'is not distinct from'])} {p}.id",
        ]
        operator = self.rng.choice([" and ", " and ", " or "])
        return f"({operator.join(self.rng.sample(comparisons, self.rng.choice((1, 1, 2))))})"

    def generate_scope(self, table, other):
        join = self.generate_join(table, table.name, other, "x")
        where = self.rng.choice(
            [
                f"exists (select from {other.name} x where {join} and x.account_id = :account)",
                f":account in (select x.account_id from {other.name} x where {join})",
                f"exists (select from accounts a left join {other.name} x on {join} and x.account_id = a.id "
                f"where a.id = :account {self.rng.choice(['', 'and x.id is not null', 'and x.id is null'])})",
            ]
        )
        return Case(_build_section(table, where=where), table.name)

    def generate_via(self, table, other):
        is_reversed = other.parent is table
        child, name = other if is_reversed else table, self.rng.choice(["id", "no"])
        condition = self.rng.choice(["", f" when target_type = '{child.parent.name}'"])
        child_columns, parent_columns = self.rng.choice([(child.get_reference_name(name), name), ("target_id", "id")])
        if self.rng.random() < 0.3:
            child_columns, parent_columns = f"account_id, {child_columns}", f"account_id, {parent_columns}"
        via = f"{child_columns} -> {other.name}({parent_columns})"
        if is_reversed:
            via = f"{parent_columns} <- {other.name}({child_columns})"
        return Case(_build_section(table, where=None, extra_toml=f'via = "{via}{condition}"'), table.name)

    def generate_field(self, table, other):
        join = self.generate_join(table, table.name, other, "x")
        sql = f"(select string_agg(x.body, ',') from {other.name} x where {join})"
        setup_sql = ""
        if self.rng.random() < 0.4:
            name = f"f{next(self.numbers)}"
            body = self.rng.choice(
                [f"language sql as $$ select {sql} $$", f"language plpgsql as $$ begin return {sql}; end $$"]
            )
            setup_sql, sql = (
                f"create function {name}({table.name} {table.name}) returns text {body}",
                f"{name}({table.name})",
            )
        return Case(_build_section(table, extra_toml=f'fields.body.sql = "{sql}"'), table.name, setup_sql)

    def generate_query(self, table, other):
        """Return a query with the columns account_id and body."""
        join = self.generate_join(table, "t", other, "x")
        join_type = self.rng.choice(["join", "left join", "right join", "full join"])
        if join_type == "full join" and (" or " in join or " = " not in join):
            join_type = "join"  # PostgreSQL requires an equality
        from_clause = f"from {table.name} t {join_type} {other.name} x on {join}"
        bodies = "concat(t.body, x.body) as body"
        partition = self.rng.choice(["t.account_id", "t.id", "t.no", "t.user_id"])
        query = self.rng.choice(
            [
                f"select t.account_id, {bodies} {from_clause}",
                f"select coalesce(t.account_id, x.account_id) as account_id, {bodies} {from_clause}",
                f"select t.account_id, string_agg(x.body, ',') as body {from_clause} group by t.account_id",
                f"select min(t.account_id) as account_id, string_agg(t.body, ',') as body from {table.name} t "
                f"group by {partition}",
                f"select t.account_id, string_agg(t.body, ',') over (partition by {partition}) as body "
                f"from {table.name} t",
                f"select t.account_id, y.body from {table.name} t "
                f"left join lateral (select x.body from {other.name} x where {join}) y on true",
            ]
        )
        return self.rng.choice(
            [
                query,
                f"with y as ({query}) select y.* from y",
                f"select z.account_id, z.body from {other.name} z union all {query}",
            ]
        )

    def generate_view(self, table, other):
        setup_sql, query = "", self.generate_query(table, other)
        for _ in range(self.rng.randint(1, 2)):
            name = f"v{next(self.numbers)}"
            setup_sql, query = f"{setup_sql} create view {name} as {query};", f"select * from {name}"
        return Case(build_table_section(name, "body"), name, setup_sql)

    def generate_events(self, table, other):
        query = (
            "select q.account_id as app_id, gen_random_uuid() as id, now() as ts, now() as received_at, "
            f"q.body as title from ({self.generate_query(table, other)}) q"
        )
        return Case(
            f'[events]\nquery = {json.dumps(query)}\napps = "select a.id from accounts a where a.id = :account"\n', None
        )


def _build_section(table, **options):
    return build_table_section(table.name, *table.rows[0], **options)
