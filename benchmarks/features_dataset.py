"""A freight product for the suite `features`. It has other keys, scopes and types than the example product."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset

DAY_COUNT = 14
UPLOAD_BUCKET = "freight-uploads"
WAREHOUSE_TABLES = ["carriers", "depots", "shipments", "parcels", "scans", "notes"]

# One shipment has two parcels, six scans and a note.
_ROWS_PER_SHIPMENT = 10
_OTHER_ACCOUNT_COUNT = 200

_SCHEMA = """
create type shipment_state as enum ('booked', 'in transit', 'delivered', 'returned');
create table carriers (slug text primary key, name text not null, created_at timestamptz not null default now());
create table depots (
    carrier_slug text references carriers, code text, location point, opening_hours int4range,
    primary key (carrier_slug, code));
create table trackers (id text primary key, carrier_slug text not null references carriers);
create table documents (id bigserial primary key, carrier_slug text not null references carriers, storage_key text);
create table shipments (
    reference text not null, booked_on date not null, carrier_slug text not null, depot_code text not null,
    state shipment_state not null, services text[], recipient text, freight numeric, transit_time interval
) partition by range (booked_on);
create table shipments_old partition of shipments for values from (minvalue) to ('2025-04-01');
create table shipments_q2 partition of shipments for values from ('2025-04-01') to ('2025-07-01');
create table shipments_q3 partition of shipments for values from ('2025-07-01') to ('2025-10-01');
create table shipments_new partition of shipments default;
create table parcels (
    barcode text not null, reference text not null, booked_on date not null, dimensions_mm int[], weight_kg real);
create table scans (
    id uuid not null, barcode text not null, scanned_at timestamptz not null, step smallint, readings jsonb);
create table notes (reference text not null, booked_on date not null, position int not null, body text);
create table pings (
    id text not null, app_id text not null, ts timestamptz not null, received_at timestamptz not null, type text,
    visitor_id text, city text, value float8, properties jsonb);
create table sizes (slug text, row_count int, document_count int);
"""
_INSERT_ACCOUNTS = """
insert into carriers select slug, 'Spedition Müller & ' || slug from sizes;
insert into depots select slug, 'D' || n, point(n, 50), '[6,22)' from sizes, generate_series(0, 4) n;
insert into trackers select slug || '/' || kind, slug from sizes, unnest(array['van', 'truck', 'bike']) kind;
insert into documents (carrier_slug, storage_key)
select slug, n || '.pdf' from sizes, generate_series(1, document_count) n
"""
# The rows are stored in the order of time, so the accounts are interleaved.
_INSERT_ROWS = f"""
insert into shipments
select upper(left(md5(slug || ':' || n), 16)), date '2025-01-01' + (n * 364.0 / total)::int, slug, 'D' || n % 5,
    (enum_range(null::shipment_state))[1 + n % 4], (array['express', 'fragile "glass"', 'año, 2'])[1:n % 4],
    (array['Zoë Åkesson ', '山田 太郎 ', 'Иван Петров ', 'O''Brien; Ltd '])[1 + n % 4] || n,
    n / 7.0, n % 90 * interval '1h'
from (select slug, row_count / {_ROWS_PER_SHIPMENT} as total from sizes) sized, generate_series(1, total) n
order by 2, 1;
insert into parcels
select reference || '-' || n, reference, booked_on, array[100 + hashtext(reference) & 511, 200, 40 * n], n * 1.37
from (select *, generate_series(1, 2) as n from shipments) numbered;
insert into scans
select md5(barcode || n)::uuid, barcode, booked_on + (hashtext(barcode || n) & 262143) * interval '1s', n,
    case when n = 2 then jsonb_build_object('celsius', hashtext(barcode) % 300 / 10.0, 'door', 'Süd') end
from (select *, generate_series(1, 3) as n from parcels) numbered;
insert into notes
select reference, booked_on, 1,
    repeat(E'Bitte "zweimal" klingeln; 玄関に置く 📦\\n' || md5(reference),
        case when hashtext(reference) & 127 = 0 then 200 else 1 + (hashtext(reference) & 7) end)
from shipments;
alter table shipments add primary key (reference, booked_on),
    add foreign key (carrier_slug, depot_code) references depots;
alter table parcels add primary key (barcode), add foreign key (reference, booked_on) references shipments;
alter table scans add primary key (id), add foreign key (barcode) references parcels;
alter table notes add primary key (reference, booked_on, position),
    add foreign key (reference, booked_on) references shipments;
create index on shipments (carrier_slug);
create index on parcels (reference, booked_on);
create index on scans (barcode)
"""
# `{source}` has the columns slug, n and ts.
_INSERT_EVENTS = """
insert into pings
select 'evt_' || md5(slug || ':' || n),
    slug || case when n % 20 = 0 then '/bike' when n % 5 = 0 then '/truck' else '/van' end,
    ts, ts, (array['position', 'door', 'stop'])[1 + n % 3], 'driver-' || n % 997,
    (array['Köln', 'Łódź', '大阪'])[1 + n % 3], n % 1300 / 10.0,
    jsonb_build_object('lat', 50 + (hashint4(n) & 65535) / 1e5::float8, 'flags', array[n % 7, n % 11])
