"""The tables to create, with their columns and keys, as the manifest describes them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from offramp.catalog.quoting import quote_identifier
from offramp_cli.load.manifest import LoadManifest, ManifestForeignKey, ManifestTable, build_manifest_error
from offramp_cli.load.sql_types import QualifiedName, SqlType, TypeParser

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class Column:
    name: str
    type: SqlType
    type_name: str  # as in the manifest, for messages only
    is_nested: bool  # the values are JSON text
    nullable: bool
    comment: str | None


@dataclass(frozen=True)
class ForeignKey:
    columns: tuple[str, ...]
    parent: str  # a `Table.name`
    parent_columns: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    name: str
    qualified_name: QualifiedName
    comment: str | None
    columns: tuple[Column, ...]
    primary_key: tuple[str, ...]
    foreign_keys: tuple[ForeignKey, ...]
    entry: ManifestTable

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def build_comment_statements(self, sql_name: str, quote_string: Callable[[str], str]) -> list[str]:
        comments = {f"column {sql_name}.{quote_identifier(column.name)}": column.comment for column in self.columns}
        comments[f"table {sql_name}"] = self.comment
        return [f"comment on {subject} is {quote_string(text)}" for subject, text in comments.items() if text]

    def describe_omitted_primary_key(self, cause: str) -> str:
        return f"{self.name} has no primary key ({', '.join(self.primary_key)}), because {cause}."

    def describe_omitted_foreign_key(self, key: ForeignKey, cause: str) -> str:
        return f"{self.name} has no foreign key ({', '.join(key.columns)}) to {key.parent}, because {cause}."


def build_tables(manifest: LoadManifest) -> list[Table]:
    """Return the tables of `manifest`. Raises INVALID_REQUEST for a name or a primary key that no target accepts."""
    _validate_names([entry.name for entry in manifest.tables], "the manifest has the table name")
    parser, entries = TypeParser(manifest.types), {entry.name: entry for entry in manifest.tables}
    key_columns = {f"{entry.name}.{name}": (entry, name) for entry in manifest.tables for name in entry.primary_key}
    tables = []
    for entry in manifest.tables:
        _validate_names([field.name for field in entry.fields], f"{entry.name} has the field name")
        if not _has_fields(entry, entry.primary_key):
            raise build_manifest_error(f"the primaryKey of {entry.name} is not a list of its fields")
        columns = tuple(
            Column(
                field.name,
                parser.parse_field_type(field),
                field.sql_type or field.type,
                field.type == "json",
                field.nullable,
                _build_comment(field.description),
            )
            for field in entry.fields
        )
        listed_keys = [_parse_foreign_key(entry, key, entries) for key in entry.foreign_keys]
        foreign_keys = tuple(dict.fromkeys([*listed_keys, *_infer_foreign_keys(entry, key_columns)]))
        name, comment = _build_qualified_name(entry), _build_comment(entry.description)
        tables.append(Table(entry.name, name, comment, columns, tuple(entry.primary_key), foreign_keys, entry))
    return tables


def find_duplicate(values: Iterable[T]) -> T | None:
    return next((value for value, count in Counter(values).items() if count > 1), None)


def _validate_names(names: Sequence[str], subject: str) -> None:
    for name in names:
        if not name or "\0" in name:
            raise build_manifest_error(f"{subject} {name!r}, which is empty or contains NUL")
    if duplicate := find_duplicate(names):
        raise build_manifest_error(f"{subject} {duplicate!r} twice")


def _build_comment(description: str | None) -> str | None:
    return description and description.replace("\0", "\ufffd")


def _build_qualified_name(entry: ManifestTable) -> QualifiedName:
    # Release 0.1.0 wrote neither sqlType nor schema, so there every dot is taken to follow a schema's name.
    schema = entry.name.partition(".")[0] if entry.fields[0].sql_type is None else entry.schema_name
    name = entry.name.removeprefix(f"{schema}.")
    return QualifiedName(schema, name) if schema and name not in ("", entry.name) else QualifiedName(None, entry.name)


def _has_fields(entry: ManifestTable, names: Sequence[str]) -> bool:
    """Return whether `names` are distinct fields of `entry`."""
    return len({field.name for field in entry.fields}.intersection(names)) == len(names)


def _parse_foreign_key(
    entry: ManifestTable, key: ManifestForeignKey, entries: Mapping[str, ManifestTable]
) -> ForeignKey:
    parent = entries.get(key.table)
    if not (
        parent
        and 0 < len(key.fields) == len(key.referenced_fields)
        and _has_fields(entry, key.fields)
        and _has_fields(parent, key.referenced_fields)
    ):
        raise build_manifest_error(f"a foreign key of {entry.name} does not match the manifest's tables and fields")
    return _build_foreign_key(parent, dict(zip(key.referenced_fields, key.fields, strict=True)))


def _infer_foreign_keys(
    entry: ManifestTable, key_columns: Mapping[str, tuple[ManifestTable, str]]
) -> Iterator[ForeignKey]:
    """Yield a key for the `references` that are in no listed foreign key, where they cover a table's primary key.

    They come from the catalog, or from release 0.1.0. A reference to another field can be a fragment of a composite
    key, so it does not show that the field is unique.
    """
    listed_references = {
        (name, f"{key.table}.{parent_name}")
        for key in entry.foreign_keys
        for name, parent_name in zip(key.fields, key.referenced_fields, strict=True)
    }
    columns_by_parent: dict[str, dict[str, str]] = defaultdict(dict)
    for field in entry.fields:
        reference = field.references or ""
        if reference in key_columns and (field.name, reference) not in listed_references:
            parent, parent_column = key_columns[reference]
            columns_by_parent[parent.name][parent_column] = field.name
            if len(columns_by_parent[parent.name]) == len(parent.primary_key):
                yield _build_foreign_key(parent, columns_by_parent.pop(parent.name))


def _build_foreign_key(parent: ManifestTable, columns_by_parent_column: Mapping[str, str]) -> ForeignKey:
    """A reference to the primary key gets that key's column order, which DuckDB requires."""
    is_primary = columns_by_parent_column.keys() == set(parent.primary_key)
    parent_columns = tuple(parent.primary_key if is_primary else columns_by_parent_column)
    return ForeignKey(tuple(columns_by_parent_column[name] for name in parent_columns), parent.name, parent_columns)
