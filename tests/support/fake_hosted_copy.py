"""A fake of the read-key routes and of the store behind their links, with fault injection."""

import gzip
import hashlib
import json
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, quote, unquote

import pyarrow as pa
import pyarrow.parquet as pq

from offramp.common.ids import build_id_prefix
from offramp.engine.warehouse.paths import get_table_directory
from offramp.engine.warehouse.plan import FileEntry, RunManifest, TableEntry, TableField
from tests.support.fake_server import FakeHandler, FakeServer

READ_KEY = "wk_test"
RUNS_PATH = "/v1/warehouse/runs"
LINKS_PATH = "/v1/warehouse/links"


class FakeHostedCopy(FakeServer):
    def __init__(self):
        super().__init__(_Handler)
        self.response_fields = {"account": "a" * 32, "state": "active", "paused": None, "droppedErasures": 0}
        self.manifests = []  # of all runs, oldest first
        self.expired_count = 0  # of the oldest runs
        self.withdrawn_apps = {}  # by run id
        self.selected_tables = None  # all by default
        self.objects = {}  # by path
        self.page_size = 1000
        self.signature = 0  # a link with a lower one has expired
        self.link_requests = []  # lists of paths
        self.downloads = []  # (path, offset)

    def add_run(self, *, apps=("web",), tables=None, version=None, suffix="ndjson.gz"):
        """Add a run with a file for each of `apps`. `tables` maps a name to ids, each in a data file of its own."""
        created_at = datetime(2027, 1, 1, 4, tzinfo=UTC) + timedelta(days=len(self.manifests))
        number, day = len(self.manifests) + 1, created_at.date()
        is_parquet = suffix == "parquet"
        content = _encode_parquet(number) if is_parquet else gzip.compress(b'{"id":%d}\n' % number, mtime=0)
        dataset = "events_parquet" if is_parquet else "events"
        files = [self._add_file(f"{dataset}/app={app}/dt={day}/part-0-{number}.{suffix}", content) for app in apps]
        manifest = RunManifest(
            run_id=f"{build_id_prefix(created_at)}-{number:012x}",
            created_at=created_at,
            days=[day] if apps else [],
            complete_through=day,
            row_count=len(files),
            files=files,
            tables=[self._add_table(name, ids, version or number) for name, ids in (tables or {}).items()],
        )
        self.manifests.append(manifest)
        self.objects[manifest.path] = manifest.to_json_bytes()
        return manifest

    def remove_app_files(self, manifest, app):
        manifest = RunManifest.model_validate_json(self.objects[manifest.path])
        remaining_files = [file for file in manifest.files if f"/app={app}/" not in file.path]
        for file in set(manifest.files) - set(remaining_files):
            del self.objects[file.path]
        self.objects[manifest.path] = manifest.copy_with_changes(files=remaining_files).to_json_bytes()
        self.withdrawn_apps.setdefault(manifest.run_id, []).append(app)

    def list_runs(self, since="", after=""):
        hosted = self.manifests[self.expired_count :]
        missed = [item for item in self.manifests[: self.expired_count] if item.run_id > since and item.files]
        tables_run = next((item for item in reversed(hosted) if item.tables), None)
        if self.response_fields["state"] != "active":
            tables_run = None
        selected_tables = self.selected_tables
        if selected_tables is None:
            selected_tables = [table.name for manifest in self.manifests for table in manifest.tables]
        run_ids = [manifest.run_id for manifest in hosted if manifest.run_id > after]
        return {
            **self.response_fields,
            "tablesRun": tables_run and tables_run.run_id,
            "tables": [
                {"name": table.name}
                for table in (tables_run.tables if tables_run else [])
                if table.name in selected_tables
            ],
            "selectedTables": selected_tables,
            "expired": {"days": [str(day) for item in missed for day in item.days], "exact": True} if missed else None,
            "runs": [
                {"id": run_id, "withdrawnApps": self.withdrawn_apps.get(run_id, [])}
                for run_id in run_ids[: self.page_size]
            ],
            "next": run_ids[self.page_size - 1] if run_ids[self.page_size :] else None,
        }

    def create_link(self, run, path):
        if path not in self.objects or run in [manifest.run_id for manifest in self.manifests[: self.expired_count]]:
            return {"run": run, "path": path, "url": None, "error": {"code": "EXPIRED", "message": "It has expired."}}
        url = f"{self.url}/store/{quote(path, safe='/=')}?signature={self.signature}"
        return {"run": run, "path": path, "url": url, "error": None}

    def _add_table(self, name, ids, version):
        directory = get_table_directory(name)
        files = [self._add_file(f"{directory}part-{row_id}.parquet", _encode_parquet(row_id)) for row_id in ids]
        fields = [TableField(name="id", type="long")]
        return TableEntry(name=name, version=version, row_count=len(ids), is_changed=True, fields=fields, files=files)

    def _add_file(self, path, content):
        self.objects[path] = content
        return FileEntry(path=path, row_count=1, size=len(content), sha256=hashlib.sha256(content).hexdigest())


class _Handler(FakeHandler):
    def do_GET(self):
        self.route, _, query = self.path.partition("?")
        self.parameters = dict(parse_qsl(query))
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        with suppress(ConnectionError):
            faults = self.server.faults.get(self.route)
            faults.pop(0)(self) if faults else self.send_response_for_route()

    def send_response_for_route(self):
        if self.route.startswith("/store/"):
            self.send_object()
        elif self.headers["Authorization"] != f"Bearer {READ_KEY}":
            self.send_api_error(401, "KEY_INVALID", "Ask the admin for a new key.")
        elif self.route == RUNS_PATH:
            self.send_json(200, self.server.list_runs(**self.parameters))
        else:
            files = json.loads(self.body)["files"]
            assert self.route == LINKS_PATH and 1 <= len(files) <= 500
            self.server.link_requests.append([file["path"] for file in files])
            self.send_json(200, {"files": [self.server.create_link(**file) for file in files]})

    def send_object(self, *, transform=lambda body: body, max_bytes=None):
        path = unquote(self.route.removeprefix("/store/"))
        if self.headers["Authorization"]:
            return self.send_body(400, b"Only one auth mechanism allowed")
        if int(self.parameters["signature"]) < self.server.signature or path not in self.server.objects:
            return self.send_body(403, b"Request has expired")
        offset = int(re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "bytes=0-")[1])
        self.server.downloads.append((path, offset))
        return self.send_body(206 if offset else 200, transform(self.server.objects[path])[offset:], max_bytes)


def _encode_parquet(row_id):
    output = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": [row_id]}), output)
    return bytes(output.getvalue())
