"""Attachments in `catalog init`, `review`, `check` and `docs`."""

import io
import tomllib

import pytest

from offramp.catalog.loader import load_catalog
from offramp.catalog.schema import Column, Relation
from offramp_cli.catalog_docs import write_register
from offramp_cli.catalog_draft.attachments import build_attachment_proposals
from offramp_cli.catalog_review import ReviewDialog
from tests.support.attachments import build_store_section, run_upload_store
from tests.support.stores import build_error_response

ACTIVE_STORAGE_SQL = """
create table active_storage_blobs (id bigint primary key, key varchar not null unique, filename varchar not null);
create table active_storage_attachments (id bigint primary key, record_type varchar not null, record_id bigint not null,
                                         blob_id bigint not null references active_storage_blobs);
create table posts (id bigint primary key, account_id bigint not null references accounts);
insert into posts values (1, 1), (2, 2);
insert into active_storage_blobs values (1, 'k1', 'a.png'), (2, 'k2', 'b.png');
insert into active_storage_attachments values (1, 'Post', 1, 1), (2, 'Post', 2, 2);
"""
FILES_SQL = """
create table documents (id int primary key, account_id bigint, storage_key text);
create table pages (id int primary key, document_id int references documents, image_key text);
create index on documents (account_id); create index on pages (document_id);
insert into documents values (1, 1, 'a'), (2, 1, 'a'), (3, 2, 'b'), (4, 1, ''), (5, 2, ''), (6, 2, null);
insert into pages values (1, 3, 'c');
"""
FILES_SECTIONS = """
[tables.documents]
where = "account_id = :account"
columns = ["id", "account_id"]
dropped.storage_key = "Ours."
attachments.file = { store = "uploads", key = "storage_key", description = "The <signed> PDF." }
[tables.pages]
via = "document_id -> documents"
columns = ["id", "document_id"]
dropped.image_key = "Ours."
attachments.image = { store = "uploads", key = "lower(image_key)" }
"""


@pytest.fixture
def store():
    with run_upload_store() as store:
        store.objects |= dict.fromkeys("abc", b"content")
        yield store


@pytest.fixture
def project(catalog_project, store):
    catalog_project.database.execute_sql(FILES_SQL)
    catalog_project.write_catalog(FILES_SECTIONS + build_store_section(store.endpoint, prefix="", key_trusted=True))
    return catalog_project


def run_review(project, monkeypatch, *input_lines):
    monkeypatch.setattr("sys.stdin", stdin := io.StringIO("".join(f"{line}\n" for line in input_lines)))
    ReviewDialog(project.database.dsn, project.path).run_dialog()
    assert stdin.read() == ""
    return tomllib.loads(project.path.read_text())


@pytest.mark.parametrize(
    ("table_name", "column_names", "expected"),
    [
        ("active_storage_blobs", "key filename service_name", [("file", "key", "filename")]),
        ("Attachment", "key name", [("file", "key", "name")]),
        ("invoices", "s3Key name", [("file", '"s3Key"', None)]),
        ("shop_contract", "file", [("file", "file", "substring(file from '[^/]*$')")]),
        (
            "users",
            "avatar_key resume_file_key resume_file_name filename",
            [("avatar_key", "avatar_key", None), ("resume_file_key", "resume_file_key", "resume_file_name")],
        ),
        ("settings", "key path api_key idempotency_key profile file_name", []),
        ("user_profiles", "key", []),
    ],
)
def test_columns_named_like_object_keys_get_a_proposal(table_name, column_names, expected):
    columns = {name: Column(name, "text", not_null=False, readable=True) for name in column_names.split()}
    proposals = build_attachment_proposals(Relation(table_name, "public", table_name, "table", columns))
    assert [(proposal.name, proposal.key, proposal.filename) for proposal in proposals.values()] == expected


def test_active_storage_is_proposed_and_accepted_in_the_review(catalog_project, store, monkeypatch):
    catalog = catalog_project.draft_catalog(ACTIVE_STORAGE_SQL)
    assert "stores" not in catalog
    assert '# attachments.file = { store = "uploads", key = "key", filename = "filename" }' in (
        catalog_project.path.read_text()
    )
    assert catalog_project.check_catalog().errors

    table_inputs = ["a"] * len(catalog["review"])
    rejected_inputs = ["a", "", "uploads", store.endpoint, "", "u"]
    catalog = run_review(catalog_project, monkeypatch, *table_inputs, *rejected_inputs, *rejected_inputs[:-1], "p")
    blobs = catalog["tables"]["active_storage_blobs"]
    assert (blobs["columns"], list(blobs["dropped"])) == (["id", "filename"], ["key"])
    assert catalog["stores"] == {"uploads": {"bucket": "uploads", "endpoint": store.endpoint, "key_trusted": True}}
    for text in ("# attachments.", "fill_this_in"):
        assert text not in catalog_project.path.read_text()
    store.objects |= {"k1": b"1", "k2": b""}
    assert catalog_project.check_catalog().errors == []
    assert sorted(key for _, key, _ in store.requests) == ["k1", "k2"]


