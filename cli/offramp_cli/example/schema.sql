-- Acme, a web-analytics and attribution service.

create type plan as enum ('free', 'pro', 'agency', 'enterprise');
create type member_role as enum ('owner', 'admin', 'member');

create table tenants (
    id text primary key,
    name text not null,
    plan plan not null,
    data_region text not null,
    settings jsonb not null default '{}',
    payment_customer_id text,
    created_at timestamptz not null,
    closed_at timestamptz
);
comment on column tenants.data_region is 'Where the account''s data is kept.';
comment on column tenants.closed_at is 'When the account was closed; empty while it is open.';

create table users (
    id bigint primary key,
    email text not null unique,
    name text not null,
    locale text not null,
    password_hash text not null,
    created_at timestamptz not null
);

create table memberships (
    tenant_id text references tenants,
    user_id bigint references users,
    role member_role not null,
    joined_at timestamptz not null,
    primary key (tenant_id, user_id)
);

create table invitations (
    id bigint primary key,
    tenant_id text not null references tenants,
    email text not null,
    role member_role not null,
    token_hash text not null,
    expires_at timestamptz not null
);
create index on invitations (tenant_id);

create table api_keys (
    id bigint primary key,
    tenant_id text not null references tenants,
    name text not null,
    scopes text[] not null,
    key_hash text not null,
    created_at timestamptz not null,
    last_used_at timestamptz
);
create index on api_keys (tenant_id);

create table audit_logs (
    id bigint primary key,
    tenant_id text not null references tenants,
    actor_id bigint references users,
    action text not null,
    details jsonb not null,
    created_at timestamptz not null
);
create index on audit_logs (tenant_id, id);

create table sites (
    id bigint primary key,
    tenant_id text not null references tenants,
    domain text not null,
    timezone text not null,
    session_timeout interval not null,
    share_slug text
);
create index on sites (tenant_id);
comment on column sites.session_timeout is 'The silence after which a visit counts as ended.';

create table apps (
    id text primary key,
    tenant_id text not null references tenants,
    site_id bigint not null references sites,
    platform text not null
);
create index on apps (tenant_id);

create table goals (
    id bigint primary key,
    site_id bigint not null references sites,
    name text not null,
    event_name text not null,
    active boolean not null
);
create index on goals (site_id);

create table funnels (
    id bigint primary key,
    site_id bigint not null references sites,
    name text not null
);
create index on funnels (site_id);

create table funnel_steps (
    funnel_id bigint references funnels,
    position smallint,
    path text not null,
    primary key (funnel_id, position)
);

create table segments (
    id bigint primary key,
    tenant_id text not null references tenants,
    name text not null,
    filter jsonb not null
);
create index on segments (tenant_id);

create table webhooks (
    id bigint primary key,
    tenant_id text not null references tenants,
    topics text[] not null,
    target_url text not null,
    signing_secret text not null
);
create index on webhooks (tenant_id);

create table currencies (
    code text primary key,
    name text not null
);

create table channels (
    id bigint primary key,
    tenant_id text not null references tenants,
    name text not null,
    paid boolean not null
);
create index on channels (tenant_id);

create table campaigns (
    id bigint primary key,
    channel_id bigint not null references channels,
    name text not null,
    daily_budget numeric(12, 2),
    starts_on date not null,
    ends_on date
);
create index on campaigns (channel_id);

create table ad_groups (
    id bigint primary key,
    campaign_id bigint not null references campaigns,
    name text not null,
    keywords text[] not null
);
create index on ad_groups (campaign_id);

create table ads (
    id bigint primary key,
    ad_group_id bigint not null references ad_groups,
    headline text not null,
    landing_path text not null
);
create index on ads (ad_group_id);

create table ad_creatives (
    id bigint primary key,
    ad_id bigint not null references ads,
    file_name text not null,
    storage_key text not null
);
create index on ad_creatives (ad_id);

