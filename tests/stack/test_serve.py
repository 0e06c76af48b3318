import json
import os
import re
import signal
import socket

import httpx
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from offramp_cli import client
from offramp_cli.example.uploads import BUCKET, add_uploads
from tests.support.commands import start_command
from tests.support.exports import read_direct_download
from tests.support.manual import run_shell
from tests.support.postgres import ExampleDatabase
from tests.support.stores import build_error_response, run_fake_store


def read_banner(serve):
    serve.read_until_text("Ctrl-C")
    return dict(re.findall(r"^(URL|Account|Key|Portal) +(\S+)", serve.output, re.M))


@pytest.mark.long
def test_serve_on_the_example_prints_a_working_key_and_links_until_ctrl_c(tmp_path):
    with start_command("serve") as serve, httpx.Client(trust_env=False, timeout=60) as http:
        banner = read_banner(serve)
        response = http.get(
            f"{banner['URL']}/v1/exports/full-jobs/none", headers={"Authorization": f"Bearer {banner['Key']}"}
        )
        assert response.json()["error"]["code"] == "NOT_FOUND"
        serve.process.stdin.write("\n")
        second_link = serve.read_until_text("Portal").split()[1]
        assert second_link != banner["Portal"]
        assert all(http.get(link).status_code < 400 for link in (banner["Portal"], second_link))
        assert "0 errors" in run_shell("\n".join(re.findall(r"(?m)^  ((?:export|offramp) .*)", serve.output)), tmp_path)

        os.killpg(serve.process.pid, signal.SIGINT)
        assert serve.wait_for_exit() == 0
        assert serve.find_surviving_processes() == []
        assert list(serve.temporary_directory.iterdir()) == []


@pytest.mark.long
def test_serve_on_a_database_uses_the_first_accounts_region_and_no_process_survives_sigkill(example):
    dsn = conninfo_to_dict(example.reader_dsn)
    environment = {"PGPASSWORD": dsn.pop("password"), "OFFRAMP_DSN": make_conninfo(**dsn)}
    with start_command("serve", "--catalog", example.catalog, environment=environment) as serve:
        banner = read_banner(serve)
        with httpx.Client(headers={"Authorization": f"Bearer {banner['Key']}"}, trust_env=False, timeout=60) as http:
            export = read_direct_download(
                http.get(f"{banner['URL']}/v1/exports/full.zip", follow_redirects=True).content
            )
        assert [(row["id"], row["data_region"]) for row in export.read_json_rows("tenants")] == [("airline", "us")]

        serve.process.kill()
        assert serve.find_surviving_processes() == []


@pytest.mark.long
def test_serve_reads_a_store_with_an_endpoint_from_the_emulator(database, tmp_path):
    example = ExampleDatabase.load_example(database)
    add_uploads(database.dsn, lambda key, body: None)
    catalog_path = tmp_path / "catalog.toml"
    with run_fake_store(build_error_response(403, "InvalidAccessKeyId")) as store:
        bucket_line = f'bucket = "{BUCKET}"\n'
        endpoint_line = f'endpoint = "http://127.0.0.1:{store.port}"\n'
        catalog_path.write_text(example.catalog.read_text().replace(bucket_line, bucket_line + endpoint_line))
        assert endpoint_line in catalog_path.read_text()
        options = ("--dsn", example.reader_dsn, "--catalog", catalog_path, "--account", example.account)
        with start_command("serve", *options) as serve:
            banner = read_banner(serve)
            client.pull(banner["URL"], banner["Key"], tmp_path / "pulled")
    assert f"empty bucket {BUCKET}" in serve.output
    assert json.loads((tmp_path / "pulled/manifest.json").read_text())["attachments"]["missing"] > 0
    assert store.requests == []


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"--catalog": None}, "Give both --dsn and --catalog"),
        ({"--account": "nobody"}, "has no account 'nobody'"),
        ({"--port": "in use"}, "cannot be used (Address already in use)"),
    ],
)
def test_an_invalid_option_prints_a_one_line_error(example, overrides, expected_message):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = {"--dsn": example.reader_dsn, "--catalog": example.catalog} | overrides
        options = {name: listener.getsockname()[1] if value == "in use" else value for name, value in options.items()}
        with start_command("serve", *(f"{name}={value}" for name, value in options.items() if value)) as serve:
            assert serve.wait_for_exit() == 1
    [line] = serve.output.splitlines()
    assert expected_message in line
