"""`offramp sync` against a fake of the hosted copy."""

import io
import json
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from threading import Barrier, Event

import pytest
from rich.console import Console
from typer.testing import CliRunner

from offramp.errors import Code, OfframpError
from offramp_cli.client import SyncListener, api, sync, warehouse_api
from offramp_cli.client.display import show_sync_progress
from offramp_cli.export.output_directory import SYNC_STATE_DIRECTORY
from offramp_cli.main import app
from offramp_cli.verification import verify_exports
from tests.support.commands import start_command
from tests.support.delta import connect_delta_duckdb, read_delta_table
from tests.support.fake_hosted_copy import LINKS_PATH, READ_KEY, RUNS_PATH, FakeHostedCopy
from tests.support.fake_server import run_fake_server
from tests.support.polling import wait_until


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(api, "INITIAL_BACKOFF_SECONDS", 0.0001)
    with run_fake_server(FakeHostedCopy()) as server:
        yield server


@pytest.fixture
def root(tmp_path):
    return tmp_path / "missing_parent" / "output"


@pytest.fixture(scope="module")
def read_ids():
    database = connect_delta_duckdb()
    return lambda directory: sorted(row["id"] for row in read_delta_table(directory, database))


def run_sync(server, root, **options):
    server.downloads.clear()
    server.link_requests.clear()
    return sync(server.url, READ_KEY, root, **options)


def run_command(server, root, *options):
    arguments = ["sync", "--url", server.url, "--out", str(root), *options]
    return CliRunner().invoke(app, arguments, env={"OFFRAMP_KEY": READ_KEY})


def read_directory(root):
    """Return the content of each file, and None for each directory, without the state directory."""
    return {
        path.relative_to(root).as_posix(): path.read_bytes() if path.is_file() else None
        for path in root.rglob("*")
        if SYNC_STATE_DIRECTORY not in path.parts
    }


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def flip_bit(content):
    return content[:20] + bytes([content[20] ^ 1]) + content[21:]


def test_sync_mirrors_the_runs_and_only_the_current_table_files(server, root, read_ids):
    server.page_size = 2
    server.add_run(apps=["web", "my%20app"], tables={"users": [1, 2]})
    server.add_run(tables={"users": [2, 3], "Line Items": []}, suffix="parquet")
    server.add_run(apps=[])
    result = run_command(server, root)
    assert (result.exit_code, result.output) == (0, "")
    files = {path: content for path, content in read_directory(root).items() if content and "_delta_log" not in path}
    assert files == {path: content for path, content in server.objects.items() if not path.endswith("/part-1.parquet")}
    assert read_ids(root / "tables/users") == [2, 3]
    assert read_ids(root / "tables/Line~20Items") == []
    assert [(report.errors, report.notes) for report in verify_exports(root)] == [([], [])]
    assert not any(READ_KEY.encode() in path.read_bytes() for path in root.rglob("*") if path.is_file())


def test_nothing_is_downloaded_or_rewritten_if_nothing_is_new(server, root):
    server.add_run(tables={"users": [1]})
    run_sync(server, root)
    inodes = {path: (root / path).stat().st_ino for path in read_directory(root)}
    for _ in range(2):
        assert run_sync(server, root).summary == "0 new runs, 0 files fetched (0 bytes), 1 table"
        assert server.downloads == server.link_requests == []
    assert {path: (root / path).stat().st_ino for path in read_directory(root)} == inodes
    assert run_command(server, root, "--verbose").output.startswith(f"Synced {root}: 0 new runs")


def test_a_table_follows_its_versions_and_keeps_only_what_a_reader_needs(server, root, read_ids):
    for version, ids, expected_log in [
        (8, [1, 2], ["8.checkpoint.parquet", "8.json"]),
        (9, [2, 3], ["8.checkpoint.parquet", "8.json", "9.json"]),
        (10, [3], ["10.checkpoint.parquet", "10.json"]),
        (10, [3], ["10.checkpoint.parquet", "10.json"]),
        (13, [3, 4], ["13.checkpoint.parquet", "13.json"]),
        (5, [5], ["5.checkpoint.parquet", "5.json"]),
    ]:
        server.add_run(apps=[], tables={"users": ids}, version=version)
        run_sync(server, root)
        assert read_ids(root / "tables/users") == ids
        assert list_names(root / "tables/users") == ["_delta_log", *(f"part-{row_id}.parquet" for row_id in ids)]
        log_names = [name.lstrip("0") for name in list_names(root / "tables/users/_delta_log")]
        assert log_names == [*expected_log, "_last_checkpoint"]


