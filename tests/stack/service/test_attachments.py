"""Attachments in jobs and direct downloads of the example product."""

import json
import random
import secrets

import pytest

from offramp.common.sizing import DataSize
from offramp.engine.full import builder, inventory
from offramp.engine.full.attachments.plan import AttachmentPlan
from offramp.executions.models import Job
from offramp.full_export import direct_download
from offramp_cli.client import pull
from offramp_cli.example import CATALOG
from offramp_cli.example.uploads import BUCKET
from offramp_cli.load import load_export
from tests.postgres.load.targets import DuckDbTarget
from tests.stack.service.test_job_attempts import TERMINATE_SQL, execute_before_calls
from tests.support.attachments import read_attachments, run_upload_store
from tests.support.exports import read_direct_download, read_full_export
from tests.support.service import assert_success, get_error_code
from tests.support.stores import build_error_response


def add_creatives(account, contents):
    """Add a creative for each of `contents`, without an object for None. Return what `read_attachments` must."""
    first_id, s3 = 10**12 + secrets.randbelow(10**15), account.stack.client("s3")
    creatives = dict(enumerate(contents, first_id))
    with account.database.open_connection() as connection:
        connection.execute(
            f"insert into channels (id, tenant_id, name, paid) values ({first_id}, '{account.id}', 'Search', true);"
            f"insert into campaigns (id, channel_id, name, starts_on) values ({first_id}, {first_id}, 'Spring', now());"
            f"insert into ad_groups values ({first_id}, {first_id}, 'Bikes', array['bike']);"
            f"insert into ads values ({first_id}, {first_id}, 'Ride', '/')"
        )
        for id_, content in creatives.items():
            connection.execute("insert into ad_creatives values (%s, %s, 'ad.png', %s)", [id_, first_id, str(id_)])
            if content is not None:
                s3.put_object(Bucket=BUCKET, Key=f"creatives/{account.id}/{id_}", Body=content)
    return {id_: "missing" if content is None else content for id_, content in creatives.items()}


def download_direct(account):
    response = account.send_request("GET", "/full.zip", params={"redirect": "false"})
    return read_direct_download(account.stack.http.get(assert_success(response)["url"]).content)


@pytest.fixture
def small_parts(monkeypatch):
    limit = DataSize(row_count=3, byte_count=10)
    monkeypatch.setattr(inventory, "AttachmentPlan", lambda **fields: AttachmentPlan(**fields, part_limit=limit))


def test_job_starts_over_then_copies_in_parts_and_tolerates_repeated_steps(account, monkeypatch, small_parts):
    expected = add_creatives(account, [b"123456", b"abcdef", None, b""])
    execute_before_calls(monkeypatch, builder, "build_part", account.database, [TERMINATE_SQL])
    stack, job_id, phase_progress = account.stack, account.start_job(), []
    invoke_function = stack.invoke_function

    def repeat_last_step(function_name, event=None):
        result = invoke_function(function_name, event)
        if function_name == "full_finish" and "taskCount" in result:
            assert invoke_function(function_name, event) == result
            # A stale worker that finds the released snapshot lost.
            stack.context.attempts.start_next_attempt(stack.context.records.get_record(Job, account.id, job_id))
            phase_progress.append(
                (result["taskCount"], account.get_job(job_id)["progress"]["attachments"]["bytesTotal"])
            )
        return result

    monkeypatch.setattr(stack, "invoke_function", repeat_last_step)
    job = account.wait_for_job(job_id)
    assert (job["status"], job["attempt"], job["consistent"]) == ("succeeded", 2, True)
    assert phase_progress == [(2, None), (3, 12)]
    progress = job["progress"]
    counts = {"filesDone": 4, "filesTotal": 4, "bytesDone": 12, "bytesTotal": 12, "missing": 1, "tooLarge": 0}
    assert (progress["attachments"], progress["partsDone"], progress["partsTotal"]) == (counts, 4, 4)
    assert progress["rowsDone"] == progress["rowsTotal"]
    assert read_attachments(account.download_job(job_id)) == expected
    assert len(account.list_object_keys()) == 5


