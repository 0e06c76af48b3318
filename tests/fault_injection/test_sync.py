"""`offramp sync` as a process that is killed at random, while requests fail and the hosted copy moves on."""

import random

import pytest

from offramp_cli.client import sync
from offramp_cli.verification import verify_exports
from tests.support.commands import start_command
from tests.support.delta import connect_delta_duckdb, read_delta_table
from tests.support.fake_hosted_copy import LINKS_PATH, READ_KEY, RUNS_PATH, FakeHostedCopy
from tests.support.fake_server import run_fake_server
from tests.support.polling import wait_until

pytestmark = pytest.mark.long

ROUND_COUNT = 12


def expire_links(handler):
    handler.server.signature += 1
    handler.send_response_for_route()


API_FAULTS = [
    lambda handler: None,  # closes the connection
    lambda handler: handler.send_body(502, b"<html>"),
    lambda handler: handler.send_api_error(429, "RATE_LIMITED", "Slow down.", **{"Retry-After": 0}),
]
STORE_FAULTS = [
    lambda handler: None,
    lambda handler: handler.send_body(503, b"SlowDown"),
    lambda handler: handler.send_object(max_bytes=7),
    expire_links,
]


@pytest.mark.parametrize("seed", [1, 2])
def test_a_directory_is_always_readable_and_ends_complete(tmp_path, seed):
    rng, database, root = random.Random(seed), connect_delta_duckdb(), tmp_path / "output"
    table_versions, kill_count = [], 0

    def read_ids():
        return sorted(row["id"] for row in read_delta_table(root / "tables/users", database))

    with run_fake_server(FakeHostedCopy()) as server:
        for _ in range(ROUND_COUNT):
            table_versions.append(sorted(rng.sample(range(40), 30)))
            manifest = server.add_run(
                apps=[f"app-{index}" for index in range(20)], tables={"users": table_versions[-1]}
            )
            server.faults = {path: rng.choices(API_FAULTS, k=rng.randrange(2)) for path in (RUNS_PATH, LINKS_PATH)}
            for path in rng.sample(sorted(server.objects), 8):
                server.faults[f"/store/{path}"] = [rng.choice(STORE_FAULTS)]
            if event_paths := sorted(root.glob("events/*/*/*")):
                rng.choice(event_paths).write_bytes(b"damaged")
            # The process is killed once this file exists: while it downloads, publishes, or deletes.
            trigger = rng.choice([".offramp-sync/staging/[0-9a-f]*", rng.choice(manifest.files).path, manifest.path])
            options = ["--url", server.url, "--out", root]
            with start_command("sync", *options, environment={"OFFRAMP_KEY": READ_KEY}) as command:
                process = command.process
                wait_until(
                    lambda process=process, trigger=trigger: process.poll() is not None or any(root.glob(trigger)),
                    poll_interval_seconds=0.001,
                )
                process.kill()
                assert command.wait_for_exit() <= 0, command.output
                kill_count += process.returncode < 0
            if any(root.glob("tables/users/_delta_log/*")):
                assert read_ids() in table_versions
        assert sync(server.url, READ_KEY, root).is_complete

    assert kill_count
    assert read_ids() == table_versions[-1]
    expected_paths = {path for path in server.objects if not path.startswith("tables/")}
    expected_paths |= {file.path for file in manifest.tables[0].files}
    paths = [path for path in root.glob("[!.]*/**/*") if path.is_file() and path.parent.name != "_delta_log"]
    assert {str(path.relative_to(root)): path.read_bytes() for path in paths} == {
        path: server.objects[path] for path in expected_paths
    }
    assert [report.errors for report in verify_exports(root)] == [[]]
