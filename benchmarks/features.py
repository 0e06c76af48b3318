"""Every feature through each interface that offers it, for a tiny account, a usual one and one of ten times that."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import Dataset
from benchmarks.features_account import MeasuredAccount, run_offramp
from benchmarks.features_dataset import UPLOAD_BUCKET, WAREHOUSE_TABLES, create_freight_dataset
from benchmarks.measurement import print_table
from offramp.catalog.loader import load_catalog
from offramp_cli.local.stack import LocalStack
from tests.support.minio import ROOT_PASSWORD, ROOT_USER, MinioServer
from tests.support.stack import start_stack

_COMMAND, _WORKFLOW, _API = "command", "workflow", "API"
_TINY_ROW_COUNT, _USUAL_ROW_COUNT = 100, 100_000
_ROWS_PER_DOCUMENT = 500
_DOCUMENT_BYTES = 20_000

_Feature = tuple[str, str, Callable[[MeasuredAccount], float | None]]

# In order: most features continue from the state that earlier ones leave. An entry without a label changes rows.
_FEATURES: list[_Feature] = [
    ("Full export", _COMMAND, MeasuredAccount.export_full),
    ("Pull", _COMMAND, MeasuredAccount.pull_export),
    ("Of that, the full export's job", _WORKFLOW, MeasuredAccount.check_newest_job),
    ("Direct download", _API, MeasuredAccount.download_directly),
    ("Verify a full export", _COMMAND, MeasuredAccount.verify_full_export),
    ("Load into PostgreSQL", _COMMAND, MeasuredAccount.load_postgres),
    ("Load into DuckDB", _COMMAND, MeasuredAccount.load_duckdb),
    ("Events as NDJSON", _COMMAND, lambda account: account.export_events("ndjson")),
    ("Events as NDJSON", _WORKFLOW, lambda account: account.run_events("ndjson")),
    ("Re-check", _COMMAND, MeasuredAccount.export_recheck),
    ("Re-check", _WORKFLOW, MeasuredAccount.run_recheck),
    ("", "", MeasuredAccount.insert_hour),
    ("Hourly run", _COMMAND, MeasuredAccount.export_hour),
    ("Hourly run", _WORKFLOW, MeasuredAccount.run_hour),
    ("Erasure, the report", _API, MeasuredAccount.report_erasure),
    ("Erasure, the run with its notice", _WORKFLOW, MeasuredAccount.run_erasure),
    ("Tables, first", _COMMAND, lambda account: account.export_tables(len(WAREHOUSE_TABLES))),
    ("Tables, first", _WORKFLOW, lambda account: account.run_tables(len(WAREHOUSE_TABLES))),
    ("Tables, unchanged", _COMMAND, lambda account: account.export_tables(0)),
    ("Tables, unchanged", _WORKFLOW, lambda account: account.run_tables(0)),
    ("", "", MeasuredAccount.update_rows),
    ("Tables, 1% of one changed", _COMMAND, lambda account: account.export_tables(1)),
    ("Tables, 1% of one changed", _WORKFLOW, lambda account: account.run_tables(1)),
    ("Sync, first", _COMMAND, MeasuredAccount.sync_hosted_copy),
    ("Sync, again", _COMMAND, MeasuredAccount.sync_hosted_copy),
    ("Verify the synced copy", _COMMAND, MeasuredAccount.verify_synced_copy),
    ("Delta Sharing query", _API, MeasuredAccount.query_shared_table),
    ("Events as Parquet", _COMMAND, lambda account: account.export_events("parquet")),
    ("Events as Parquet", _WORKFLOW, lambda account: account.run_events("parquet")),
    ("The same, delivered to a bucket", _WORKFLOW, MeasuredAccount.deliver_events),
    ("Deleting the account", _API, MeasuredAccount.delete_account),
]
# These commands call functions.
_WARMED_COMMANDS = (MeasuredAccount.pull_export, MeasuredAccount.sync_hosted_copy)
_ATTACHMENT_FEATURES: list[_Feature] = [
    ("Attachments", _COMMAND, MeasuredAccount.export_full),
    ("Attachments", _WORKFLOW, MeasuredAccount.run_job),
]


def run_features_suite(config: BenchmarkConfig) -> None:
    """Each feature runs once for each account, whatever `config.round_count` is."""
    usual_count = max(_TINY_ROW_COUNT, config.scale_row_count(_USUAL_ROW_COUNT))
    # These names fall into different hourly slots, so that each trigger starts one run.
    sizes = {"tiny": _TINY_ROW_COUNT, "usual": usual_count, "tenfold": 10 * usual_count}
    row_counts = {"warmup": _TINY_ROW_COUNT, **sizes}
    document_counts = {f"{name}_files": max(1, count // _ROWS_PER_DOCUMENT) for name, count in row_counts.items()}
    minio = MinioServer(config.temporary_directory)
    with ExitStack() as resources:
        minio.start_server()
        resources.callback(minio.stop_server)
        create_dataset = partial(create_freight_dataset, config, store_endpoint=minio.endpoint)
        dataset = create_dataset("freight", row_counts, document_counts)
        _upload_documents(minio, document_counts)
        # The catalog commands read all accounts, so each size has a database in which it is the largest.
        catalog_datasets = [create_dataset(name, {name: sizes[name]}, {}) for name in ("tiny", "usual")] + [dataset]
        stack = resources.enter_context(start_stack(dataset.dsn, dataset.catalog_path, wait_scale=1))
        _deploy_store_secret(config, stack, dataset)

        def build_account(name: str) -> MeasuredAccount:
            day_count = 1 if name == "warmup" else dataset.day_count
            return MeasuredAccount(config, stack, minio, replace(dataset, account=name, day_count=day_count))

        def measure_matrix() -> Iterator[list[str]]:
            yield from _measure_features(_FEATURES, list(map(build_account, row_counts)))
            yield from _measure_features(_ATTACHMENT_FEATURES, list(map(build_account, document_counts)))
            for label, measure in (("Catalog init", _draft_catalog), ("Catalog check", _check_catalog)):
                yield _format_row(label, _COMMAND, list(map(measure, catalog_datasets)))

        print("## Every feature: seconds by the account's number of rows, and of events")
        print_table(["Feature", "Through", *(f"{count:,}" for count in sizes.values()), "Ratio"], measure_matrix())


def _measure_features(features: Sequence[_Feature], accounts: Sequence[MeasuredAccount]) -> Iterator[list[str]]:
    """The first of `accounts` is not reported. It gives each function its cold start."""
    warmup_account, *measured_accounts = accounts
    for label, interface, measure in features:
        if interface != _COMMAND or measure in _WARMED_COMMANDS:
            measure(warmup_account)
        durations = list(map(measure, measured_accounts))
        if label:
            yield _format_row(label, interface, durations)


def _format_row(label: str, interface: str, durations: Sequence[float | None]) -> list[str]:
    *_, usual_seconds, large_seconds = durations
    ratio = f"{large_seconds / usual_seconds:.1f}" if large_seconds and usual_seconds else ""
    return [label, interface, *("too large" if seconds is None else f"{seconds:.2f}" for seconds in durations), ratio]


def _draft_catalog(dataset: Dataset) -> float:
    draft_path = dataset.catalog_path.with_suffix(".draft.toml")
    seconds = run_offramp("catalog", "init", "--dsn", dataset.dsn, "--account-table", "carriers", "--out", draft_path)
    assert set(WAREHOUSE_TABLES) <= load_catalog(draft_path).tables.keys(), draft_path.read_text()
    return seconds


def _check_catalog(dataset: Dataset) -> float:
    """The command fails unless it finishes every query and finds no error."""
    return run_offramp("catalog", "check", "--dsn", dataset.dsn, "--catalog", dataset.catalog_path)


def _upload_documents(minio: MinioServer, document_counts: dict[str, int]) -> None:
    minio.s3.create_bucket(Bucket=UPLOAD_BUCKET)
    keys = [f"{account}/{index + 1}.pdf" for account, count in document_counts.items() for index in range(count)]

    def upload_document(key: str) -> None:
        minio.s3.put_object(Bucket=UPLOAD_BUCKET, Key=key, Body=random.randbytes(_DOCUMENT_BYTES))

    with ThreadPoolExecutor() as pool:
        list(pool.map(upload_document, keys))


def _deploy_store_secret(config: BenchmarkConfig, stack: LocalStack, dataset: Dataset) -> None:
    """Give the functions a catalog with `secret_arn`. The commands take the credentials from their environment."""
    secret = json.dumps({"accessKeyId": ROOT_USER, "secretAccessKey": ROOT_PASSWORD})
    secret_arn = stack.client("secretsmanager").create_secret(Name="uploads", SecretString=secret)["ARN"]
    catalog_path = config.temporary_directory / "deployed.toml"
    catalog_path.write_text(f'{dataset.catalog_path.read_text()}secret_arn = "{secret_arn}"\n')
    stack.use_catalog(catalog_path)
