"""Resolving a catalog against the live schema: the exported tables, the exclusions and the mismatches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Self

from offramp.catalog.assertions import Assertions, resolve_assertions
from offramp.catalog.diagnostics import (
    CatalogError,
    Diagnostic,
    PrivilegeDiagnostic,
    format_key_path,
    format_suggestion,
)
from offramp.catalog.model import Catalog, FieldSection, TableSection
from offramp.catalog.names import find_name
from offramp.catalog.policy import Policy
from offramp.catalog.quoting import parenthesize_sql, quote_literal
from offramp.catalog.schema import Descendant, Relation, Schema
from offramp.catalog.via import ResolvedVia, parse_via, resolve_via
from offramp.errors import Code

UNSAFE_CATALOG = "The catalog could export another account's data"
# These texts are written to manifests.
_UNCLASSIFIED_REASON = "Not yet classified."
_UNDER_REVIEW_REASON = "Not yet classified: under review."


@dataclass(frozen=True)
class ExportedField:
    name: str
    sql: str  # can contain :account
    description: str | None = None
    references: str | None = None
    values: tuple[str | int | bool, ...] | None = None
    sql_key: str | None = None  # the catalog key of `sql`, for a computed field


@dataclass(frozen=True)
class ExportedAttachment:
    name: str
    store: str  # a key of [stores]
    description: str | None
    key: ExportedField  # text, without the store's prefix; NULL or empty if the row has no file
    filename: ExportedField  # text
    row_key: tuple[str, ...]  # the exported fields that identify a row; empty if there are none


@dataclass(frozen=True)
class ExportedTable:
    name: str
    key: str  # the catalog key of `section`
    section: TableSection
    relation: Relation
    scope: str  # a SQL condition that can contain :account
    fields: tuple[ExportedField, ...]
    vias: tuple[ResolvedVia, ...]
    partition_condition: str  # false for the rows of excluded partitions
    attachments: tuple[ExportedAttachment, ...] = ()

    @property
    def computed_fields(self) -> list[ExportedField]:
        """The catalog's expressions on a row: computed fields, and each attachment's key and file name."""
        attachment_fields = (field for entry in self.attachments for field in (entry.key, entry.filename))
        return [field for field in (*self.fields, *attachment_fields) if field.sql_key]

    @property
    def description(self) -> str | None:
        return self.section.description or self.relation.comment

    @property
    def primary_key(self) -> tuple[str, ...]:
        """The relation's primary key, or () unless all of its columns are exported."""
        key_columns = self.relation.primary_key
        return key_columns if set(key_columns) <= {exported_field.name for exported_field in self.fields} else ()


class ExclusionKind(Enum):
    EXCLUDED = auto()  # listed under `excluded` or `dropped`
    UNCLASSIFIED = auto()  # not listed in the catalog
    UNDER_REVIEW = auto()  # listed under `review`


@dataclass(frozen=True)
class Exclusion:
    """A column that is not exported, or a whole table if `column` is None. `reason` is the manifest's text."""

    table: str
    column: str | None
    kind: ExclusionKind
    reason: str

    @property
    def is_drift(self) -> bool:
        """Whether the catalog's author has yet to decide on exporting it."""
        return self.kind is not ExclusionKind.EXCLUDED


@dataclass
class ResolvedCatalog:
    schema: Schema
    assertions: Assertions
    tables: list[ExportedTable] = field(default_factory=list)  # in export order
    first_tables: list[str | None] = field(default_factory=list)  # the account table and the members table
    exclusions: list[Exclusion] = field(default_factory=list)
    errors: list[Diagnostic] = field(default_factory=list)  # any one of them fails an export
    violations: list[Diagnostic] = field(default_factory=list)  # valid SQL that could leak rows or values
    stale_entries: list[Diagnostic] = field(default_factory=list)  # exclusions of tables or columns that do not exist

    def get_sort_key(self, table_name: str) -> tuple[int, str]:
        """Return the key of `table_name` in export order: the account table, the members table, then by name."""
        rank = self.first_tables.index(table_name) if table_name in self.first_tables else len(self.first_tables)
        return rank, table_name

    @property
    def drift(self) -> list[Exclusion]:
        return [exclusion for exclusion in self.exclusions if exclusion.is_drift]

    def require_valid(self) -> Self:
        """Return self, or raise SCHEMA_MISMATCH if there are `errors` and CATALOG_INVALID for `violations`."""
        if self.errors:
            raise CatalogError("The catalog does not match the database", self.errors, Code.SCHEMA_MISMATCH)
        if self.violations:
            raise CatalogError(UNSAFE_CATALOG, self.violations)
        return self


