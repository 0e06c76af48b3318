"""Find the references between tables: from foreign keys where they exist, and otherwise from column names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from offramp.catalog.schema import Column, Relation, Schema
from offramp_cli.catalog_draft.naming import Words, build_word_set, get_base_name, has_suffix, split_words

INTEGER_TYPES = ("smallint", "integer", "bigint")
_TEXT_TYPES = ("text", "character varying", "character", "citext")

_ID_WORDS = build_word_set("id uuid guid")
_OWNER_WORDS = build_word_set("owner owning")
_IMPLICIT_JOIN_COLUMNS = (("A",), ("B",))  # of the join tables that Prisma generates

# Pairs of a column and the value that it must have. None stands for NULL.
RowFilter = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True, eq=False)
class TableReference:
    """A reference from `columns` of `child` to `parent_columns` of `parent`."""

    child: Relation
    columns: tuple[str, ...]
    parent: Relation
    parent_columns: tuple[str, ...]
    is_foreign_key: bool
    is_named_after_parent: bool  # and after nothing else: project_id, but not forked_project_id
    ambiguity: str | None = None  # why a reference that was inferred from a name may be wrong
    row_filter: RowFilter = ()  # the rows of `child` to which it applies, such as those of one polymorphic type

    @property
    def is_required(self) -> bool:
        """Whether every row of `child` has the reference."""
        return not self.row_filter and all(self.child.columns[name].not_null for name in self.columns)

    @property
    def is_named_after_role(self) -> bool:
        """Whether the column's name qualifies the parent's, as `reported_account_id` does."""
        stem = get_id_stem(self.columns[0])
        return (
            not self.is_named_after_parent
            and len(stem) > 1
            and has_suffix(get_base_name(self.parent), frozenset(stem[-1:]))
        )

    def __str__(self) -> str:
        return f"{', '.join(self.columns)} -> {self.parent.name}"


def get_id_stem(column_name: str) -> Words:
    """Return the words before the id suffix, such as `("project",)` for `project_id`, or `()` without the suffix."""
    words = split_words(column_name)
    return words[:-1] if words and words[-1] in _ID_WORDS else ()


def find_polymorphic_id_columns(relation: Relation) -> dict[str, str]:
    """Return the type column of each id column whose parent table it names, as in Rails, Laravel and Django."""
    return {name: type_column for name in relation.columns if (type_column := relation.find_type_column(name))}


def is_unique_key(relation: Relation, column_names: Collection[str]) -> bool:
    return any(index.unique and set(index.columns) <= set(column_names) for index in relation.indexes)


class ReferenceFinder:
    """Finds the references in `schema`. A column in `account_columns` references `account_relation`."""

    def __init__(
        self, schema: Schema, account_relation: Relation, account_key: str, account_columns: Collection[str]
    ) -> None:
        self._schema = schema
        self._account_relation = account_relation
        self._account_key = account_key
        self._account_column_words = {split_words(column) for column in account_columns}
        self._relations_by_normalized_name: dict[str, list[Relation]] = defaultdict(list)
        self._foreign_key_parents_by_column: dict[str, set[str]] = defaultdict(set)
        for relation in schema.relations.values():
            if relation.stores_rows or relation is account_relation:
                self._relations_by_normalized_name["".join(split_words(get_base_name(relation)))].append(relation)
            for foreign_key in relation.foreign_keys:
                if len(foreign_key.columns) == 1:
                    self._foreign_key_parents_by_column[foreign_key.columns[0]].add(foreign_key.parent)

    def find_references(self, relation: Relation) -> list[TableReference]:
        """Return the references from `relation` to other tables, foreign keys first."""
        references = list(self._iter_foreign_keys(relation))
        skipped_columns = {reference.columns[0] for reference in references if len(reference.columns) == 1}
        skipped_columns.update(find_polymorphic_id_columns(relation))
        for column_name in relation.columns:
            if column_name not in skipped_columns:
                references += self._infer_references(relation, column_name)
        return [reference for reference in references if reference.parent is not relation]

    def find_polymorphic_references(
        self, relation: Relation, id_column: str, type_column: str, type_names: Mapping[str, str]
    ) -> Iterator[TableReference]:
        """Yield a reference for each of `type_names`, by the value of `type_column`, that names exactly one table."""
        for type_value, type_name in type_names.items():
            # A class name may have a namespace that the table's name lacks, as App\Models\Post has for posts.
            segments = re.split(r"::|[\\.]", type_name)
            candidate_names = ("".join(split_words("_".join(segments[index:]))) for index in range(len(segments)))
            parents = next(filter(None, map(self._relations_by_normalized_name.get, candidate_names)), [])
            if len(parents) != 1 or parents[0] is relation:
                continue
            target = self._find_target_column(id_column, parents[0])
            if target and _get_type_family(target) == _get_type_family(relation.columns[id_column]):
                yield TableReference(
                    relation,
                    (id_column,),
                    parents[0],
                    (target.name,),
                    is_foreign_key=False,
                    is_named_after_parent=False,
                    row_filter=((type_column, type_value),),
                )

    def _iter_foreign_keys(self, relation: Relation) -> Iterator[TableReference]:
        distinct_keys = {(key.columns, key.parent): key for key in relation.foreign_keys}
        for key in distinct_keys.values():
            if parent := self._schema.relations.get(key.parent):
                yield TableReference(
                    relation,
                    key.columns,
                    parent,
                    key.parent_columns,
                    is_foreign_key=True,
                    is_named_after_parent=key.columns in _IMPLICIT_JOIN_COLUMNS
                    or any(self._is_named_after(column, parent) for column in key.columns),
                )

    def _is_named_after(self, column_name: str, parent: Relation) -> bool:
        stem = get_id_stem(column_name) or split_words(column_name)
        is_account_column = parent is self._account_relation and split_words(column_name) in self._account_column_words
        stem = tuple(word for word in stem if word not in _OWNER_WORDS)
        return is_account_column or not stem or "".join(split_words(get_base_name(parent))).endswith("".join(stem))

    def _infer_references(self, relation: Relation, column_name: str) -> Iterator[TableReference]:
        column = relation.columns[column_name]
        parents, is_named_after_parent = self._infer_parents(relation, column_name)
        for parent in parents:
            target, ambiguity = self._find_target_column(column_name, parent), None
            if len(parents) > 1:
                other_names = " or ".join(other.name for other in parents if other is not parent)
                ambiguity = f"{column_name} could also reference {other_names}"
            elif target is None:
                ambiguity = f"{parent.name} has no single-column key for {column_name} to match"
            elif _get_type_family(column) != _get_type_family(target):
                ambiguity = f"{column_name} is {column.type}, but {parent.name}.{target.name} is {target.type}"
            elif not is_named_after_parent:
                ambiguity = f"only part of the name {column_name} matches {parent.name}"
            yield TableReference(
                relation,
                (column_name,),
                parent,
                (target.name if target else "id",),
                is_foreign_key=False,
                is_named_after_parent=is_named_after_parent,
                ambiguity=ambiguity,
            )

    def _infer_parents(self, relation: Relation, column_name: str) -> tuple[list[Relation], bool]:
        """Return the tables that `column_name` may reference, and whether its whole name matches them."""
        if split_words(column_name) in self._account_column_words:
            return [self._account_relation], True
        stem, table_words = get_id_stem(column_name), split_words(get_base_name(relation))
        if not stem or (relation.primary_key == (column_name,) and table_words[-len(stem) :] == stem):
            return [], False
        # A table's leading words may be a namespace: in ci_builds, pipeline_id can reference ci_pipelines.
        candidate_names = ["".join(table_words[:length] + stem) for length in range(len(table_words) + 1)]
        if parents := [
            parent for name in candidate_names for parent in self._relations_by_normalized_name.get(name, ())
        ]:
            preferred_parents = [parent for parent in parents if parent.schema == relation.schema] or parents
            return [parent for parent in preferred_parents if parent is not relation], True
        # Another table may have a foreign key on a column of the same name.
        parent_names = sorted(self._foreign_key_parents_by_column.get(column_name, ()))
        if parents := [self._schema.relations[name] for name in parent_names if name in self._schema.relations]:
            return parents, all(self._is_named_after(column_name, parent) for parent in parents)
        for start_index in range(1, len(stem)):
            if parents := self._relations_by_normalized_name.get("".join(stem[start_index:]), []):
                return parents, False
        return [], False

    def _find_target_column(self, column_name: str, parent: Relation) -> Column | None:
        """Return the column of `parent` that `column_name` references.

        A unique column with a matching name precedes the key: `project_uuid` references `uuid`, if that exists.
        """
        unique_columns = [index.columns[0] for index in parent.indexes if index.unique and len(index.columns) == 1]
        if parent is self._account_relation:
            unique_columns.insert(0, self._account_key)
        words = split_words(column_name)
        matches = [name for name in unique_columns if split_words(name) in (words, words[-1:])]
        key = [self._account_key] if parent is self._account_relation else parent.primary_key
        return next((parent.columns[name] for name in matches or (key if len(key) == 1 else ())), None)


def _get_type_family(column: Column) -> str:
    return next((family[0] for family in (INTEGER_TYPES, _TEXT_TYPES) if column.type in family), column.type)
