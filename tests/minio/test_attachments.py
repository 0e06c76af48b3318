"""Attachments from a store that verifies signatures and policies."""

import random
import subprocess
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest

from offramp.attachment_stores.reader import StoreReader
from offramp.common.sizing import DataSize
from offramp.engine.full import inventory
from offramp.engine.full.attachments.copying import RANGE_BYTES
from offramp.engine.full.attachments.plan import AttachmentPlan
from offramp.errors import OfframpError
from tests.support.attachments import (
    DOCUMENTS_SCHEMA,
    add_documents,
    build_store_section,
    export_documents,
    read_attachments,
)
from tests.support.programs import read_member_sizes_with_java, require_program

NAMES = ["../x", "CON", "", None, "n" * 300 + ".pdf", "Report.pdf", "report.pdf", "é.txt", "e\u0301.txt", "a\tb\\c\n"]
KEYS = ["a b+c", "ü/東京", "100%", "q?x=1&y#z", "%2e%2e/x", "tilde~*'(", 'tab\tquote"', "<&>", "empty", "large"]


@pytest.fixture
def create_store(minio, database, monkeypatch):
    """Returns a function that creates a bucket with `objects`, and makes its user the standard AWS credentials."""
    database.execute_sql(DOCUMENTS_SCHEMA)

    def create_bucket(objects, actions=("s3:GetObject", "s3:ListBucket")):
        user = minio.create_customer(*actions)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", user.access_key_id)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", user.secret)

        def put_object(key):
            minio.s3.put_object(Bucket=user.bucket, Key=f"accounts/1/{key}", Body=objects[key])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put_object, objects))
        return build_store_section(minio.endpoint, user.bucket, region="us-east-1")

    return create_bucket


def test_files_leave_byte_for_byte_and_unpack_safely(database, create_store, tmp_path):
    objects = {key: key.encode() for key in KEYS} | {"empty": b"", "large": random.randbytes(2 * RANGE_BYTES + 1)}
    add_documents(database, [*zip(KEYS, NAMES, strict=True), ("gone", "gone"), ("a//b", "invalid in MinIO")])
    export = export_documents(database, tmp_path / "export", create_store(objects))
    assert read_attachments(export) == dict(enumerate([*objects.values(), "missing", "missing"], 1))

    paths = sorted((tmp_path / "export").glob("*.zip"))
    assert read_member_sizes_with_java(paths) == {name: len(content) for name, content in export.files.items()}
    unpacked = tmp_path / "unpacked"
    for path in paths:
        subprocess.run([require_program("unzip"), "-q", path, "-d", unpacked], check=True, env={"LC_ALL": "C.UTF-8"})
    files = {path.relative_to(unpacked).as_posix(): path.read_bytes() for path in unpacked.rglob("*") if path.is_file()}
    assert files == export.files
    assert len({unicodedata.normalize("NFC", name).casefold() for name in files}) == len(files)


@pytest.mark.long
def test_parts_are_cut_by_count_and_by_bytes_with_sizes_from_a_listing(database, create_store, tmp_path, monkeypatch):
    objects = {f"ü +{index:04}": bytes([index % 256]) * 100 for index in range(1300)} | {"üz": b"z" * 200_000}
    add_documents(database, [(key, "name") for key in objects])
    limit = DataSize(row_count=1100, byte_count=100_000)
    monkeypatch.setattr(inventory, "AttachmentPlan", lambda **fields: AttachmentPlan(**fields, part_limit=limit))
    fetch_size, head_log = StoreReader.fetch_size, tmp_path / "head.log"

    def log_and_fetch_size(reader, key):
        with head_log.open("a") as file:
            file.write(".")
        return fetch_size(reader, key)

    monkeypatch.setattr(StoreReader, "fetch_size", log_and_fetch_size)
    export = export_documents(database, tmp_path / "export", create_store(objects))
    assert read_attachments(export) == dict(enumerate(objects.values(), 1))
    file_counts = [sum(name.startswith("files/") for name in part["files"]) for part in export.manifest["parts"]]
    assert file_counts == [0, 1000, 100, 200, 1]
    assert head_log.stat().st_size < 110


@pytest.mark.long
def test_store_that_denies_access_fails_the_export(database, create_store, tmp_path):
    add_documents(database, [("a", "a")])
    with pytest.raises(OfframpError, match=r"stores.uploads: the bucket \S+ answered AccessDenied"):
        export_documents(database, tmp_path, create_store({"a": b"a"}, actions=["s3:PutObject"]))
