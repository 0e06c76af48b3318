"""`offramp pull` against a fake API."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from offramp.errors import Code, OfframpError
from offramp_cli.client import api, pull, pull_job
from offramp_cli.client.pull_directory import lock_pull_directory
from offramp_cli.main import app
from tests.postgres.client.fake_api import EXPORT_KEY, JOBS_PATH, FakeApiServer
from tests.support.fake_server import run_fake_server
from tests.support.polling import wait_until


@pytest.fixture
def server(original_exports, monkeypatch):
    monkeypatch.setattr(api, "INITIAL_BACKOFF_SECONDS", 0.0001)
    monkeypatch.setattr(pull_job, "INITIAL_POLL_INTERVAL_SECONDS", 0.0001)
    with run_fake_server(FakeApiServer(original_exports / "full")) as server:
        yield server


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "missing_parent" / "output"


@pytest.fixture
def expected_parts(original_exports):
    return read_part_files(original_exports / "full")


def read_part_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.zip")}


def flip_bit(body):
    return body[:500] + bytes([body[500] ^ 1]) + body[501:]


def test_pull_waits_downloads_verifies_and_reports_an_inconsistent_export(server, output_directory, expected_parts):
    server.new_job_responses = [
        {"status": "running", "progress": {"partsDone": 1, "partsTotal": 4}},
        {"status": "succeeded"},
    ]
    server.manifest["consistent"] = False
    arguments = ["pull", "--url", f" {server.url}{JOBS_PATH}/ ", "--out", str(output_directory)]
    result = CliRunner().invoke(app, arguments, env={"OFFRAMP_KEY": f"Bearer {EXPORT_KEY}\r\n"})
    assert result.exit_code == 3
    assert read_part_files(output_directory) == expected_parts
    assert len(expected_parts) == 4
    assert CliRunner().invoke(app, ["verify", str(output_directory)]).exit_code == 3
    for expected_text in ("job-1 is running", "may be repeated or missing", "Verified"):
        assert expected_text in result.output
    assert not any(EXPORT_KEY.encode() in path.read_bytes() for path in output_directory.rglob("*") if path.is_file())


def test_parts_are_on_disk_before_the_manifest_appears(server, output_directory, expected_parts, monkeypatch):
    synced_inodes = set()

    def record_fsync(descriptor):
        if not (output_directory / "manifest.json").exists():
            synced_inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_fsync)
    pull(server.url, EXPORT_KEY, output_directory)
    assert synced_inodes >= {(output_directory / name).stat().st_ino for name in (*expected_parts, "manifest.json", "")}


def test_killed_pull_resumes_with_only_the_missing_bytes(server, output_directory, expected_parts):
    partial_path = output_directory / ".offramp-pull" / "3.partial"

    def stall_response(handler):
        handler.send_part(max_bytes=3000)
        server.shutdown_event.wait(timeout=120)

    def has_stalled_or_exited():
        return process.poll() is not None or (partial_path.exists() and partial_path.stat().st_size == 3000)

    server.faults["/store/3"] = [stall_response]
    options = ["--url", server.url, "--out", output_directory, "--parallel", "1"]
    command = [Path(sys.executable).with_name("offramp"), "pull", *options]
    with subprocess.Popen(command, env={**os.environ, "OFFRAMP_KEY": EXPORT_KEY}, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(has_stalled_or_exited)
        finally:
            process.kill()
    assert len(read_part_files(output_directory)) == 2
    assert not (output_directory / "manifest.json").exists()

    server.part_requests.clear()
    pull(server.url, EXPORT_KEY, output_directory)
    assert sorted(server.part_requests) == [(3, 3000), (4, 0)]
    assert list(server.job_responses) == ["job-1"]
    assert read_part_files(output_directory) == expected_parts


def test_second_pull_downloads_only_the_corrupt_part(server, output_directory, expected_parts):
    pull(server.url, EXPORT_KEY, output_directory)
    second_part_path = output_directory / server.manifest["parts"][1]["name"]
    second_part_path.write_bytes(flip_bit(second_part_path.read_bytes()))
    server.part_requests.clear()
    pull(server.url, EXPORT_KEY, output_directory)
    assert server.part_requests == [(2, 0)]
    assert read_part_files(output_directory) == expected_parts


def test_transient_errors_are_retried(server, output_directory, expected_parts):
    server.faults = {
        JOBS_PATH: [lambda handler: handler.send_body(502, b"<html>"), lambda handler: None],
        f"{JOBS_PATH}/job-1": [
            lambda handler: handler.send_api_error(429, "RATE_LIMITED", "Slow down.", **{"Retry-After": 0})
        ],
        "/store/1": [lambda handler: handler.send_part(max_bytes=100)] * (api.MAX_ATTEMPTS + 2),
        "/store/2": [
            lambda handler: handler.send_body(403, b"Request has expired"),
            lambda handler: handler.send_part(transform=flip_bit),
        ],
        "/store/3": [
            lambda handler: handler.send_part(max_bytes=100),
            lambda handler: handler.send_part(supports_ranges=False),
        ],
        "/store/4": [lambda handler: handler.send_part(transform=lambda body: body + b"more")],
    }
    pull(server.url, EXPORT_KEY, output_directory)
    assert read_part_files(output_directory) == expected_parts
    assert not any(server.faults.values())


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        (lambda handler: handler.send_part(transform=flip_bit), "-002.zip is corrupt"),
        (lambda handler: handler.send_part(transform=lambda body: body[:-1]), "-002.zip is truncated"),
        (lambda handler: handler.send_body(404, b""), "file store returned status 404"),
    ],
)
def test_persistent_part_error_fails_the_pull_without_a_manifest(server, output_directory, fault, expected_message):
    server.faults["/store/2"] = [fault] * 50
    with pytest.raises(OfframpError, match=expected_message):
        pull(server.url, EXPORT_KEY, output_directory)
    assert not [*output_directory.glob("*-002.zip"), *output_directory.glob("manifest.json")]


@pytest.mark.parametrize(
    "part_name",
    ["../a-export-2027-01-01-001.zip", "/a-export-2027-01-01-001.zip", "a\\b-export-2027-01-01-001.zip", ".bashrc",
     "manifest.json", "a-export-2027-01-01-002.zip", "a-export-2027-01-01-001.zip\n"],
)  # fmt: skip
def test_invalid_part_name_in_the_manifest_is_rejected(server, output_directory, part_name):
    server.manifest["parts"][0]["name"] = part_name
    with pytest.raises(OfframpError, match="is not a valid name for part 1"):
        pull(server.url, EXPORT_KEY, output_directory)
    assert server.part_requests == []


def test_failed_job_is_reported_with_escapes_and_the_next_pull_starts_a_new_job(server, output_directory):
    server.new_job_responses = [
        {"status": "failed", "error": {"code": "DATABASE_BUSY", "message": "Try\x1b[2J again."}}
    ]
    with pytest.raises(OfframpError) as exception_info:
        pull(server.url, EXPORT_KEY, output_directory)
    assert str(exception_info.value) == r"The job job-1 failed: Try\x1b[2J again. (DATABASE_BUSY)"
    server.new_job_responses = [{"status": "succeeded"}]
    report = pull(server.url, EXPORT_KEY, output_directory)
    assert report.row_count == sum(table["rows"] for table in server.manifest["tables"])


@pytest.mark.parametrize(
    ("job_responses", "expected_message"), [({}, "cannot access"), ({"job-1": [{"status": "expired"}]}, "has expired")]
)
def test_two_exports_are_never_mixed_in_one_directory(
    server, output_directory, expected_parts, job_responses, expected_message
):
    pull(server.url, EXPORT_KEY, output_directory)
    server.job_responses = dict(job_responses)
    with pytest.raises(OfframpError, match=expected_message):
        pull(server.url, EXPORT_KEY, output_directory)
    assert server.job_responses == job_responses
    assert read_part_files(output_directory) == expected_parts


def test_directory_with_another_export_or_a_concurrent_pull_is_rejected(server, output_directory, exports):
    with pytest.raises(OfframpError, match="already contains an export"):
        pull(server.url, EXPORT_KEY, exports / "full")
    with lock_pull_directory(output_directory), pytest.raises(OfframpError, match="Another offramp pull"):
        pull(server.url, EXPORT_KEY, output_directory)
    assert server.job_responses == {}


def test_non_retryable_errors_fail_the_pull_with_their_cause(server, output_directory):
    with pytest.raises(OfframpError, match="Ask the admin for a new key") as exception_info:
        pull(server.url, "xk_other", output_directory)
    assert exception_info.value.code is Code.KEY_INVALID
    for fault, expected_message in [
        (
            lambda handler: handler.send_api_error(429, "RATE_LIMITED", "20 jobs an hour.", **{"Retry-After": 3000}),
            "20 jobs an hour",
        ),
        (lambda handler: handler.send_body(200, b"<html>Welcome"), "did not return a job"),
        (lambda handler: handler.send_json(202, {"id": "../x", "status": "queued"}), "did not return a job"),
        (lambda handler: handler.send_body(301, b"", Location="/login"), "returned status 301"),
    ]:
        server.faults[JOBS_PATH] = [fault]
        with pytest.raises(OfframpError, match=expected_message):
            pull(server.url, EXPORT_KEY, output_directory)
