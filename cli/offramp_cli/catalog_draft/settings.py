"""Draft the [product], [database] and [account] sections."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from offramp.catalog.diagnostics import format_suggestion
from offramp.catalog.model import is_time_zone_name
from offramp.catalog.names import find_name
from offramp.catalog.resolver import describe_missing_relation
from offramp.catalog.schema import Relation, Schema
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import is_identity_required
from offramp.postgres.session import Session
from offramp.postgres.time_zone import UTC_NAME, query_database_time_zone
from offramp_cli.catalog_draft.naming import get_last_word, split_words
from offramp_cli.catalog_draft.proposals import PLACEHOLDER
from offramp_cli.catalog_draft.scopes import AccountKind, AccountModel, ScopeFormatter, Settings

# Rails and Prisma write UTC, whatever the database's TimeZone is.
_FRAMEWORKS_BY_TABLE = {"ar_internal_metadata": "Rails", "_prisma_migrations": "Prisma"}
_CREATION_TIME_COLUMNS = ("created_at", "inserted_at", "created", "created_on", "date_created", "creation_date")


@dataclass(frozen=True)
class SettingProposal:
    """A value that only the vendor can confirm. It is written commented out."""

    value: str
    question: str


def find_account_table(schema: Schema, input_name: str) -> Relation:
    if relation := schema.find_relation(input_name.strip()):
        return relation
    raise OfframpError(Code.INVALID_REQUEST, f"Invalid account table: {describe_missing_relation(input_name, schema)}.")


def resolve_account_key(account_relation: Relation, input_name: str | None) -> str:
    """Return the column that `input_name` names. The default is a single-column primary key, or else `id`."""
    if input_name is None and len(account_relation.primary_key) == 1:
        return account_relation.primary_key[0]
    if account_key := find_name((input_name or "id").strip(), account_relation.columns):
        return account_key
    if input_name:
        cause = f"no column {input_name}{format_suggestion(input_name, account_relation.columns)}"
    else:
        cause = "no single-column primary key"
    raise OfframpError(
        Code.INVALID_REQUEST, f"{account_relation.name} has {cause}. Pass the account's id column as --account-key."
    )


def build_account_model(schema: Schema, table_names: Sequence[str], account_key: str | None) -> AccountModel:
    """Return the model for one or two `table_names`. `account_key` applies to the first."""
    relation = find_account_table(schema, table_names[0])
    key = resolve_account_key(relation, account_key)
    if len(table_names) == 1:
        return AccountModel((AccountKind(relation, key),))
    second_relation = find_account_table(schema, table_names[1])
    columns = [_derive_query_column(kind_relation) for kind_relation in (relation, second_relation)]
    if len(table_names) > 2 or columns[0] == columns[1]:
        raise OfframpError(Code.INVALID_REQUEST, "--account-table takes one table, or two with different names.")
    kinds = (
        AccountKind(relation, key, columns[0]),
        AccountKind(second_relation, resolve_account_key(second_relation, None), columns[1]),
    )
    query_name = next((name for name in ("accounts", "customers") if not schema.find_relation(name)), "export_accounts")
    return AccountModel(kinds, query_name)


def draft_account_settings(accounts: AccountModel, formatter: ScopeFormatter) -> Settings:
    if accounts.query_name:
        return _draft_account_query(accounts, formatter)
    [kind] = accounts.kinds
    optional_columns = {
        "plan": _find_column(kind.relation, ("plan", "plan_name", "tier")),
        "region": _find_column(kind.relation, ("data_region",)),
        "closed_at": _find_column(kind.relation, ("closed_at", "deleted_at"), "timestamp"),
    }
    optional_settings = {key: formatter.format_column("", name) for key, name in optional_columns.items() if name}
    return {"table": kind.relation.name, "key": kind.key, **optional_settings}


def draft_identity(accounts: AccountModel, formatter: ScopeFormatter) -> SettingProposal | None:
    """Return a proposal for `account.identity`, or None if the keys of all account tables do without one."""
    if not any(map(_is_key_reusable, accounts.kinds)):
        return None
    question = "A new customer could take an old one's id. "
    if accounts.query_name:
        return SettingProposal("id", f"{question}Confirm that this cannot happen, or select a creation time in query.")
    relation, key = accounts.kinds[0].relation, accounts.kinds[0].key
    surrogate_keys = [
        name for name in relation.primary_key[:1] if not is_identity_required(relation.columns[name].type)
    ]
    if name := _find_column(relation, surrogate_keys) or _find_column(relation, _CREATION_TIME_COLUMNS, "timestamp"):
        question += f"Confirm that {name} never changes, and that it would differ between the two."
        return SettingProposal(formatter.format_column("", name), question)
    if get_last_word(key) == "id":
        return SettingProposal(formatter.format_column("", key), f"{question}Confirm that {key} is never reused.")
    return SettingProposal(PLACEHOLDER, f"{question}Name a column that never changes and would differ between the two.")


def draft_time_zone(session: Session, schema: Schema, relations: Iterable[Relation]) -> SettingProposal | None:
    """Return a proposal for `database.timezone`, or None if no timestamp in `relations` is ambiguous."""
    column_types = {column.type.removesuffix("[]") for relation in relations for column in relation.columns.values()}
    if "timestamp without time zone" not in column_types:
        return None
    if (database_zone := query_database_time_zone(session)) == UTC_NAME:
        return None
    question = (
        f"In which zone does your product write timestamps without a zone? The database's TimeZone is {database_zone}"
    )
    for table_name, framework in _FRAMEWORKS_BY_TABLE.items():
        if table_name in schema.relations:
            return SettingProposal(UTC_NAME, f"{question}, but {framework} writes UTC by default.")
    value = database_zone if is_time_zone_name(database_zone) else PLACEHOLDER
    return SettingProposal(value, f"{question}, which now() uses, but many frameworks write UTC.")


def derive_product_name(session: Session) -> str:
    """Return the database's name as a slug, without a suffix such as `_production`."""
    [(database_name,)] = session.query_metadata("select current_database()")
    name = re.sub(r"[_-](production|prod|staging|development|dev|db)$", "", database_name.lower())
    return re.sub(r"[^a-z0-9]+", "-", name).strip("-") or "product"