from ({source}) source order by ts
"""
_HISTORY_SOURCE = f"""
select slug, n, date_trunc('day', now(), 'UTC') - interval '{DAY_COUNT * 24} hours' * (n::float8 / row_count) as ts
from sizes, generate_series(1, row_count) n
"""
_CATALOG = f"""
[product]
name = "freight"
[account]
table = "carriers"
key = "slug"
identity = "created_at"
plan = "'all'"
[events]
table = "pings"
apps = "select t.id from trackers t where t.carrier_slug = :account"
[warehouse]
tables = {WAREHOUSE_TABLES}
hourly_plans = ["all"]
[excluded]
pings = "In the warehouse export."
[tables.carriers]
where = "slug = :account"
columns = ["slug", "name", "created_at"]
[tables.depots]
where = "carrier_slug = :account"
columns = ["carrier_slug", "code", "location", "opening_hours"]
[tables.trackers]
where = "carrier_slug = :account"
columns = ["id", "carrier_slug"]
[tables.shipments]
where = "carrier_slug = :account"
columns = [
    "reference", "booked_on", "carrier_slug", "depot_code", "state", "services", "recipient", "freight", "transit_time",
]
[tables.parcels]
via = "reference, booked_on -> shipments"
columns = ["barcode", "reference", "booked_on", "dimensions_mm", "weight_kg"]
[tables.scans]
via = "barcode -> parcels"
columns = ["id", "barcode", "scanned_at", "step", "readings"]
[tables.notes]
via = "reference, booked_on -> shipments"
columns = ["reference", "booked_on", "position", "body"]
[tables.documents]
where = "carrier_slug = :account"
columns = ["id", "carrier_slug", "storage_key"]
attachments.file = {{ store = "uploads", key = "storage_key" }}
[stores.uploads]
bucket = "{UPLOAD_BUCKET}"
prefix = "{{account}}/"
region = "us-east-1"
"""


def create_freight_dataset(
    config: BenchmarkConfig,
    database_name: str,
    row_counts: Mapping[str, int],
    document_counts: Mapping[str, int],
    store_endpoint: str,
) -> Dataset:
    """Create the accounts of `row_counts` with that many rows and events, and those of `document_counts`.

    Further accounts have sizes in a Zipf distribution, and together about an eighth of the largest one's rows.
    """
    catalog_path = config.temporary_directory / f"{database_name}.toml"
    catalog_path.write_text(f'{_CATALOG}endpoint = "{store_endpoint}"\n')
    dataset = Dataset(config.server.create_database(database_name), catalog_path, day_count=DAY_COUNT)
    sizes = [
        *((account, row_count, 0) for account, row_count in row_counts.items()),
        *((account, 0, document_count) for account, document_count in document_counts.items()),
        *((f"other-{rank}", max(row_counts.values()) // 50 // rank, 0) for rank in range(1, _OTHER_ACCOUNT_COUNT + 1)),
    ]
    dataset.execute_sql(_SCHEMA, f"insert into sizes values {', '.join(map(str, sizes))}", _INSERT_ACCOUNTS)
    event_statements = [
        _INSERT_EVENTS.format(source=_HISTORY_SOURCE),
        "create index on pings (app_id, ts); create index on pings (app_id, received_at)",
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda statements: dataset.execute_sql(*statements), [[_INSERT_ROWS], event_statements]))
    dataset.execute_sql("drop table sizes")
    dataset.run_maintenance()
    return dataset


def count_table_rows(dataset: Dataset) -> dict[str, int]:
    """Return the account's row count in each table, by joins that do not depend on the catalog."""
    shipments = "join shipments using (reference, booked_on)"
    sources = {name: name for name in ("depots", "trackers", "documents", "shipments")} | {
        "parcels": f"parcels {shipments}",
        "scans": f"scans join parcels using (barcode) {shipments}",
        "notes": f"notes {shipments}",
    }
    return {"carriers": 1} | {
        name: dataset.query_value(f"select count(*) from {source} where carrier_slug = '{dataset.account}'")
        for name, source in sources.items()
    }


def count_past_events(dataset: Dataset) -> int:
    """Return the number of the account's events from `dataset.first_day` through yesterday."""
    return dataset.query_value(
        f"select count(*) from pings join trackers on trackers.id = app_id where carrier_slug = '{dataset.account}' "
        f"and ts >= '{dataset.first_day} 00:00Z' and ts < date_trunc('day', now(), 'UTC')"
    )


def insert_current_events(dataset: Dataset, event_count: int) -> None:
    source = f"select '{dataset.account}' as slug, -n as n, now() as ts from generate_series(1, {event_count}) n"
    dataset.execute_sql(_INSERT_EVENTS.format(source=source))


def update_newest_shipments(dataset: Dataset) -> None:
    """Change the shipments of the last four days, which are about 1% of them."""
    dataset.execute_sql(
        "update shipments set freight = freight + 1 "
        f"where carrier_slug = '{dataset.account}' and booked_on >= '2025-12-28'"
    )
