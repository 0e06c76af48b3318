"""Binds the stored state of an account id to the customers that have had the id.

Each customer has its own storage id, so a change of owner moves and deletes nothing: the former customer's state
becomes unreachable, and is reachable again if the row gets its former identity back within the retention period.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

from offramp.aws.record_store import (
    Change,
    ConditionCheck,
    DeleteRecord,
    QueueEntry,
    Record,
    RecordStore,
    retry_on_conflict,
)
from offramp.aws.telemetry import emit_metric, logger
from offramp.common.clock import Clock
from offramp.common.models import JsonModel, Timestamp
from offramp.common.storage_ids import generate_storage_id, parse_account_id
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import Account
from offramp.postgres.database import Database
from offramp.postgres.identity import query_identity_digest
from offramp.postgres.session import Session

FORMER_CUSTOMERS_QUEUE = "former-customers"
FORMER_CUSTOMER_RETENTION = timedelta(days=30)
# An identity that more accounts share, as after a bulk import, does not tell which of them was renamed.
MAX_ACCOUNTS_PER_IDENTITY = 20


class Customer(JsonModel):
    storage_id: str
    # Complete SQL, so that it can be evaluated without the catalog, and after the catalog has changed.
    identity_query: str | None = None
    identity_digest: str | None = None
    replaced_at: Timestamp | None = None
    # No row can match: the customer had no row when it was first seen, or its deletion has begun.
    is_detached: bool = False


class AccountBinding(Record):
    """The customers of the account id `account`. At most one has no `replaced_at`."""

    KIND = "binding"
    SPACE = "binding"

    customers: list[Customer]

    @property
    def current_customer(self) -> Customer | None:
        return next((customer for customer in self.customers if not customer.replaced_at), None)

    @property
    def queue_entry(self) -> QueueEntry | None:
        replaced_at = min(filter(None, (customer.replaced_at for customer in self.customers)), default=None)
        return QueueEntry(FORMER_CUSTOMERS_QUEUE, replaced_at + FORMER_CUSTOMER_RETENTION) if replaced_at else None

    def find_customer(self, storage_id: str) -> Customer | None:
        return next((customer for customer in self.customers if customer.storage_id == storage_id), None)


class IdentityPointer(Record):
    """Maps an identity to the storage id `id`, which has it. A renamed customer has one for each of its account ids."""

    KIND = "holder"
    SPACE = "identity"

    identity_digest: str

    @property
    def owner(self) -> str:
        return self.identity_digest


class BindingRepository:
    """An account id has a binding only once the catalog has `account.identity`. Without one, it is its storage id."""

    def __init__(self, records: RecordStore, clock: Clock) -> None:
        self._records = records
        self._clock = clock

    @retry_on_conflict
    def resolve_storage_id(self, session: Session, account: Account, *, add_customer: bool) -> str | None:
        """Return the storage id of the customer that has `account`'s row in `session`, and store any change of owner.

        If that customer is unknown, `add_customer` gives it a storage id; otherwise the result is None. Without a row,
        the result is that of the last customer that had it.
        """
        binding = self._records.get_record(AccountBinding, account.id)
        if binding is None and account.identity_query is None:
            return account.id
        digest = (
            query_identity_digest(session, account.identity_query)
            if account.identity_query and account.exists
            else None
        )
        observed = Customer(storage_id=account.id, identity_query=account.identity_query, identity_digest=digest)
        if binding is None:
            if (add_customer and account.exists) or self._records.has_records(account.id):
                first_customer = observed.copy_with_changes(is_detached=not account.exists)
                self._commit_customers(AccountBinding(account=account.id, customers=[]), [first_customer])
            return account.id
        if not account.exists:
            return binding.current_customer.storage_id if binding.current_customer else None
        if known_customer := _find_matching_customer(session, binding, observed):
            return self._set_current_customer(binding, observed.copy_with_changes(storage_id=known_customer.storage_id))
        new_customer = observed.copy_with_changes(storage_id=generate_storage_id(account.id)) if add_customer else None
        return self._set_current_customer(binding, new_customer)

    def guard_database(self, database: Database, storage_id: str) -> Database:
        """Return `database` with sessions that raise at their end unless the row belongs to `storage_id`'s customer.

        The check runs in the session's last snapshot, so no read of the session saw a later customer's rows.
        """
        return replace(database, validate_session=partial(self._require_same_customer, storage_id))

    def build_commit_conditions(self, storage_id: str) -> Sequence[Change]:
        """Return a condition that fails a commit once the deletion of `storage_id` has begun, or raise if it has.

        A key that a request in progress stored after the deletion would be bound to the id's next customer.
        """
        binding = self._records.get_record(AccountBinding, parse_account_id(storage_id))
        customer = binding.find_customer(storage_id) if binding else None
        if binding is None or customer is None or customer.is_detached:
            raise OfframpError(Code.CANCELLED, "The account was deleted.")
        return [ConditionCheck(binding)]

    @retry_on_conflict
    def detach_customers(self, account_id: str, replaced_by: datetime | None = None) -> list[str]:
        """Begin the deletion of all customers, or of those replaced by `replaced_by`. Return their storage ids."""
        if (binding := self._records.get_record(AccountBinding, account_id)) is None:
            return []
        storage_ids = [
            customer.storage_id
            for customer in binding.customers
            if replaced_by is None or (customer.replaced_at and customer.replaced_at <= replaced_by)
        ]
        customers = [
            customer.copy_with_changes(is_detached=True, replaced_at=customer.replaced_at or self._clock())
            if customer.storage_id in storage_ids
            else customer
            for customer in binding.customers
        ]
        self._records.commit(binding.copy_with_changes(customers=customers))
        return storage_ids

    @retry_on_conflict
    def remove_customer(self, storage_id: str) -> None:
        """Complete the deletion of a detached customer, whose records and objects are gone."""
        if binding := self._records.get_record(AccountBinding, parse_account_id(storage_id)):
            customers = [customer for customer in binding.customers if customer.storage_id != storage_id]
            self._commit_customers(binding, customers)

    def list_storage_ids_with_same_identity(self, storage_id: str) -> list[str]:
        """Return the other storage ids with the identity of `storage_id`. Different customers can have equal ones."""
        binding = self._records.get_record(AccountBinding, parse_account_id(storage_id))
        customer = binding.find_customer(storage_id) if binding else None
        if not (customer and customer.identity_digest):
            return []
        limit = MAX_ACCOUNTS_PER_IDENTITY + 1
        pointers = list(self._records.query_records(IdentityPointer, customer.identity_digest, limit=limit))
        return [pointer.id for pointer in pointers if pointer.id != storage_id and len(pointers) < limit]

    def _commit_customers(self, binding: AccountBinding, customers: list[Customer]) -> None:
        """Replace the customers of `binding`, together with their pointers."""
        old_keys, new_keys = (
            {(customer.identity_digest, customer.storage_id) for customer in group if customer.identity_digest}
            for group in (binding.customers, customers)
        )
        changes: list[Change] = [binding.copy_with_changes(customers=customers) if customers else DeleteRecord(binding)]
        for digest, storage_id in old_keys ^ new_keys:
            pointer = self._records.get_record(IdentityPointer, digest, storage_id)
            if (digest, storage_id) in new_keys:
                changes.append(pointer or IdentityPointer(account=storage_id, id=storage_id, identity_digest=digest))
            elif pointer:
                changes.append(DeleteRecord(pointer))
        self._records.commit(*changes)

    def _set_current_customer(self, binding: AccountBinding, current_customer: Customer | None) -> str | None:
        """Mark every customer but `current_customer` as replaced, and return the storage id of `current_customer`."""
        storage_id = current_customer.storage_id if current_customer else None
        previous_customer = binding.current_customer
        if previous_customer == current_customer:
            return storage_id
        customers = [
            customer.copy_with_changes(replaced_at=customer.replaced_at or self._clock())
            for customer in binding.customers
            if customer.storage_id != storage_id
        ]
        self._commit_customers(binding, [*customers, *filter(None, [current_customer])])
        if previous_customer and previous_customer.storage_id != storage_id:
            logger.warning("The account id has passed to another customer", account=previous_customer.storage_id)
            emit_metric("AccountsReassigned", 1)
        return storage_id

    def _require_same_customer(self, storage_id: str, session: Session) -> None:
        account_id = parse_account_id(storage_id)
        if (binding := self._records.get_record(AccountBinding, account_id)) is None:
            return
        customer = binding.find_customer(storage_id)
        if customer is None or customer.is_detached or not _has_stored_identity(session, customer):
            raise Account(account_id, exists=False, is_reassigned=True).not_found_error


def _find_matching_customer(session: Session, binding: AccountBinding, observed: Customer) -> Customer | None:
    """Return the customer of `binding` that has the row on which the catalog's identity is that of `observed`."""
    candidates = [customer for customer in binding.customers if not customer.is_detached]
    if observed.identity_query is None:
        return next((customer for customer in candidates if not customer.replaced_at), None)
    for customer in candidates:
        if customer.identity_digest == observed.identity_digest:
            return customer
    # The catalog has changed since these were bound, so each is compared by its own expression.
    for customer in candidates:
        if customer.identity_query != observed.identity_query and _has_earlier_identity(session, customer):
            return customer
    return None


def _has_earlier_identity(session: Session, customer: Customer) -> bool:
    """Compare by the stored expression. If there is none, or its columns are gone, the current customer matches."""
    if customer.identity_query is None:
        return not customer.replaced_at
    try:
        session.query_result_types(customer.identity_query, "account.identity")
    except OfframpError as error:
        if error.code not in (Code.SCHEMA_MISMATCH, Code.CATALOG_INVALID):
            raise
        return not customer.replaced_at
    try:
        return _has_stored_identity(session, customer)
    except OfframpError as error:
        # The customer had a value, and this row has NULL.
        if error.code is not Code.CATALOG_INVALID:
            raise
        return False


def _has_stored_identity(session: Session, customer: Customer) -> bool:
    query = customer.identity_query
    return query is None or query_identity_digest(session, query) == customer.identity_digest
