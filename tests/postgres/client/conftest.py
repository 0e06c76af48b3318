import shutil

import pytest

from offramp.catalog.loader import load_catalog
from offramp.common.sizing import DataSize
from offramp_cli.export.events import export_events
from offramp_cli.export.full import export_full


@pytest.fixture(scope="package")
def original_exports(example, tmp_path_factory):
    """A directory with both exports of the example product. The full export has four parts."""
    directory, catalog = tmp_path_factory.mktemp("original_exports"), load_catalog(example.catalog)
    part_limit = DataSize(row_count=1000, byte_count=2**30)
    export_full(example.reader_dsn, catalog, example.account, directory / "full", limit=part_limit)
    export_events(example.reader_dsn, catalog, "bakery", example.first_day, directory / "warehouse")
    return directory


@pytest.fixture
def exports(original_exports, tmp_path):
    """A copy of `original_exports` that the test can modify."""
    return shutil.copytree(original_exports, tmp_path / "exports")
