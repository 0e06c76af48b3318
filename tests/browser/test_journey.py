"""A customer's first session from end to end, in Chromium, against `offramp serve`."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from threading import Timer

from playwright.sync_api import expect

from tests.support.exports import read_direct_download
from tests.support.tenants import Tenant

BIN_DIRECTORY = Path(sys.executable).parent
STARTUP_TIMEOUT_SECONDS = 180


@contextmanager
def run_serve_command(database, account_id):
    """Start `offramp serve`, and yield the portal link that it prints."""
    options = ["--dsn", database.reader_dsn, "--catalog", database.catalog, "--account", account_id]
    command = [BIN_DIRECTORY / "offramp", "serve", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        startup_timer = Timer(STARTUP_TIMEOUT_SECONDS, process.terminate)
        startup_timer.start()
        try:
            link = next((line.split()[1] for line in process.stdout if line.startswith("Portal")), None)
            startup_timer.cancel()
            assert link, f"offramp serve exited or printed no portal link within {STARTUP_TIMEOUT_SECONDS} seconds"
            yield link
        finally:
            startup_timer.cancel()
            process.terminate()


def test_customer_configures_delivery_downloads_files_and_uses_and_revokes_a_key(page, minio, stack_database, tmp_path):
    tenant, customer = Tenant.create_with_events(None, stack_database), minio.create_customer("s3:PutObject")
    notice = page.locator("#notice")
    with run_serve_command(stack_database, tenant.id) as link:
        page.goto(link)
        page.get_by_label("Start day").fill(str(tenant.first_day))
        page.get_by_label("Also to my bucket").check()
        page.get_by_label("MinIO").check()
        for label, text in {
            "Bucket": customer.bucket,
            "Folder (optional)": "/exports/",
            "Endpoint": f"{customer.endpoint}/",
            "Access key ID": f" {customer.access_key_id} ",
            "Secret": "a wrong secret",
        }.items():
            page.get_by_label(label, exact=True).fill(text)
        page.get_by_role("button", name="Test connection").click()
        expect(notice).to_contain_text("SignatureDoesNotMatch")
        page.get_by_label("Secret").fill(f"{customer.secret} ")
        page.get_by_role("button", name="Test connection").click()
        expect(notice).to_contain_text("The connection works.")
        page.get_by_role("button", name="Set up export").click()

        expect(page.locator("#runs")).to_contain_text(f"{len(tenant.query_event_ids())} events")
        page.get_by_role("link", name="2 files").click()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download events/").first.click()
        path = page.locator(".files code").first.inner_text()
        assert download.value.path().read_bytes() == minio.read_objects(customer.bucket)[f"exports/{path}"]

        page.get_by_label("Who is it for?").fill("Next Analytics")
        page.get_by_role("button", name="Create key").click()
        pull_command, curl_command = (
            page.get_by_role("group", name=f"Command with {tool}").locator("pre").inner_text()
            for tool in ("Offramp", "curl")
        )
        assert run_command(curl_command, tmp_path).returncode == 0
        assert (
            read_direct_download((tmp_path / "acme-export.zip").read_bytes()).read_json_rows("tenants")[0]["id"]
            == tenant.id
        )

        with page.expect_download() as download:
            page.get_by_role("button", name="Download as one ZIP").click()
        assert read_direct_download(download.value.path().read_bytes()).read_json_rows("export_keys")

        page.get_by_role("button", name="Hide this key").click()
        expect(notice).to_contain_text("The key is hidden.")
        page.reload()
        assert "xk_" not in page.content()
        expect(page.locator("#log")).to_contain_text("by the export key “Next Analytics”")
        page.get_by_role("button", name="Revoke Next Analytics").click()
        page.get_by_role("button", name="Revoke key").click()
        expect(notice).to_contain_text("revoked")
        pull_result = run_command(pull_command, tmp_path)
        assert (pull_result.returncode != 0, "This key was revoked." in pull_result.stderr) == (True, True)


def run_command(command, working_directory):
    environment = {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        command,
        shell=True,
        cwd=working_directory,
        timeout=120,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
