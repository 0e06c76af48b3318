"""Detect columns that could hold a secret. A false negative is a leak; many false positives make reviews careless."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from offramp.catalog.schema import Column, Relation
from offramp.postgres.session import Session
from offramp_cli.catalog_draft.naming import build_word_set, get_base_name, get_last_word, has_suffix, split_words
from offramp_cli.catalog_draft.references import INTEGER_TYPES, TableReference, get_id_stem
from offramp_cli.catalog_draft.table_roles import is_analytics_table

# PostgreSQL regular expressions for sampled values.
SECRET_VALUE_PATTERN = "|".join(
    (
        r"^(\$(2[abxy]|argon2\w*|scrypt|pbkdf2[\w-]*|[156])|pbkdf2_sha\d+)\$",  # password hashes
        r"\meyJ[\w-]{8,}\.[\w-]{8,}",  # JSON web tokens
        r"PRIVATE KEY-----",
        r"://[^/\s:@]*:[^/\s@]+@",  # a password in a URL
        r"[?&][\w-]*([Tt]oken|[Ss]ecret|[Ss]ignature|[Pp]assword|[Aa]pi_?[Kk]ey)=[^&\s]|[?&](key|sig|auth)=[^&\s]{16}",
        r"\m([sr]k_(live|test)_|whsec_|xox[abps]-|gh[pousr]_|github_pat_|glpat-|AKIA|AIza|shp(at|ss)_|ya29\.)[\w-]{8}",
        r"\m(sk-(ant-|proj-)[\w-]{20}|sk-\w{20}|SG\.[\w-]{20}|npm_\w{30}|Bearer [\w.~+/-]{20})",
        r"hooks\.slack\.com/|/api/webhooks/|webhook\.office\.com/",
        r'^(---\s*\n|\s*\[?\s*\{\s*"|a:\d+:\{)',  # YAML, JSON or PHP data stored as text
    )
)
RANDOM_VALUE_PATTERN = r"^[\w+/=-]*[A-Za-z0-9]{20}[\w+/=-]*$"
LONG_RANDOM_VALUE_PATTERN = r"^(?=.*[a-z])(?=.*[A-Z])(?=(.*\d){3}).{32}"
PUBLIC_ID_VALUE_PATTERN = (
    r"^((acct|ch|cus|evt|in|pi|plan|pm|price|prod|si|sub)_|0[01]0[0-7]0000[0-9A-F]{34})"  # Stripe; WKB
)
IDENTIFIER_VALUE_PATTERN = r"^([A-Za-z]{1,3}|[a-z]{1,14}([A-Z][a-z]{2,14}|[_.:/-][a-z]{1,14})*)$"
_MIN_RANDOM_VALUE_SHARE = 0.2

_OPAQUE_TYPE_PATTERN = re.compile(r"(.+\.)?(jsonb?|hstore|xml|bytea)")
_NON_TEXT_TYPE_PATTERN = re.compile(
    r"(.+\.)?(boolean|date|time|timestamp|interval|money|real|double|bit|\w+range|"
    r"point|line|lseg|box|path|polygon|circle|geometry|geography|vector|halfvec)( .*)?"
)

_CREDENTIAL_REASON = "Named like a credential, token or hash."
_CREDENTIAL_NAME_PATTERN = re.compile(
    "passw|passphrase|passcode|passkey|secret(?!ar)|token(?!iz)|credential|crypt(?!o)|cipher|mnemonic|"
    "(api|access|private)_?key|security_?answer|card_?number"
)
_CREDENTIAL_WORDS = build_word_set(
    "pass pwd pw salt otp totp mfa 2fa pin nonce sig iv pem jwt bearer cookie dsn oauth recovery hmac verifier cvv "
    "cvc ssn"
)
_NUMERIC_SECRET_WORDS = build_word_set("pin otp passcode password secret seed code cvv cvc ssn")
# A name that ends with one of these describes a secret and does not hold it, as `token_type` does.
_DESCRIPTIVE_WORDS = build_word_set(
    "name title label description email role status state type kind provider scope event method algorithm mode format "
    "version prefix frequency permission strategy policy level domain count"
)
# Each of these is a secret in some products and ordinary in others.
_AMBIGUOUS_SUFFIXES = build_word_set(
    "key code hash digest signature session sid auth authorization seed challenge license licence cert certificate "
    "private"
)
# These add no meaning to the word before them, as in `key_material`.
_ENCODING_WORDS = build_word_set("value body text string material phrase base64 hex blob content")
_KEY_SUFFIXES = build_word_set("key code hash")
# After one of these, an ambiguous suffix is ordinary, as in `postal_code` and `content_hash`.
_ORDINARY_QUALIFIERS = build_word_set(
    "postal post zip country currency language lang locale status error exit http response reason area dial color "
    "colour tax vat iso state region product item bar airport sku source short account bank swift sort cost category "
    "idempotency cache translation i18n foreign primary partition lookup attribute field property event group dedupe "
    "metric data feature flag template question column project issue permission content file commit git blur body "
    "image variation transaction tx block schema query geo message email mail daily weekly"
)
# A name with an access word and a locator suffix, such as `share_slug` or `cancel_url`, can grant access.
_ACCESS_WORDS = build_word_set(
    "share shared sharing public invite invitation join access magic login signin reset confirm confirmation verify "
    "verification unlock unsubscribe signed presigned embed preview guest webhook hook callback feed ical calendar "
    "download upload database db redis connection smtp inbound"
)
_LOCATOR_SUFFIXES = build_word_set("id uuid guid slug url uri link path string handle ref")
_URL_ACCESS_WORDS = build_word_set(
    "cancel update manage management edit portal checkout payment pay billing receipt invoice hosted reschedule "
    "signing approve approval activation accept session auth meeting recording"
)
_URL_SUFFIXES = build_word_set("url uri link")
_CREDENTIAL_QUALIFIERS = _ACCESS_WORDS | build_word_set(
    "api private signing license licence backup auth security master client consumer stream write deploy ssh activation"
)
_SERIALIZED_DATA_WORDS = build_word_set(
    "config configuration settings options preferences params parameters payload headers metadata data env "
    "environment json yaml object changes args arguments handler request response"
)
_CHECKSUM_PATTERN = re.compile(r"checksum|sha\d*|md5|etag|fingerprint|commit|revision|version|hash|digest|idempotenci")
_NOTE_WORDS = build_word_set("note comment memo remark reason")
_STAFF_WORDS = build_word_set("internal admin staff ban banned suspension suspended fraud risk moderation abuse")

# The key of a row in such a table may be what a link or a cookie presents.
_GRANT_TABLE_PATTERN = re.compile("session|share|sharing|invit|verification|reset|magic")
_INTEGRATION_TABLE_PATTERN = re.compile(
    r"hook|integration|connection|connector|saml|\bsso|authenticat|authoriz|"
    r"setting|config|variable|\benv(var)?\b|vault|factor"
)
_CARRIER_WORDS = build_word_set("value url uri endpoint target link slug uuid guid uid identifier string content")

_COMPOSITE_MEMBERS_QUERY = """
select format_type(c.oid, null), a.attname, format_type(coalesce(nullif(t.typbasetype, 0), t.oid), null)
from pg_type c join pg_attribute a on a.attrelid = c.typrelid join pg_type t on t.oid = a.atttypid
where a.attnum > 0 and not a.attisdropped
  and array[c.oid, c.typarray] && array(select distinct coalesce(nullif(u.typbasetype, 0), u.oid)
                                        from pg_attribute b join pg_type u on u.oid = b.atttypid)
