"""Check the attachments: that no object belongs to two accounts, and that a few objects can be read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from offramp.catalog.diagnostics import Diagnostic, format_key_path
from offramp.catalog.model import StoreSection
from offramp.catalog.object_keys import ACCOUNT_PLACEHOLDER
from offramp.catalog.quoting import quote_literal
from offramp.catalog.resolver import ExportedAttachment, ExportedTable
from offramp.common.formatting import format_count
from offramp.errors import OfframpError
from offramp.postgres.session import Row, Session
from offramp_cli.catalog_check.all_accounts import bind_account_column, build_owners_query
from offramp_cli.catalog_check.data_checks import DataCheck
from offramp_cli.catalog_check.findings import Findings
from offramp_cli.catalog_draft.attachments import build_attachment_proposals

_READ_COUNT = 5
# The objects to read are chosen among this many, so that they are not only the oldest.
_CANDIDATE_COUNT = 10_000


class AttachmentCheckBuilder:
    def __init__(
        self, session: Session, accounts_cte: str, stores: Mapping[str, StoreSection], tables: Sequence[ExportedTable]
    ) -> None:
        self._session = session
        self._accounts_cte = accounts_cte
        self._stores = stores
        self._attachments = [(table, attachment) for table in tables for attachment in table.attachments]

    def build_owner_checks(self) -> Iterator[DataCheck]:
        """Yield a check for each bucket, which compares the attachments of all tables that are not shared."""
        attachments_by_bucket = defaultdict(list)
        for table, attachment in self._attachments:
            if not (table.section.shared or table.section.is_global):
                store = self._stores[attachment.store]
                attachments_by_bucket[(store.endpoint or "").rstrip("/"), store.bucket].append((table, attachment))
        for attachments in attachments_by_bucket.values():
            first_prefix, *other_prefixes = {self._stores[attachment.store].prefix for _, attachment in attachments}
            if ACCOUNT_PLACEHOLDER in first_prefix and not other_prefixes:
                continue  # each account has its own objects
            objects = " union all ".join(self._build_objects_query(*pair) for pair in attachments)
            query = (
                f"with {self._accounts_cte} select count(*), min(owners) from ("
                "select min(array[account, source]) || max(array[account, source]) as owners "
                f"from ({objects}) objects group by object_key having min(account) <> max(account)) duplicates"
            )
            key = format_key_path("stores", attachments[0][1].store)
            yield DataCheck(key, "objects with two owners", query, _report_duplicates)

    def build_read_checks(self) -> Iterator[DataCheck]:
        """Yield a check for each attachment, which reads the first byte of up to _READ_COUNT objects."""
        for table, attachment in self._attachments:
            candidates = f"{self._build_keys_query(table, attachment)} limit {_CANDIDATE_COUNT}"
            query = (
                f"with {self._accounts_cte} select array_agg(array[account, key]) from ("
                f"select * from ({candidates}) candidates group by account, key order by md5(key) limit {_READ_COUNT}"
                ") sample"
            )
            key, store = _get_catalog_key(table, attachment), self._stores[attachment.store]
            yield DataCheck(key, "reading objects", query, partial(_read_objects, key, attachment.store, store))

    def _build_objects_query(self, table: ExportedTable, attachment: ExportedAttachment) -> str:
        prefix = quote_literal(self._stores[attachment.store].prefix)
        return (
            f"select account, {quote_literal(_get_catalog_key(table, attachment))} as source, "
            f"replace({prefix}, '{ACCOUNT_PLACEHOLDER}', account) || key as object_key "
            f"from ({self._build_keys_query(table, attachment)}) keys"
        )

    def _build_keys_query(self, table: ExportedTable, attachment: ExportedAttachment) -> str:
        """Return a query of `account` and `key` for each file of each account."""
        # With an expression in its select list, the query could not be rewritten into joins.
        query = (
            f'select "offramp key" from {table.relation.sql_name}, '
            f'lateral (select {attachment.key.sql} as "offramp key") as "offramp attachment" where {table.scope}'
        )
        owners = build_owners_query(bind_account_column(self._session, query), "key")
        return f"""select account, key collate "C" as key from ({owners}) owners where key <> ''"""


def find_undeclared_attachments(tables: Sequence[ExportedTable]) -> Iterator[Diagnostic]:
    """Yield a note for each table without attachments that has a classified column named like an object key."""
    for table in tables:
        names = [name for name in build_attachment_proposals(table.relation) if name not in table.section.review]
        if names and not table.attachments:
            yield Diagnostic(table.key, f"has no attachments, so any files that {names[0]} names are not exported.")


def _get_catalog_key(table: ExportedTable, attachment: ExportedAttachment) -> str:
    return f"{table.key}.{format_key_path('attachments', attachment.name)}"


def _report_duplicates(findings: Findings, row: Row) -> None:
    object_count, example = row
    if object_count:
        first_account, first_key, second_account, second_key = example
        suffix = "" if second_key == first_key else f", the latter through {second_key}"
        findings.add_error(
            first_key,
            f"accounts {first_account} and {second_account} would both get the same object{suffix}. More than one "
            f"account would get {format_count(object_count, 'object')}. Correct the rows or the key, or set "
            "shared = true on the table if that is intended.",
        )


def _read_objects(catalog_key: str, store_name: str, store: StoreSection, findings: Findings, row: Row) -> None:
    from offramp.attachment_stores.reader import StoreReader

    sample, missing_count = row[0] or [], 0
    try:
        for account, key in sample:
            with StoreReader(store_name, store, account) as reader:
                missing_count += reader.read_start(key, 1) is None
    except OfframpError as error:
        message = f"{error.message} To check without reading objects, pass --skip-stores."
        messages = findings.unchecked if error.is_retryable else findings.errors
        if message not in messages:
            messages.append(message)
        return
    result = f"{missing_count} of {format_count(len(sample), 'sampled object')}"
    if not sample:
        findings.add_note(catalog_key, "no row names a file, so the store was not tested.")
    elif missing_count == len(sample):
        findings.add_error(catalog_key, f"the store lacks {result}. {_describe_key_correction(store.prefix, sample)}")
    elif missing_count:
        findings.add_warning(catalog_key, f"the store lacks {result}. Exports list such files as missing.")


def _describe_key_correction(prefix: str, sample: Sequence[Sequence[str]]) -> str:
    """Return the remedy for `sample`, pairs of an account and a key of which none names an object."""
    if any("://" in key for _, key in sample):
        return "The keys are URLs. In key, remove the scheme, the host, the bucket and the store's prefix."
    if prefix and any(key.startswith(prefix.replace(ACCOUNT_PLACEHOLDER, account)) for account, key in sample):
        prefix_sql = " || :account || ".join(map(quote_literal, prefix.split(ACCOUNT_PLACEHOLDER)))
        return f"The keys already begin with the store's prefix. In key, remove it: replace(COLUMN, {prefix_sql}, '')."
    return "Check key, and the store's bucket and prefix. No slash is added between the prefix and the key."