def test_new_column_is_proposed_for_the_existing_store(project, monkeypatch):
    catalog = project.draft_catalog("alter table documents add thumbnail_key text, add note text")
    assert list(catalog["tables"]["documents"]["review"]) == ["thumbnail_key"]
    assert "# attachments.thumbnail_key = " in project.path.read_text()
    assert "fill_this_in" not in project.path.read_text()
    catalog = run_review(project, monkeypatch, "a", "")
    assert list(catalog["tables"]["documents"]["attachments"]) == ["file", "thumbnail_key"]
    assert project.check_catalog().errors == []


def test_object_of_two_accounts_fails_unless_the_table_is_shared(project, store):
    findings = project.check_catalog()
    assert (findings.errors, findings.warnings) == ([], [])
    [error] = project.check_catalog("update pages set image_key = 'A'", skip_stores=True).errors
    assert error.startswith(
        "tables.documents.attachments.file: accounts 1 and 2 would both get the same object, "
        "the latter through tables.pages.attachments.image. More than one account would get 1 object."
    )
    project.path.write_text(project.path.read_text().replace("[tables.pages]", "[tables.pages]\nshared = true"))
    assert project.check_catalog().errors == []
    assert len(project.check_catalog("update documents set storage_key = 'a'").errors) == 1
    assert (
        project.check_catalog("", FILES_SECTIONS + build_store_section(store.endpoint), skip_stores=True).errors == []
    )


def test_missing_and_denied_objects_are_reported(project, store):
    del store.objects["b"], store.objects["c"]
    findings = project.check_catalog()
    [warning], [error] = findings.warnings, findings.errors
    assert warning.startswith("tables.documents.attachments.file: the store lacks 1 of 2 sampled objects.")
    assert error.startswith("tables.pages.attachments.image: the store lacks 1 of 1 sampled object.")

    store.intercept_request = lambda *_: build_error_response(403, "AccessDenied")
    [error] = project.check_catalog().errors
    assert error.startswith("stores.uploads: the bucket uploads answered AccessDenied.")
    store.requests.clear()
    assert (project.check_catalog(skip_stores=True).errors, store.requests) == ([], [])


@pytest.mark.long
def test_keys_that_are_urls_or_include_the_prefix_get_a_remedy(project, store):
    store.objects["accounts/2/c"] = b"content"
    sections = FILES_SECTIONS.replace("attachments.file", "# ") + build_store_section(store.endpoint)
    [error] = project.check_catalog("update pages set image_key = 's3://uploads/accounts/2/c'", sections).errors
    assert "The keys are URLs." in error
    [error] = project.check_catalog("update pages set image_key = 'accounts/2/c'", sections).errors
    key_sql = error.partition("remove it: ")[2].removesuffix(".").replace("COLUMN", "image_key")
    assert project.check_catalog("", sections.replace("lower(image_key)", key_sql)).errors == []


def test_trailing_slash_of_an_endpoint_does_not_hide_a_duplicate_object(project, store):
    images_store = build_store_section(f"{store.endpoint}/", prefix="", key_trusted=True).replace(".uploads", ".images")
    text = project.path.read_text().replace('image = { store = "uploads"', 'image = { store = "images"')
    project.path.write_text(f"{text}\n{images_store}")
    [error] = project.check_catalog("update pages set image_key = 'a'", skip_stores=True).errors
    assert "accounts 1 and 2 would both get the same object" in error


def test_check_names_invalid_sql_missing_grants_and_undeclared_files(project):
    role, dsn = project.database.create_role()
    findings = project.check_catalog(f"grant select (id, account_id) on documents to {role}", dsn=dsn)
    assert any("storage_key" in statement for statement in findings.grants)

    text = project.path.read_text()
    project.path.write_text(text.replace("lower(image_key)", "lower(id)").replace("attachments.file", "# "))
    findings = project.check_catalog()
    assert [error.split(":")[0] for error in findings.errors] == ["tables.pages.attachments.image.key"]
    assert findings.notes == [
        "tables.documents: has no attachments, so any files that storage_key names are not exported."
    ]


def test_register_lists_attachments_and_the_file_table(project, store, tmp_path):
    html = write_register(project.database.dsn, load_catalog(project.path), tmp_path).read_text()
    for text in ("The &lt;signed&gt; PDF.", 'id="t-export_files"', 'href="#t-export_files"', "too_large"):
        assert text in html
    assert store.endpoint not in html
    project.write_catalog("")
    assert "export_files" not in write_register(project.database.dsn, load_catalog(project.path), tmp_path).read_text()
