"""Attachments in `offramp export full`, from a store that can misbehave."""

import hashlib
import json
import random
import zipfile

import pytest

from offramp.attachment_stores import reader
from offramp.engine.full.attachments.copying import RANGE_BYTES
from offramp.engine.full.attachments.plan import MAX_FILE_BYTES
from offramp.errors import Code, OfframpError
from offramp_cli.export import attachments
from offramp_cli.verification import verify_exports
from tests.support.attachments import (
    DOCUMENTS_SCHEMA,
    DOCUMENTS_SECTION,
    add_documents,
    build_store_section,
    export_documents,
    read_attachments,
    run_upload_store,
)
from tests.support.polling import wait_until
from tests.support.stores import build_error_response

LARGE_CONTENT = random.Random(1).randbytes(2 * RANGE_BYTES + 5)
CONNECTION_COUNT_SQL = (
    "select count(*) from pg_stat_activity where datname = current_database() and application_name = 'offramp'"
)


@pytest.fixture
def store(database, monkeypatch):
    """The workers are forked, so they inherit the shorter delays."""
    monkeypatch.setattr(reader, "_BASE_BACKOFF_SECONDS", 0)
    for function in (attachments._measure_batch, attachments._build_staged_part):
        monkeypatch.setattr(function.retry, "sleep", lambda _: None)
    database.execute_sql(DOCUMENTS_SCHEMA)
    with run_upload_store() as store:
        yield store


@pytest.fixture
def run_export(database, store, tmp_path):
    return lambda sections=DOCUMENTS_SECTION: export_documents(
        database, tmp_path, build_store_section(store.endpoint), sections
    )


def test_only_the_accounts_keys_are_read_and_no_connection_is_open_meanwhile(database, store, run_export):
    escaping_keys = ["../2/theirs", "a/../../2/theirs", "..\\2\\theirs", "/"]
    add_documents(database, [(key, "name") for key in ("ours", "gone", None, "", *escaping_keys)])
    add_documents(database, [("theirs", "name")], account_id=2)
    store.objects |= {"accounts/1/ours": b"ours", "accounts/1/unnamed": b"no row", "accounts/2/theirs": b"theirs"}
    idle_checks = []

    def wait_for_no_connection(key, request):
        wait_until(lambda: database.query_value(CONNECTION_COUNT_SQL) == 0)
        idle_checks.append(key)

    store.intercept_request = wait_for_no_connection
    export = run_export()
    assert read_attachments(export) == {1: b"ours", **dict.fromkeys((2, 5, 6, 7, 8), "missing")}
    assert {key for _, key, _ in store.requests} == set(idle_checks) == {"accounts/1/ours", "accounts/1/gone"}
    assert export.manifest["attachments"] == {
        "count": 1,
        "size": 4,
        "missing": 5,
        "tooLarge": 0,
        "table": "export_files",
    }
    assert not export.contains_text("gone")


def test_account_without_files_has_an_empty_table_and_no_further_part(store, run_export):
    export = run_export()
    assert (export.read_json_rows("export_files"), len(export.manifest["parts"]), store.requests) == ([], 1, [])
    assert export.manifest["attachments"]["count"] == 0


def test_file_without_a_name_keeps_the_extension_of_its_key(database, store, run_export):
    add_documents(database, [("a/withheld.pdf", None), ("b/withheld.png", ""), ("c.d/withheld", None)])
    store.objects |= {f"accounts/1/{key}": b"" for key in ("a/withheld.pdf", "b/withheld.png", "c.d/withheld")}
    paths = [row["path"] for row in run_export().read_json_rows("export_files")]
    assert paths == ["files/documents/1/file.pdf", "files/documents/2/file.png", "files/documents/3/file"]


def test_row_keys_default_names_and_a_name_clash(database, store, run_export):
    database.execute_sql(
        "create table export_files (account_id int, at timestamptz, code text, path text, primary key (code, at));"
        "insert into export_files values (1, '2026-01-02 03:04Z', E'a\\t\"\\\\', 'x/logo.png');"
        "create view keyless as select account_id, path from export_files"
    )
    store.objects["accounts/1/x/logo.png"] = b"logo"
    attachment = 'where = "account_id = :account"\nattachments.image = { store = "uploads", key = "path" }\n'
    export = run_export(
        f'[tables.export_files]\n{attachment}columns = ["at", "code", "path"]\n'
        f'[tables.keyless]\n{attachment}columns = ["account_id"]\n'
    )
    [row] = export.read_json_rows("export_files")
    shared = {"attachment": "image", "size": 4, "sha256": hashlib.sha256(b"logo").hexdigest(), "status": "included"}
    row_key = {"code": row["code"], "at": row["at"]}
    assert export.read_json_rows("offramp_export_files") == [
        {"table": "export_files", "row": row_key, "path": "files/export_files/1/logo.png", **shared},
        {"table": "keyless", "row": None, "path": "files/keyless/2/image.png", **shared},
    ]
    assert json.loads(export.read_csv_rows("offramp_export_files")[0][2]) == row_key


def test_key_from_another_accounts_row_is_rejected(store, run_export):
    sql = "(select max(d.storage_key) from documents d where d.name = documents.name)"
    with pytest.raises(OfframpError, match=r"documents\.attachments\.file\.key: "):
        run_export(DOCUMENTS_SECTION.replace('key = "storage_key"', f'key = "{sql}"'))
    assert store.requests == []