order by a.attnum
"""


@dataclass(frozen=True)
class ValueCounts:
    """Numbers of distinct sampled values of a column."""

    value_count: int = 0
    secret_count: int = 0
    random_count: int = 0
    long_random_count: int = 0
    identifier_count: int = 0  # such as `first_name` or `EUR`


def detect_secret_name(name: str) -> str | None:
    """Return the review reason if `name`, of a column or a JSON key, indicates a secret."""
    return _detect_definite_secret_name(name) or _detect_ambiguous_secret_name(name)


def is_credential_table(relation: Relation) -> bool:
    """Return whether `relation` is named like a table of credentials, such as `api_keys` or `backup_codes`."""
    if has_suffix(get_base_name(relation), build_word_set("key certificate")):
        return bool(detect_secret_name(get_base_name(relation)))
    is_webhook_table = get_last_word(get_base_name(relation)).endswith(
        "webhook"
    )  # only its URL and secret are credentials
    return not is_webhook_table and _detect_definite_secret_name(get_base_name(relation)) == _CREDENTIAL_REASON


def is_grant_table(relation: Relation) -> bool:
    """Return whether each row of `relation` grants access, as an invitation or a sign-in session does."""
    return bool(_GRANT_TABLE_PATTERN.search(get_base_name(relation).lower())) and not is_analytics_table(relation)


def is_sign_in_table(relation: Relation) -> bool:
    """Return whether `relation`, if it belongs to a user, is likely to hold that user's credentials."""
    has_token_column = any("token" in split_words(name) for name in relation.columns)
    return has_token_column or is_credential_table(relation) or is_grant_table(relation)


