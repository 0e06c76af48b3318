"""A product with attachments, and a store on loopback whose responses a test can alter."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from offramp.catalog.loader import parse_catalog
from offramp_cli.export.full import export_full
from offramp_cli.verification import verify_exports
from tests.support.drivers import ACCOUNTS_SCHEMA, CATALOG_HEADER
from tests.support.exports import read_full_export
from tests.support.stores import build_error_response

DOCUMENTS_SCHEMA = f"""{ACCOUNTS_SCHEMA}
create table documents (id int generated always as identity primary key, account_id int, storage_key text, name text);
"""
DOCUMENTS_SECTION = """
[tables.documents]
where = "account_id = :account"
columns = ["id", "account_id", "name"]
dropped.storage_key = "A path in our storage."
attachments.file = { store = "uploads", key = "storage_key", filename = "name" }
"""


def build_store_section(endpoint, bucket="uploads", prefix="accounts/{account}/", **settings):
    values = {"endpoint": endpoint, "bucket": bucket, "prefix": prefix, **settings}
    return "[stores.uploads]\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items())


def add_documents(database, keys_and_names, account_id=1):
    with database.open_connection() as connection:
        connection.cursor().executemany(
            "insert into documents (account_id, storage_key, name) values (%s, %s, %s)",
            [(account_id, key, name) for key, name in keys_and_names],
        )


def export_documents(database, directory, store_section, table_sections=DOCUMENTS_SECTION):
    """Export account 1 into `directory`, assert that `offramp verify` accepts it, and return the FullExport."""
    export_full(database.dsn, parse_catalog(CATALOG_HEADER + table_sections + store_section), "1", directory)
    [report] = verify_exports(directory)
    assert report.errors == []
    return read_full_export(directory)


def read_attachments(export):
    """Map the id of each row in `export_files` to its file's content, or to its status if it is not included."""
    rows = export.read_json_rows(export.manifest["attachments"]["table"])
    return {row["row"]["id"]: export.files[row["path"]] if row["path"] else row["status"] for row in rows}


@dataclass
class UploadStore:
    """Serves `objects` as GetObject and HeadObject do. Listing is denied."""

    objects: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)  # (method, key, Range header)
    endpoint: str = ""
    # Called with the key and the request before each response. Can return a (status, headers, body) to send instead.
    intercept_request: object = lambda key, request: None

    def build_response(self, key, headers):
        if (content := self.objects.get(key)) is None:
            return build_error_response(404, "NoSuchKey")
        etag = f'"{hashlib.md5(content).hexdigest()}"'
        if headers.get("If-Match", etag) != etag:
            return build_error_response(412, "PreconditionFailed")
        if bounds := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")):
            first, last = int(bounds[1]), min(int(bounds[2]), len(content) - 1)
            return (
                206,
                {"ETag": etag, "Content-Range": f"bytes {first}-{last}/{len(content)}"},
                content[first : last + 1],
            )
        return 200, {"ETag": etag}, content


@contextmanager
def run_upload_store():
    """Yield a running UploadStore. A body that is shorter than its Content-Length header ends the connection."""
    store = UploadStore()

    class RequestHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            key = unquote(self.path).split("/", 2)[-1]
            store.requests.append((self.command, key, self.headers["Range"]))
            if "?" in self.path:
                status, headers, body = build_error_response(403, "AccessDenied")
            else:
                status, headers, body = store.intercept_request(key, self) or store.build_response(key, self.headers)
            headers = {"Content-Length": len(body), **headers}
            self.send_response(status)
            for name, value in headers.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.close_connection = headers["Content-Length"] != len(body)
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def handle(self):
            with suppress(ConnectionError):  # The client disconnects after the first bytes of a large object.
                super().handle()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), RequestHandler) as server:
        store.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield store
        finally:
            server.shutdown()
