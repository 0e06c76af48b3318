"""The names under which a browser saves hosted files."""

from urllib.parse import quote

import pytest

from offramp.warehouse_export.hosted_files import build_download_name


@pytest.mark.parametrize(
    ("path", "expected_name"),
    [
        ("events/app=web/dt=2026-10-18/part-0-7.ndjson.gz", "events-web-2026-10-18-part-0-7.ndjson.gz"),
        ("events/app=caf%C3%A9%2F%22x/dt=2026-10-18/part-0-7.ndjson.gz", "events-café_x-2026-10-18-part-0-7.ndjson.gz"),
        ("events_parquet/app=web/dt=2026-10-18/part-0-7.parquet", "events-web-2026-10-18-part-0-7.parquet"),
        ("erasures/dt=2026-10-18/erasures-RUN.ndjson.gz", "erasures-2026-10-18-RUN.ndjson.gz"),
    ],
)
def test_name_includes_the_app_and_the_day(path, expected_name):
    assert build_download_name(path) == expected_name


def test_name_of_a_long_app_id_fits_a_file_system():
    path = f"events/app={quote('𠀀' * 80)}/dt=2026-10-18/part-1792000000000-1792000000000.ndjson.gz"
    assert len(build_download_name(path).encode()) <= 255
