-- Populates every table except events. An account's ids start at `base`; its large tables share its row budget.

create temporary table volume as
select
    tenant_id, name, plan, data_region, closed_days_ago, number * 100000000::bigint as base,
    ceil(current_setting('example.rows')::integer * share / 20)::integer as twentieth
from (values
    (1, 'bikeshop', 'Bike Shop', 'agency', 'eu', null, 1),
    (2, 'bakery', 'Bäckerei "Zum Korn"', 'pro', 'eu', null, 0.04),
    (3, 'florist', 'Florist', 'free', 'eu', null, 0.01),
    (4, 'airline', 'Airline', 'enterprise', 'us', null, 0.04),
    (5, 'bookshop', 'Bookshop', 'pro', 'eu', 10, 0.01),
    (6, 'kiosk', 'Kiosk', 'pro', 'eu', 45, 0.01)
) as accounts (number, tenant_id, name, plan, data_region, closed_days_ago, share);

insert into schema_migrations values ('0001_accounts'), ('0002_attribution');
insert into currencies values ('EUR', 'Euro'), ('USD', 'US dollar'), ('JPY', 'Yen');
insert into event_queue select i, jsonb_build_object('envelope', pg_temp.random_secret()) from generate_series(1, 5) i;

insert into tenants
select tenant_id, name, plan::plan, data_region, '{"attribution": "linear", "lookbackDays": 30}',
    pg_temp.random_secret(), pg_temp.today() - (799 + base / 100000000) * interval '1 day',
    pg_temp.today() - closed_days_ago * interval '1 day'
from volume;

insert into users
select base + i, role || '@' || tenant_id || '.example', initcap(role) || ' of ' || name,
    pg_temp.random_choice('{en-GB,de-DE,fr-FR}'), pg_temp.random_secret(), pg_temp.random_time(700)
from volume, unnest('{owner,admin,member}'::text[]) with ordinality as roles (role, i);

insert into memberships
select tenant_id, base + i, role, pg_temp.random_time(300)
from volume, unnest(enum_range(null::member_role)) with ordinality as roles (role, i);

insert into users
values (1, 'consultant@agency.example', 'Consultant', 'en-GB', pg_temp.random_secret(), pg_temp.random_time(700));
insert into memberships
values ('bikeshop', 1, 'member', pg_temp.random_time(90)), ('bakery', 1, 'member', pg_temp.random_time(90));

insert into tenant_secrets select tenant_id, convert_to(pg_temp.random_secret(), 'UTF8') from volume;
insert into oauth_tokens select base + 1, tenant_id, 'ads', pg_temp.random_secret() from volume;

insert into invitations
select base + 1, tenant_id, 'analyst@' || tenant_id || '.example', 'member', pg_temp.random_secret(),
    pg_temp.today() + interval '7 days'
from volume;

insert into api_keys
select base + i, tenant_id, (array['Shop backend', 'Reporting'])[i], (array['read', 'write'])[1:3 - i],
    pg_temp.random_secret(), pg_temp.random_time(300), case when i = 1 then pg_temp.random_time(2) end
from volume, generate_series(1, 2) i;

insert into webhooks
select base + 1, tenant_id, '{conversion.created}', 'https://hooks.example/' || pg_temp.random_secret(),
    pg_temp.random_secret()
from volume;

insert into sites
select base + 1, tenant_id, tenant_id || '.example',
    case data_region when 'us' then 'America/New_York' else 'Europe/Berlin' end,
    interval '30 minutes', pg_temp.random_secret()
from volume;

insert into apps
select tenant_id || '-' || platform, tenant_id, base + 1, platform
from volume, unnest('{web,ios,android}'::text[]) platform
where platform = 'web' or plan in ('agency', 'enterprise');

insert into goals
select base + i, base + 1, initcap(replace(event_name, '_', ' ')), event_name, i < 3
from volume, unnest('{purchase,sign_up,add_to_cart}'::text[]) with ordinality as goals (event_name, i);

insert into funnels select base + 1, base + 1, 'Checkout' from volume;

insert into funnel_steps
select base + 1, i, path from volume, unnest('{/,/cart,/checkout,/thanks}'::text[]) with ordinality as steps (path, i);

insert into segments
select base + i, tenant_id, (array['Returning; on a phone', '=SUM(big spenders)'])[i],
    (array['{"device": "mobile", "visits": {"min": 2}}', '{"revenue": {"min": 199.90}}'])[i]::jsonb
from volume, generate_series(1, 2) i;

