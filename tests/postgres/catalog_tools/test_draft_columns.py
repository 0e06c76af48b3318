"""Which columns `offramp catalog init` marks for review."""

import pytest

from offramp_cli.catalog_draft import sampling

# Assembled here, so that secret scanners do not report this file.
API_KEY = "sk_" + "live_" + "4eC39HqLyjWDarjtT1zdp7dc"
POINT_AS_WKB = "0101000020E6100000F6285C8FC2F52A40713D0AD7A3404A40"


def list_review_columns(catalog):
    return sorted(f"{name}.{column}" for name, table in catalog["tables"].items() for column in table.get("review", ()))


def test_composite_is_reviewed_for_its_members(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create type login as (username text, password text);
        create type mailbox as (host text, logins login[]);
        create type dimensions as (width int, unit text);
        create domain wrapped_login as login;
        create table inboxes (account_id bigint, smtp login, imap mailbox, pop wrapped_login, size dimensions);
    """)
    assert list_review_columns(catalog) == ["inboxes.imap", "inboxes.pop", "inboxes.smtp"]


@pytest.mark.parametrize(
    "value", [API_KEY, f"use {API_KEY} for it", "Zk8fQ2mX7vLp0aRt5YwB3nHs9DcE1uGj", "https://x.example/a?apiKey=abc"]
)
def test_single_secret_in_a_late_row_is_detected(catalog_project, value):
    catalog = catalog_project.draft_catalog(f"""
        create table tasks (account_id bigint, detail text, aliases text[]);
        insert into tasks select 1, 'Task ' || n, '{{a}}' from generate_series(1, 200) n;
        insert into tasks values (1, '{value}', array['a', '{value}']);
    """)
    assert list_review_columns(catalog) == ["tasks.aliases", "tasks.detail"]
    assert value not in catalog_project.path.read_text()


@pytest.mark.long
def test_sample_of_a_large_table_includes_its_newest_rows(catalog_project, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 2**19)
    catalog = catalog_project.draft_catalog(f"""
        create table tasks (account_id bigint, detail text) partition by list (account_id);
        create table all_tasks partition of tasks default;
        insert into tasks select 1, case when n > 30000 then '{API_KEY}' else 'Task' end
            from generate_series(1, 40000) n;
    """)
    assert list_review_columns(catalog) == ["tasks.detail"]


def test_links_that_grant_access_and_staff_notes_are_reviewed(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create table subscriptions (account_id bigint, cancel_url text, logo_url text, notes text, admin_notes text);
        create table invites (id uuid primary key, account_id bigint, email text);
        create table invite_reminders (account_id bigint not null, invite_id uuid);
        create table api_keys (id uuid primary key, account_id bigint, name text, token text, token_type text);
    """)
    assert list_review_columns(catalog) == [
        "api_keys.token",
        "invite_reminders.invite_id",
        "invites.id",
        "subscriptions.admin_notes",
        "subscriptions.cancel_url",
    ]


def test_shared_row_is_reviewed_for_what_it_tells_about_other_accounts(catalog_project):
    catalog_project.draft_catalog("""
        create table users (id int primary key, name text, notes text, last_account_id bigint);
        create table memberships (account_id bigint, user_id int);
    """)
    assert list(catalog_project.accept_proposals()["tables"]["users"]["dropped"]) == ["notes", "last_account_id"]
    catalog = catalog_project.draft_catalog("alter table users add remarks text")
    assert list_review_columns(catalog) == ["users.remarks"]


def test_ordinary_columns_are_not_reviewed(catalog_project):
    catalog = catalog_project.draft_catalog(f"""
        create domain geometry as text;
        create table places (account_id bigint, labels text[], outline geometry, area polygon, environment text,
            commit_sha text, content_hash text, stripe_customer text, key text, url text);
        create table session (session_id uuid primary key, account_id bigint, browser text, os text, country text);
        create table page_views (session_id uuid, account_id bigint, path text);
        insert into places values (1, '{{"New York",b}}', '{POINT_AS_WKB}', '((0,0),(1,1))', 'production', md5('a'),
            md5('b'), 'cus_NffrFeUfNV2Hib4eC39HqLyj', 'main_office', 'https://example.com/?key=blue&token=');
    """)
    assert list_review_columns(catalog) == []
