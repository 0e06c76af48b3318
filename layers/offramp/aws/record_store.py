"""Records in DynamoDB, with optimistic locking: every write is conditional on the revision that was read."""

import json
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from botocore.exceptions import ClientError
from pydantic import Field
from tenacity import retry, retry_if_exception, retry_if_exception_type, stop_after_delay, wait_random_exponential

from offramp.aws.clients import AwsClients
from offramp.aws.errors import get_error_code, translate_aws_errors
from offramp.common.clock import Clock
from offramp.common.deployment import QUEUE_INDEX_NAME
from offramp.common.models import JsonModel
from offramp.common.timers import start_in_background
from offramp.errors import Code, OfframpError

_MAX_BATCH_SIZE = 25  # the limit of BatchWriteItem
_BACKOFF = wait_random_exponential(multiplier=0.02, max=1)
_STALE_REVISION_CODES = {"ConditionalCheckFailed", "ConditionalCheckFailedException"}
_CONTENTION_CODES = {"TransactionConflict", "TransactionConflictException"}
_THROTTLING_CODES = {"ThrottlingError", "ProvisionedThroughputExceeded"}


class WriteConflictError(OfframpError):
    """A record changed between the read and the write."""

    def __init__(self) -> None:
        super().__init__(Code.SERVICE_UNAVAILABLE, "A concurrent request changed the data. Try again.", retry_after=1)


# Decorates a function that reads records, decides and commits, so that each attempt reads them again.
retry_on_conflict = retry(
    retry=retry_if_exception_type(WriteConflictError), wait=_BACKOFF, stop=stop_after_delay(15), reraise=True
)


def _collect_error_codes(error: BaseException) -> set[str | None]:
    """Return the code of `error` and those of its cancellation reasons.

    DynamoDB cancels a transaction under one code, whatever the reason, and botocore never retries that code.
    """
    if not isinstance(error, ClientError):
        return set()
    response: Any = error.response
    return {get_error_code(error), *(reason.get("Code") for reason in response.get("CancellationReasons", ()))}


def _is_retryable(error: BaseException) -> bool:
    codes = _collect_error_codes(error)
    return bool(codes & (_CONTENTION_CODES | _THROTTLING_CODES)) and not codes & _STALE_REVISION_CODES


class QueueEntry(NamedTuple):
    queue: str
    due_at: datetime


class RecordKey(NamedTuple):
    kind: str
    owner: str
    id: str


class Record(JsonModel):
    """An item with the partition key `SPACE#owner` and the sort key `KIND#id`."""

    KIND: ClassVar[str]
    SPACE: ClassVar[str] = "account"
    TRANSIENT: ClassVar[bool] = False  # stored in the table that has no backups

    version: Literal[1] = 1
    account: str  # a storage id; see `common.storage_ids`
    id: str = ""
    revision: str | None = Field(default=None, exclude=True, repr=False)

    @property
    def owner(self) -> str:
        return self.account

    @property
    def queue_entry(self) -> QueueEntry | None:
        """The queue in which the record awaits processing, and when it is due."""
        return None

    @property
    def ttl_at(self) -> datetime | None:
        """When the record expires, or None if it does not."""
        return None


@dataclass(frozen=True)
class DeleteRecord:
    record: Record


@dataclass(frozen=True)
class ConditionCheck:
    """Fails the commit if `record` has changed since it was read."""

    record: Record


Change = Record | DeleteRecord | ConditionCheck
RecordT = TypeVar("RecordT", bound=Record)


class RecordAddress(NamedTuple):
    record_type: type[Record]
    owner: str
    id: str = ""


# The item at each address, or None if it is missing.
_Items = dict[RecordAddress, Any]
_prefetches: ContextVar[dict[RecordAddress, Future[_Items]]] = ContextVar("prefetches")