def test_direct_download_has_the_files_and_counts_them_toward_its_limit(account, monkeypatch):
    expected = add_creatives(account, [b"x" * 200_000, None])
    export = download_direct(account)
    assert read_attachments(export) == expected
    assert (export.manifest["attachments"]["size"], export.manifest["parts"]) == (200_000, [])
    for name, value in (("DIRECT_LIMIT", DataSize(300_000, 200_000)), ("MAX_DIRECT_FILE_COUNT", 1)):
        with monkeypatch.context() as patch:
            patch.setattr(direct_download, name, value)
            assert get_error_code(account.send_request("GET", "/full.zip")) == (409, "FULL_EXPORT_TOO_LARGE")


def test_account_that_is_deleted_during_a_copy_keeps_no_file(account, monkeypatch):
    add_creatives(account, [b"content"])
    objects, upload_chunks = account.stack.context.objects, account.stack.context.objects.upload_chunks

    def delete_account_and_upload(key, chunks):
        assert_success(account.send_request("DELETE"))
        upload_chunks(key, chunks)

    monkeypatch.setattr(objects, "upload_chunks", delete_account_and_upload)
    assert account.stack.drive_job(account.id, account.start_job()) == "FAILED"
    assert account.list_object_keys() == []


def test_store_with_a_secret_that_denies_access_fails_the_job(account, tmp_path):
    secret = json.dumps({"accessKeyId": "store-key", "secretAccessKey": "store-secret"})
    secret_arn = account.stack.client("secretsmanager").create_secret(Name=account.id, SecretString=secret)["ARN"]
    add_creatives(account, [None])
    authorizations = []

    def return_access_denied(key, request):
        authorizations.append((request.headers["Authorization"], request.headers["X-Amz-Security-Token"]))
        return build_error_response(403, "AccessDenied")

    with run_upload_store() as store:
        store.intercept_request = return_access_denied
        settings = f'[stores.uploads]\nendpoint = "{store.endpoint}"\nregion = "auto"\nsecret_arn = "{secret_arn}"'
        (tmp_path / "catalog.toml").write_text(CATALOG.read_text().replace("[stores.uploads]", settings))
        account.stack.use_catalog(tmp_path / "catalog.toml")
        job = account.wait_for_job(account.start_job())
    assert (job["status"], job["error"]["code"]) == ("failed", "ATTACHMENTS_DENIED")
    assert job["error"]["message"].startswith("stores.uploads: ")
    assert authorizations
    assert all(
        "Credential=store-key/" in header and "/auto/s3/" in header and not token for header, token in authorizations
    )


@pytest.mark.long
def test_workflow_streams_a_large_file_with_the_granted_permissions(stack_account, tmp_path):
    expected = add_creatives(stack_account, [random.randbytes(21 * 2**20), b"", None])
    report = pull(stack_account.stack.url, stack_account.create_key().secret, tmp_path)
    assert "with 2 attachments (22.0 MB)" in report.summary
    assert "1 missing from the storage" in report.notes[0]
    assert read_attachments(read_full_export(tmp_path)) == expected
    assert read_attachments(download_direct(stack_account)) == expected


@pytest.mark.long
def test_direct_download_loads_with_its_attachments(account, tmp_path):
    creatives = add_creatives(account, [b"logo"])
    response = account.create_key().get_path("/v1/exports/full.zip", follow_redirects=True)
    (tmp_path / "export.zip").write_bytes(response.raise_for_status().content)
    target = DuckDbTarget(tmp_path / "export.duckdb")
    report = load_export(tmp_path / "export.zip", target.dsn, schema="main", attachments_directory=tmp_path)
    assert (report.attachment_count, report.notes) == (len(creatives), [])
    [(path,)] = target.query_rows("select path from export_files")
    assert (tmp_path / path).read_bytes() == b"logo"
    assert target.query_rows("select count(*) from export_keys where expires_at > created_at") == [(1,)]
