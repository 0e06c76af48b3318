"""`offramp catalog docs`: render the export's public register as one self-contained HTML page."""

import base64
import hashlib
import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from offramp.catalog.model import Catalog
from offramp.common.deployment import FULL_RETENTION_DAYS
from offramp.engine.full.plan import DIRECT_LIMIT, PART_LIMIT
from offramp.postgres.database import Database
from offramp_cli.catalog_docs.contents import read_register_contents

_TEMPLATE_DIRECTORY = Path(__file__).parent


def write_register(dsn: str, catalog: Catalog, output_directory: Path, api_url: str | None = None) -> Path:
    """Write `index.html` to `output_directory` and return its path. `api_url` is used in the page's examples."""
    with Database.from_dsn(dsn).open_session() as session:
        contents = read_register_contents(session, catalog)
    style, script = ((_TEMPLATE_DIRECTORY / name).read_text("utf-8") for name in ("page.css", "page.js"))
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["add_break_points"] = _add_break_points
    html = environment.get_template("page.html").render(
        product=catalog.product,
        has_warehouse_export=catalog.has_warehouse_export,
        plans=catalog.warehouse_plans,
        hourly_plans=catalog.warehouse.hourly_plans,
        contents=contents,
        api_url=(api_url or "$EXPORT_API").strip().rstrip("/"),
        part_row_limit=f"{PART_LIMIT.row_count:,}",
        direct_row_limit=f"{DIRECT_LIMIT.row_count:,}",
        retention_days=FULL_RETENTION_DAYS,
        style=style,
        script=script,
        content_security_policy=(
            f"default-src 'none'; style-src {_compute_csp_hash(style)}; script-src {_compute_csp_hash(script)}"
        ),
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    output_path = output_directory / "index.html"
    output_path.write_text(html, "utf-8", newline="\n")
    return output_path


def _add_break_points(name: str) -> Markup:
    """Return `name` as HTML that can wrap after each underscore, dot and slash, instead of inside a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[_./])(?=[^_./])", name))


def _compute_csp_hash(source: str) -> str:
    """Return the Content-Security-Policy hash that allows the inline style or script `source`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
