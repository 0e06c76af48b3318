"""Attachments from MinIO, compared with `mc mirror` followed by `zip -0`, and through the workflow."""

import hashlib
import json
import os
import random
import shlex
import subprocess
import sys
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psycopg

from benchmarks.config import BenchmarkConfig
from benchmarks.measurement import Candidate, compare_commands, print_table
from offramp_cli.local.stack import local_stack
from tests.support.minio import ROOT_PASSWORD, ROOT_USER, MinioServer
from tests.support.programs import require_program
from tests.support.stack import list_worker_processes

OFFRAMP, PEER = "Offramp", "mc mirror + zip -0"
_BUCKET = "uploads"
_BLOCK_BYTES = 10**6
_CATALOG = """
[product]
name = "shop"
[account]
table = "accounts"
key = "id"
[tables.accounts]
where = "id = :account"
columns = ["id"]
[tables.documents]
where = "account_id = :account"
columns = ["key", "account_id"]
attachments.file = {{ store = "uploads", key = "key" }}
[stores.uploads]
bucket = "uploads"
prefix = "{{account}}/"
region = "us-east-1"
endpoint = "{endpoint}"
"""


@dataclass(frozen=True)
class UploadDataset:
    minio: MinioServer
    dsn: str
    catalog_path: Path
    hashes: dict[str, str]  # the SHA-256 of each object, by its key without the prefix
    byte_count: int


def run_attachments_suite(config: BenchmarkConfig) -> None:
    """Needs about 17 GB of disk at scale 1."""
    with _create_dataset(config, config.scale_row_count(20_000), config.scale_row_count(5_000)) as dataset:
        print(f"## {len(dataset.hashes):,} attachments, {dataset.byte_count / 1e9:.2f} GB")
        medians = compare_commands(config, build_candidates(dataset))
        if PEER in medians:
            print(f"{PEER} takes {medians[PEER].wall_seconds / medians[OFFRAMP].wall_seconds:.1f}x as long.")


def run_attachments_workflow_suite(config: BenchmarkConfig) -> None:
    """The large file is smaller here, because the emulator keeps the parts in memory."""
    with _create_dataset(config, config.scale_row_count(20_000), config.scale_row_count(1_000)) as dataset:
        print(f"## {len(dataset.hashes):,} attachments, {dataset.byte_count / 1e9:.2f} GB, through the workflow")
        print_table(["job s", "parts", "peak MB of a worker"], [measure_job(dataset)])


def build_candidates(dataset: UploadDataset) -> list[Candidate]:
    options = ["--dsn", dataset.dsn, "--catalog", str(dataset.catalog_path), "--account", "1", "--out", "."]
    export_command = shlex.join([str(Path(sys.executable).with_name("offramp")), "export", "full", *options])
    credentials = f"AWS_ACCESS_KEY_ID={ROOT_USER} AWS_SECRET_ACCESS_KEY={ROOT_PASSWORD} AWS_SESSION_TOKEN="
    mirror_command = _build_mc_command(dataset.minio, "mirror", f"store/{_BUCKET}/1", "files")
    return [
        Candidate(OFFRAMP, f"{credentials} {export_command}", partial(_is_export_exact, dataset)),
        Candidate(PEER, f"{mirror_command} && zip -0 -q -r files.zip files", required_programs=["zip"]),
    ]


