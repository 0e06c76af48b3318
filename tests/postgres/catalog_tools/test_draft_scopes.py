"""The scopes that `offramp catalog init` drafts or proposes, checked by the rows that they select."""

import pytest

from offramp_cli import catalog_draft
from offramp_cli.catalog_draft import sampling, write_draft
from offramp_cli.catalog_draft.proposals import find_table_proposal

PROJECTS_SQL = """
create table projects (id int primary key, account_id bigint not null references accounts);
insert into projects values (1, 2), (2, 1);
"""
TWO_KINDS_SQL = """
create table users (id int primary key, email text);
create table teams (id int primary key);
create table memberships (team_id int not null references teams, user_id int not null references users);
create table sites (id int primary key, team_id int references teams, user_id int references users);
create table invoices (id int primary key, team_id int not null references teams, user_id int references users);
create table hits (id int primary key, site_id int not null references sites, path text, created_at timestamptz);
insert into users values (1, 'a@example.com'), (2, 'b@example.com');
insert into teams values (1), (2);
insert into memberships values (1, 2), (2, 2);
insert into sites values (1, 1, null), (2, 2, 1), (3, null, 1);
insert into invoices values (1, 1, 1);
insert into hits select id, id, '/', now() from sites;
"""


def get_proposal(catalog_project, table_name):
    return find_table_proposal(catalog_project.path.read_text(), table_name)


def accept_and_check(catalog_project):
    """Accept the proposals, assert that the check finds no error, and return the parsed catalog."""
    catalog = catalog_project.accept_proposals()
    assert catalog_project.check_catalog().errors == []
    return catalog


def test_referenced_table_gets_a_reversed_scope(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create table blobs (id int primary key, body text);
        create table files (account_id bigint not null, blob_id int unique references blobs);
        create table thumbnails (id int primary key, blob_id int not null references blobs);
        insert into blobs values (1, 'a'), (2, 'b');
        insert into files values (1, 2), (2, 1);
        insert into thumbnails values (7, 2), (8, 1);
    """)
    assert list(catalog["review"]) == ["blobs", "thumbnails"]
    assert "global" not in catalog_project.path.read_text()
    assert accept_and_check(catalog_project)["tables"]["blobs"]["via"] == "id <- files(blob_id)"
    assert catalog_project.query_exported_values("blobs", 1) == [2]
    assert catalog_project.query_exported_values("thumbnails", 1) == [7]


def test_table_with_several_referrers_gets_their_union(catalog_project):
    catalog_project.draft_catalog("""
        create table city (city_id int primary key);
        create table address (address_id int primary key, city_id int not null references city);
        create table store (store_id int primary key, account_id bigint not null, address_id int references address);
        create table customer (store_id int not null references store, address_id int references address);
        create table staff (store_id int not null references store, address_id int references address,
            email text, password text);
        insert into city values (1), (2);
        insert into address values (1, 1), (2, 1), (3, 1), (4, 1), (5, 2);
        insert into store values (1, 1, 1), (2, 2, 4);
        insert into customer values (1, 2), (2, 5);
        insert into staff values (1, 3);
    """)
    tables = accept_and_check(catalog_project)["tables"]
    assert tables["address"]["via"] == [f"address_id <- {name}(address_id)" for name in ("customer", "staff", "store")]
    assert catalog_project.query_exported_values("address", 1, "address_id") == [1, 2, 3]
    assert tables["city"]["shared"]
    assert catalog_project.query_exported_values("city", 1, "city_id") == [1]


@pytest.mark.parametrize(
    ("table_sql", "referenced_ids", "is_global"),
    [
        ("plans (id int primary key, name text)", (1, 1), True),
        ("plans (id int primary key, name text)", (1, 2), False),  # each row has one account
        ("plans (id int primary key, is_custom boolean)", (1, 1), False),
        ("plans (id int primary key, reseller_id int)", (1, 1), False),
        ("tags (id int primary key, name text)", (1, 1), False),  # customers write the names
    ],
)
@pytest.mark.long
def test_global_is_proposed_only_without_a_sign_of_an_owner(catalog_project, table_sql, referenced_ids, is_global):
    table_name = table_sql.split()[0]
    catalog_project.draft_catalog(f"""
        create table {table_sql};
        create table orders (account_id bigint not null, item_id int not null references {table_name});
        create table waitlist (email text);
        insert into {table_name} values (1), (2);
        insert into orders values (1, {referenced_ids[0]}), (2, {referenced_ids[1]});
    """)
    assert ("global" in catalog_project.path.read_text()) == is_global
    assert list(accept_and_check(catalog_project)["excluded"]) == ["waitlist"]
    assert catalog_project.query_exported_values(table_name, 1) == ([1, 2] if is_global else [1])


@pytest.mark.long
def test_child_of_a_shared_table_gets_no_proposal(catalog_project):
    catalog_project.draft_catalog("""
        create table products (id int primary key);
        create table orders (account_id bigint not null, product_id int not null references products);
        create table reviews (product_id int not null references products, body text);
        insert into products values (1);
        insert into orders values (1, 1), (2, 1);
    """)
    assert not get_proposal(catalog_project, "reviews").is_complete


def test_path_that_is_not_null_throughout_is_preferred(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create table teams (id int primary key, account_id bigint not null references accounts);
        create table senders (id int primary key, account_id bigint not null references accounts);
        create table metas (id int primary key, sender_id int references senders);
        create table docs (id int primary key, meta_id int not null references metas,
            team_id int not null references teams);
        insert into teams values (1, 1), (2, 2);
        insert into metas values (1, null), (2, null);
        insert into docs values (1, 2, 1), (2, 1, 2);
    """)
    assert catalog["tables"]["docs"]["via"] == "team_id -> teams"
    assert list(catalog["review"]) == ["metas"]
    accept_and_check(catalog_project)
    assert catalog_project.query_exported_values("metas", 1) == [2]


