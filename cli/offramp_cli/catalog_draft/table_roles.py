"""Recognize the tables that most products have: users, memberships, reference data and those of frameworks."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from offramp.catalog.schema import Relation
from offramp_cli.catalog_draft.naming import build_word_set, get_base_name, get_last_word, has_suffix, split_words
from offramp_cli.catalog_draft.references import TableReference, get_id_stem

_USER_TABLE_WORDS = build_word_set("user employee admin administrator staff")
_PASSWORD_COLUMN_WORDS = build_word_set("password encrypted crypted hashed hash digest")  # not imap_password
_MEMBERSHIP_TABLE_WORDS = build_word_set("membership member collaborator seat teammate")
_ROLE_TABLE_WORDS = build_word_set("role access permission collaboration affiliation")
_STAFF_TABLE_WORDS = build_word_set("admin internal fraud abuse moderation impersonation")
_LOG_TABLE_WORDS = build_word_set("audit version log activity event notification history change")
_ANALYTICS_TABLE_WORDS = build_word_set("event pageview view hit session visit")
_ANALYTICS_COLUMN_WORDS = build_word_set(
    "visitor anonymous distinct referrer referer utm pathname path screen hostname"
)
# Lists that are the same in every product, and those that a vendor maintains.
_STANDARD_LIST_WORDS = build_word_set("country currency language locale timezone")
_LOOKUP_TABLE_WORDS = build_word_set("plan tier type kind status state region genre unit industry zone")
_OWNER_COLUMN_WORDS = build_word_set(
    "owner user creator author by tenant customer client email phone ip custom private public hidden visibility"
)
# Each key is the reason that the draft writes under [excluded].
_FRAMEWORK_TABLE_PATTERNS = {
    "The state of the product's own database migrations.": (
        "schema_migrations ar_internal_metadata data_migrations _prisma_migrations __drizzle_migrations "
        "django_migrations django_content_type alembic_version flyway_schema_history knex_migrations* sequelizemeta "
        "databasechangelog* __efmigrationshistory goose_db_version typeorm_metadata"
    ),
    "The product's own background jobs and caches.": (
        "delayed_jobs good_job* solid_queue_* solid_cache_* solid_cable_* que_jobs oban_* failed_jobs "
        "django_celery_* celery_* job_batches"
    ),
    "The product's own feature flags.": "flipper_features flipper_gates fun_with_flags_toggles waffle_*",
    "Sign-in data.": "django_session oauth_access_tokens oauth_access_grants oauth2_provider_*token",
}


def get_framework_exclusion_reason(relation: Relation) -> str | None:
    """Return the reason to exclude `relation` if it is an internal table of a well-known framework."""
    for reason, patterns in _FRAMEWORK_TABLE_PATTERNS.items():
        if any(fnmatchcase(relation.table.lower(), pattern) for pattern in patterns.split()):
            return reason
    return None


def is_user_table(relation: Relation) -> bool:
    """Return whether `relation` stores the people who sign in.

    A user can belong to several accounts, so a reference to a user does not identify an account.
    """
    column_words = [set(split_words(column)) for column in relation.columns]
    has_password = any("password" in words and words <= _PASSWORD_COLUMN_WORDS for words in column_words)
    has_email = any("email" in words for words in column_words)
    return has_suffix(get_base_name(relation), _USER_TABLE_WORDS) or (has_password and has_email)


def is_membership_table(relation: Relation, references: Sequence[TableReference]) -> bool:
    """Return whether `relation` is named like memberships, or after a user table and another table in `references`."""
    if is_named_like_memberships(relation):
        return True
    table_words = set(split_words(get_base_name(relation)))
    named_parents = [
        reference.parent
        for reference in references
        if set(split_words(get_base_name(reference.parent))[-1:]) <= table_words
    ]
    return any(map(is_user_table, named_parents)) and not all(map(is_user_table, named_parents))


def is_named_like_memberships(relation: Relation) -> bool:
    return has_suffix(get_base_name(relation), _MEMBERSHIP_TABLE_WORDS)


def is_role_table(relation: Relation) -> bool:
    """Return whether `relation` is named like a table of roles, which some products have in place of memberships."""
    return has_suffix(get_base_name(relation), _ROLE_TABLE_WORDS)


def is_staff_table(relation: Relation) -> bool:
    """Return whether `relation` is named like the vendor's own records about a customer, such as `admin_notes`."""
    return not _STAFF_TABLE_WORDS.isdisjoint(split_words(get_base_name(relation))[:-1])


def is_log_table(relation: Relation) -> bool:
    """Return whether `relation` is named like a log, whose rows can reference any table without owning its rows."""
    return not _LOG_TABLE_WORDS.isdisjoint(split_words(get_base_name(relation)))


def is_analytics_table(relation: Relation) -> bool:
    """Return whether `relation` stores the events or sessions of visitors, as opposed to sign-in sessions."""
    column_words = {word for column in relation.columns for word in split_words(column)}
    has_analytics_columns = not _ANALYTICS_COLUMN_WORDS.isdisjoint(column_words) or (
        "browser" in column_words and "user" not in column_words
    )
    has_expiry = any(word.startswith("expir") for word in column_words)
    return get_last_word(get_base_name(relation)) in _ANALYTICS_TABLE_WORDS and has_analytics_columns and not has_expiry


def is_reference_data(relation: Relation, *, is_referenced: bool) -> bool:
    """Return whether `relation` is named like reference data, and has no column that is named like an owner."""
    table_words = _STANDARD_LIST_WORDS | _LOOKUP_TABLE_WORDS if is_referenced else _STANDARD_LIST_WORDS
    return get_last_word(get_base_name(relation)) in table_words and not any(
        _OWNER_COLUMN_WORDS.intersection(get_id_stem(column) or split_words(column)) for column in relation.columns
    )