def resolve_catalog(catalog: Catalog, schema: Schema) -> ResolvedCatalog:
    """Match `catalog` against `schema`. Mismatches are collected in the result's `errors`, not raised."""
    return _Resolver(catalog, schema).resolve_tables()


def describe_missing_relation(input_name: str, schema: Schema) -> str:
    return f"the database has no table or view {input_name}{format_suggestion(input_name, schema.relations)}"


class _Resolver:
    def __init__(self, catalog: Catalog, schema: Schema) -> None:
        self.catalog = catalog
        self.schema = schema
        self.policy = Policy(catalog, schema.find_relation)
        assertions = resolve_assertions(catalog.assertions, schema)
        self.result = ResolvedCatalog(schema, assertions, errors=[*assertions.errors])
        self.table_cache: dict[str, ExportedTable | None] = {}

    def resolve_tables(self) -> ResolvedCatalog:
        tables: dict[str, ExportedTable] = {}
        for input_name in self.catalog.tables:
            table = self.resolve_table(input_name)
            if table and (first_entry := tables.setdefault(table.name, table)) is not table:
                self.add_error(table.key, f"is the same table as {first_entry.key}")
        self.result.first_tables = [self.resolve_first_table(key, tables) for key in ("table", "members")]
        self.result.tables = [tables[name] for name in sorted(tables, key=self.result.get_sort_key)]
        self.add_table_exclusions(tables)
        return self.result

    def add_error(self, key: str, message: str) -> None:
        self.result.errors.append(Diagnostic(key, message))

    def add_stale_entry(self, key: str, message: str) -> None:
        self.result.stale_entries.append(Diagnostic(key, message))

    def resolve_first_table(self, key: str, exported_tables: dict[str, ExportedTable]) -> str | None:
        """Return the name of the relation that `key` of the [account] section refers to."""
        if (input_name := getattr(self.catalog.account, key)) is None:
            return None
        if (relation := self.schema.find_relation(input_name)) is None:
            self.add_error(f"account.{key}", describe_missing_relation(input_name, self.schema))
            return None
        if key == "table" and self.catalog.account.query and not relation.query:
            self.add_error("account.table", f"the database has a table {input_name}; give account.query another name")
        if key == "members" and relation.name not in exported_tables:
            self.add_error("account.members", f"{input_name} is not under [tables]")
        return relation.name

    def resolve_table(self, input_name: str) -> ExportedTable | None:
        if input_name not in self.table_cache:
            # None stops the recursion in a cycle of vias, which the isolation rules report.
            self.table_cache[input_name] = None
            self.table_cache[input_name] = self.build_table(input_name)
        return self.table_cache[input_name]

    def build_table(self, input_name: str) -> ExportedTable | None:
        key, section = format_key_path("tables", input_name), self.catalog.tables[input_name]
        if (relation := self.schema.find_relation(input_name)) is None:
            self.add_error(key, describe_missing_relation(input_name, self.schema))
            return None
        references = {
            column: f"{foreign_key.parent}.{parent_column}"
            for foreign_key in sorted(relation.foreign_keys, key=lambda foreign_key: -len(foreign_key.columns))
            for column, parent_column in zip(foreign_key.columns, foreign_key.parent_columns, strict=True)
        }
        vias = list(self.resolve_vias(key, section, relation))
        for via, parent in vias:
            if not (via.is_reversed or via.condition):
                for column, parent_column in via.column_pairs:
                    references.setdefault(column, f"{parent.name}.{parent_column}")
        via_scope = " or ".join(via.build_condition(relation, parent.scope) for via, parent in vias)
        scope = parenthesize_sql(section.where or via_scope or ("false" if section.via else "true"))
        separate_descendants = self.find_separate_descendants(relation)
        scope = relation.exclude_descendants(scope, separate_descendants)
        partition_condition = relation.exclude_descendants("true", separate_descendants)
        fields = self.build_fields(key, section, relation, references)
        self.add_column_exclusions(key, section, relation, {exported_field.name for exported_field in fields})
        attachments = tuple(self.build_attachment(key, name, section, relation, fields) for name in section.attachments)
        return ExportedTable(
            relation.name,
            key,
            section,
            relation,
            scope,
            fields,
            tuple(via for via, _ in vias),
            partition_condition,
            attachments,
        )

    def find_separate_descendants(self, relation: Relation) -> list[Descendant]:
        """Return the descendants that the manifest lists separately, whose rows `relation` must not export."""
        separate = [
            descendant
            for descendant in relation.descendants
            if not self.schema.relations.keys().isdisjoint(descendant.lineage)
        ]
        return [*separate, *self.policy.find_withheld_descendants(relation)]

    def find_descendant_name(self, input_name: str, descendants: Sequence[Descendant]) -> str | None:
        """Return the name of the descendant that `input_name` refers to, unless it refers to a relation."""
        if self.schema.find_relation(input_name):
            return None
        names_by_variant = {
            variant: descendant.name
            for descendant in descendants
            for variant in (f"{descendant.schema}.{descendant.table}", descendant.name)
        }
        return names_by_variant.get(find_name(input_name, names_by_variant) or "")

    def resolve_vias(
        self, key: str, section: TableSection, child: Relation
    ) -> Iterator[tuple[ResolvedVia, ExportedTable]]:
        """Yield each valid `via` entry of `section`, with its parent."""
        for via_text in section.via:
            try:
                via = parse_via(via_text, self.catalog.tables)
            except ValueError:
                continue  # the isolation rules report the error
            if parent := self.resolve_table(via.parent):
                try:
                    yield (
                        resolve_via(via, child, parent.relation, self.policy.list_unique_keys(parent.relation)),
                        parent,
                    )
                except ValueError as error:
                    self.add_error(f"{key}.via", str(error))

    def build_fields(
        self, key: str, section: TableSection, relation: Relation, references: dict[str, str]
    ) -> tuple[ExportedField, ...]:
        field_keys = {find_name(field_key, section.columns): field_key for field_key in section.fields}
        if unmatched_key := field_keys.get(None):
            self.add_error(f"{key}.{format_key_path('fields', unmatched_key)}", "is not among the table's columns")
        fields: dict[str, ExportedField] = {}
        columns_key = f"{key}.columns"
        for input_name in section.columns:
            field_key = field_keys.get(input_name)
            overrides = section.fields[field_key] if field_key else FieldSection()
            name = find_name(input_name, relation.columns) or input_name.strip()
            # The column's comment, enum values and foreign key do not apply to a computed value.
            column = None if overrides.sql else relation.columns.get(name)
            if name in fields:
                self.add_error(columns_key, f"lists {name} twice")
            elif not (overrides.sql or column):
                suggestion = format_suggestion(input_name, relation.columns)
                self.add_error(columns_key, f"the table has no column {input_name}{suggestion}")
            elif column and not column.readable:
                message = f"the role may not read {name}; `offramp catalog check` prints the GRANT SELECT"
                self.result.errors.append(PrivilegeDiagnostic(columns_key, message))
            else:
                fields[name] = ExportedField(
                    name,
                    parenthesize_sql(overrides.sql) if overrides.sql else relation.qualify_column(name),
                    overrides.description or (column.comment if column else None),
                    overrides.references or (references.get(name) if column else None),
                    overrides.values or (column.enum_values if column else None) or None,
                    f"{key}.{format_key_path('fields', field_key, 'sql')}" if field_key and overrides.sql else None,
                )
        return tuple(fields.values())

    def build_attachment(
        self, table_key: str, name: str, section: TableSection, relation: Relation, fields: Sequence[ExportedField]
    ) -> ExportedAttachment:
        entry, catalog_key = section.attachments[name], f"{table_key}.{format_key_path('attachments', name)}"

        def build_text_field(key: str, sql: str) -> ExportedField:
            return ExportedField(key, f"{parenthesize_sql(sql)}::text", sql_key=f"{catalog_key}.{key}")

        key = build_text_field("key", entry.key)
        if entry.filename:
            filename = build_text_field("filename", entry.filename)
        elif any(field.sql == relation.qualify_column(entry.key.strip('"')) for field in fields):
            filename = ExportedField("filename", f"substring({key.sql} from '[^/]*$')")
        else:
            # The key is withheld, so only its extension is exported.
            filename = ExportedField(
                "filename", f"concat({quote_literal(name)}, substring({key.sql} from '[.]\\w{{1,8}}$'))"
            )
        field_names = {field.name for field in fields}
        unique_keys = (relation.primary_key, *self.policy.list_unique_keys(relation))
        row_key = next((columns for columns in unique_keys if columns and set(columns) <= field_names), ())
        return ExportedAttachment(name, entry.store, entry.description, key, filename, row_key)

    def add_column_exclusions(
        self, key: str, section: TableSection, relation: Relation, exported_names: set[str]
    ) -> None:
        listed_names = {find_name(input_name, relation.columns) for input_name in section.columns}
        exclusions = {
            name: Exclusion(relation.name, name, ExclusionKind.UNCLASSIFIED, _UNCLASSIFIED_REASON)
            for name in relation.columns
            if name not in listed_names
        }
        for section_key, kind, reasons in (
            ("dropped", ExclusionKind.EXCLUDED, section.dropped),
            ("review", ExclusionKind.UNDER_REVIEW, dict.fromkeys(section.review, _UNDER_REVIEW_REASON)),
        ):
            for input_name, reason in reasons.items():
                name = find_name(input_name, relation.columns) or input_name.strip()
                if name in exported_names:
                    self.add_error(f"{key}.{section_key}", f"{name} is also among the columns; remove one entry")
                elif name in relation.columns:
                    exclusions[name] = Exclusion(relation.name, name, kind, reason)
                else:
                    self.add_stale_entry(f"{key}.{section_key}", f"the table has no column {input_name}")
        self.result.exclusions += exclusions.values()

    def add_table_exclusions(self, exported_tables: dict[str, ExportedTable]) -> None:
        unexported = [relation for relation in self.schema.relations.values() if relation.name not in exported_tables]
        exclusions = {
            relation.name: Exclusion(relation.name, None, ExclusionKind.UNCLASSIFIED, _UNCLASSIFIED_REASON)
            for relation in unexported
            if relation.stores_rows
        }
        descendants = [descendant for table in exported_tables.values() for descendant in table.relation.descendants]
        # An entry also applies where events or a view read the parent, which need not be under [tables].
        all_descendants = [
            descendant for relation in self.schema.relations.values() for descendant in relation.descendants
        ]
        for section_key, kind, reasons in (
            ("excluded", ExclusionKind.EXCLUDED, self.catalog.excluded),
            ("review", ExclusionKind.UNDER_REVIEW, dict.fromkeys(self.catalog.review, _UNDER_REVIEW_REASON)),
        ):
            for input_name, reason in reasons.items():
                key = format_key_path(section_key, input_name)
                relation = self.schema.find_relation(input_name)
                if relation and relation.name in exported_tables:
                    self.add_error(key, "is also under [tables]; remove one entry")
                elif name := relation.name if relation else self.find_descendant_name(input_name, all_descendants):
                    exclusions[name] = Exclusion(name, None, kind, reason)
                elif names := _match_relation_names(input_name, unexported):
                    exclusions |= {name: Exclusion(name, None, kind, reason) for name in names}
                elif names := _match_relation_names(input_name, descendants):
                    # A pattern that matches a schema of partitions must not exclude all rows of their parent.
                    self.add_error(
                        key,
                        f"matches only tables like {names[0]}, whose rows are exported through their parent; "
                        "list each table to exclude by name, or delete the entry",
                    )
                else:
                    self.add_stale_entry(key, describe_missing_relation(input_name, self.schema))
        self.result.exclusions += [exclusions[name] for name in sorted(exclusions)]


def _match_relation_names(pattern: str, relations: Iterable[Relation | Descendant]) -> list[str]:
    """Return the names of the `relations` that match the glob `pattern`, with or without their schema."""
    pattern = pattern.strip()
    return [
        relation.name
        for relation in relations
        if fnmatchcase(relation.name, pattern) or fnmatchcase(f"{relation.schema}.{relation.table}", pattern)
    ]
