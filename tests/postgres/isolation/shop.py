"""A schema in which the values of accounts 1 and 2 collide. Each text of account 2 contains "theirs"."""

import json
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count

from offramp.catalog.loader import parse_catalog
from offramp.postgres.database import Database
from offramp.postgres.resolution import read_resolved_catalog
from offramp.postgres.selection import build_table_selection
from tests.support.drivers import CATALOG_HEADER, WarehouseDriver

SCHEMA = """
create table accounts (id int primary key, parent_id int references accounts, region text, slug varchar unique);
insert into accounts values (1, null, 'eu', 'one'), (2, null, 'eu', 'two');
create table symbols (id int primary key, symbol text);
insert into symbols values (1, '€');
create table currencies (code text primary key, name text, symbol_id int references symbols);
insert into currencies values ('EUR', 'Euro', 1);
create table users (id int primary key, email text, password_hash text, last_order_id int);
insert into users values (1, 'both@example.com', 'theirs', 2), (2, 'theirs@example.com', 'theirs', 2);
create table memberships (account_id int, user_id int references users, role text, primary key (account_id, user_id));
insert into memberships values (1, 1, 'ours'), (2, 1, 'theirs'), (2, 2, 'theirs');
create table orders (
    id int primary key, account_id int references accounts, no int, code varchar unique, title text,
    currency text references currencies, user_id int references users, data jsonb, unique (account_id, no));
insert into orders values (1, 1, 100, 'a', 'ours', 'EUR', 1, '{"a": 1}'), (2, 2, 100, 'b', 'theirs', 'EUR', 1, '{}');
create table notes (
    id int primary key, account_id int, order_id int references orders, order_no int, order_code varchar,
    user_id int references users, body text);
insert into notes values (1, 1, 1, 100, 'a', 1, 'ours'), (2, 2, 2, 100, 'b', 1, 'theirs');
create table lines (id int primary key, order_id int references orders, body text);
insert into lines values (1, 1, 'ours'), (2, 2, 'theirs');
create table labels (order_no int unique, user_id int unique references users, account_id int, body text);
insert into labels values (100, 1, 2, 'theirs');
create table transfers (id int primary key, sender int references accounts, receiver int references accounts);
insert into transfers values (1, 1, 2);
create table uploads (id int primary key, record_type text, record_id int, body text);
insert into uploads values (1, 'Order', 1, 'ours'), (2, 'Message', 1, 'theirs'), (3, 'Order', 2, 'theirs');

create table apps (id text primary key, account_id int, name text);
insert into apps values ('web', 1, 'shop'), ('theirs', 2, 'shop');
create table events (
    app_id text, id text, ts timestamptz, received_at timestamptz, user_id text, url text, ip text, order_id int);
insert into events values ('web', 'e1', '2026-01-02', '2026-01-02', 'u1', '/a?token=1', '10.0.0.1', 1),
                          ('theirs', 'e2', '2026-01-02', '2026-01-02', 'u1', 'theirs', 'theirs', 2);
create table profiles (app_id text, user_id text, email text, primary key (app_id, user_id));
insert into profiles values ('theirs', 'u1', 'theirs@example.com');

create function get_notes_by_no(order_number int) returns text language sql
    as 'select string_agg(body, '','') from notes where order_no = order_number';
create function get_notes_by_id(int) returns text language sql
    as 'select string_agg(body, '','') from notes where order_id = $1;';
create function get_notes_indirectly(o orders) returns text return get_notes_by_no(o.no);
create function get_title(o orders) returns text begin atomic select upper(o.title); end;
create function get_path(order_id int) returns text language plpgsql
    as 'begin return (select max(body) from notes n where n.order_id = get_path.order_id); end';
create function format_title(title text) returns text language plpgsql as 'begin return initcap(title); end';
create function format_indirectly(n int) returns text language plpgsql immutable as 'begin return get_path(n); end';
create function get_order(order_key int) returns orders language sql as 'select * from orders where id = order_key';
create function list_orders(owner int) returns setof orders language sql
    as 'select * from orders where account_id = owner';
create function can_read(order_id int, owner int) returns boolean language sql
    as 'select exists (select from orders o where o.id = order_id and o.account_id = owner)';
create function can_read_no(order_no int, owner int) returns boolean language sql
    as 'select exists (select from orders o where o.no = order_no and o.account_id = owner)';
create function can_read_procedurally(order_id int, owner int) returns boolean language plpgsql
    as 'begin return exists (select from orders o where o.id = order_id and o.account_id = owner); end';
"""
USERS_SECTION = """
[tables.users]
via = "id <- memberships(user_id)"
shared = true
columns = ["id", "email"]
dropped.password_hash = "A credential."
"""
OTHER_SECTIONS = """
[tables.memberships]
where = "account_id = :account"
columns = ["role"]
[tables.labels]
where = "account_id = :account"
columns = ["body"]
[tables.currencies]
global = true
columns = ["code"]
"""
ORDERS_SECTION = '[tables.orders]\nwhere = "account_id = :account"\ncolumns = ["id"]\n'
NOW = datetime(2026, 1, 4, 12, tzinfo=UTC)

_view_numbers = count(1)
get_source_database = lru_cache(maxsize=1)(Database.from_dsn_with_reuse)


def create_view(database, query, kind="view"):
    """Create a view with a new name, and return that name."""
    name = f"v{next(_view_numbers)}"
    database.execute_sql(f"create {kind} {name} as {query}")
    return name


def read_table_rows(database, sections, table_name, account="1", header=CATALOG_HEADER):
    """Return the rows that a full export would have for `table_name`. Raises as the export would."""
    catalog = parse_catalog(header + sections)
    with get_source_database(database.dsn).open_session() as session:
        resolved = read_resolved_catalog(session, catalog).require_valid()
        [table] = [table for table in resolved.tables if table.name == table_name]
        selection = build_table_selection(session, table, account, None)
        select_list = ", ".join(column.sql for column in selection.columns)
        return sorted(session.query_rows(f"select {select_list} {selection.build_from_clause()}", table_name), key=str)


def build_events_toml(
    source='table = "events"', apps="select a.id from apps a where a.account_id = :account", **fields
):
    field_lines = "".join(f"fields.{name} = {json.dumps(sql)}\n" for name, sql in fields.items())
    return f'[events]\n{source}\napps = "{apps}"\n{field_lines}'


def export_events(database, sections):
    """Return the events of account 1 from a warehouse export."""
    driver = WarehouseDriver(database, section=sections)
    driver.run_until_caught_up(NOW)
    return driver.read_rows()
