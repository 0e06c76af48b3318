create table tenants (
    id text primary key,
    version bigint not null default 0,
    motto text default 'Onwards',
    created_at timestamptz not null default clock_timestamp()
);
create table apps (id text primary key, tenant_id text not null);
create table wallets (tenant_id text, id integer, balance integer not null, primary key (tenant_id, id));
-- Has no primary key, so that it is split into ranges by a different rule than wallets.
create table transfers (tenant_id text not null, version bigint, source integer, target integer, amount integer);
create index on transfers (tenant_id);
create table documents (tenant_id text, id integer, storage_key text, primary key (tenant_id, id));
create table events (
    app_id text not null,
    id bigint generated always as identity primary key,
    ts timestamptz not null,
    visitor_id text not null,
    received_at timestamptz not null
);
create index on events (app_id, ts);
create index on events (app_id, received_at);

-- Called in the catalog's scopes. A COPY waits here, with its table locked, while a test holds the advisory lock.
create function wait_for_unlock(account text, table_name text) returns boolean language plpgsql as $$
begin
    while current_query() like 'copy %'
        and not pg_try_advisory_xact_lock_shared(hashtext(account), hashtext(table_name))
    loop
        perform pg_sleep(0.05);
    end loop;
    return true;
end $$;
