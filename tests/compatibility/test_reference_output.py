"""Both exports of the example product, at a fixed seed and clock, against the hashes of release 0.1.0's output.

After an intended change of the example or of a format, set UPDATE_SNAPSHOTS=1 and review the difference.
"""

import gzip
import hashlib
import json
import os
import zipfile
from pathlib import Path

from offramp.catalog.loader import load_catalog
from offramp_cli.example import ACCOUNT, CATALOG, SMALL, create_example
from offramp_cli.example.uploads import add_uploads
from offramp_cli.export.events import export_events
from offramp_cli.export.full import export_full
from tests.compatibility.released_state import RECORDED_AT
from tests.support.attachments import run_upload_store

REFERENCE_PATH = Path(__file__).with_name("reference_output.json")


def iter_decompressed_files(full_directory, warehouse_directory):
    for part_path in sorted(full_directory.glob("*.zip")):
        with zipfile.ZipFile(part_path) as part:
            yield from ((name, part.read(name)) for name in part.namelist())
    manifest = json.loads((full_directory / "manifest.json").read_bytes())
    del manifest["createdAt"], manifest["parts"]  # both depend on the time of the export
    yield "manifest.json", json.dumps(manifest).encode()
    for path in sorted(warehouse_directory.rglob("*.gz")):
        yield path.relative_to(warehouse_directory).as_posix(), gzip.decompress(path.read_bytes())


def test_the_example_exports_equal_the_reference(database, tmp_path):
    now = RECORDED_AT.replace(minute=0)
    example, catalog = create_example(database.dsn, SMALL, today=now.date()), load_catalog(CATALOG)
    with run_upload_store() as store:
        add_uploads(database.dsn, store.objects.__setitem__)
        stores = {"uploads": catalog.stores["uploads"].model_copy(update={"endpoint": store.endpoint})}
        export_full(example.dsn, catalog.model_copy(update={"stores": stores}), ACCOUNT, tmp_path / "full")
    export_events(example.dsn, catalog, ACCOUNT, example.first_day, tmp_path / "warehouse", clock=lambda: now)

    files = iter_decompressed_files(tmp_path / "full", tmp_path / "warehouse")
    hashes = {name: hashlib.sha256(content).hexdigest()[:16] for name, content in files}
    if os.environ.get("UPDATE_SNAPSHOTS"):
        REFERENCE_PATH.write_text(json.dumps(hashes, indent=1) + "\n")
    assert hashes == json.loads(REFERENCE_PATH.read_bytes())
