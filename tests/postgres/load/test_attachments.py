"""Unpacking an export's attachments."""

import hashlib
import zipfile

import pytest
from typer.testing import CliRunner

from offramp.errors import OfframpError
from offramp_cli.load import load_export
from offramp_cli.load.attachments import unpack_attachments
from offramp_cli.main import app
from tests.postgres.load.targets import list_tables
from tests.support.attachments import (
    DOCUMENTS_SCHEMA,
    add_documents,
    build_store_section,
    export_documents,
    run_upload_store,
)

FILE_NAMES = ["../x", "CON", "", "n" * 300, "a.txt", "A.txt"]


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def write_archive(directory, *member_names):
    with zipfile.ZipFile(path := directory / "part.zip", "w") as archive:
        for name in member_names:
            archive.writestr(name, b"new")
    return path


@pytest.mark.long
def test_attachments_are_unpacked_only_if_the_load_succeeds(database, target, tmp_path):
    database.execute_sql(DOCUMENTS_SCHEMA)
    add_documents(database, [*((str(index), name) for index, name in enumerate(FILE_NAMES)), ("absent", "absent")])
    directory, output_directory = tmp_path / "export", tmp_path / "uploads"
    with run_upload_store() as store:
        store.objects |= {f"accounts/1/{index}": bytes([index]) * index for index in range(len(FILE_NAMES))}
        export_documents(database, directory, build_store_section(store.endpoint))

    target.execute_sql("create table documents (id int)")
    with pytest.raises(OfframpError, match="already has"):
        load_export(directory, target.dsn, attachments_directory=output_directory)
    assert list(output_directory.iterdir()) == []

    arguments = ["load", str(directory), "--to", target.dsn, "--replace"]
    assert "also has 6 attachments" in CliRunner().invoke(app, arguments).stdout
    assert "Unpacked 6 attachments" in CliRunner().invoke(app, [*arguments, "--attachments", output_directory]).stdout
    files = read_tree(output_directory)
    assert sorted(files.values()) == sorted(store.objects.values())
    hashes = {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}
    assert dict(target.query_rows("select path, sha256 from export_files where status = 'included'")) == hashes

    with pytest.raises(OfframpError, match="already exists"):
        load_export(directory, target.dsn, schema="other", attachments_directory=output_directory)
    assert list_tables(target) == ["accounts", "documents", "export_files"]


def test_output_directory_must_not_be_a_file(tmp_path):
    (path := tmp_path / "notes.txt").touch()
    with pytest.raises(OfframpError, match="is a file"), unpack_attachments([], path, replace=True):
        pass


def test_files_that_a_killed_load_had_unpacked_are_deleted(tmp_path):
    (abandoned_directory := tmp_path / "output/.unfinished-0a1b2c3d/files").mkdir(parents=True)
    (abandoned_directory / "a").write_bytes(b"old")
    with unpack_attachments([write_archive(tmp_path, "files/a")], tmp_path / "output", replace=False):
        pass
    assert read_tree(tmp_path / "output") == {"files/a": b"new"}


def test_replace_overwrites_only_the_same_paths(tmp_path):
    (directory := tmp_path / "output/files/t").mkdir(parents=True)
    (tmp_path / "outside").write_bytes(b"old")
    (directory / "link").symlink_to(tmp_path / "outside")
    for name in ("same", "other"):
        (directory / name).write_bytes(b"old")
    archive_path = write_archive(tmp_path, "files/t/same", "files/t/link", "files/t/1/added", "json/t.json")
    with unpack_attachments([archive_path], tmp_path / "output", replace=True):
        assert (directory / "same").read_bytes() == b"old"
    expected_files = {"same": b"new", "link": b"new", "1/added": b"new", "other": b"old"}
    assert read_tree(tmp_path / "output") == {f"files/t/{name}": content for name, content in expected_files.items()}
    assert (tmp_path / "outside").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("member_names", "message"),
    [
        (["files/../../../escaped"], "not safe"),
        (["files/a", "files/a/b"], "would overwrite"),
        (["files/link/escaped"], "in the way"),
    ],
)
def test_path_that_leaves_the_directory_or_collides_is_rejected(tmp_path, member_names, message):
    (tmp_path / "output/files").mkdir(parents=True)
    (tmp_path / "output/files/link").symlink_to(tmp_path)
    archive_path = write_archive(tmp_path, *member_names)
    with (
        pytest.raises(OfframpError, match=message),
        unpack_attachments([archive_path], tmp_path / "output", replace=True),
    ):
        pytest.fail("The tables must not be loaded.")
    assert list(read_tree(tmp_path)) == ["part.zip"]
