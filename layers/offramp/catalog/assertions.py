"""The catalog's [assertions]: keys that the vendor guarantees although the database has no constraint for them."""

import re
from dataclasses import dataclass, field

from offramp.catalog.diagnostics import Diagnostic, format_suggestion
from offramp.catalog.model import AssertionsSection
from offramp.catalog.schema import Relation, Schema
from offramp.catalog.via import parse_column_reference, parse_unique_key, resolve_column_names


@dataclass(frozen=True)
class UniqueAssertion:
    key: str
    relation: Relation
    columns: tuple[str, ...]
    is_case_insensitive: bool


@dataclass(frozen=True)
class ForeignKeyAssertion:
    key: str
    relation: Relation
    columns: tuple[str, ...]
    parent: Relation
    parent_columns: tuple[str, ...]


@dataclass
class Assertions:
    unique: list[UniqueAssertion] = field(default_factory=list)
    foreign_keys: list[ForeignKeyAssertion] = field(default_factory=list)
    errors: list[Diagnostic] = field(default_factory=list)


def resolve_assertions(section: AssertionsSection, schema: Schema) -> Assertions:
    """Match `section` against `schema`. Mismatches are collected in the result's `errors`, not raised."""
    result = Assertions()
    for key, texts in (("assertions.unique", section.unique), ("assertions.foreign_keys", section.foreign_keys)):
        for text in texts:
            try:
                if key == "assertions.unique":
                    key_text, is_case_insensitive = parse_unique_key(text)
                    result.unique.append(UniqueAssertion(key, *_resolve_columns(key_text, schema), is_case_insensitive))
                else:
                    result.foreign_keys.append(_resolve_foreign_key(key, text, schema))
            except ValueError as error:
                result.errors.append(Diagnostic(key, str(error)))
    return result


def _resolve_foreign_key(key: str, text: str, schema: Schema) -> ForeignKeyAssertion:
    source, arrow, target = text.partition("->")
    if arrow:
        assertion = ForeignKeyAssertion(key, *_resolve_columns(source, schema), *_resolve_columns(target, schema))
        if len(assertion.columns) == len(assertion.parent_columns):
            return assertion
    raise ValueError(f'"{text}" must have the form "table(a, b) -> parent_table(x, y)"')


def _resolve_columns(text: str, schema: Schema) -> tuple[Relation, tuple[str, ...]]:
    reference = parse_column_reference(text, lambda name: getattr(schema.find_relation(name), "name", None))
    if reference is None:
        table_name = re.sub(r"\(.*", "", text).strip()
        raise ValueError(
            f"the database has no table or view {table_name}{format_suggestion(table_name, schema.relations)}"
        )
    table_name, input_names = reference
    if not input_names:
        raise ValueError(f'"{text.strip()}" must have the form "table(column, …)"')
    return schema.relations[table_name], resolve_column_names(input_names, schema.relations[table_name])
