"""Queries about an account in the vendor's database."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from offramp.accounts.actors import Actor
from offramp.accounts.bindings import AccountBinding, BindingRepository
from offramp.accounts.callers import Caller, load_conditions_early
from offramp.accounts.state import AccountState, get_account_state
from offramp.accounts.status import AccountStatus
from offramp.aws.record_store import RecordAddress, RecordStore
from offramp.catalog.model import AccountSection, Catalog
from offramp.catalog.schema import Relation
from offramp.common.clock import Clock
from offramp.common.storage_ids import generate_storage_id, parse_account_id
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import Account, find_account, list_unaddressable_ids, query_distinct_values
from offramp.postgres.database import Database
from offramp.postgres.identity import MISSING_IDENTITY
from offramp.postgres.resolution import find_account_relation, require_safe_query
from offramp.postgres.session import Session

IdValidator = Callable[[list[str]], None]

_RELATION_MAX_AGE = timedelta(minutes=5)


class _CachedRelation(NamedTuple):
    section: AccountSection
    relation: Relation
    expires_at: datetime


class AccountLookup:
    """Takes `get_catalog` instead of the catalog, so that the catalog is loaded only if a query needs it."""

    def __init__(
        self,
        records: RecordStore,
        bindings: BindingRepository,
        database: Database,
        get_catalog: Callable[[], Catalog],
        data_region: str,
        clock: Clock,
    ) -> None:
        self._records = records
        self._bindings = bindings
        self._database = database
        self._get_catalog = get_catalog
        self._data_region = data_region
        self._clock = clock
        self._cached_relation: _CachedRelation | None = None

    def prefetch_status(self, storage_id: str, *other_addresses: RecordAddress) -> AbstractContextManager[None]:
        """Read the records for the status of `storage_id`, and `other_addresses`, while the block connects."""
        return self._records.prefetch_records(
            RecordAddress(AccountBinding, parse_account_id(storage_id)),
            RecordAddress(AccountState, storage_id),
            *other_addresses,
        )

    def get_account_status(self, storage_id: str, session: Session | None = None) -> AccountStatus:
        """Query the account of the stored state `storage_id`, in `session` or in a new one.

        If its id has passed to another customer, the account does not exist. No row is cached, so a closure or a
        downgrade takes effect on the next request.
        """
        with self.prefetch_status(storage_id):
            with nullcontext(session) if session else self._open_session() as lookup_session:
                account = self._find_account(lookup_session, parse_account_id(storage_id))
                owner_storage_id = self._resolve_storage_id(lookup_session, account, add_customer=False)
            if account.exists and owner_storage_id != storage_id:
                account = Account(account.id, exists=False, is_reassigned=True)
            return self._build_status(account, storage_id)

    def create_caller(self, storage_id: str, actor: Actor) -> Caller:
        """Return a caller for a stored credential, such as a portal session."""
        with self.prefetch_status(storage_id):
            return self._build_caller(actor, self.get_account_status(storage_id))

    def create_host_caller(
        self, raw_account_id: str, actor: Actor, validate_similar_ids: IdValidator | None = None
    ) -> Caller:
        """Return a caller for the customer that has `raw_account_id` now.

        `validate_similar_ids` is called first, with the account ids that contain `raw_account_id` and one of / ? #.
        """
        # It is also the storage id, unless it is not in canonical form or has had an earlier customer.
        with self.prefetch_status(raw_account_id):
            with self._open_session() as session:
                account = self._find_account(session, raw_account_id, validate_similar_ids)
                # Nothing is stored for an account of another data region.
                status = AccountStatus(account, self._get_catalog(), self._data_region, self._clock())
                storage_id = self._resolve_storage_id(session, account, add_customer=not status.service_access_error)
            return self._build_caller(actor, self._build_status(account, storage_id or generate_storage_id(account.id)))

    def find_account(self, raw_account_id: str) -> Account:
        """Query the account without resolving its customer, which works without a valid `account.identity`."""
        with self._open_session() as session:
            return self._find_account(session, raw_account_id)

    def list_admin_addresses(self, storage_id: str) -> list[str]:
        """Return the addresses from the catalog's `account.admins` query, deduplicated without regard to case."""
        catalog = self._get_catalog()
        if (query := catalog.account.admins) is None:
            return []
        with self._open_session() as session:
            require_safe_query(session, catalog, "account.admins", query)
            account = self.get_account_status(storage_id, session).account
            values = query_distinct_values(session, query, account.id, "account.admins") if account.exists else []
        addresses = [value.strip() for value in values]
        return list({address.casefold(): address for address in addresses if address}.values())

    def _open_session(self) -> AbstractContextManager[Session]:
        # A new process loads the catalog here, and not while it holds one of the few lookup slots.
        self._get_catalog()
        return self._database.open_session()

    def _find_account(
        self, session: Session, account_id: str, validate_similar_ids: IdValidator | None = None
    ) -> Account:
        catalog = self._get_catalog()
        account = self._query_account(session, catalog, account_id)
        if validate_similar_ids and account.has_reusable_id:
            validate_similar_ids(list_unaddressable_ids(session, catalog.account, account_id))
        return account

    def _query_account(self, session: Session, catalog: Catalog, account_id: str) -> Account:
        """Reuses the account table's definition: a new connection needs longer to read that than for all the rest."""
        cached = self._cached_relation
        if cached and cached.section == catalog.account and self._clock() < cached.expires_at:
            try:
                return find_account(session, catalog, account_id, cached.relation)
            except OfframpError as error:
                if error.is_retryable:
                    raise
        relation = find_account_relation(session, catalog.account)
        self._cached_relation = _CachedRelation(catalog.account, relation, self._clock() + _RELATION_MAX_AGE)
        return find_account(session, catalog, account_id, relation)

    def _resolve_storage_id(self, session: Session, account: Account, *, add_customer: bool) -> str | None:
        if account.has_reusable_id and account.identity_query is None:
            raise OfframpError(Code.CATALOG_INVALID, str(MISSING_IDENTITY))
        return self._bindings.resolve_storage_id(session, account, add_customer=add_customer)

    def _build_status(self, account: Account, storage_id: str) -> AccountStatus:
        state = get_account_state(self._records, storage_id)
        closed_at = min(filter(None, (account.closed_at, state.closed_at)), default=None)
        return AccountStatus(
            replace(account, closed_at=closed_at),
            self._get_catalog(),
            self._data_region,
            self._clock(),
            storage_id,
            access_until=state.access_until,
            catalog_closed_at=account.closed_at,
        )

    def _build_caller(self, actor: Actor, status: AccountStatus) -> Caller:
        caller = Caller(actor, status)
        if status.account.identity_query is None or status.service_access_error:
            return caller
        get_conditions = load_conditions_early(partial(self._bindings.build_commit_conditions, caller.account))
        return replace(caller, get_commit_conditions=get_conditions)