def test_only_files_that_sync_wrote_are_deleted(server, root):
    server.add_run(tables={"users": [1], "apps": [1], "ads": [1]})
    run_sync(server, root)
    foreign_paths = [
        "notes.txt",
        "tables/users/part-7.parquet",
        "tables/apps/_delta_log/notes.json",
        "events/x.parquet",
    ]
    for path in foreign_paths:
        (root / path).write_text("mine")
    server.add_run(tables={"users": [2], "apps": [1], "ads": [1]})
    server.selected_tables = ["users"]
    run_sync(server, root)
    assert all((root / path).read_text() == "mine" for path in foreign_paths)
    assert list_names(root / "tables") == ["apps", "users"]
    assert sorted(read_directory(root / "tables/apps")) == ["_delta_log", "_delta_log/notes.json"]
    assert list_names(root / "tables/users") == ["_delta_log", "part-2.parquet", "part-7.parquet"]


def test_tables_stay_while_the_export_is_paused_removed_or_without_hosted_runs(server, root):
    server.add_run(tables={"users": [1]})
    run_sync(server, root)
    expected = read_directory(root / "tables")
    server.add_run(tables={"users": [2]})
    server.selected_tables = []
    server.response_fields |= {"state": "paused", "paused": {"code": "PLAN_EXCLUDED", "message": "Upgrade."}}
    result = run_command(server, root)
    assert (result.exit_code, "paused" in result.stderr, "Upgrade." in result.stderr) == (0, True, True)
    server.response_fields |= {"state": "not_set_up", "paused": None}
    assert "not set up" in run_command(server, root).stderr
    server.response_fields["state"], server.selected_tables, server.expired_count = "active", None, 2
    assert run_sync(server, root).warnings == []
    assert read_directory(root / "tables") == expected
    (report,) = verify_exports(root)
    assert (report.errors, "is out of date" in report.notes[0]) == ([], True)


