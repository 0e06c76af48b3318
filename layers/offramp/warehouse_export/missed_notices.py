"""Erasure notices that a customer's bucket missed while it was not the destination.

The bucket's next run writes those that are still hosted again. If any others are gone, the admins are told.
"""

import gzip
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from io import BytesIO
from itertools import islice

from pydantic import Field

from offramp.accounts.mail_outbox import Mail
from offramp.accounts.state import AccountState, get_account_state
from offramp.aws.record_store import Change, ConditionCheck, Record, RecordStore, WriteConflictError
from offramp.common.ids import build_id_prefix
from offramp.common.models import JsonModel, Timestamp
from offramp.context import ServiceContext
from offramp.engine.warehouse.plan import get_erasures_path
from offramp.executions.models import EXECUTION_RECORD_RETENTION, Run, Status
from offramp.warehouse_export.models import WarehouseConfig

WARNING_PERIOD = timedelta(days=30)


class MissedErasures(JsonModel):
    since: Timestamp = Field(description="The bucket's files up to this time can hold erased events.")
    message: str


class BucketState(Record):
    """The notices that a bucket has received. It outlives the configuration, and its id hashes the location."""

    KIND = "bucket"

    # The last run that delivered to the bucket, and when it ended. Until there is one, the time of the first attempt.
    last_run_id: str | None = None
    delivered_at: Timestamp
    dropped_notice_count: int  # the account's count at `delivered_at`
    missed_since: Timestamp | None = None
    warn_until: Timestamp | None = None


def select_runs_to_replay(context: ServiceContext, config: WarehouseConfig, run: Run) -> list[str]:
    """Return the ids of the hosted runs whose notices the destination of `config` may lack before `run`."""
    if config.location is None:
        return []
    records, now = context.records, context.clock()
    if (bucket := _find_bucket_state(records, config)) is None:
        # Stored now, because a run that fails can deliver event files too. Deleting the account cancels `run`.
        bucket = _build_bucket_state(config, get_account_state(records, config.account), now)
        with suppress(WriteConflictError):
            records.commit(bucket, ConditionCheck(run))
    past_runs = _list_runs_with_notices(records, bucket)
    return [past_run.id for past_run in past_runs if past_run.get_status(now) is Status.SUCCEEDED]


def read_hosted_notices(context: ServiceContext, account: str, run_ids: list[str]) -> Iterator[bytes]:
    """Yield the NDJSON line of each notice that one of `run_ids` was the first to write."""
    for run_id in run_ids:
        run = context.executions.get_execution(Run, account, run_id)
        assert run.started_at is not None, "a run that succeeded has a plan"
        content = context.objects.get_object(run.build_prefix() + get_erasures_path(run.id, run.started_at))
        with gzip.GzipFile(fileobj=BytesIO(content)) as lines:
            yield from islice(lines, run.new_notice_count)


def build_delivery_changes(
    context: ServiceContext, config: WarehouseConfig, run: Run, replayed_run_ids: list[str]
) -> list[Change]:
    """Return the changes that record the delivery of `run`, with a mail if its bucket has missed notices for good."""
    if config.location is None:
        return []
    records, now = context.records, context.clock()
    state = get_account_state(records, config.account)
    bucket = _find_bucket_state(records, config) or _build_bucket_state(config, state, now)
    lost_runs = [run for run in _list_runs_with_notices(records, bucket) if run.id not in replayed_run_ids]
    next_bucket = bucket.copy_with_changes(
        last_run_id=run.id, delivered_at=now, dropped_notice_count=state.dropped_notice_count
    )
    if not _has_lost_notices(bucket, state, lost_runs, now):
        return [next_bucket]
    next_bucket = next_bucket.copy_with_changes(missed_since=bucket.delivered_at, warn_until=now + WARNING_PERIOD)
    return [next_bucket, _build_warning_mail(context, config.account, bucket.delivered_at)]


def find_missed_erasures(context: ServiceContext, config: WarehouseConfig) -> MissedErasures | None:
    """Return the warning for `config`'s destination, from when it is saved until `WARNING_PERIOD` after its run."""
    records, now = context.records, context.clock()
    if config.location is None or (bucket := _find_bucket_state(records, config)) is None:
        return None
    lost_runs = [run for run in _list_runs_with_notices(records, bucket) if run.get_status(now) is Status.EXPIRED]
    if _has_lost_notices(bucket, get_account_state(records, config.account), lost_runs, now):
        return _build_warning(bucket.delivered_at)
    if bucket.missed_since and bucket.warn_until and now < bucket.warn_until:
        return _build_warning(bucket.missed_since)
    return None


def _has_lost_notices(bucket: BucketState, state: AccountState, lost_runs: list[Run], now: datetime) -> bool:
    """`lost_runs` wrote notices that `bucket` will not get. Those from before its first use do not concern it."""
    if state.dropped_notice_count > bucket.dropped_notice_count:
        return True
    if now - bucket.delivered_at > EXECUTION_RECORD_RETENTION:
        # The records of the runs since then can have expired.
        return state.last_erasure_at is not None and state.last_erasure_at > bucket.delivered_at
    return any(run.finished_at and run.finished_at > bucket.delivered_at for run in lost_runs)


def _list_runs_with_notices(records: RecordStore, bucket: BucketState) -> list[Run]:
    """Return the runs that were the first to write a notice, and that did so after the bucket's last run."""
    after_id = bucket.last_run_id or build_id_prefix(bucket.delivered_at - Run.FILE_RETENTION)
    return [run for run in records.query_records(Run, bucket.account, after=after_id) if run.new_notice_count]


def _find_bucket_state(records: RecordStore, config: WarehouseConfig) -> BucketState | None:
    return records.get_record(BucketState, config.account, _hash_location(config))


def _build_bucket_state(config: WarehouseConfig, state: AccountState, now: datetime) -> BucketState:
    return BucketState(
        account=config.account,
        id=_hash_location(config),
        delivered_at=now,
        dropped_notice_count=state.dropped_notice_count,
    )


def _hash_location(config: WarehouseConfig) -> str:
    return hashlib.sha256(str(config.location).encode()).hexdigest()


def _build_warning(missed_since: datetime) -> MissedErasures:
    message = (
        f"People were erased after {missed_since:%Y-%m-%d}, while nothing was delivered to this bucket, and their "
        "erasure notices are no longer stored. The event files that the bucket had by then can hold their events. "
        "Delete those files, empty the events table in your warehouse, and load the files of the new runs, which "
        "export every event from the start day again."
    )
    return MissedErasures(since=missed_since, message=message)


def _build_warning_mail(context: ServiceContext, account: str, missed_since: datetime) -> Mail:
    product_name = context.catalog.product.display_name
    return context.mail_outbox.build_mail(
        account,
        f"Your bucket has missed erasure notices from {product_name}",
        f"{_build_warning(missed_since).message}\n",
    )
