"""Rate limits per account, counted in fixed windows."""

from dataclasses import dataclass

from offramp.aws.record_store import RecordStore
from offramp.common.clock import Clock
from offramp.errors import Code, OfframpError


@dataclass(frozen=True)
class RateLimit:
    counter_name: str  # part of a DynamoDB key: changing it resets the count
    description: str  # what is counted, as a plural noun for the error message
    max_count: int
    window_seconds: int

    def build_error(self, retry_after_seconds: int) -> OfframpError:
        return OfframpError(
            Code.RATE_LIMITED,
            f"The limit is {self.max_count} {self.description} in {self.window_seconds} s. "
            f"Try again in {retry_after_seconds} s.",
            retry_after=retry_after_seconds,
        )


class RateLimiter:
    def __init__(self, records: RecordStore, clock: Clock) -> None:
        self._records = records
        self._clock = clock

    def try_acquire(self, limit: RateLimit, account: str) -> bool:
        """Count one request of `account`, and return whether the current window is still within `limit`."""
        now_seconds = int(self._clock().timestamp())
        window_end = now_seconds - now_seconds % limit.window_seconds + limit.window_seconds
        request_count = self._records.increment_counter(
            account, f"{limit.counter_name}#{window_end}", ttl_epoch_seconds=window_end
        )
        return request_count <= limit.max_count

    def check_limit(self, limit: RateLimit, account: str) -> None:
        """Count one request of `account`, and raise RATE_LIMITED if it exceeds `limit`."""
        if not self.try_acquire(limit, account):
            raise limit.build_error(limit.window_seconds - int(self._clock().timestamp()) % limit.window_seconds)