@pytest.mark.parametrize("pattern", ["events/*/*/*", "runs/*", "tables/*/*.parquet", "tables/*/_delta_log/*.parquet"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_damaged_file_is_replaced(server, root, pattern, is_deleted):
    server.add_run(tables={"users": [1]})
    for _ in range(2):
        run_sync(server, root)
    expected = read_directory(root)
    (path,) = root.glob(pattern)
    if is_deleted:
        path.unlink()
    else:
        status = path.stat()
        path.write_bytes(flip_bit(path.read_bytes()))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    run_sync(server, root)
    assert read_directory(root) == expected
    assert server.downloads == ([] if "_delta_log" in pattern else [(path.relative_to(root).as_posix(), 0)])


def test_recheck_finds_damage_that_left_the_file_times_unchanged(server, root):
    (file,) = server.add_run().files
    run_sync(server, root)
    (root / file.path).write_bytes(flip_bit(server.objects[file.path]))
    state_path = root / SYNC_STATE_DIRECTORY / "state.json"
    state_path.write_text(json.dumps(json.loads(state_path.read_text()) | {"verifiedAtNs": 2**62}))
    assert run_sync(server, root, recheck=True).file_count == 1


def test_transient_errors_and_expired_links_are_retried(server, root, monkeypatch):
    monkeypatch.setattr(warehouse_api, "MAX_LINKS_PER_REQUEST", 4)
    delays = []
    monkeypatch.setattr(api.ApiClient, "sleep_unless_cancelled", lambda _, seconds: delays.append(seconds))
    manifest = server.add_run(apps="abcdef")
    paths = [file.path for file in manifest.files]

    def expire_links(handler):
        server.signature += 1
        handler.send_object()

    def limit_rate(handler):
        handler.send_api_error(429, "RATE_LIMITED", "Slow down.", **{"Retry-After": 42})

    server.faults = {
        RUNS_PATH: [limit_rate],
        LINKS_PATH: [limit_rate, lambda handler: handler.send_body(502, b"<html>")],
        f"/store/{manifest.path}": [lambda handler: handler.send_object(max_bytes=10)],
        f"/store/{paths[0]}": [lambda handler: handler.send_object(max_bytes=10)],
        f"/store/{paths[1]}": [lambda handler: handler.send_object(transform=flip_bit)],
        f"/store/{paths[2]}": [expire_links],
    }
    run_sync(server, root, parallel=1)
    assert all((root / path).read_bytes() == content for path, content in server.objects.items())
    assert server.link_requests == [[manifest.path], paths[:4], paths[2:4], paths[4:]]
    assert (paths[0], 10) in server.downloads
    assert delays.count(42) == 2


def test_the_first_request_is_retried_if_its_response_is_lost(server, root):
    server.add_run(apps=["web"])
    server.faults[RUNS_PATH] = [lambda handler: None]
    assert run_sync(server, root).run_count == 1


def test_a_connection_error_names_the_url(root):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(OfframpError, match=r"Cannot reach .* Check the URL"):
            sync(f"http://127.0.0.1:{unused_socket.getsockname()[1]}", READ_KEY, root)


def test_connections_are_reused_at_the_highest_concurrency(server, root, monkeypatch):
    monkeypatch.setattr(server.RequestHandlerClass, "protocol_version", "HTTP/1.1")
    barrier, client_addresses = Barrier(32, timeout=60), set()

    def send_object_concurrently(handler):
        client_addresses.add(handler.client_address)
        barrier.wait()
        handler.send_object()

    manifest = server.add_run(apps=[f"app{index}" for index in range(64)])
    server.faults = {f"/store/{file.path}": [send_object_concurrently] for file in manifest.files}
    run_sync(server, root, parallel=32)
    assert len(client_addresses) == 32


def test_a_file_that_stays_corrupt_fails_the_sync_and_changes_nothing(server, root):
    server.add_run(tables={"users": [1]})
    run_sync(server, root)
    expected = read_directory(root)
    server.add_run(tables={"users": [2]})
    server.objects["tables/users/part-2.parquet"] = flip_bit(server.objects["tables/users/part-2.parquet"])
    with pytest.raises(OfframpError, match=r"part-2\.parquet is corrupt"):
        run_sync(server, root)
    assert read_directory(root) == expected


def test_files_that_are_withdrawn_midway_are_omitted(server, root):
    manifest = server.add_run(apps=["web", "ios"])

    def remove_app_files(handler):
        server.remove_app_files(manifest, "ios")
        handler.send_object()

    server.faults[f"/store/{manifest.files[0].path}"] = [remove_app_files]
    run_sync(server, root, parallel=1)
    assert {path: content for path, content in read_directory(root).items() if content} == server.objects
    assert server.downloads.count((manifest.files[0].path, 0)) == 1
    server.remove_app_files(manifest, "web")
    run_sync(server, root)
    assert server.downloads == [(manifest.path, 0)]


def test_runs_that_expired_unfetched_are_named_by_every_later_sync(server, root, read_ids):
    server.add_run()
    run_sync(server, root)
    server.expired_count = 1
    assert run_sync(server, root).is_complete
    for apps in (["web"], ["web"], ["web"], [], ["web"], ["web"]):
        server.add_run(apps=apps, tables={"users": [len(server.manifests)]})
    server.expired_count = 6
    for _ in range(2):
        result = run_command(server, root)
        assert result.exit_code == 3
        assert "events of 2027-01-02 to 2027-01-04, 2027-01-06, and" in result.stderr
        assert "sync into a new directory" in result.stderr
    assert read_ids(root / "tables/users") == [6]
    assert len(list(root.glob("events/*/*/*"))) == 2


def test_tables_only_sync_ignores_events_and_their_gaps(server, root, tmp_path, read_ids):
    server.add_run()
    server.add_run()
    server.expired_count = 1
    for ids in ([1, 2], [2, 3]):
        server.add_run(tables={"users": ids})
        server.response_fields["droppedErasures"] += 1
        result = run_command(server, root, "--tables-only")
        assert (result.exit_code, result.output) == (0, "")
        assert read_ids(root / "tables/users") == ids
        assert [(report.errors, report.notes) for report in verify_exports(root)] == [([], [])]
    assert list_names(root) == [SYNC_STATE_DIRECTORY, "runs", "tables"]
    assert len(list_names(root / "runs")) == 2
    with pytest.raises(OfframpError, match="was synced with --tables-only"):
        run_sync(server, root)

    result = run_command(server, tmp_path / "events")
    assert (result.exit_code, "with --tables-only" in result.stderr) == (3, True)
    with pytest.raises(OfframpError, match="was synced without --tables-only"):
        run_sync(server, tmp_path / "events", tables_only=True)


def test_dropped_erasure_notices_concern_only_a_directory_from_before_them(server, root, tmp_path):
    server.add_run()
    run_sync(server, root)
    server.response_fields["droppedErasures"] = 1
    assert not run_sync(server, root).is_complete
    assert all(run_sync(server, tmp_path / "new").is_complete for _ in range(2))


@pytest.mark.parametrize(
    ("section", "path"),
    [
        ("files", "../outside.ndjson.gz"),
        ("files", "events/app=a/dt=2027-01-01/../../../../outside.ndjson.gz"),
        ("files", "events_parquet/app=a/dt=2027-01-01/..\\..\\..\\..\\outside.parquet"),
        ("files", "{parent}/outside.ndjson.gz"),
        ("files", ".offramp-sync/state.json"),
        ("tables", "tables/users/../../../outside.parquet"),
        ("tables", "tables/apps/part-1.parquet"),
        ("tables", "tables/users/_delta_log/00000000000000000009.checkpoint.parquet"),
        ("tables", "{parent}/outside.parquet"),
    ],
)
def test_a_manifest_whose_paths_leave_their_directory_is_rejected(server, root, section, path):
    manifest = server.add_run(tables={"users": [1]})
    document = json.loads(server.objects[manifest.path])
    (document if section == "files" else document["tables"][0])["files"][0]["path"] = path.format(parent=root.parent)
    server.objects[manifest.path] = json.dumps(document).encode()
    with pytest.raises(OfframpError, match="is not a valid path inside the export"):
        run_sync(server, root)
    assert server.downloads == [(manifest.path, 0)]
    assert read_directory(root.parent) == {"output": None}


@pytest.mark.parametrize(
    "path",
    ["runs", "events", "events/app=web", "tables/users", "tables/users/_delta_log", "tables/ads", SYNC_STATE_DIRECTORY],
)
def test_a_symbolic_link_in_the_directory_is_not_followed(server, root, tmp_path, path):
    server.add_run(tables={"users": [1], "ads": [1]})
    run_sync(server, root)
    (tmp_path / "outside").mkdir()
    (root / path).symlink_to((root / path).rename(tmp_path / "outside/target"))
    expected = read_directory(tmp_path / "outside")
    server.add_run(tables={"users": [2]})
    server.selected_tables = ["users"]
    with pytest.raises(OfframpError, match="is a symbolic link"):
        run_sync(server, root)
    assert read_directory(tmp_path / "outside") == expected


def test_a_directory_with_other_data_is_rejected(server, root):
    server.add_run()
    run_sync(server, root)
    expected = read_directory(root)
    server.add_run()
    server.response_fields["account"] = "b" * 32
    with pytest.raises(OfframpError, match="holds the data of another account"):
        run_sync(server, root)
    (root / SYNC_STATE_DIRECTORY / "state.json").write_text("{")
    with pytest.raises(OfframpError, match="is damaged or from a later release"):
        run_sync(server, root)
    shutil.rmtree(root / SYNC_STATE_DIRECTORY)
    with pytest.raises(OfframpError, match="contains runs/, which offramp sync did not write"):
        run_sync(server, root)
    assert read_directory(root) == expected


@pytest.mark.parametrize(("key", "expected_message"), [("xk_test", "begins with wk_"), ("wk_other", "Ask the admin")])
def test_a_wrong_key_is_reported(server, root, key, expected_message):
    with pytest.raises(OfframpError, match=expected_message) as exception_info:
        sync(server.url, key, root)
    assert exception_info.value.code is Code.KEY_INVALID


def test_a_second_sync_waits_for_the_first(server, root):
    (file,) = server.add_run().files
    is_waiting = Event()

    class WaitListener(SyncListener):
        def on_step_start(self, description, total_bytes=None):
            if description.startswith("Waiting"):
                is_waiting.set()

    server.faults[f"/store/{file.path}"] = [lambda handler: is_waiting.wait(60) and handler.send_object()]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(sync, server.url, READ_KEY, root, listener=WaitListener()) for _ in range(2)]
    assert is_waiting.is_set()
    assert sorted(future.result().file_count for future in futures) == [0, 1]


def test_a_terminal_shows_progress(server, root):
    server.add_run(apps=["web", "ios"])
    output = io.StringIO()
    with show_sync_progress(Console(file=output, force_terminal=True, width=100, _environ={})) as listener:
        run_sync(server, root, listener=listener)
    assert "Fetching 2 files" in output.getvalue()


@pytest.mark.long
def test_a_killed_sync_resumes_with_only_the_missing_bytes(server, root):
    manifest = server.add_run(apps="abc")
    paths = [file.path for file in manifest.files]

    def stall_response(handler):
        handler.send_object(max_bytes=10)
        server.shutdown_event.wait(timeout=120)

    server.faults[f"/store/{paths[1]}"] = [stall_response]
    options = ["--url", server.url, "--out", root, "--parallel", 1]
    with start_command("sync", *options, environment={"OFFRAMP_KEY": READ_KEY}) as command:
        wait_until(lambda: any(path.stat().st_size == 10 for path in root.glob(f"{SYNC_STATE_DIRECTORY}/staging/*")))
        command.process.kill()
    assert read_directory(root) == {}
    run_sync(server, root, parallel=1)
    assert server.downloads == [(manifest.path, 0), (paths[1], 10), (paths[2], 0)]


class SimulatedKill(BaseException):
    """`sync` has no handler that cleans up, so this leaves the directory as a kill does."""


def sync_until_killed(server, root, operation_count, monkeypatch):
    """Stop before the rename or deletion that follows the first `operation_count`. Return whether there was one."""
    counter = count()

    def intercept_call(method):
        def call_or_raise(*arguments, **options):
            if next(counter) == operation_count:
                raise SimulatedKill
            return method(*arguments, **options)

        return call_or_raise

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(Path, name, intercept_call(getattr(Path, name)))
        try:
            run_sync(server, root)
        except SimulatedKill:
            return True
    return False


@pytest.mark.long
@pytest.mark.parametrize(("old_version", "new_version"), [(None, 5), (4, 5), (9, 10), (4, 7)])
def test_a_sync_killed_at_any_point_shows_whole_tables_and_ends_with_the_same_directory(
    server, tmp_path, monkeypatch, read_ids, old_version, new_version
):
    initial_root = tmp_path / "initial"
    initial_root.mkdir()
    if old_version:
        server.add_run(tables={"users": [1, 2], "ads": [1, 2]}, version=old_version)
        run_sync(server, initial_root)
    server.add_run(tables={"users": [2, 3]}, version=new_version)
    server.selected_tables = ["users"]
    run_sync(server, shutil.copytree(initial_root, tmp_path / "expected"))
    killed_roots = []
    for operation_count in count():
        root = shutil.copytree(initial_root, tmp_path / str(operation_count))
        if not sync_until_killed(server, root, operation_count, monkeypatch):
            break
        killed_roots.append(shutil.copytree(root, tmp_path / f"later-{operation_count}"))
        for name, expected_versions in {"users": [[1, 2], [2, 3]], "ads": [[1, 2]]}.items():
            if any(root.glob(f"tables/{name}/_delta_log/*.checkpoint.parquet")):
                assert read_ids(root / "tables" / name) in expected_versions
        for manifest in server.manifests:
            assert not (root / manifest.path).exists() or all((root / file.path).exists() for file in manifest.files)
        run_sync(server, root)
        assert read_directory(root) == read_directory(tmp_path / "expected")
    assert len(killed_roots) >= 8

    server.add_run(tables={"users": [1, 4]}, version=new_version + 1)
    for root in killed_roots:
        run_sync(server, root)
        assert read_ids(root / "tables/users") == [1, 4]
        assert list_names(root / "tables/users") == ["_delta_log", "part-1.parquet", "part-4.parquet"]
        assert list_names(root / "tables") == ["users"]
