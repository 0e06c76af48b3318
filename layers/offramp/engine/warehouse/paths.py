"""The paths that clients derive from names. Apart from `plan`, whose imports would slow their start."""

import re
from urllib.parse import quote


def get_manifest_path(run_id: str) -> str:
    return f"runs/{run_id}.json"


def get_table_directory(table_name: str) -> str:
    # Percent-encoding with a tilde instead of the percent sign: DuckDB decodes a Delta table's location twice.
    encoded_name = quote(table_name, safe="").replace("~", "%7E").replace("%", "~")
    # A name such as ".." must not be a special directory, and readers skip names that begin with a period.
    return f"tables/{re.sub(r'^[.]', '~2E', encoded_name)}/"
