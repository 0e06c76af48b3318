"""Reads both exports without Offramp's code, and queries the same rows from the database."""

import csv
import gzip
import hashlib
import io
import json
import sys
import zipfile
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal

import pyarrow.parquet

csv.field_size_limit(sys.maxsize)


def parse_strict_json(text):
    """Parse `text` with exact decimals. Raises ValueError for NaN and Infinity, which are not JSON."""

    def reject_constant(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_float=Decimal, parse_constant=reject_constant)


@dataclass
class FullExport:
    manifest: dict
    files: dict  # the content of every part's members, by name

    def get_table_entry(self, table_name):
        [entry] = [table for table in self.manifest["tables"] if table["name"] == table_name]
        return entry

    def read_json_rows(self, table_name):
        entry = self.get_table_entry(table_name)
        names = [name for name in entry["files"] if name.startswith("json/")]
        rows = [row for name in names for row in parse_strict_json(self.files[name])]
        assert len(rows) == entry["rows"]
        return rows

    def read_csv_rows(self, table_name):
        entry, rows = self.get_table_entry(table_name), []
        for name in entry["files"]:
            if name.startswith("csv/"):
                text = io.StringIO(self.files[name].decode(), newline="")
                header, *lines = csv.reader(text, delimiter=";", strict=True)
                assert header == [field["name"] for field in entry["fields"]]
                rows += [line or [""] for line in lines]
        return rows

    def contains_text(self, text):
        return any(text.encode() in content for content in self.files.values())


def read_zip(content):
    """Return the members of the ZIP `content` by name."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def read_parts(manifest, fetch_part):
    """Return the export whose parts `fetch_part(part_entry)` returns. Asserts their sizes, hashes and file lists."""
    files = {}
    for part in manifest["parts"]:
        content = fetch_part(part)
        assert (len(content), hashlib.sha256(content).hexdigest()) == (part["size"], part["sha256"])
        members = read_zip(content)
        assert list(members) == part["files"]
        assert not members.keys() & files.keys()
        files |= members
    export, expected_names = (
        FullExport(manifest, files),
        [name for table in manifest["tables"] for name in table["files"]],
    )
    for row in export.read_json_rows(manifest["attachments"]["table"]) if "attachments" in manifest else ():
        if row["status"] == "included":
            content = files[row["path"]]
            assert (len(content), hashlib.sha256(content).hexdigest()) == (row["size"], row["sha256"])
            expected_names.append(row["path"])
    assert sorted(files) == sorted(expected_names)
    return export


def read_full_export(directory):
    manifest = json.loads((directory / "manifest.json").read_bytes())
    return read_parts(manifest, lambda part: (directory / part["name"]).read_bytes())


def read_direct_download(content):
    files = read_zip(content)
    return FullExport(json.loads(files.pop("manifest.json")), files)


def read_ndjson_rows(gzip_content):
    return [parse_strict_json(line) for line in gzip.decompress(gzip_content).split(b"\n")[:-1]]


def read_file_rows(path, content):
    """Return the rows of an event or erasures file. From Parquet, ts and received_at are datetimes and JSON is text."""
    if not path.endswith(".parquet"):
        return read_ndjson_rows(content)
    return pyarrow.parquet.ParquetFile(io.BytesIO(content)).read(use_threads=False).to_pylist()


def read_warehouse_files(directory):
    """Return the rows of every file that a manifest in `directory` lists, by path. Asserts each file's entry."""
    rows_by_path = {}
    for manifest_path in sorted(directory.glob("runs/*.json")):
        for entry in json.loads(manifest_path.read_bytes())["files"]:
            content = (directory / entry["path"]).read_bytes()
            assert entry["path"] not in rows_by_path
            rows = rows_by_path[entry["path"]] = read_file_rows(entry["path"], content)
            actual = (len(rows), len(content), hashlib.sha256(content).hexdigest())
            assert actual == (entry["rows"], entry["size"], entry["sha256"])
    return rows_by_path


def read_events(directory, prefix="events/"):
    return [row for path, rows in read_warehouse_files(directory).items() if path.startswith(prefix) for row in rows]


def query_json_rows(database, query):
    """Return the rows of `query` as PostgreSQL's to_json renders them."""
    with database.open_connection() as connection:
        connection.execute("set timezone = 'UTC'; set intervalstyle = 'iso_8601'")
        cursor = connection.execute(f"select to_json(query_row)::text from ({query}) query_row")
        return [parse_strict_json(text) for (text,) in cursor]


def count_rows(rows):
    """Return `rows` as a multiset, for comparison in any order."""
    return Counter(json.dumps(row, default=lambda number: f"number {number}") for row in rows)
