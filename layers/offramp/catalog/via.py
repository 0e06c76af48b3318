"""A table's `via` entries: `a, b -> parent(x, y)`, or reversed `x <- parent(a)`, each with an optional `when`."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from offramp.catalog.diagnostics import format_suggestion
from offramp.catalog.names import find_name
from offramp.catalog.quoting import parenthesize_sql, quote_identifier
from offramp.catalog.schema import Relation


@dataclass(frozen=True)
class Via:
    columns: tuple[str, ...]
    parent: str  # the table whose exported rows select this table's rows, in both directions
    parent_columns: tuple[str, ...]
    is_reversed: bool = False  # the parent references this table
    condition: str | None = None  # SQL on the referencing table


@dataclass(frozen=True)
class ResolvedVia:
    parent: Relation
    column_pairs: tuple[tuple[str, str], ...]  # (this table's column, the parent's column)
    is_reversed: bool
    condition: str | None

    def build_condition(self, child: Relation, parent_scope: str) -> str:
        """Return the SQL condition for the rows of `child` that match a row of the parent in `parent_scope`."""
        condition = f" and {parenthesize_sql(self.condition)}" if self.condition else ""
        parent_condition, child_condition = (condition, "") if self.is_reversed else ("", condition)
        select_list = ", ".join(self.parent.qualify_column(parent_column) for _, parent_column in self.column_pairs)
        join_condition = " and ".join(
            f"{quote_identifier('via parent', parent_column)} = {child.qualify_column(column)}"
            for column, parent_column in self.column_pairs
        )
        parent_query = f"select {select_list} from {self.parent.sql_name} where {parent_scope}{parent_condition}"
        # EXISTS, because IN under an OR takes quadratic time once the parent's keys exceed work_mem.
        return f'exists (select from ({parent_query}) as "via parent" where {join_condition}){child_condition}'


def parse_via(text: str, table_names: Collection[str]) -> Via:
    """Parse `text`. Raises ValueError if it is malformed or its parent is not in `table_names`."""
    match = re.fullmatch(r"\s*(\S.*?)\s*(->|<-)\s*(\S.*?)(?:\s+when\s+(\S.*?))?\s*", text, re.DOTALL | re.IGNORECASE)
    if not match:
        raise ValueError(f'"{text}" must have the form "column -> parent_table" or "column <- parent_table(column)"')
    column_list, arrow, target, condition = match.groups()
    if (reference := parse_column_reference(target, lambda name: find_name(name, table_names))) is None:
        raise ValueError(f"the parent {target} is not under [tables]{format_suggestion(target, table_names)}")
    return Via(_parse_column_list(column_list), *reference, is_reversed=arrow == "<-", condition=condition)


def parse_column_reference(text: str, find_table: Callable[[str], str | None]) -> tuple[str, tuple[str, ...]] | None:
    """Parse `table`, `table(a, b)` or `table.a`. Returns None unless `find_table` returns a name for the table."""
    if table_name := find_table(text):
        return table_name, ()
    for pattern in (r"(.+?)\s*\((.+)\)", r"(.+)\.(.+)"):
        if (match := re.fullmatch(pattern, text.strip())) and (table_name := find_table(match[1])):
            return table_name, _parse_column_list(match[2])
    return None


def parse_unique_key(text: str) -> tuple[str, bool]:
    """Return `("table(a)", True)` if `text` is `table(lower(a))`, and otherwise `(text, False)`."""
    match = re.fullmatch(r"(.+?)\(\s*lower\s*\(([^,()]+)\)\s*\)\s*", text, re.IGNORECASE)
    return (f"{match[1]}({match[2]})", True) if match else (text, False)


def resolve_via(via: Via, child: Relation, parent: Relation, parent_keys: Iterable[tuple[str, ...]]) -> ResolvedVia:
    """Match `via` with the columns of `child` and `parent`, whose unique keys are `parent_keys`.

    Raises ValueError if the columns are unknown or ambiguous.
    """
    columns, parent_columns = resolve_column_names(via.columns, child), resolve_column_names(via.parent_columns, parent)
    match_columns = _match_reversed_columns if via.is_reversed else _match_forward_columns
    column_pairs = tuple(match_columns(child, columns, parent, parent_columns))
    matched_names = [parent_column for _, parent_column in column_pairs]
    # The isolation analysis accepts a key on either side of a join, but an arrow says on which side it must be.
    if parent.stores_rows and not via.is_reversed and not any(set(key) <= {*matched_names} for key in parent_keys):
        column_list = ", ".join(matched_names)
        raise ValueError(
            f"{column_list} is not unique in {parent.name}, so other accounts' rows could match; list all columns of "
            f'a unique key, or if no two rows share a value, add "{parent.name}({column_list})" to assertions.unique'
        )
    return ResolvedVia(parent, column_pairs, via.is_reversed, via.condition)


def resolve_column_names(input_names: Iterable[str], relation: Relation) -> tuple[str, ...]:
    """Return the columns of `relation` that `input_names` refer to. Raises ValueError for an unknown one."""
    names = []
    for input_name in input_names:
        if (name := find_name(input_name, relation.columns)) is None:
            suggestion = format_suggestion(input_name, relation.columns)
            raise ValueError(f"{relation.name} has no column {input_name}{suggestion}")
        names.append(name)
    return tuple(names)


def _match_forward_columns(
    child: Relation, columns: tuple[str, ...], parent: Relation, parent_columns: tuple[str, ...]
) -> Iterable[tuple[str, str]]:
    column_list = ", ".join(columns)
    foreign_keys = [foreign_key for foreign_key in child.foreign_keys if set(foreign_key.columns) == set(columns)]
    keys_to_parent = [foreign_key for foreign_key in foreign_keys if foreign_key.parent == parent.name]
    if keys_to_parent and not parent_columns:
        return zip(keys_to_parent[0].columns, keys_to_parent[0].parent_columns, strict=True)
    if foreign_keys and not parent_columns and parent.stores_rows:
        raise ValueError(
            f"{column_list} refers to {foreign_keys[0].parent}, not to {parent.name}, so unrelated ids would be "
            f'compared; if this is intended, specify the column: "… -> {parent.name}(column)"'
        )
    parent_columns = parent_columns or parent.primary_key
    if len(parent_columns) != len(columns):
        raise ValueError(f'specify the referenced columns of {parent.name}: "{column_list} -> {parent.name}(…)"')
    return zip(columns, parent_columns, strict=True)


def _match_reversed_columns(
    child: Relation, columns: tuple[str, ...], parent: Relation, parent_columns: tuple[str, ...]
) -> Iterable[tuple[str, str]]:
    foreign_keys = [key for key in parent.foreign_keys if (key.parent, key.parent_columns) == (child.name, columns)]
    if not parent_columns and len(foreign_keys) == 1:
        parent_columns = foreign_keys[0].columns
    if len(parent_columns) != len(columns):
        raise ValueError(
            f'specify the referencing columns of {parent.name}: "{", ".join(columns)} <- {parent.name}(…)"'
        )
    return zip(columns, parent_columns, strict=True)


def _parse_column_list(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.strip("()").split(","))
