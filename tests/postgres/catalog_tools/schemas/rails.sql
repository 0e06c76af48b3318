-- A help desk in the style of a Rails application, with the tables of Devise, Doorkeeper, Active Storage, Action Text,
-- acts-as-taggable-on, PaperTrail, FriendlyId, Flipper, Noticed, Pay and Ahoy. Older tables have no foreign keys.
create table schema_migrations (version varchar primary key);
create table ar_internal_metadata (key varchar primary key, value varchar, created_at timestamp not null);
create table delayed_jobs (id bigint primary key, priority int not null, handler text not null, run_at timestamp);
create table flipper_features (id bigint primary key, key varchar not null unique, created_at timestamp not null);
create table flipper_gates (id bigint primary key, feature_key varchar not null, key varchar not null, value text);
create table admin_users (id bigint primary key, email varchar not null, encrypted_password varchar not null);
create table waitlist_signups (id bigint primary key, email varchar not null, company varchar, created_at timestamp);
create table inbound_webhooks (id bigint primary key, status int not null, body text, created_at timestamp not null);
create table countries (id bigint primary key, iso_code varchar not null, name varchar not null);
create table plans (id bigint primary key, name varchar not null, amount_cents int not null, currency varchar,
    stripe_price_id varchar, created_at timestamp not null);
create table addresses (id bigint primary key, line1 varchar, city varchar, postal_code varchar,
    country_id bigint references countries, created_at timestamp not null);
create table accounts (id bigint primary key, name varchar not null, subdomain varchar not null unique, locale varchar,
    plan_id bigint references plans, billing_address_id bigint references addresses, support_email varchar,
    feature_flags bigint not null, settings jsonb, admin_notes text, deleted_at timestamp, created_at timestamp not null);
create table users (id bigint primary key, email varchar not null unique, name varchar, time_zone varchar,
    encrypted_password varchar not null, reset_password_token varchar, reset_password_sent_at timestamp,
    confirmation_token varchar, unconfirmed_email varchar, sign_in_count int not null, current_sign_in_ip inet,
    otp_secret varchar, otp_backup_codes varchar[], otp_required_for_login boolean, provider varchar,
    message_signature text, notes text, last_account_id bigint, created_at timestamp not null);
create table account_users (id bigint primary key, account_id bigint references accounts, user_id bigint references users,
    inviter_id bigint, role int not null, created_at timestamp not null, unique (account_id, user_id));
create table account_invitations (id bigint primary key, account_id bigint not null references accounts,
    invited_by_id bigint references users, token varchar not null, name varchar, email varchar not null, roles varchar[]);
create table user_sessions (id bigint primary key, user_id bigint not null references users, ip_address varchar,
    user_agent varchar, created_at timestamp not null);
create table identities (id bigint primary key, user_id bigint references users, provider varchar, uid varchar,
    access_token varchar);
create table oauth_applications (id bigint primary key, name varchar not null, uid varchar not null, secret varchar not null,
    redirect_uri text, scopes varchar, owner_id bigint, owner_type varchar);
create table oauth_access_tokens (id bigint primary key, resource_owner_id bigint references users,
    application_id bigint not null references oauth_applications, token varchar not null, refresh_token varchar,
    expires_in int, scopes varchar);
create table api_tokens (id bigint primary key, account_id bigint not null references accounts, name varchar,
    token_digest varchar not null, token_prefix varchar, last_used_at timestamp);
create table teams (id bigint primary key, account_id bigint not null references accounts, name varchar, description text);
create table team_members (id bigint primary key, team_id bigint not null references teams,
    user_id bigint not null references users);
create table channel_emails (id bigint primary key, account_id int not null, email varchar, imap_address varchar,
    imap_login varchar, imap_password varchar, smtp_authentication varchar, smtp_port int);
create table channel_web_widgets (id bigint primary key, account_id int, website_url varchar, website_token varchar,
    widget_color varchar, hmac_token varchar, welcome_title varchar);
create table inboxes (id bigint primary key, account_id int not null, channel_id int not null, channel_type varchar,
    name varchar not null, greeting_message varchar, timezone varchar);
create table working_hours (id bigint primary key, inbox_id bigint, account_id bigint, day_of_week int not null,
    open_hour int);
create table companies (id bigint primary key, account_id bigint not null references accounts, name varchar,
    domain varchar, address_id bigint references addresses, vat_number varchar);
create table contacts (id bigint primary key, account_id int not null, company_id bigint references companies,
    address_id bigint references addresses, name varchar, email varchar, phone_number varchar, country_code varchar,
    identifier varchar, custom_attributes jsonb, labels text[], location point);
create table contact_inboxes (id bigint primary key, contact_id bigint, inbox_id bigint, source_id varchar not null,
    pubsub_token varchar);
create table sla_policies (id bigint primary key, account_id bigint not null, name varchar, first_response_seconds int);
create table conversations (id bigint primary key, account_id int not null, inbox_id int not null, contact_id bigint,
    assignee_id int, team_id bigint, sla_policy_id bigint, display_id int not null, status int not null, subject varchar,
    cached_label_list text, created_at timestamp not null);