class RecordStore:
    def __init__(self, clients: AwsClients, durable_table: str, transient_table: str, clock: Clock) -> None:
        self._clients = clients
        self._durable_table = durable_table
        self._transient_table = transient_table
        self._clock = clock

    def get_record(self, record_type: type[RecordT], owner: str, record_id: str = "") -> RecordT | None:
        """Return the record, or None if it is missing or has expired. The read is strongly consistent."""
        address = RecordAddress(record_type, owner, record_id)
        prefetch = _prefetches.get({}).get(address)
        item = prefetch.result()[address] if prefetch and address in prefetch.result() else self._get_item(address)
        return next(self._parse_unexpired_items(record_type, [item] if item else []), None)

    @contextmanager
    def prefetch_records(self, *addresses: RecordAddress) -> Iterator[None]:
        """Read `addresses` with one call in the background, and serve this thread's `get_record` from it in the block.

        A commit of one of these records, even a failed one, makes `get_record` read it again. Otherwise it does not
        change within the block, so the block must not poll it, or rely on the order in which the records are read.
        """
        prefetches = _prefetches.get({})
        if not (new_addresses := set(addresses) - prefetches.keys()):
            yield
            return
        prefetch = start_in_background(lambda: self._get_items(new_addresses))
        prefetches.update(dict.fromkeys(new_addresses, prefetch))
        token = _prefetches.set(prefetches)
        try:
            yield
        finally:
            _prefetches.reset(token)
            for address in new_addresses:
                prefetches.pop(address, None)
            # Lambda freezes the process once the handler has returned.
            wait([prefetch])

    def query_records(
        self,
        record_type: type[RecordT],
        owner: str,
        *,
        id_prefix: str = "",
        newest_first: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[RecordT]:
        """Yield up to `limit` unexpired records of `owner` in id order, starting after the id `after`."""
        query = _build_partition_query(
            self._get_table(record_type), f"{record_type.SPACE}#{owner}", f"{record_type.KIND}#{id_prefix}"
        )
        if after:
            query["ExclusiveStartKey"] = _build_key(record_type, owner, after)
        if limit:
            query["Limit"] = limit
        items = self._query_items(**query, ScanIndexForward=not newest_first)
        return islice(self._parse_unexpired_items(record_type, items), limit)

    def query_queue(self, queue: str, due_by: datetime) -> Iterator[RecordKey]:
        """Yield the keys of the records in `queue` that are due at or before `due_by`.

        The index is eventually consistent, so read each record before acting on it.
        """
        for item in self._query_items(
            TableName=self._durable_table,
            IndexName=QUEUE_INDEX_NAME,
            KeyConditionExpression="#queue = :queue and due <= :until",
            ExpressionAttributeNames={"#queue": "queue"},
            ExpressionAttributeValues={":queue": {"S": queue}, ":until": {"S": _format_sortable_time(due_by)}},
        ):
            kind, _, record_id = item["sk"]["S"].partition("#")
            yield RecordKey(kind, item["pk"]["S"].partition("#")[2], record_id)

    def has_records(self, account: str) -> bool:
        """Return whether either table has an item of `account`."""
        queries = (
            _build_partition_query(table, f"{Record.SPACE}#{account}", "")
            for table in (self._durable_table, self._transient_table)
        )
        return any(next(self._query_items(**query, Limit=1), None) for query in queries)

    def scan_accounts(self, cursor: str | None, item_count: int) -> tuple[set[str], str | None]:
        """Return the accounts of the `item_count` durable items after `cursor`, and the next cursor or None."""
        start: dict[str, Any] = {"ExclusiveStartKey": json.loads(cursor)} if cursor else {}
        with translate_aws_errors("Scan"):
            page = self._clients.dynamodb.scan(
                TableName=self._durable_table, ProjectionExpression="pk", Limit=item_count, **start
            )
        partition_keys = (item["pk"]["S"].partition("#") for item in page["Items"])
        last_key = page.get("LastEvaluatedKey")
        accounts = {owner for space, _, owner in partition_keys if space == Record.SPACE}
        return accounts, json.dumps(last_key) if last_key else None

    def commit(self, *changes: Change) -> list[Record]:
        """Apply `changes` atomically, and return the saved records with their new revisions.

        Raises WriteConflictError if any of the records has changed since it was read.
        """
        saved_records, actions = [], []
        for change in changes:
            record = change if isinstance(change, Record) else change.record
            _prefetches.get({}).pop(RecordAddress(type(record), record.owner, record.id), None)
            if isinstance(change, Record):
                saved_record = change.copy_with_changes(revision=secrets.token_hex(8))
                saved_records.append(saved_record)
                actions.append(self._build_put_action(saved_record, read_revision=change.revision))
            else:
                actions.append(self._build_key_action(change))
        with translate_aws_errors("TransactWriteItems"):
            try:
                self._write_actions(actions)
            except ClientError as error:
                if _collect_error_codes(error) & (_STALE_REVISION_CODES | _CONTENTION_CODES):
                    raise WriteConflictError from None
                raise
        return saved_records

    def save_record(self, record: RecordT, *other_changes: Change) -> RecordT:
        """Commit `record` with `other_changes`, and return it with its new revision."""
        return record.copy_with_changes(revision=self.commit(record, *other_changes)[0].revision)

    def increment_counter(self, account: str, name: str, *, ttl_epoch_seconds: int) -> int:
        """Add one to the counter `name` of `account`, and return the new count."""
        with translate_aws_errors("UpdateItem"):
            response = self._clients.dynamodb.update_item(
                TableName=self._transient_table,
                Key={"pk": {"S": f"{Record.SPACE}#{account}"}, "sk": {"S": f"count#{name}"}},
                UpdateExpression="add tally :one set #ttl = :ttl",
                ExpressionAttributeNames={"#ttl": "ttl"},
                ExpressionAttributeValues={":one": {"N": "1"}, ":ttl": {"N": str(ttl_epoch_seconds)}},
                ReturnValues="UPDATED_NEW",
            )
        return int(response["Attributes"]["tally"]["N"])

    def delete_records(self, record_type: type[Record], owner: str, record_ids: list[str]) -> None:
        """Delete the records whatever their revisions. Not atomic."""
        keys = (_build_key(record_type, owner, record_id) for record_id in record_ids)
        self._delete_items(self._get_table(record_type), keys)

    def delete_account_records(
        self, account: str, record_type: type[Record] | None = None, id_prefix: str = ""
    ) -> None:
        """Delete `account`'s records of `record_type` whose ids begin with `id_prefix`, or all its records."""
        tables = [self._get_table(record_type)] if record_type else [self._durable_table, self._transient_table]
        sort_key_prefix = f"{record_type.KIND}#{id_prefix}" if record_type else ""
        for table in tables:
            query = _build_partition_query(table, f"{Record.SPACE}#{account}", sort_key_prefix)
            self._delete_items(table, self._query_items(**query, ProjectionExpression="pk, sk"))

    def _get_table(self, record_type: type[Record]) -> str:
        return self._transient_table if record_type.TRANSIENT else self._durable_table

    def _get_item(self, address: RecordAddress) -> Any:
        with translate_aws_errors("GetItem"):
            response = self._clients.dynamodb.get_item(
                TableName=self._get_table(address.record_type), Key=_build_key(*address), ConsistentRead=True
            )
        return response.get("Item")

    def _get_items(self, addresses: set[RecordAddress]) -> _Items:
        """The result omits the addresses that DynamoDB left unprocessed, as it does when it throttles."""
        requests: dict[str, Any] = {}
        for address in addresses:
            request = requests.setdefault(self._get_table(address.record_type), {"Keys": [], "ConsistentRead": True})
            request["Keys"].append(_build_key(*address))
        with translate_aws_errors("BatchGetItem"):
            response = self._clients.dynamodb.batch_get_item(RequestItems=requests)
        items = {_parse_key(item): item for table_items in response["Responses"].values() for item in table_items}
        unprocessed_keys = {_parse_key(key) for left in response["UnprocessedKeys"].values() for key in left["Keys"]}
        keys = {address: _parse_key(_build_key(*address)) for address in addresses}
        return {address: items.get(key) for address, key in keys.items() if key not in unprocessed_keys}

    def _build_put_action(self, record: Record, read_revision: str | None) -> dict[str, Any]:
        item = _build_key(type(record), record.owner, record.id) | build_item_attributes(record)
        condition = _build_condition(read_revision, record.revision)
        return {"Put": {"TableName": self._get_table(type(record)), "Item": item, **condition}}

    def _build_key_action(self, change: DeleteRecord | ConditionCheck) -> dict[str, Any]:
        record = change.record
        request = {
            "TableName": self._get_table(type(record)),
            "Key": _build_key(type(record), record.owner, record.id),
            **_build_condition(record.revision),
        }
        return {"Delete" if isinstance(change, DeleteRecord) else "ConditionCheck": request}

    @retry(retry=retry_if_exception(_is_retryable), wait=_BACKOFF, stop=stop_after_delay(3), reraise=True)
    def _write_actions(self, actions: list[Any]) -> None:
        match actions:
            case [{"Put": request}]:
                self._clients.dynamodb.put_item(**request)
            case [{"Delete": request}]:
                self._clients.dynamodb.delete_item(**request)
            case _:
                self._clients.dynamodb.transact_write_items(TransactItems=actions)

    def _delete_items(self, table: str, keys: Iterator[Any]) -> None:
        while batch := [{"DeleteRequest": {"Key": key}} for key in islice(keys, _MAX_BATCH_SIZE)]:
            self._write_batch({table: batch})

    @retry_on_conflict
    def _write_batch(self, requests: dict[str, Any]) -> None:
        """Replaces the content of `requests` with the unprocessed items, so that a retry sends only those."""
        with translate_aws_errors("BatchWriteItem"):
            response = self._clients.dynamodb.batch_write_item(RequestItems=requests)
        if unprocessed_items := response.get("UnprocessedItems"):
            requests.update(unprocessed_items)
            raise WriteConflictError

    def _query_items(self, **query: Any) -> Iterator[Any]:
        with translate_aws_errors("Query"):
            for page in self._clients.dynamodb.get_paginator("query").paginate(**query):
                yield from page["Items"]

    def _parse_unexpired_items(self, record_type: type[RecordT], items: Iterable[Any]) -> Iterator[RecordT]:
        """DynamoDB can take days to delete an item whose TTL has passed, so reads must skip it."""
        for item in items:
            record = record_type.model_validate_json(item["body"]["S"])
            if record.ttl_at is None or record.ttl_at > self._clock():
                yield record.copy_with_changes(revision=item["revision"]["S"])


def _build_key(record_type: type[Record], owner: str, record_id: str) -> dict[str, Any]:
    return {"pk": {"S": f"{record_type.SPACE}#{owner}"}, "sk": {"S": f"{record_type.KIND}#{record_id}"}}


def _parse_key(item: Any) -> tuple[str, str]:
    return item["pk"]["S"], item["sk"]["S"]


def build_item_attributes(record: Record) -> dict[str, Any]:
    """Return the DynamoDB attributes of `record`, except its key."""
    attributes = {"revision": {"S": record.revision}, "body": {"S": record.model_dump_json()}}
    if entry := record.queue_entry:
        attributes |= {"queue": {"S": entry.queue}, "due": {"S": _format_sortable_time(entry.due_at)}}
    if ttl_at := record.ttl_at:
        attributes["ttl"] = {"N": str(int(ttl_at.timestamp()) + 1)}
    return attributes


def _build_condition(read_revision: str | None, written_revision: str | None = None) -> dict[str, Any]:
    """Require the item to have `read_revision`, or to be absent if that is None.

    `written_revision` passes too, because botocore resends a write whose response was lost.
    """
    revisions = {":read": read_revision, ":written": written_revision}
    values = {name: {"S": revision} for name, revision in revisions.items() if revision}
    alternatives = [f"revision = {name}" for name in values]
    if not read_revision:
        alternatives.append("attribute_not_exists(pk)")
    condition: dict[str, Any] = {"ConditionExpression": " or ".join(alternatives)}
    if values:
        condition["ExpressionAttributeValues"] = values
    return condition


def _build_partition_query(table: str, partition_key: str, sort_key_prefix: str) -> dict[str, Any]:
    key_condition, values = "pk = :pk", {":pk": {"S": partition_key}}
    if sort_key_prefix:
        key_condition += " and begins_with(sk, :prefix)"
        values[":prefix"] = {"S": sort_key_prefix}
    return {
        "TableName": table,
        "ConsistentRead": True,
        "KeyConditionExpression": key_condition,
        "ExpressionAttributeValues": values,
    }


def _format_sortable_time(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%dT%H:%M:%S.%f}"