@pytest.mark.parametrize("is_empty", [False, True])
@pytest.mark.long
def test_nullable_references_are_combined(catalog_project, is_empty):
    insert_sql = """
        insert into boards values (1, 1), (2, 2);
        insert into notes values (1, 2, null), (2, null, 1), (3, 1, null);
        insert into hooks values (1, 1, null), (2, null, 2), (3, 2, 2);
    """
    catalog = catalog_project.draft_catalog(f"""{PROJECTS_SQL}
        create table boards (id int primary key, account_id bigint not null);
        create table notes (id int, project_id int, board_id int);
        create table hooks (id int, account_id bigint, project_id int);
        {"" if is_empty else insert_sql}
    """)
    catalog_project.database.execute_sql(insert_sql if is_empty else "")
    assert list(catalog["review"]) == ["hooks", "notes"]
    accept_and_check(catalog_project)
    assert catalog_project.query_exported_values("notes", 1) == [1, 2]
    assert catalog_project.query_exported_values("hooks", 1) == [1, 2]


@pytest.mark.parametrize(("row_count", "needs_review"), [(99, True), (100, False)])
@pytest.mark.long
def test_two_required_paths_need_review_unless_enough_rows_agree(catalog_project, row_count, needs_review):
    catalog = catalog_project.draft_catalog(f"""{PROJECTS_SQL}
        create table labels (id int primary key, account_id bigint not null);
        create table project_labels (project_id int not null, label_id int not null);
        insert into labels values (1, 1);
        insert into project_labels select 2, 1 from generate_series(1, {row_count});
    """)
    assert ("project_labels" in catalog["review"]) == needs_review


def test_contradictory_paths_get_no_proposal(catalog_project):
    catalog = catalog_project.draft_catalog(f"""{PROJECTS_SQL}
        create table templates (id int primary key, account_id bigint not null);
        create table template_installs (template_id int not null, project_id int not null);
        create table transfers (from_id bigint not null references accounts, to_id bigint not null references accounts);
        create table links (external_project_id int not null);
        insert into templates values (1, 1);
        insert into template_installs values (1, 1), (1, 2);
        insert into links values (1), (2);
    """)
    assert list(catalog["review"]) == ["links", "template_installs", "transfers"]
    assert not any(get_proposal(catalog_project, name).is_complete for name in catalog["review"])