insert into billing.invoices
select base + i, tenant_id, 49.00, 'EUR', pg_temp.today()::date - 30 * i
from volume, generate_series(1, 12) i
where plan <> 'free';

insert into agency_reports
select base + i, tenant_id, (array['Monthly results', 'Campaign review'])[i], '{"pages": ["summary", "channels"]}'
from volume, generate_series(1, 2) i
where plan = 'agency';

insert into agency_report_logos
select id, 'image/png', decode(
    '89504e470d0a1a0a0000000d49484452000000080000000808020000004b6d29dc0000001149'
    '44415478da6390cf8fc18a1886960400ccd23a81040477fd0000000049454e44ae426082', 'hex')
from agency_reports;

insert into channels
select base + i, tenant_id, channel, i < 4
from volume, unnest('{Search,Social,Display,Newsletter}'::text[]) with ordinality as channels (channel, i);

insert into campaigns
select base + i, base + 1 + i % 4,
    pg_temp.random_choice('{Spring sale,Brand,Retargeting,Été,Black Friday}') || ' ' || i,
    round((20 + random() * 200)::numeric, 2), pg_temp.random_time(400), case when i % 3 = 0 then pg_temp.today() end
from volume, generate_series(1, 8) i;

insert into ad_groups
select base + i, base + 1 + i % 8, 'Group ' || i,
    array[pg_temp.random_choice('{buy,cheap,best}'), pg_temp.random_choice('{gift,online,near me}')]
from volume, generate_series(1, 16) i;

insert into ads
select base + i, base + 1 + i % 16,
    pg_temp.random_choice('{"Free delivery, today only",-20% on everything,New in store 🚲}'),
    '/offers/' || i
from volume, generate_series(1, 40) i;

insert into ad_costs
select base + 1 + i % 40, pg_temp.today()::date - 1 - i / 40, 500 + pg_temp.random_int(9000), pg_temp.random_int(300),
    pg_temp.random_int(20000) / 100.0, 'EUR'
from volume, generate_series(1, twentieth) i;

insert into audit_logs
select base + i, tenant_id, base + 1 + i % 3,
    pg_temp.random_choice('{report.viewed,campaign.changed,goal.created,member.invited}'),
    jsonb_build_object('target', pg_temp.random_int(40), 'via', pg_temp.random_choice('{web,api}')),
    pg_temp.random_time(365)
from volume, generate_series(1, twentieth) i;

insert into identities
select base + i, tenant_id, md5(tenant_id || i)::uuid, case when i % 4 = 0 then 'customer-' || i end,
    jsonb_build_object('country', pg_temp.random_choice('{DE,FR,NL,PL}'), 'newsletter', random() < 0.3),
    pg_temp.random_time(365)
from volume, generate_series(1, 2 * twentieth) i;

insert into journeys
select base + i, base + 1 + pg_temp.random_int(2 * twentieth), pg_temp.random_time(180),
    pg_temp.random_int(400000) * interval '1 second'
from volume, generate_series(1, 3 * twentieth) i;

insert into touchpoints
select base + i, tenant_id, base + 1 + i % (3 * twentieth),
    case when i % 5 > 0 then base + 1 + pg_temp.random_int(40) end,
    pg_temp.random_choice('{/,/offers,/products,/blog/care-tips}'), random(), pg_temp.random_time(180)
from volume, generate_series(1, 7 * twentieth) i;

insert into conversions
select base + i, tenant_id, base + 1 + pg_temp.random_int(3 * twentieth), 'A-' || (100000 + i),
    pg_temp.random_int(90000) / 100.0, 'EUR',
    pg_temp.random_choice(array[null, null, '', 'Gift; please wrap', E'Ring twice.\nThe door says "office".']),
    pg_temp.random_time(180)
from volume, generate_series(1, twentieth) i;

insert into conversion_items
select base + i, base + 1 + i % twentieth, 'SKU-' || pg_temp.random_int(900), 1 + pg_temp.random_int(3),
    pg_temp.random_choice('{shipped,open}'), 90 + 100 * pg_temp.random_int(300), 'EUR'
from volume, generate_series(1, 2 * twentieth) i;

insert into raw_events
select tenant_id, pg_temp.random_choice('{shop,crm,ads}'),
    jsonb_build_object('topic', pg_temp.random_choice('{order.paid,cart.changed,lead.created}'),
        'reference', md5(random()::text), 'amount', round((random() * 500)::numeric, 2)),
    '203.0.113.0'::inet + pg_temp.random_int(256), pg_temp.random_time(30)
from volume, generate_series(1, 3 * twentieth) i;