def measure_job(dataset: UploadDataset) -> list[object]:
    """Return the duration of a job with cold functions, its part count, and the peak memory of a part's worker."""
    catalog_path = dataset.catalog_path.with_name("stack-catalog.toml")
    catalog_path.write_text(dataset.catalog_path.read_text())
    with local_stack(dataset.dsn, catalog_path) as stack:
        secret = json.dumps({"accessKeyId": ROOT_USER, "secretAccessKey": ROOT_PASSWORD})
        secret_arn = stack.client("secretsmanager").create_secret(Name="uploads", SecretString=secret)["ARN"]
        catalog_path.write_text(f'{catalog_path.read_text()}secret_arn = "{secret_arn}"\n')
        stack.use_catalog(catalog_path)
        start_time = time.perf_counter()
        job_id = stack.manage("POST", 1, "/full-jobs").raise_for_status().json()["id"]
        stack.wait_for(stack.get_execution_arn("full", job_id))
        duration_seconds = time.perf_counter() - start_time
        job = stack.manage("GET", 1, f"/full-jobs/{job_id}").json()
        assert job["status"] == "succeeded", job["error"]
        assert job["progress"]["attachments"]["bytesDone"] == dataset.byte_count
        peak_mb = max(_read_peak_mb(process.pid) for process in list_worker_processes(stack, "full_part"))
    return [f"{duration_seconds:.1f}", len(job["parts"]), f"{peak_mb:.0f}"]


@contextmanager
def _create_dataset(config: BenchmarkConfig, small_file_count: int, large_file_mb: int) -> Iterator[UploadDataset]:
    minio = MinioServer(config.temporary_directory)
    minio.start_server()
    try:
        yield load_dataset(
            config, minio, *upload_objects(config.temporary_directory, minio, small_file_count, large_file_mb)
        )
    finally:
        minio.stop_server()


def upload_objects(
    directory: Path, minio: MinioServer, small_file_count: int, large_file_mb: int
) -> tuple[dict[str, str], int]:
    """Upload small files of up to 32 KiB, an empty and a large one. Return their hashes by key, and their size."""
    rng, source_directory, hashes, byte_count = random.Random(1), directory / "source", {}, 0
    source_directory.mkdir()

    def write_file(key: str, blocks: Sequence[bytes]) -> None:
        nonlocal byte_count
        digest = hashlib.sha256()
        with (source_directory / key).open("wb") as file:
            for block in blocks:
                digest.update(block)
                byte_count += file.write(block)
        hashes[key] = digest.hexdigest()

    for _ in range(small_file_count):
        write_file(f"{rng.getrandbits(96):024x}.pdf", [rng.randbytes(rng.randint(1, 2**15))])
    write_file("empty.txt", [])
    write_file("large.mp4", rng.choices([rng.randbytes(_BLOCK_BYTES) for _ in range(32)], k=large_file_mb))
    minio.s3.create_bucket(Bucket=_BUCKET)
    command = _build_mc_command(minio, "mirror", str(source_directory), f"store/{_BUCKET}/1")
    subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
    for key in hashes:
        (source_directory / key).unlink()
    os.sync()
    return hashes, byte_count


def load_dataset(config: BenchmarkConfig, minio: MinioServer, hashes: dict[str, str], byte_count: int) -> UploadDataset:
    dsn, catalog_path = config.server.create_database("attachments"), config.temporary_directory / "catalog.toml"
    with psycopg.connect(dsn) as connection:
        connection.execute(
            "create table accounts (id int primary key); insert into accounts values (1);"
            "create table documents (key text primary key, account_id int)"
        )
        connection.execute("insert into documents select unnest(%s::text[]), 1", [list(hashes)])
        connection.execute("analyze")
    catalog_path.write_text(_CATALOG.format(endpoint=minio.endpoint))
    return UploadDataset(minio, dsn, catalog_path, hashes, byte_count)


def _build_mc_command(minio: MinioServer, *arguments: str) -> str:
    program = Path(require_program("minio")).with_name("mc")
    alias = f"MC_HOST_store=http://{ROOT_USER}:{ROOT_PASSWORD}@{minio.address}"
    return f"{alias} {shlex.join([str(program), '--quiet', '--config-dir', str(minio.directory / '.mc'), *arguments])}"


def _is_export_exact(dataset: UploadDataset, output_directory: Path) -> bool:
    hashes = {}
    for path in output_directory.glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            for name in (name for name in archive.namelist() if name.startswith("files/")):
                with archive.open(name) as member:
                    hashes[name.rpartition("/")[2]] = hashlib.file_digest(member, "sha256").hexdigest()
    return hashes == dataset.hashes


def _read_peak_mb(pid: int) -> float:
    """Linux only."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