def test_polymorphic_id_gets_a_via_for_each_type(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create table users (id int primary key);
        create table contacts (id int primary key, account_id bigint not null);
        create table mail_messages (id int primary key, account_id bigint not null);
        create table uploads (id int primary key, record_type text not null, record_id int not null);
        insert into contacts values (1, 1);
        insert into mail_messages values (1, 2), (2, 1);
        insert into uploads values (1, 'App\\Models\\Contact', 1), (2, 'Mail::Message', 1), (3, 'Mail::Message', 2),
            (4, 'Account', 1), (5, 'User', 1), (6, 'ada@example.com', 1);
    """)
    assert "No account gets 2 of the 6 rows" in catalog["review"]["uploads"]
    assert "ada@example.com" not in catalog_project.path.read_text()
    assert "Types without a via: User." in accept_and_check(catalog_project)["tables"]["uploads"]["unowned"]
    assert catalog_project.query_exported_values("uploads", 1) == [1, 3, 4]
    assert catalog_project.query_exported_values("uploads", 2) == [2]


@pytest.mark.long
def test_polymorphic_id_is_reversed_except_from_a_log(catalog_project):
    catalog_project.draft_catalog("""
        create table documents (id int primary key);
        create table servers (id int primary key);
        create table links (account_id bigint not null, record_type text, record_id int);
        create table audit_logs (account_id bigint not null, record_type text, record_id int);
        insert into documents values (1), (2);
        insert into servers values (1);
        insert into links values (1, 'Document', 1), (2, 'Document', 2), (1, 'Video', 2);
        insert into audit_logs values (1, 'Server', 1);
    """)
    assert list(accept_and_check(catalog_project)["excluded"]) == ["servers"]
    assert catalog_project.query_exported_values("documents", 1) == [1]


@pytest.mark.long
def test_django_generic_foreign_key_gets_a_via_for_each_content_type(catalog_project):
    catalog_project.draft_catalog("""
        create table django_content_type (id int primary key, app_label text, model text, unique (app_label, model));
        create table shop_order (id int primary key, account_id bigint not null);
        create table shop_orderline (id int primary key, account_id bigint not null);
        create table shop_note (id int, content_type_id int not null references django_content_type, object_id int);
        insert into django_content_type values (7, 'shop', 'order'), (8, 'shop', 'orderline');
        insert into shop_order values (1, 1);
        insert into shop_orderline values (1, 2);
        insert into shop_note values (1, 7, 1), (2, 8, 1);
    """)
    accept_and_check(catalog_project)
    assert catalog_project.query_exported_values("shop_note", 1) == [1]


def test_rows_of_users_are_reported(catalog_project):
    catalog = catalog_project.draft_catalog(f"drop table accounts; {TWO_KINDS_SQL}", "teams")
    assert "No account gets 1 of the 3 rows" in catalog["review"]["sites"]
    assert "--account-table teams --account-table users" in catalog["review"]["sites"]
    assert catalog_project.last_additions.likely_second_account_table == "users"
    assert "events" not in catalog
    accept_and_check(catalog_project)


def test_accounts_of_two_kinds_get_every_row_once(catalog_project):
    catalog_project.draft_catalog(f"drop table accounts; {TWO_KINDS_SQL}", "teams", "users")
    catalog = accept_and_check(catalog_project)
    assert "unowned" not in catalog_project.path.read_text()
    assert catalog["events"]["table"] == "hits"
    exported_ids = {
        account_id: [catalog_project.query_exported_values(name, account_id) for name in ("hits", "invoices", "users")]
        for account_id in ("team-1", "team-2", "user-1")
    }
    assert exported_ids == {"team-1": [[1], [1], [2]], "team-2": [[2], [], [2]], "user-1": [[3], [], [1]]}

    catalog_project.draft_catalog(
        "create table goals (id int, team_id int, user_id int); insert into goals values (1, 2, 1), (2, null, 1)", None
    )
    accept_and_check(catalog_project)
    assert catalog_project.query_exported_values("goals", "user-1") == [2]


@pytest.mark.long
def test_path_through_a_user_of_one_account_is_only_proposed(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create table users (id int primary key, account_id bigint not null);
        create table bookmarks (id int, user_id int not null);
        create table sessions (id int, user_id int not null);
        insert into users values (1, 2), (2, 1);
        insert into bookmarks values (1, 1), (2, 2);
    """)
    assert list(catalog["review"]) == ["bookmarks", "sessions"]
    assert list(accept_and_check(catalog_project)["excluded"]) == ["sessions"]
    assert catalog_project.query_exported_values("bookmarks", 1) == [2]


