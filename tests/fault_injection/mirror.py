"""The directory in which `offramp sync` mirrors an account's hosted export, and its invariants."""

import json
from datetime import datetime
from pathlib import Path

from deltalake import DeltaTable

from offramp_cli.client import sync
from offramp_cli.verification import verify_exports
from tests.fault_injection.checks import load_events, query_exportable_events, read_hosted_files, select_listed_files
from tests.fault_injection.leak_checks import check_no_other_account
from tests.fault_injection.product import TABLE_NAMES
from tests.fault_injection.table_checks import query_source_rows
from tests.support.delta import read_with_delta_rs
from tests.support.exports import read_file_rows, read_warehouse_files
from tests.support.service import assert_success
from tests.support.table_exports import sort_rows


class Mirror:
    def __init__(self, account, directory):
        self._account, self._directory = account, directory
        self._key = account.create_read_key()
        self._synced_manifest_paths = set()
        self._initial_state_time = None

    def is_outdated(self):
        """Return whether the account's bucket has received a run since the last sync that succeeded."""
        return self._list_manifest_paths() != self._synced_manifest_paths

    def is_being_written(self, process):
        """A sync saves its state before it publishes the first file, and deletes its staging directory last."""
        is_state_saved = self._get_state_time() != self._initial_state_time
        return is_state_saved and (self._directory / ".offramp-sync/staging").exists()

    def run_sync_command(self, injector):
        """Run `offramp sync` once, and check that the directory is readable, however the command ended."""
        manifest_paths, self._initial_state_time = self._list_manifest_paths(), self._get_state_time()
        arguments = ["sync", "--url", self._account.harness.proxy.url, "--out", self._directory]
        exit_code = injector.run_command("sync", arguments, self, self._key.secret)
        assert exit_code != 3, "no run has expired"
        if exit_code == 0:
            self._synced_manifest_paths = manifest_paths
        self._check_files_are_whole()

    def check_equals_source(self):
        """Sync without faults, and compare with the source, which must not have changed since the last run."""
        account = self._account
        assert self._sync_directory().is_complete
        files = self._read_files()
        check_no_other_account(account, files)
        assert load_events(files) == query_exportable_events(account)
        for name in TABLE_NAMES:
            mirrored_rows = sort_rows(read_with_delta_rs(self._directory / "tables" / name))
            assert mirrored_rows == query_source_rows(account, name), name
        current_paths = {
            file["path"] for table in account.get_last_table_manifest()["tables"] for file in table["files"]
        }
        assert {path for path in files if path.startswith("tables/") and "_delta_log" not in path} == current_paths
        self._check_no_run_has_earlier_erasures(files)

    def check_withdrawal(self):
        """Remove the export and report an erasure. No hosted file or manifest may then have the app's events."""
        assert_success(self._account.send_request("DELETE", "/warehouse"))
        self._account.report_erasure("visitor-0")
        assert not [path for path in read_hosted_files(self._account) if path.startswith("events")]
        assert not self._sync_directory().is_complete, "the erasure has no notice, which sync must report"
        assert not [path for path in read_warehouse_files(self._directory) if path.startswith("events")]

    def _sync_directory(self):
        self._synced_manifest_paths = self._list_manifest_paths()
        result = sync(self._account.stack.url, self._key.secret, self._directory)
        assert [report.errors for report in verify_exports(self._directory)] == [[]]
        return result

    def _check_files_are_whole(self):
        """Each file equals the delivered one, each manifest has its files, and each table is one run's version."""
        files, delivered_files = self._read_files(), dict(self._account.list_deliveries())
        for path, content in files.items():
            assert "_delta_log" in path or content == delivered_files[path], path
        select_listed_files(files)
        versions = [
            (table["name"], {file["path"] for file in table["files"]})
            for manifest in self._account.list_delivered_manifests()
            for table in manifest.get("tables", ())
        ]
        for name in TABLE_NAMES:
            if any(path.startswith(f"tables/{name}/_delta_log/") for path in files):
                uris = DeltaTable(self._directory / "tables" / name).file_uris()
                paths = {f"tables/{name}/{Path(uri).name}" for uri in uris}
                assert (name, paths) in versions
                assert paths <= files.keys()

    def _check_no_run_has_earlier_erasures(self, files):
        for run in self._account.list_runs():
            if run["status"] == "succeeded":
                created_at, erasure_times = datetime.fromisoformat(run["createdAt"]), self._account.erasure_times
                erased_ids = {id_ for id_, reported_at in erasure_times.items() if reported_at < created_at}
                for file in json.loads(files[f"runs/{run['id']}.json"])["files"]:
                    rows = read_file_rows(file["path"], files[file["path"]])
                    assert not erased_ids & {row.get("visitor_id") for row in rows}, file["path"]

    def _list_manifest_paths(self):
        return {path for path, _ in self._account.list_deliveries() if path.startswith("runs/")}

    def _read_files(self):
        paths = [path for path in self._directory.glob("[!.]*/**/*") if path.is_file()]
        return {str(path.relative_to(self._directory)): path.read_bytes() for path in paths}

    def _get_state_time(self):
        path = self._directory / ".offramp-sync/state.json"
        return path.stat().st_mtime_ns if path.exists() else None