create table ad_costs (
    ad_id bigint references ads,
    day date,
    impressions integer not null,
    clicks integer not null,
    cost numeric(12, 2) not null,
    currency text not null references currencies,
    primary key (ad_id, day)
);
comment on column ad_costs.cost is 'What the ad network charged for the day, in the row''s currency.';

create table identities (
    id bigint primary key,
    tenant_id text not null references tenants,
    visitor_id uuid not null,
    external_id text,
    traits jsonb not null,
    first_seen_at timestamptz not null
);
create index on identities (tenant_id, id);
comment on column identities.external_id is 'The id under which the account''s own systems know the visitor.';

create table journeys (
    id bigint primary key,
    identity_id bigint not null references identities,
    started_at timestamptz not null,
    duration interval not null
);
create index on journeys (identity_id);

create table touchpoints (
    id bigint primary key,
    tenant_id text not null references tenants,
    journey_id bigint not null references journeys,
    ad_id bigint references ads,
    landing_path text not null,
    credit double precision not null,
    touched_at timestamptz not null
);
create index on touchpoints (tenant_id, id);
comment on column touchpoints.credit is 'The share of the conversion that attribution gives this visit, from 0 to 1.';

create table conversions (
    id bigint primary key,
    tenant_id text not null references tenants,
    journey_id bigint not null references journeys,
    order_number text not null,
    revenue numeric(12, 2) not null,
    currency text not null references currencies,
    note text,
    converted_at timestamptz not null
);
create index on conversions (tenant_id, id);

create table conversion_items (
    id bigint primary key,
    conversion_id bigint not null references conversions,
    sku text not null,
    quantity integer not null,
    state text not null,
    price integer not null,
    currency text not null references currencies
);
create index on conversion_items (conversion_id);

create table agency_reports (
    id bigint primary key,
    tenant_id text not null references tenants,
    title text not null,
    layout json not null
);
create index on agency_reports (tenant_id);

create table agency_report_logos (
    report_id bigint primary key references agency_reports,
    media_type text not null,
    image bytea not null
);

create table raw_events (
    tenant_id text not null,
    source text not null,
    payload jsonb not null,
    sender_ip inet,
    received_at timestamptz not null
) partition by hash (tenant_id);
create table raw_events_0 partition of raw_events for values with (modulus 2, remainder 0);
create table raw_events_1 partition of raw_events for values with (modulus 2, remainder 1);
create index on raw_events (tenant_id);

create sequence event_numbers cache 1000;
create table events (
    app_id text not null,
    id uuid primary key,
    occurred_at timestamptz not null,
    type text not null,
    name text,
    visitor_id text,
    user_id text,
    session_id text,
    path text,
    url text,
    title text,
    referrer text,
    referrer_domain text,
    utm_source text,
    utm_medium text,
    utm_campaign text,
    utm_term text,
    utm_content text,
    country text,
    region text,
    city text,
    platform text,
    device_type text,
    os text,
    browser text,
    app_version text,
    screen_w integer,
    screen_h integer,
    locale text,
    value numeric(12, 2),
    a11y jsonb,
    properties jsonb,
    received_at timestamptz not null default now(),
    ip inet
);
create index on events (app_id, occurred_at);
create index on events (app_id, received_at);
comment on column events.occurred_at is 'When the event happened, by the device''s clock.';
comment on column events.received_at is 'When the event reached Acme.';
comment on column events.a11y is 'The accessibility settings that the device reported.';

create schema billing;
create table billing.invoices (
    id bigint primary key,
    tenant_id text not null references tenants,
    total numeric(12, 2) not null,
    currency text not null references currencies,
    issued_on date not null
);
create index on billing.invoices (tenant_id);

create table tenant_secrets (
    tenant_id text primary key references tenants,
    encryption_key bytea not null
);

create table oauth_tokens (
    id bigint primary key,
    tenant_id text not null references tenants,
    provider text not null,
    access_token text not null
);

create table event_queue (
    id bigint primary key,
    body jsonb not null
);

create table schema_migrations (
    version text primary key
);