def is_text_column(column: Column) -> bool:
    """Return whether `column` or its elements can hold arbitrary text. An unknown type counts as text."""
    return not (
        column.enum_values or _is_numeric_column(column) or _NON_TEXT_TYPE_PATTERN.fullmatch(_get_element_type(column))
    )


def read_composite_members(session: Session) -> dict[str, list[Column]]:
    """Return the members of each composite type that a column uses, by the name of the type."""
    members_by_type = defaultdict(list)
    for type_name, member_name, member_type in session.query_metadata(_COMPOSITE_MEMBERS_QUERY):
        members_by_type[type_name].append(Column(member_name, member_type, not_null=False, readable=True))
    return members_by_type


class ColumnClassifier:
    """Decides which columns need review. `composite_members` has the members of each composite type, by its name."""

    def __init__(self, composite_members: Mapping[str, Sequence[Column]]) -> None:
        self._composite_members = composite_members

    def get_review_reason(
        self,
        column: Column,
        relation: Relation,
        reference: TableReference | None,
        count_value_shapes: Callable[[Relation, Column], ValueCounts],
    ) -> str | None:
        """Return why `column` must be reviewed before it is exported, or None. `reference` is the one that it holds."""
        if not column.readable:
            return "The database role has no SELECT privilege on it."
        if reason := self._detect_by_type(column):
            return reason
        if not is_text_column(column):
            return None
        if reference:
            target = reference.parent.columns[reference.parent_columns[reference.columns.index(column.name)]]
            if _is_secret_key_candidate(reference.parent, target) or _detect_definite_secret_name(target.name):
                return f"Is the {target.name} of a row in {reference.parent.name}, which may itself be the secret."
            return None
        if reason := _detect_by_name(relation, column):
            return reason
        value_counts = count_value_shapes(relation, column)
        has_only_identifiers = 0 < value_counts.identifier_count == value_counts.value_count
        if has_only_identifiers and not is_grant_table(relation):
            return None
        return _detect_by_ambiguous_name(relation, column) or _detect_by_values(relation, column, value_counts)

    def _detect_by_type(self, column: Column) -> str | None:
        element_type = _get_element_type(column)
        if opaque_type := _OPAQUE_TYPE_PATTERN.fullmatch(element_type):
            return f"Is {opaque_type[2]}, which can hold anything, also credentials."
        if _is_numeric_column(column) and get_last_word(column.name) in _NUMERIC_SECRET_WORDS:
            return detect_secret_name(column.name)
        if element_type in ("inet", "cidr") or (is_text_column(column) and "ip" in split_words(column.name)):
            return "Holds IP addresses, which many products do not export."
        for member in self._composite_members.get(element_type, ()):
            if reason := self._detect_by_type(member) or (is_text_column(member) and detect_secret_name(member.name)):
                return f"Is a composite with the member {member.name}. {reason}"
        return None


def detect_shared_row_risk(column: Column, references_account: bool) -> str | None:
    """Return the review reason if `column`, of a row that several accounts get, could tell one about another."""
    if references_account:
        return "Several accounts get this row, and it names one of them."
    if is_text_column(column) and get_last_word(column.name) in _NOTE_WORDS:
        return "Is free text in a row that several accounts get, so it may be about another account."
    return None


def _detect_definite_secret_name(name: str) -> str | None:
    *qualifiers, last_word = split_words(name) or ("",)
    if qualifiers and last_word in _DESCRIPTIVE_WORDS:
        return None
    if (
        _CREDENTIAL_NAME_PATTERN.search(name.lower())
        or _CREDENTIAL_WORDS.intersection([*qualifiers, last_word])
        or has_suffix(name, build_word_set("salt otp webhook"))
        or _has_qualified_suffix(name, _CREDENTIAL_QUALIFIERS, _AMBIGUOUS_SUFFIXES)
        or "hashed" in qualifiers
    ):
        return _CREDENTIAL_REASON
    if _has_qualified_suffix(name, _ACCESS_WORDS, _LOCATOR_SUFFIXES) or _has_qualified_suffix(
        name, _URL_ACCESS_WORDS, _URL_SUFFIXES
    ):
        return "Named like the secret part of a link, which lets in whoever knows it."
    return None


