"""What a catalog says about a relation: who owns its rows, its keys, and which rows and columns it withholds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum, IntEnum

from offramp.catalog.model import Catalog, TableSection
from offramp.catalog.names import find_name, normalize_name
from offramp.catalog.schema import Descendant, ForeignKey, Relation
from offramp.catalog.via import Via, parse_column_reference, parse_unique_key, parse_via, resolve_column_names


class Ownership(IntEnum):
    """What is known about a row's relationship with the exported account. A higher value is a stronger claim."""

    UNKNOWN = 0  # it can be any account's
    GLOBAL = 1  # every account can read it
    SHARED = 2  # the account can read it, and so can some others
    REFERENCED = 3  # one of the account's rows references it; other accounts' rows might too
    EXCLUSIVE = 4  # it is the account's alone, and so are the rows that reference it


class ColumnState(Enum):
    """Why a column of an exported table is withheld."""

    DROPPED = "dropped"
    UNDER_REVIEW = "under review"
    REPLACED = "replaced by an expression"
    UNCLASSIFIED = "not classified"


class Policy:
    """Looks up relations in `catalog`. `find_relation` returns the relation that a name in the catalog refers to."""

    def __init__(self, catalog: Catalog, find_relation: Callable[[str], Relation | None]) -> None:
        self.catalog = catalog
        self.find_relation = find_relation
        self._asserted_keys = [parse_unique_key(text) for text in catalog.assertions.unique]
        self._table_keys: dict[str, list[str]] = {}
        for key in catalog.tables:
            self._table_keys.setdefault(normalize_name(key), []).append(key)

    def find_entry(self, relation: Relation, input_names: Iterable[str]) -> str | None:
        """Return the element of `input_names` that refers to `relation`."""
        # The comparison of names comes first, because `find_relation` can cost a query.
        variants = _list_name_variants(relation)
        for input_name in input_names:
            match = self.find_relation(input_name) if normalize_name(input_name) in variants else None
            if match and (match.name, match.query) == (relation.name, relation.query):
                return input_name
        return None

    def find_table_key(self, relation: Relation) -> str | None:
        """Return the key of `relation` under [tables]."""
        variants = _list_name_variants(relation)
        return self.find_entry(relation, (key for variant in variants for key in self._table_keys.get(variant, ())))

    def find_section(self, relation: Relation) -> TableSection | None:
        return self.catalog.tables.get(self.find_table_key(relation) or "")

    def is_account_relation(self, relation: Relation) -> bool:
        return self.find_entry(relation, [self.catalog.account.table]) is not None

    def get_declared_ownership(self, table_key: str | None) -> Ownership | None:
        """Return the ownership that [tables.`table_key`] declares, or None if `table_key` is None."""
        if table_key is None:
            return None
        section = self.catalog.tables[table_key]
        return Ownership.GLOBAL if section.is_global else Ownership.SHARED if section.shared else Ownership.EXCLUSIVE

    def infer_referenced_ownership(self, relation: Relation) -> Ownership:
        """Return the ownership of a row of `relation` that one of the account's own rows references."""
        if ownership := self.get_declared_ownership(self.find_table_key(relation)):
            return ownership
        for foreign_key in self.list_foreign_keys(relation):
            is_required = all(relation.columns[name].not_null for name in foreign_key.columns)
            if is_required and (parent := self.find_relation(foreign_key.parent)):
                declared_ownership = self.get_declared_ownership(self.find_table_key(parent))
                if declared_ownership is Ownership.EXCLUSIVE or self.is_account_relation(parent):
                    return Ownership.EXCLUSIVE
        return Ownership.REFERENCED

    def list_unique_keys(self, relation: Relation, *, includes_descendants: bool = True) -> list[tuple[str, ...]]:
        """Return the keys that an index enforces or the catalog asserts, and the key of the account table."""
        # An index does not extend to the tables that inherit from its table.
        is_enforced = not (includes_descendants and relation.kind == "table" and relation.descendants)
        keys = [index.columns for index in relation.indexes if index.unique and is_enforced]
        keys += filter(None, (self._find_columns(text, relation) for text, _ in self._asserted_keys))
        if self.is_account_relation(relation) and (name := find_name(self.catalog.account.key, relation.columns)):
            keys.append((name,))
        return keys

    def is_case_insensitive_key(self, relation: Relation, column_name: str) -> bool:
        """Return whether the catalog asserts that `lower(column_name)` is unique."""
        return any(
            is_case_insensitive and self._find_columns(text, relation) == (column_name,)
            for text, is_case_insensitive in self._asserted_keys
        )

    def list_foreign_keys(self, relation: Relation) -> list[ForeignKey]:
        """Return the foreign keys that a constraint enforces or the catalog asserts."""
        foreign_keys = list(relation.foreign_keys)
        for text in self.catalog.assertions.foreign_keys:
            source, _, target = text.partition("->")
            if (columns := self._find_columns(source, relation)) and (
                reference := parse_column_reference(target, lambda name: name if self.find_relation(name) else None)
            ):
                foreign_keys.append(ForeignKey(columns, *reference))
        return foreign_keys

    def iter_vias(self, table_key: str | None) -> Iterator[Via]:
        """Yield the well-formed `via` entries of [tables.`table_key`]."""
        for text in self.catalog.tables[table_key].via if table_key else ():
            with suppress(ValueError):
                yield parse_via(text, self.catalog.tables)

    def find_type_column(self, relation: Relation, column_name: str) -> str | None:
        """Return the type column if `column_name` is a polymorphic id and the catalog does not assert otherwise."""
        type_column = relation.find_type_column(column_name)
        if type_column and not any(column_name in key.columns for key in self.list_foreign_keys(relation)):
            return type_column
        return None

    def find_withheld_descendants(self, relation: Relation) -> list[Descendant]:
        """Return the partitions and inheriting tables of `relation` whose rows must not be in any export."""
        if not relation.descendants:
            return []
        listed_names = {normalize_name(name): name for name in (*self.catalog.excluded, *self.catalog.review)}
        names = {descendant.name for descendant in relation.descendants if self._is_withheld(descendant, listed_names)}
        return [descendant for descendant in relation.descendants if not names.isdisjoint(descendant.lineage)]

    def is_withheld_partition(self, relation: Relation) -> bool:
        """Return whether `relation` is a withheld descendant of another table."""
        ancestor = self.find_relation(relation.ancestor) if relation.ancestor else None
        descendants = self.find_withheld_descendants(ancestor) if ancestor else []
        return any(descendant.name == relation.name for descendant in descendants)

    def find_column_state(self, relation: Relation, column_name: str) -> ColumnState | None:
        """Return why the full export lacks the column's value, or None if it has it or `relation` has no entry."""
        # A partition follows its ancestor's entry, and a parent has the rows of children with entries of their own.
        children = (descendant.name for descendant in relation.descendants if descendant.has_local_columns)
        relatives = filter(None, map(self.find_relation, filter(None, (relation.ancestor, *children))))
        states = (self._find_listed_state(relative, column_name) for relative in (relation, *relatives))
        return next(filter(None, states), None)

    def _find_listed_state(self, relation: Relation, column_name: str) -> ColumnState | None:
        if (section := self.find_section(relation)) is None:
            return None
        for input_names, state in (
            (section.dropped, ColumnState.DROPPED),
            (section.review, ColumnState.UNDER_REVIEW),
            ([name for name, field in section.fields.items() if field.sql], ColumnState.REPLACED),
            (section.columns, None),
        ):
            if any(find_name(input_name, relation.columns) == column_name for input_name in input_names):
                return state
        return ColumnState.UNCLASSIFIED

    def find_replacement(self, relation: Relation, column_name: str) -> str | None:
        """Return the SQL that the full export has in place of the column."""
        fields = section.fields if (section := self.find_section(relation)) else {}
        return next(
            (field.sql for name, field in fields.items() if find_name(name, relation.columns) == column_name), None
        )

    def _is_withheld(self, descendant: Descendant, listed_names: dict[str, str]) -> bool:
        if descendant.has_local_columns:
            relation = self.find_relation(descendant.name)
            return relation is None or self.find_section(relation) is None
        input_names = filter(None, map(listed_names.get, _list_name_variants(descendant)))
        return any(self.find_relation(input_name) is None for input_name in input_names)

    def _find_columns(self, text: str, relation: Relation) -> tuple[str, ...]:
        """Return the columns of `text`, as in "orders(shop, number)", or () unless it refers to `relation`."""
        reference = parse_column_reference(text, lambda name: self.find_entry(relation, [name]))
        with suppress(ValueError):  # resolve_assertions reports it
            return resolve_column_names(reference[1], relation) if reference else ()
        return ()


def _list_name_variants(relation: Relation | Descendant) -> tuple[str, str]:
    return normalize_name(relation.name), normalize_name(f"{relation.schema}.{relation.table}")
