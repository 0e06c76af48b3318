"""The limits of the ZIP format, against three readers."""

import subprocess
import zipfile
from datetime import UTC, datetime
from itertools import chain, repeat

import pytest

from offramp.formats.compression import add_compressed_members
from offramp.formats.zip_writer import ZipWriter
from tests.support.programs import read_member_sizes_with_java, require_program

CHUNK_BYTES = 2**22


def assert_readable(path, expected_sizes):
    with zipfile.ZipFile(path) as archive:
        assert {member.filename: member.file_size for member in archive.infolist()} == expected_sizes
        assert archive.testzip() is None
    subprocess.run([require_program("unzip"), "-tqq", path], check=True)
    assert read_member_sizes_with_java([path]) == expected_sizes
    path.unlink()


@pytest.mark.long
@pytest.mark.parametrize("size", [2**32 - 400_000, 2**32 + 1])
def test_member_of_about_4_gib_and_members_after_it(tmp_path, size):
    archive, path = ZipWriter(datetime.now(UTC)), tmp_path / "large.zip"
    chunks = chain(repeat(bytes(CHUNK_BYTES), size // CHUNK_BYTES), [bytes(size % CHUNK_BYTES)])
    with path.open("wb") as file:
        file.writelines(archive.add_uncompressed("large", chunks, size))
        file.writelines(archive.add_stored("stored", b"abc"))
        file.writelines(add_compressed_members(archive, [("compressed", [b"abcd"])]))
        file.writelines(archive.finish_archive())
    assert path.stat().st_size == archive.byte_count
    assert_readable(path, {"large": size, "stored": 3, "compressed": 4})


@pytest.mark.long
def test_more_than_65535_members(tmp_path):
    archive, path, names = ZipWriter(datetime.now(UTC)), tmp_path / "many.zip", list(map(str, range(66_000)))
    with path.open("wb") as file:
        for name in names:
            file.writelines(archive.add_stored(name, b""))
        file.writelines(archive.finish_archive())
    assert_readable(path, dict.fromkeys(names, 0))