def _detect_ambiguous_secret_name(name: str) -> str | None:
    *qualifiers, last_word = split_words(name) or ("",)
    for suffix in _KEY_SUFFIXES:
        if last_word.endswith(suffix) and last_word != suffix:  # without a separator, as in `zipcode`
            qualifiers, last_word = [*split_words(last_word.removesuffix(suffix))], suffix
    if qualifiers and last_word in _ENCODING_WORDS:
        last_word = qualifiers.pop()
    is_ambiguous = last_word in _AMBIGUOUS_SUFFIXES or get_id_stem(name)[-1:] == ("session",)
    if is_ambiguous and _ORDINARY_QUALIFIERS.isdisjoint(qualifiers[-1:]):
        return "Named like a key, code or hash, which may grant access."
    return None


def _has_qualified_suffix(name: str, qualifiers: frozenset[str], suffixes: frozenset[str]) -> bool:
    """Return whether `name` ends with one of `suffixes`, after one of `qualifiers` with or without a separator."""
    words = split_words(name)
    joined_words = "".join(words)
    prefixes = [joined_words.removesuffix(suffix) for suffix in suffixes if joined_words.endswith(suffix)]
    # An id is qualified only by the word before it: `access_group_id` is the id of a group.
    preceding_words = words[-2:-1] if words[-1:] == ("id",) else words[:-1]
    return bool(prefixes) and not qualifiers.isdisjoint([*preceding_words, *prefixes])


def _detect_by_name(relation: Relation, column: Column) -> str | None:
    name, words, last_word = column.name, split_words(column.name), get_last_word(column.name)
    if reason := _detect_definite_secret_name(name):
        return reason
    if last_word in _NOTE_WORDS and _STAFF_WORDS.intersection(words):
        return "Named like a note by your own staff."
    if relation.primary_key == (name,) and _is_secret_key_candidate(relation, column):
        return "Is the key of a table that grants access, so it may itself be the secret."
    if words == ("id",):
        return None
    has_key_column = any(get_last_word(other) in build_word_set("key name") for other in relation.columns)
    if words == ("value",) and has_key_column and not is_analytics_table(relation):
        return "Is the value of a key-value pair, and some of those may be credentials."
    is_descriptive = last_word in (*_DESCRIPTIVE_WORDS, "id", "by") or "redirect" in words
    if is_credential_table(relation) and not is_descriptive:
        return "The table is named like one that stores credentials, so any text column may hold one."
    is_sensitive_table = is_grant_table(relation) or _INTEGRATION_TABLE_PATTERN.search(
        " ".join(split_words(get_base_name(relation)))
    )
    if is_sensitive_table and last_word in _CARRIER_WORDS:
        return "In a table of links, settings or integrations, such a column often holds a credential."
    return None


def _detect_by_ambiguous_name(relation: Relation, column: Column) -> str | None:
    name, words, last_word = column.name, split_words(column.name), get_last_word(column.name)
    if last_word == "id" and is_analytics_table(relation):
        return None
    if last_word in _SERIALIZED_DATA_WORDS and not column.type.endswith("[]"):
        return "Named like serialized data, which can hold anything, also credentials."
    if words == split_words("key") and any(get_last_word(other) == "value" for other in relation.columns):
        return None
    # The table's name qualifies a name of one word: `currencies.code` is a currency code.
    return _detect_ambiguous_secret_name(
        f"{get_last_word(get_base_name(relation))}_{name}" if len(words) == 1 else name
    )


def _detect_by_values(relation: Relation, column: Column, value_counts: ValueCounts) -> str | None:
    if value_counts.secret_count:
        return "Some of its values look like secrets or serialized data."
    is_id = column.name in relation.primary_key or get_id_stem(column.name) or get_last_word(column.name) == "id"
    if is_id or any(map(_CHECKSUM_PATTERN.fullmatch, split_words(column.name))):
        return None
    if value_counts.long_random_count or value_counts.random_count > _MIN_RANDOM_VALUE_SHARE * value_counts.value_count:
        return "Some of its values look like random tokens."
    return None


def _is_secret_key_candidate(relation: Relation, key_column: Column) -> bool:
    """Return whether `key_column` may be the secret of `relation`, because no other column is named like it."""
    return (is_credential_table(relation) or is_grant_table(relation)) and not any(
        column is not key_column
        and is_text_column(column)
        and (_detect_definite_secret_name(column.name) == _CREDENTIAL_REASON or has_suffix(column.name, _KEY_SUFFIXES))
        for column in relation.columns.values()
    )


def _get_element_type(column: Column) -> str:
    return column.type.removesuffix("[]")


def _is_numeric_column(column: Column) -> bool:
    return _get_element_type(column) in (*INTEGER_TYPES, "numeric")
