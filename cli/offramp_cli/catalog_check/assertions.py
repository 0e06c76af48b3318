"""Test the catalog's [assertions] against the data."""

from collections.abc import Iterator, Sequence
from functools import partial

from offramp.catalog.assertions import Assertions, ForeignKeyAssertion, UniqueAssertion
from offramp.catalog.schema import Relation
from offramp.common.formatting import format_count
from offramp.postgres.session import Row
from offramp_cli.catalog_check.data_checks import DataCheck
from offramp_cli.catalog_check.findings import Findings


def build_assertion_checks(assertions: Assertions) -> Iterator[DataCheck]:
    yield from map(_build_unique_check, assertions.unique)
    yield from map(_build_foreign_key_check, assertions.foreign_keys)


def build_non_null_keys_query(relation: Relation, column_names: Sequence[str]) -> str:
    """Return a query of `column_names`, for the rows of `relation` in which none of them is null."""
    columns = [relation.qualify_column(name) for name in column_names]
    condition = " and ".join(f"{column} is not null" for column in columns)
    return f"select {', '.join(columns)} from {relation.sql_name} where {condition}"


def _build_unique_check(assertion: UniqueAssertion) -> DataCheck:
    template = "lower({})" if assertion.is_case_insensitive else "{}"
    name = format_columns(assertion.relation, [template.format(column) for column in assertion.columns])
    aliases = [f"key{index}" for index in range(len(assertion.columns))]
    keys_query = build_non_null_keys_query(assertion.relation, assertion.columns)
    query = (
        f"select count(*) from (select from ({keys_query}) keys({', '.join(aliases)}) "
        f"group by {', '.join(map(template.format, aliases))} having count(*) > 1) duplicates"
    )
    return DataCheck(assertion.key, f"duplicates in {name}", query, partial(_report_duplicates, assertion.key, name))


def _report_duplicates(key: str, name: str, findings: Findings, row: Row) -> None:
    if duplicate_count := row[0]:
        findings.add_error(
            key,
            f"{name} is not unique: it has {format_count(duplicate_count, 'value')} in more than one row. "
            "Correct the rows, or delete the assertion and join on a unique key.",
        )


def _build_foreign_key_check(assertion: ForeignKeyAssertion) -> DataCheck:
    name = format_columns(assertion.relation, assertion.columns)
    parent_name = format_columns(assertion.parent, assertion.parent_columns)
    aliases = [f"key{index}" for index in range(len(assertion.columns))]
    alias_list = ", ".join(aliases)
    child_keys = build_non_null_keys_query(assertion.relation, assertion.columns)
    parent_keys = build_non_null_keys_query(assertion.parent, assertion.parent_columns)
    join_condition = " and ".join(f"parent.{alias} = child.{alias}" for alias in aliases)
    query = (
        f"select count(*) from ({child_keys}) child({alias_list}) "
        f"where not exists (select from ({parent_keys}) parent({alias_list}) where {join_condition})"
    )
    report_result = partial(_report_orphans, assertion.key, name, parent_name)
    return DataCheck(assertion.key, f"values of {name} without a parent", query, report_result)


def _report_orphans(key: str, name: str, parent_name: str, findings: Findings, row: Row) -> None:
    if orphan_count := row[0]:
        findings.add_error(
            key,
            f"{name} has no match in {parent_name} in {format_count(orphan_count, 'row')}. "
            "Correct the rows, or delete the assertion.",
        )


def format_columns(relation: Relation, column_names: Sequence[str]) -> str:
    return f"{relation.name}({', '.join(column_names)})"