create table messages (id bigint primary key, conversation_id int not null, sender_type varchar, sender_id bigint,
    content text, content_type int not null, private boolean not null, email_message_id varchar,
    created_at timestamp not null);
create table mentions (id bigint primary key, user_id bigint not null, conversation_id bigint not null,
    mentioned_at timestamp not null);
create table csat_responses (id bigint primary key, message_id bigint not null references messages,
    contact_id bigint not null references contacts, rating int not null, feedback_message text);
create table notes (id bigint primary key, contact_id bigint references contacts, company_id bigint references companies,
    user_id bigint references users, content text not null);
create table macros (id bigint primary key, account_id bigint references accounts, name varchar not null,
    short_code varchar, content text);
create table macro_runs (id bigint primary key, macro_id bigint not null references macros,
    conversation_id bigint not null references conversations, created_at timestamp not null);
create table custom_attribute_definitions (id bigint primary key, account_id bigint, attribute_key varchar,
    attribute_display_name varchar, attribute_model int, regex_pattern varchar);
create table webhooks (id bigint primary key, account_id int, inbox_id int, url varchar, signing_secret varchar,
    subscriptions varchar[], description varchar);
create table webhook_deliveries (id bigint primary key, webhook_id bigint not null references webhooks, event_name varchar,
    response_code int, request_headers text, error_message varchar, created_at timestamp not null);
create table integrations_hooks (id bigint primary key, account_id int, app_id varchar, reference_id varchar,
    access_token varchar, settings jsonb, status int);
create table portals (id bigint primary key, account_id int not null, name varchar not null, slug varchar not null,
    custom_domain varchar, color varchar, homepage_link varchar, password_digest varchar);
create table categories (id bigint primary key, portal_id int not null, parent_category_id bigint, name varchar,
    locale varchar, position int);
create table articles (id bigint primary key, portal_id int not null, category_id int, author_id bigint, title varchar,
    slug varchar not null, meta_description varchar, content_hash varchar, preview_token varchar, views int);
create table articles_categories (article_id bigint not null, category_id bigint not null);
create table comments (id bigint primary key, commentable_type varchar not null, commentable_id bigint not null,
    user_id bigint references users, body text, created_at timestamp not null);
create table tags (id bigint primary key, name varchar unique, taggings_count int, created_at timestamp not null);
create table taggings (id bigint primary key, tag_id bigint references tags, taggable_type varchar, taggable_id bigint,
    tagger_type varchar, tagger_id bigint, context varchar, created_at timestamp);
create table action_text_rich_texts (id bigint primary key, name varchar not null, body text, record_type varchar not null,
    record_id bigint not null, created_at timestamp not null);
create table active_storage_blobs (id bigint primary key, key varchar not null unique, filename varchar not null,
    content_type varchar, metadata text, service_name varchar not null, byte_size bigint not null, checksum varchar);
create table active_storage_attachments (id bigint primary key, name varchar not null, record_type varchar not null,
    record_id bigint not null, blob_id bigint not null references active_storage_blobs, created_at timestamp not null);
create table active_storage_variant_records (id bigint primary key,
    blob_id bigint not null references active_storage_blobs, variation_digest varchar not null);
create table versions (id bigint primary key, item_type varchar not null, item_id bigint not null, event varchar not null,
    whodunnit varchar, object text, object_changes text, created_at timestamp);
create table friendly_id_slugs (id bigint primary key, slug varchar not null, sluggable_id int not null,
    sluggable_type varchar, scope varchar);
create table noticed_events (id bigint primary key, account_id bigint, type varchar, record_type varchar, record_id bigint,
    params jsonb, created_at timestamp not null);
create table noticed_notifications (id bigint primary key, type varchar, event_id bigint not null,
    recipient_type varchar not null, recipient_id bigint not null, read_at timestamp);
create table pay_customers (id bigint primary key, owner_type varchar, owner_id bigint, processor varchar not null,
    processor_id varchar, data jsonb);
create table pay_subscriptions (id bigint primary key, customer_id bigint not null references pay_customers,
    name varchar not null, processor_id varchar not null, processor_plan varchar, status varchar, cancel_url varchar,
    update_url varchar);
create table pay_charges (id bigint primary key, customer_id bigint not null references pay_customers,
    subscription_id bigint references pay_subscriptions, amount int not null, currency varchar, card_last4 varchar);
create table referrals (id bigint primary key, referrer_account_id bigint not null references accounts,
    referred_account_id bigint not null references accounts, reward_cents int);
create table data_imports (id bigint primary key, account_id bigint not null, data_type varchar not null, status int,
    source varchar, processing_errors text);
create table saved_searches (id bigint primary key, user_id bigint not null, last_inbox_id bigint, name varchar, query text);
create table ahoy_visits (id bigint primary key, account_id bigint not null, visit_token varchar, visitor_token varchar,
    ip varchar, user_agent text, referrer text, referring_domain varchar, landing_page text, browser varchar, os varchar,
    device_type varchar, country varchar, utm_source varchar, started_at timestamp);
create table ahoy_events (id bigint primary key, visit_id bigint, user_id bigint, name varchar, properties jsonb,
    time timestamp);
