"""`offramp verify` on valid and corrupted exports."""

import gzip
import hashlib
import json
import zipfile

import pytest
from typer.testing import CliRunner

from offramp.errors import OfframpError
from offramp_cli.main import app
from offramp_cli.verification import files, verify_exports


def collect_errors(path):
    return [error for report in verify_exports(path) for error in report.errors]


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def update_json_file(path, mutate):
    document = json.loads(path.read_text())
    mutate(document)
    path.write_text(json.dumps(document))


def build_direct_download(exports, *, omitted_files=()):
    """Combine the parts into one ZIP file with a manifest, and return its path."""
    manifest = json.loads((exports / "full" / "manifest.json").read_text())
    with zipfile.ZipFile(exports / "full.zip", "w", zipfile.ZIP_DEFLATED) as combined_archive:
        for part in manifest["parts"]:
            with zipfile.ZipFile(exports / "full" / part["name"]) as archive:
                for name in sorted(set(archive.namelist()) - set(omitted_files)):
                    combined_archive.writestr(name, archive.read(name))
        combined_archive.writestr("manifest.json", json.dumps(manifest | {"parts": []}))
    return exports / "full.zip"


@pytest.mark.parametrize("block_bytes", [61, 2**20])
def test_valid_exports_verify_with_any_block_size(example, exports, monkeypatch, block_bytes):
    monkeypatch.setattr(files, "BLOCK_BYTES", block_bytes)
    full_report, warehouse_report = verify_exports(exports)
    assert (full_report.errors, full_report.notes, warehouse_report.errors, warehouse_report.notes) == ([], [], [], [])
    assert warehouse_report.row_count == example.query_value(
        "select count(*) from events where app_id = 'bakery-web' and type <> 'replay'"
    )
    assert verify_exports(exports / "full" / "manifest.json") == [full_report]
    [direct_report] = verify_exports(build_direct_download(exports))
    assert (direct_report.errors, direct_report.row_count) == ([], full_report.row_count)


def test_corrupt_part_missing_part_and_truncated_gzip_are_all_reported(exports):
    first_part, second_part, *_ = sorted(exports.glob("full/*.zip"))
    events_file = next(exports.glob("warehouse/events/*/*/*"))
    flip_bit(first_part, 5000)
    second_part.unlink()
    events_file.write_bytes(events_file.read_bytes()[:-9])
    result = CliRunner().invoke(app, ["verify", str(exports)])
    assert result.exit_code == 1
    assert [line.split(": ")[1] for line in result.output.splitlines() if line.startswith("fault")] == [
        f"{first_part.name} is corrupt",
        f"{second_part.name} is missing",
        f"{events_file.relative_to(exports / 'warehouse')} is truncated",
    ]


@pytest.mark.parametrize(
    ("mutate", "expected_message"),
    [
        (lambda manifest: manifest["tables"][0].update(rows=2), "tenants has 1 row in its .json files"),
        (lambda manifest: manifest["parts"].pop(), "is missing"),
        (lambda manifest: manifest["parts"].pop(0), "not consecutive from 1"),
        (lambda manifest: manifest["parts"][0]["files"].pop(), "contains different files"),
        (lambda manifest: manifest["tables"].pop(), "belongs to no table"),
        (lambda manifest: manifest.update(version=2), "upgrade offramp"),
        (lambda manifest: manifest.clear(), "is not a valid manifest"),
    ],
)
def test_manifest_that_does_not_match_its_parts_is_reported(exports, mutate, expected_message):
    update_json_file(exports / "full" / "manifest.json", mutate)
    assert expected_message in collect_errors(exports / "full")[0]


def test_missing_manifest_is_reported(exports):
    (exports / "full" / "manifest.json").unlink()
    assert collect_errors(exports / "full") == [
        "manifest.json is missing, so the export or its download did not finish"
    ]


def test_corrupt_direct_download_is_reported(exports):
    assert collect_errors(build_direct_download(exports, omitted_files=["csv/goals.csv"])) == [
        "csv/goals.csv is missing"
    ]
    path = build_direct_download(exports)
    flip_bit(path, 60)
    assert "full.zip is corrupt" in collect_errors(path)[0]
    path.write_bytes(path.read_bytes()[:-30])
    assert "full.zip is corrupt, truncated" in collect_errors(path)[0]


@pytest.mark.parametrize(
    ("rewrite", "expected_message"),
    [
        (lambda content: content[:-4], "is truncated: its gzip member is incomplete"),
        (lambda content: content + content, "has data after the end of its gzip member"),
        (lambda content: content[:-8] + bytes(8), "is not valid gzip"),
        (lambda content: gzip.compress(b"{}\n" * 1_000_000), "has 1,000,000 rows"),
    ],
)
def test_invalid_gzip_is_reported_even_if_its_hash_matches(exports, rewrite, expected_message):
    def replace_first_file(manifest):
        path = exports / "warehouse" / manifest["files"][0]["path"]
        path.write_bytes(content := rewrite(path.read_bytes()))
        manifest["files"][0].update(size=len(content), sha256=hashlib.sha256(content).hexdigest())

    update_json_file(max(exports.glob("warehouse/runs/*"), key=lambda path: path.stat().st_size), replace_first_file)
    [error] = collect_errors(exports / "warehouse")
    assert expected_message in error


def test_unlisted_file_is_a_note_if_intact_and_an_error_otherwise(exports):
    listed_file = next(exports.glob("warehouse/events/*/*/*"))
    listed_file.with_name("part-0-998.ndjson.gz").write_bytes(listed_file.read_bytes())
    listed_file.with_name("part-0-999.ndjson.gz").write_bytes(listed_file.read_bytes()[:50])
    [report] = verify_exports(exports / "warehouse")
    assert ["-998." in note for note in report.notes] == ["-999." in error for error in report.errors] == [True]


def test_manifest_path_outside_the_directory_is_rejected(exports):
    outside_entry = {"path": "events/../../full/manifest.json", "rows": 1, "size": 1, "sha256": "0" * 64}
    update_json_file(min(exports.glob("warehouse/runs/*")), lambda manifest: manifest["files"].append(outside_entry))
    assert "is not a valid path inside the export" in collect_errors(exports / "warehouse")[0]


def test_path_without_an_export_is_rejected_with_a_remediation(exports):
    (exports / "empty").mkdir()
    part = next(exports.glob("full/*.zip"))
    for path, expected_message in [
        (exports / "no", "does not exist"),
        (exports / "empty", "no export"),
        (part, "specify its directory"),
    ]:
        with pytest.raises(OfframpError, match=expected_message):
            verify_exports(path)
