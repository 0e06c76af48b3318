-- The database from which the state in this directory was exported.
set timezone = 'UTC';

create table accounts (id text primary key, created_at timestamptz not null);
create table items (id int primary key, account_id text not null references accounts, price numeric(10, 2), tags text[]);
create table apps (id text primary key, account_id text not null references accounts);
create table events (
    app_id text not null references apps, id text not null, ts timestamptz not null, type text, name text,
    visitor_id text, user_id text, session_id text, path text, url text, title text, referrer text,
    referrer_domain text, utm_source text, utm_medium text, utm_campaign text, utm_term text, utm_content text,
    country text, region text, city text, platform text, device_type text, os text, browser text, app_version text,
    screen_w int, screen_h int, locale text, value numeric, a11y jsonb, properties jsonb,
    received_at timestamptz not null, primary key (app_id, id)
);

insert into accounts values ('finished', '2026-01-01'), ('unfinished', '2026-02-01');
insert into apps values ('finished-web', 'finished'), ('unfinished-web', 'unfinished');
insert into items
select n, case when n <= 5 then 'finished' else 'unfinished' end, n * 1.1, array['tag ' || n]
from generate_series(1, 10) n;

-- Three events a day from 2026-12-26 to 2027-01-04, on every third day.
insert into events (app_id, id, ts, type, visitor_id, received_at)
select apps.id, to_char(ts, 'MM-DD-HH24'), ts, 'pageview', 'visitor', ts + interval '1 second'
from apps, generate_series(timestamptz '2026-12-26', '2027-01-04', '3 days') day, generate_series(1, 3) hour,
    lateral (select day + hour * interval '1 hour' as ts) event;
