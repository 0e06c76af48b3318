"""The invariants of an account's exported tables, which must hold after any faults."""

import hashlib
import io
import json
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tests.fault_injection.product import OPENING_BALANCE, TABLE_NAMES
from tests.support.delta import read_with_delta_rs
from tests.support.service import assert_success
from tests.support.table_exports import sort_rows

_SOURCE_QUERIES = {
    "tenants": "select id, version, motto from tenants where id = %s",
    "transfers": "select version, source, target, amount from transfers where tenant_id = %s",
    "wallets": "select id, balance from wallets where tenant_id = %s",
}


def check_tables(account):
    """Check every delivery, and that the bucket and the hosted copy equal the source, which must not have changed."""
    bucket_files = {}
    for path, content in account.list_deliveries():
        if path.startswith("tables/") and not path.endswith("_last_checkpoint"):
            assert bucket_files.get(path, content) == content, f"{path} was overwritten with other content"
        if "/_delta_log/" in path and path.endswith(".json"):
            _check_log_entry(path, content, bucket_files)
        if path.startswith("runs/") and (tables := json.loads(content).get("tables")):
            _check_one_state({table["name"]: _read_files(table["files"], bucket_files) for table in tables})
        bucket_files[path] = content

    run_path = f"/warehouse/runs/{account.get_last_table_manifest()['run']}"
    hosted_entries = assert_success(account.send_request("GET", f"{run_path}/files"))["files"]
    hosted_files = {
        entry["path"]: account._download_file(f"{run_path}/files/{entry['number']}") for entry in hosted_entries
    }
    with tempfile.TemporaryDirectory() as directory:
        for path, content in bucket_files.items():
            Path(directory, path).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, path).write_bytes(content)
        for name in TABLE_NAMES:
            source_rows = query_source_rows(account, name)
            assert sort_rows(read_with_delta_rs(Path(directory, "tables", name))) == source_rows, name
            table_entries = [entry for entry in hosted_entries if entry["table"] == name]
            assert sort_rows(_read_files(table_entries, hosted_files).to_pylist()) == source_rows, name


def query_source_rows(account, table_name):
    return sorted(account.database.query_rows(_SOURCE_QUERIES[table_name], [account.id]))


def _check_log_entry(path, content, earlier_files):
    directory = path.partition("_delta_log/")[0]
    for action in map(json.loads, content.splitlines()):
        assert "add" not in action or directory + action["add"]["path"] in earlier_files, f"{path} precedes a file"


def _check_one_state(tables):
    """Each transfer increments the tenant's version and changes two balances, in one transaction."""
    [tenant], transfers = tables["tenants"].to_pylist(), tables["transfers"].to_pylist()
    assert len(transfers) == tenant["version"]
    deltas = Counter()
    for transfer in transfers:
        deltas.update({transfer["source"]: -transfer["amount"], transfer["target"]: transfer["amount"]})
    changed_wallets = tables["wallets"].filter(pc.field("balance") != OPENING_BALANCE).to_pylist()
    exported_deltas = sorted((wallet["id"], wallet["balance"] - OPENING_BALANCE) for wallet in changed_wallets)
    assert exported_deltas == sorted((wallet_id, delta) for wallet_id, delta in deltas.items() if delta)


def _read_files(entries, files):
    assert all(hashlib.sha256(files[entry["path"]]).hexdigest() == entry["sha256"] for entry in entries)
    tables = [pq.ParquetFile(io.BytesIO(files[entry["path"]])).read() for entry in entries]
    return pa.concat_tables(tables) if tables else pa.table({})
