"""Renders the recipe templates. A template is a sequence of `add_step` and `add_note` call blocks."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from urllib.parse import urlsplit

from jinja2 import Environment, PackageLoader, StrictUndefined

from offramp.catalog.event_fields import EVENT_FIELDS
from offramp.delivery.aws_regions import build_s3_host
from offramp.delivery.destination import Destination
from offramp.engine.warehouse.paths import get_table_directory
from offramp.formats.fields import Field
from offramp.warehouse_export.recipes.dialects import DIALECTS, Dialect
from offramp.warehouse_export.recipes.event_columns import list_event_fields, list_ndjson_columns, list_parquet_columns
from offramp.warehouse_export.recipes.model import Recipe, Step

_STAGING_TABLE = "_staging"


@dataclass(frozen=True)
class RecipeOptions:
    """What an export contains. The defaults describe daily events in NDJSON."""

    has_events: bool = True
    is_parquet: bool = False
    is_hourly: bool = False
    custom_fields: Sequence[str] = ()
    source_fields: Sequence[Field] = ()  # `value` and the custom fields, as the last run found them
    tables: Sequence[str] = ()
    api_url: str = "<API URL>"

    @property
    def has_unknown_types(self) -> bool:
        names = {*self.custom_fields, *(["value"] if self.is_parquet else [])}
        return not names <= {field.name for field in self.source_fields}


@dataclass(frozen=True)
class _Column:
    field: str  # its name in the files
    name: str
    type: str
    view_type: str
    conversion_sql: str | None  # from `type` to `view_type`


@dataclass(frozen=True)
class _Table:
    name: str
    directory: str
    identifier: str


def render_recipes(
    destination: Destination | None, product_name: str, options: RecipeOptions | None = None
) -> list[Recipe]:
    """Return one recipe per warehouse. If `destination` is None, the recipes begin with `offramp sync`."""
    return [_render_recipe(dialect, destination, product_name, options or RecipeOptions()) for dialect in DIALECTS]


def _render_recipe(
    dialect: Dialect, destination: Destination | None, product_name: str, options: RecipeOptions
) -> Recipe:
    if not (options.has_events or options.tables):
        return Recipe(warehouse=dialect.warehouse, steps=[], notes=["Pick a table, and this recipe is filled in."])
    steps: list[Step] = []
    notes: list[str] = []

    # Jinja passes the body of a call block as `caller`.
    def add_step(caller: Callable[[], str], language: str = "sql", **step_fields: str) -> str:
        steps.append(Step.model_validate({**step_fields, "language": language, "code": caller().strip()}))
        return ""

    def add_note(caller: Callable[[], str]) -> str:
        notes.append(" ".join(caller().split()))
        return ""

    schema_prefix = _build_identifier(product_name)
    _get_environment().get_template(f"{dialect.warehouse.lower()}.jinja").render(
        add_step=add_step,
        add_note=add_note,
        build_s3_host=build_s3_host,
        dialect=dialect,
        quote_literal=dialect.quote_literal,
        options=options,
        columns=_build_columns(dialect, options),
        tables=_build_tables(dialect, options.tables),
        product=product_name,
        schema=f"{schema_prefix}_export",
        # A schema of their own, because a product can have a table that is named events.
        table_schema=f"{schema_prefix}_tables",
        staging_table=_STAGING_TABLE,
        destination=destination,
        store=destination.store if destination else None,
        bucket_path=f"{destination.bucket}/{destination.build_key('')}" if destination else None,
        endpoint=urlsplit(destination.endpoint or "") if destination else None,
    )
    return Recipe(warehouse=dialect.warehouse, steps=steps, notes=notes)


def _build_columns(dialect: Dialect, options: RecipeOptions) -> list[_Column]:
    fields = list_event_fields(options.custom_fields, options.source_fields)
    columns = []
    for column in list_parquet_columns(fields) if options.is_parquet else list_ndjson_columns(fields):
        name = column.name if column.name in EVENT_FIELDS else dialect.quote_identifier(column.name)
        types = column.table_type, column.view_type
        conversion_sql = dialect.build_conversion_sql(name, *types) if column.table_type != column.view_type else None
        table_type, view_type = map(dialect.get_type_name, types)
        columns.append(_Column(column.name, name, table_type, view_type, conversion_sql))
    return columns


def _build_tables(dialect: Dialect, table_names: Sequence[str]) -> list[_Table]:
    """Give each table a distinct identifier. A name that is already a valid identifier takes precedence."""
    tables, used_identifiers = [], {_STAGING_TABLE}
    for name in sorted(table_names, key=lambda name: (name != _build_identifier(name), name)):
        identifier = _build_identifier(name)
        while identifier in used_identifiers:
            identifier += "_"
        used_identifiers.add(identifier)
        tables.append(_Table(name, get_table_directory(name), dialect.quote_identifier(identifier)))
    return sorted(tables, key=lambda table: table.name)


def _build_identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name.lower())


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shell_quote"] = shlex.quote
    environment.filters["shell_json"] = _format_shell_json
    return environment


def _format_shell_json(value: object, indent: int | None = 2) -> str:
    return shlex.quote(json.dumps(value, indent=indent, ensure_ascii=False))
