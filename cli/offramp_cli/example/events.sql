-- Inserts events in chronological order, spread evenly over a time window. Eight consecutive events form a session,
-- whose number determines its app, visitor, device, location and campaign.

with stream as materialized (
    select
        nextval('event_numbers') as number,
        floor(%(from_ms)s + (i + random()) * %(step_ms)s)::bigint as ms,
        abs(hashint8extended(i / 8, %(seed)s) %% 1000000007) as session,
        pg_temp.random_choice('{pageview,pageview,click,custom,purchase,replay}') as type,
        pg_temp.random_int(400) as product
    from generate_series(0, %(count)s::bigint - 1) i
), drawn as (
    select
        stream.*,
        app_id,
        session / 7 %% (1 + %(count)s::bigint / 20) as visitor,
        case split_part(app_id, '-', 2)
            when 'ios' then 5 when 'android' then 6 else 1 + session / 11 %% 4
        end as device,
        1 + session / 13 %% 7 as location,
        1 + session / 17 %% 8 as source,
        timestamptz 'epoch' + ms * interval '1 millisecond' as occurred_at,
        case when product < 60 then '/' when product < 90 then '/cart' else '/products/' || product end as path
    from stream, lateral (select (%(apps)s::text[])[1 + session %% cardinality(%(apps)s::text[])] as app_id) app
)
insert into events
select
    app_id,
    (lpad(to_hex(ms), 12, '0') || '7' || substr(md5(number::text), 1, 19))::uuid,
    occurred_at,
    type,
    case type when 'custom' then pg_temp.random_choice('{add_to_cart,search,sign_up,video_played}') else type end,
    md5(app_id || visitor),
    case when visitor %% 4 = 0 then 'customer-' || visitor end,
    substr(md5(session::text), 1, 16),
    path,
    'https://' || split_part(app_id, '-', 1) || '.example' || path,
    case path when '/' then 'Home' when '/cart' then 'Your cart' else 'Model ' || product || ' – 28" frame' end,
    ('{https://search.example/?q=gifts,https://social.example/feed,https://news.example/reviews}'::text[])[source],
    ('{search.example,social.example,news.example}'::text[])[source],
    ('{search,social,news,newsletter}'::text[])[source],
    ('{cpc,paid-social,referral,email}'::text[])[source],
    ('{spring-sale,retargeting,brand,été}'::text[])[source],
    ('{gifts near me}'::text[])[source],
    ('{headline-a,carousel}'::text[])[source],
    ('{DE,DE,FR,NL,PL,US,JP}'::text[])[location],
    ('{Berlin,Bayern,Île-de-France,Noord-Holland,Łódzkie,New York,東京都}'::text[])[location],
    ('{Berlin,München,Paris,Amsterdam,Łódź,New York,東京}'::text[])[location],
    ('{web,web,web,web,ios,android}'::text[])[device],
    ('{desktop,desktop,desktop,tablet,mobile,mobile}'::text[])[device],
    ('{Windows,macOS,Linux,iPadOS,iOS,Android}'::text[])[device],
    ('{Edge,Safari,Firefox,Safari,Safari,Chrome}'::text[])[device],
    ('{NULL,NULL,NULL,NULL,4.12.0,4.11.3}'::text[])[device],
    ('{1920,1512,2560,820,393,412}'::integer[])[device],
    ('{1080,982,1440,1180,852,915}'::integer[])[device],
    ('{de-DE,de-DE,fr-FR,nl-NL,pl-PL,en-US,ja-JP}'::text[])[location],
    case type when 'purchase' then pg_temp.random_int(90000) / 100.0 end,
    case when visitor %% 9 = 0 then '{"reducedMotion": true, "fontScale": 1.25}'::jsonb end,
    case type
        when 'pageview' then jsonb_build_object('loadMs', 80 + pg_temp.random_int(2500),
            'scrollDepth', pg_temp.random_int(101))
        when 'click' then jsonb_build_object('target', pg_temp.random_choice('{button.buy,a.nav,img.hero}'),
            'x', pg_temp.random_int(1920))
        when 'replay' then jsonb_build_object('recording', pg_temp.random_secret())
        else jsonb_build_object('sku', 'SKU-' || product, 'quantity', 1 + pg_temp.random_int(3),
            'tags', '["new", "sale"]'::jsonb)
    end,
    -- One event in a hundred comes from a device that was offline for hours.
    timestamptz 'epoch' + interval '1 millisecond'
        * least(ms + pg_temp.random_int(case when number %% 100 = 0 then 20000000 else 2000 end), %(until_ms)s - 1),
    '203.0.113.0'::inet + visitor %% 256
from drawn
