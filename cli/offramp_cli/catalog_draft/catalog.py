"""Draft a new catalog, or the entries that an existing catalog lacks."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from offramp.catalog.diagnostics import format_suggestion
from offramp.catalog.loader import parse_catalog_structure
from offramp.catalog.model import Catalog
from offramp.catalog.resolver import ExclusionKind, ResolvedCatalog
from offramp.catalog.schema import Relation, Schema
from offramp.errors import Code, OfframpError
from offramp.postgres.introspection import read_schema
from offramp.postgres.resolution import read_resolved_catalog
from offramp.postgres.session import Session
from offramp_cli.catalog_draft import settings, toml_writer
from offramp_cli.catalog_draft.coverage import CoverageValidator
from offramp_cli.catalog_draft.events import EventsDraft, draft_events
from offramp_cli.catalog_draft.naming import split_words
from offramp_cli.catalog_draft.ownership import assign_scopes
from offramp_cli.catalog_draft.proposals import list_proposals
from offramp_cli.catalog_draft.reference_graph import ReferenceGraph
from offramp_cli.catalog_draft.sampling import RowSampler
from offramp_cli.catalog_draft.scope_set import Classification, ScopeSet
from offramp_cli.catalog_draft.scopes import AccountKind, AccountModel, ScopeFormatter
from offramp_cli.catalog_draft.secret_detection import ColumnClassifier, read_composite_members
from offramp_cli.catalog_draft.table_roles import get_framework_exclusion_reason
from offramp_cli.catalog_draft.tables import ColumnsDraft, TableDraft, TableDrafter
from offramp_cli.catalog_draft.toml_merge import merge_entries

_MIN_TABLES_FOR_ACCOUNT_COLUMN_HINT = 3


@dataclass(frozen=True)
class CatalogAdditions:
    """What a draft adds to the catalog. False if it adds nothing."""

    tables: list[TableDraft] = field(default_factory=list)
    excluded_tables: dict[str, str] = field(default_factory=dict)  # the reason, by table
    new_columns: dict[str, ColumnsDraft] = field(default_factory=dict)  # of listed tables, by their key under [tables]
    events: EventsDraft | None = None
    proposed_settings: list[str] = field(default_factory=list)  # the keys that are commented out until confirmed
    # The new tables that could be listed in warehouse.tables. Empty if an existing catalog offers none.
    warehouse_candidates: list[str] = field(default_factory=list)
    # A column that many unscoped tables share, and that may be the account's id under another name.
    likely_account_column: str | None = None
    # A table of users who own rows that no account gets.
    likely_second_account_table: str | None = None

    @property
    def scoped_tables(self) -> list[TableDraft]:
        return [draft for draft in self.tables if not draft.review_reason]

    @property
    def tables_under_review(self) -> dict[str, str]:
        """The review reason, by table."""
        return {draft.relation.name: draft.review_reason for draft in self.tables if draft.review_reason}

    @property
    def review_column_count(self) -> int:
        column_drafts = (*self.new_columns.values(), *(draft.columns for draft in self.scoped_tables))
        return sum(len(columns.under_review) for columns in column_drafts)

    @property
    def attachment_count(self) -> int:
        """The number of proposed attachments, including those of tables under review."""
        column_drafts = (*self.new_columns.values(), *(draft.columns for draft in self.tables))
        return sum(len(columns.attachments) for columns in column_drafts)

    def __bool__(self) -> bool:
        return bool(self.tables or self.excluded_tables or self.new_columns)


def draft_new_catalog(
    session: Session,
    account_tables: Sequence[str],
    account_key: str | None,
    account_columns: Sequence[str],
    product_name: str | None,
) -> tuple[str, CatalogAdditions]:
    """Return the TOML text of a catalog for the whole schema, and its entries."""
    schema = read_schema(session)
    _validate_account_columns(schema, account_columns)
    accounts = settings.build_account_model(schema, account_tables, account_key)
    drafter = _create_drafter(session, schema, accounts, account_columns, {})
    additions = _draft_additions(drafter, drafter.scope_set.graph.tables)
    if accounts.query_name:
        additions.tables.insert(0, _draft_account_query_table(accounts))
    time_zone = settings.draft_time_zone(session, schema, (draft.relation for draft in additions.tables))
    identity = settings.draft_identity(accounts, drafter.formatter)
    candidates = _list_warehouse_candidates(additions)
    sections = [
        toml_writer.render_header(product_name or settings.derive_product_name(session)),
        *([toml_writer.render_database_section(time_zone)] if time_zone else []),
        toml_writer.render_account_section(settings.draft_account_settings(accounts, drafter.formatter), identity),
        *([toml_writer.render_events_section(additions.events)] if additions.events else []),
        *([toml_writer.render_warehouse_section(candidates)] if candidates else []),
        *([toml_writer.render_store_proposal()] if additions.attachment_count else []),
        toml_writer.render_reasons_section("excluded", additions.excluded_tables),
        toml_writer.render_reasons_section("review", additions.tables_under_review),
        *_render_table_sections(additions),
    ]
    proposals = {"database.timezone": time_zone, "account.identity": identity}
    proposed_settings = [key for key in proposals if proposals[key]]
    return "\n".join(sections), replace(additions, proposed_settings=proposed_settings, warehouse_candidates=candidates)


def extend_catalog(
    session: Session, text: str, source_name: str, account_tables: Sequence[str], account_columns: Sequence[str]
) -> tuple[str, CatalogAdditions]:
    """Return the catalog `text` with entries for its unclassified tables and columns, and those entries."""
    catalog = parse_catalog_structure(text, source_name)
    resolved = read_resolved_catalog(session, catalog)
    schema = resolved.schema
    _validate_account_columns(schema, account_columns)
    accounts = _read_account_model(catalog, resolved)
    for input_name in account_tables:
        if input_name != accounts.query_name and not accounts.find_kind(
            settings.find_account_table(schema, input_name)
        ):
            raise OfframpError(
                Code.CONFLICT,
                f"--account-table is {input_name}, but {source_name} has {catalog.account.table} as its account table. "
                "Draft into a new file.",
            )
    unclassified = [exclusion for exclusion in resolved.exclusions if exclusion.kind is ExclusionKind.UNCLASSIFIED]
    if not unclassified:
        return text, CatalogAdditions()
    drafter = _create_drafter(session, schema, accounts, account_columns, _classify_listed_tables(resolved))
    new_columns = {}
    for table in resolved.tables:
        if names := [entry.column for entry in unclassified if entry.table == table.name and entry.column]:
            is_shared = table.section.shared or table.section.is_global
            columns = drafter.draft_columns(table.relation, names, is_shared=is_shared)
            new_columns[_get_table_key(catalog, schema, table.relation)] = columns
    additions = _draft_additions(drafter, {exclusion.table for exclusion in unclassified if not exclusion.column})
    additions = replace(additions, new_columns=new_columns, events=None if catalog.events else additions.events)
    if catalog.warehouse.tables:
        additions = replace(additions, warehouse_candidates=_list_warehouse_candidates(additions))

    reasons_by_section = {"excluded": additions.excluded_tables, "review": additions.tables_under_review}
    has_store = catalog.stores or any(proposal.key[0] == "stores" for proposal in list_proposals(text))
    sections = [
        merge_entries(text, reasons_by_section, new_columns),
        *([toml_writer.render_store_proposal()] if additions.attachment_count and not has_store else []),
        *([toml_writer.render_events_section(additions.events)] if additions.events else []),
        *_render_table_sections(additions),
    ]
    return "\n".join(sections), additions


def _list_warehouse_candidates(additions: CatalogAdditions) -> list[str]:
    """Return the names of the scoped tables, except the one that [events] already exports."""
    events_table = additions.events.settings.get("table") if additions.events else None
    return sorted(draft.relation.name for draft in additions.scoped_tables if draft.relation.name != events_table)


def _read_account_model(catalog: Catalog, resolved: ResolvedCatalog) -> AccountModel:
    """Return the model of an existing catalog. A table whose key references `account.query` is a kind of account."""
    relation = settings.find_account_table(resolved.schema, catalog.account.table)
    kinds_by_column = {
        via.column_pairs[0][1]: AccountKind(table.relation, *via.column_pairs[0])
        for table in resolved.tables
        for via in table.vias
        if relation.query and via.parent is relation and table.relation.primary_key == (via.column_pairs[0][0],)
    }
    if kinds_by_column:
        return AccountModel(
            tuple(kinds_by_column[name] for name in relation.columns if name in kinds_by_column), relation.name
        )
    return AccountModel((AccountKind(relation, settings.resolve_account_key(relation, catalog.account.key)),))


def _classify_listed_tables(resolved: ResolvedCatalog) -> dict[str, Classification]:
    classifications_by_kind = {
        ExclusionKind.EXCLUDED: Classification.NOT_A_PARENT,
        ExclusionKind.UNDER_REVIEW: Classification.UNDER_REVIEW,
    }
    classifications = {
        exclusion.table: classifications_by_kind[exclusion.kind]
        for exclusion in resolved.exclusions
        if not exclusion.column and exclusion.kind in classifications_by_kind
    }
    for table in resolved.tables:
        is_shared = table.section.shared or table.section.is_global
        classifications[table.name] = Classification.NOT_A_PARENT if is_shared else Classification.EXCLUSIVE
    return classifications


def _create_drafter(
    session: Session,
    schema: Schema,
    accounts: AccountModel,
    account_columns: Sequence[str],
    classifications: Mapping[str, Classification],
) -> TableDrafter:
    sampler = RowSampler(session, accounts)
    framework_tables = {
        name: Classification.NOT_A_PARENT
        for name, relation in schema.relations.items()
        if get_framework_exclusion_reason(relation)
    }
    graph = ReferenceGraph(schema, accounts, account_columns, sampler)
    scope_set = ScopeSet(graph, sampler, {**framework_tables, **classifications})
    reserved_words = [
        word for (word,) in session.query_metadata("select word from pg_get_keywords() where catcode <> 'U'")
    ]
    classifier = ColumnClassifier(read_composite_members(session))
    return TableDrafter(scope_set, classifier, ScopeFormatter(accounts, reserved_words))


def _validate_account_columns(schema: Schema, account_columns: Sequence[str]) -> None:
    known_columns = {split_words(name): name for relation in schema.relations.values() for name in relation.columns}
    for input_name in account_columns:
        if split_words(input_name) not in known_columns:
            suggestion = format_suggestion(input_name, known_columns.values())
            raise OfframpError(
                Code.INVALID_REQUEST, f"--account-column: no table has a column {input_name}{suggestion}."
            )


def _draft_additions(drafter: TableDrafter, table_names: Collection[str]) -> CatalogAdditions:
    scope_set = drafter.scope_set
    assign_scopes(scope_set)
    validator = CoverageValidator(scope_set)
    validator.validate_scopes()
    excluded_tables = {
        name: reason
        for name, relation in scope_set.graph.tables.items()
        if name in table_names and (reason := get_framework_exclusion_reason(relation))
    }
    account_table_names = (kind.relation.name for kind in scope_set.graph.accounts.kinds)
    sorted_names = scope_set.sort_by_dependencies([*account_table_names, *sorted(scope_set.scopes)])
    tables = [drafter.draft_table(scope_set.graph.tables[name]) for name in sorted_names if name in table_names]
    table_counts = Counter(
        name
        for draft in tables
        if not scope_set.is_exclusive(draft.relation)
        for name in scope_set.graph.find_unmatched_id_columns(draft.relation)
    )
    return CatalogAdditions(
        tables,
        excluded_tables,
        events=draft_events(tables, scope_set, drafter.formatter),
        likely_account_column=next(
            (name for name, count in table_counts.most_common(1) if count >= _MIN_TABLES_FOR_ACCOUNT_COLUMN_HINT), None
        ),
        likely_second_account_table=next(iter(validator.second_kind_candidates), None),
    )


def _draft_account_query_table(accounts: AccountModel) -> TableDraft:
    name = accounts.query_name or ""
    columns = ColumnsDraft(["id", *(kind.query_column for kind in accounts.kinds)], {})
    relation = Relation(name, "", name, "view", {})
    return TableDraft(relation, {"where": "id = :account"}, ["The account's row of account.query."], columns, None)


def _render_table_sections(additions: CatalogAdditions) -> list[str]:
    """Return a section for each table, with the proposals for tables under review last."""
    drafts = sorted(additions.tables, key=lambda draft: bool(draft.review_reason))
    return [toml_writer.render_table_section(draft) for draft in drafts]


def _get_table_key(catalog: Catalog, schema: Schema, relation: Relation) -> str:
    """Return the key of `relation` under [tables], which may differ from its name in case or qualification."""
    return next(input_name for input_name in catalog.tables if schema.find_relation(input_name) is relation)