def _derive_query_column(relation: Relation) -> str:
    """Return the name of the column of `account.query` for the key of `relation`: `company_id` for `Companies`."""
    name = re.sub(r"[^a-z0-9]+", "_", relation.table.lower()).strip("_")
    return re.sub(r"(?<!s)s$", "", re.sub("ies$", "y", name)) + "_id"


def _draft_account_query(accounts: AccountModel, formatter: ScopeFormatter) -> Settings:
    selects = []
    for kind in accounts.kinds:
        key_columns = (
            f"{formatter.format_column('t', kind.key) if other is kind else 'null'} as "
            f"{formatter.format_column('', other.query_column)}"
            for other in accounts.kinds
        )
        select_list = ", ".join([f"{formatter.format_account_id(kind, 't')} as id", *key_columns])
        selects.append(f"select {select_list} from {formatter.format_table(kind.relation)} t")
    settings: Settings = {"table": accounts.query_name or "", "key": "id", "query": "\nunion all\n".join(selects)}
    # The prefixed id is text, but it is no more reusable than the integer or UUID in it.
    return settings if any(map(_is_key_reusable, accounts.kinds)) else settings | {"identity": "id"}


def _is_key_reusable(kind: AccountKind) -> bool:
    return is_identity_required(kind.relation.columns[kind.key].type)


def _find_column(relation: Relation, candidates: Iterable[str], type_prefix: str = "") -> str | None:
    """Return the first column that is named like one of `candidates`, and whose type starts with `type_prefix`."""
    names_by_words = {
        split_words(name): name for name, column in relation.columns.items() if column.type.startswith(type_prefix)
    }
    return next((names_by_words[words] for words in map(split_words, candidates) if words in names_by_words), None)