def test_table_whose_name_equals_a_qualified_name_is_drafted(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create schema a;
        create table a.b (account_id bigint, x int);
        create table "a.b" (account_id bigint, y int);
    """)
    assert sorted(table["columns"][-1] for table in catalog["tables"].values()) == ["id", "x", "y"]
    assert catalog_project.check_catalog().errors == []


@pytest.mark.long
def test_role_without_privileges_gets_a_valid_draft(catalog_project):
    _, dsn = catalog_project.database.create_role()
    catalog_project.database.execute_sql(PROJECTS_SQL)
    additions = write_draft(dsn, catalog_project.path, "accounts")
    assert list(additions.tables_under_review) == ["accounts", "projects"]
    assert not get_proposal(catalog_project, "projects").is_complete


@pytest.mark.long
def test_table_above_the_accounts_does_not_pass_its_children_on(catalog_project):
    catalog_project.draft_catalog("""
        create table resellers (id int primary key);
        create table commissions (reseller_id int not null references resellers);
        alter table accounts add reseller_id int references resellers;
        insert into resellers values (1), (2);
        update accounts set reseller_id = id;
    """)
    assert "shared = true" in get_proposal(catalog_project, "resellers").toml
    assert not get_proposal(catalog_project, "commissions").is_complete


def test_reference_to_an_ancestor_of_the_other_parents_has_precedence(catalog_project):
    catalog = catalog_project.draft_catalog(f"""{PROJECTS_SQL}
        create table "TrackTable" (id int primary key, project_id int not null);
        create table talks (track_id int not null, project_id int not null);
        create table slots (track_id int not null);
    """)
    assert catalog["tables"]["talks"]["via"] == "project_id -> projects"
    assert catalog["tables"]["slots"]["via"] == "track_id -> TrackTable"


def test_staff_records_and_role_references_need_review(catalog_project):
    catalog = catalog_project.draft_catalog("""
        create table complaints (reported_account_id bigint not null references accounts);
        create table admin_notes (account_id bigint not null references accounts);
    """)
    assert list(catalog["review"]) == ["admin_notes", "complaints"]


def test_nullable_path_does_not_replace_an_ambiguous_account_column_without_review(catalog_project):
    catalog = catalog_project.draft_catalog(f"""{PROJECTS_SQL}
        create table ledger_accounts (id bigint primary key);
        create table ledger_entries (account_id bigint not null, project_id int);
    """)
    assert "account_id could also reference ledger_accounts" in catalog["review"]["ledger_entries"]


@pytest.mark.long
def test_query_that_times_out_gives_no_evidence(catalog_project, monkeypatch):
    monkeypatch.setattr(sampling.RowSampler, "_choose_sample_clause", lambda *_: "where pg_sleep(5) is null")
    monkeypatch.setattr(catalog_draft, "SAMPLE_TIMEOUT_SECONDS", 1)
    catalog = catalog_project.draft_catalog("create table notes (account_id bigint); insert into notes values (null)")
    assert catalog["tables"]["notes"]["where"] == "account_id = :account"