def test_objects_that_change_or_break_are_never_included_with_wrong_bytes(database, store, run_export):
    keys = ["cut", "cut-large", "grown", "replaced", "deleted", "huge"]
    add_documents(database, [(key, key) for key in keys])
    store.objects |= {f"accounts/1/{key}": LARGE_CONTENT for key in keys}
    store.objects |= {"accounts/1/cut": b"complete", "accounts/1/grown": b"small"}
    cut_requests, new_content = set(), LARGE_CONTENT[::-1]

    def inject_fault(key, request):
        name, byte_range = key.rpartition("/")[2], request.headers["Range"]
        if name == "huge":
            return 200, {"Content-Length": MAX_FILE_BYTES + 1}, LARGE_CONTENT
        if name.startswith("cut") and request.command == "GET" and (key, byte_range) not in cut_requests:
            cut_requests.add((key, byte_range))
            status, headers, body = store.build_response(key, request.headers)
            return status, headers | {"Content-Length": len(body)}, body[:3]
        if (name, request.command) == ("grown", "GET") or (name == "replaced" and byte_range):
            store.objects[key] = new_content
        if name == "deleted" and byte_range:
            store.objects.pop(key, None)
        return None

    store.intercept_request = inject_fault
    export = run_export()
    expected = [b"complete", LARGE_CONTENT, new_content, new_content, "missing", "too_large"]
    assert read_attachments(export) == dict(enumerate(expected, 1))
    assert len(cut_requests) == 4


def ignore_if_match(store, key, request):
    store.objects[key] = store.objects[key][1:] + b"x"
    return store.build_response(key, {"Range": request.headers.get("Range", "")})


@pytest.mark.parametrize(
    ("respond", "expected_code", "expected_text"),
    [
        (lambda *_: build_error_response(403, "AccessDenied"), Code.ATTACHMENTS_DENIED, "answered AccessDenied"),
        (lambda *_: build_error_response(404, "NoSuchBucket"), Code.ATTACHMENTS_DENIED, "answered NoSuchBucket"),
        (lambda *_: (404, {}, b"<html>Not Found</html>"), Code.ATTACHMENTS_DENIED, "answered HTTP 404"),
        (
            lambda *_: build_error_response(301, "PermanentRedirect", headers={"x-amz-bucket-region": "us-west-2"}),
            Code.ATTACHMENTS_DENIED,
            'Set region = "us-west-2"',
        ),
        (lambda *_: (200, {"Content-Length": None}, b"part"), Code.ATTACHMENTS_DENIED, "no Content-Length"),
        (lambda *_: build_error_response(503, "SlowDown"), Code.ATTACHMENTS_UNAVAILABLE, "the last with HTTP 503"),
        (lambda *_: (200, {"Content-Length": 9}, b"part"), Code.ATTACHMENTS_UNAVAILABLE, "with IncompleteRead"),
        (ignore_if_match, Code.ATTACHMENTS_UNAVAILABLE, "replaced or deleted while it was read"),
    ],
)
def test_failing_store_fails_the_export_by_name(
    database, store, run_export, tmp_path, respond, expected_code, expected_text
):
    add_documents(database, [("private-key", "name")])
    store.objects["accounts/1/private-key"] = LARGE_CONTENT[: RANGE_BYTES + 1]
    store.intercept_request = lambda key, request: respond(store, key, request)
    with pytest.raises(OfframpError) as error:
        run_export()
    message = error.value.message
    assert (error.value.code, message.partition(":")[0]) == (expected_code, "stores.uploads")
    assert expected_text in message and "private-key" not in message
    assert list(tmp_path.iterdir()) == []


def test_verify_reports_altered_attachments(database, store, run_export, tmp_path):
    add_documents(database, [("a", "a.txt")])
    store.objects["accounts/1/a"] = b"original"
    export, path = run_export(), "files/documents/1/a.txt"
    part = export.manifest["parts"][-1]
    members = {name: export.files[name] for name in part["files"]}

    def verify_members(members):
        """Replace the last part, and correct its entry in the manifest."""
        with zipfile.ZipFile(tmp_path / part["name"], "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        content = (tmp_path / part["name"]).read_bytes()
        part.update(size=len(content), sha256=hashlib.sha256(content).hexdigest(), files=list(members))
        (tmp_path / "manifest.json").write_text(json.dumps(export.manifest))
        return " ".join(verify_exports(tmp_path)[0].errors)

    unsafe_path = "files/../../a.txt"
    escaping_members = {
        name.replace(path, unsafe_path): content.replace(path.encode(), unsafe_path.encode())
        for name, content in members.items()
    }
    assert "SHA-256 does not match export_files" in verify_members(members | {path: b"Original"})
    assert "export_files does not list" in verify_members(members | {"files/extra": b""})
    assert f"lacks {path}" in verify_members({name: members[name] for name in members.keys() - {path}})
    assert "not safe to extract" in verify_members(escaping_members)
    assert verify_members(members) == ""
    export.manifest["attachments"]["count"] = 2
    assert "totals of attachments" in verify_members(members)
