"""The maximum concurrency of each Map state.

Leased connection slots enforce the connection cap. These limits only keep the wait for a slot short.
"""

import math
from dataclasses import dataclass
from typing import Self

from offramp.common.connection_slots import ConnectionPools
from offramp.errors import Code, OfframpError

# These tasks hold no connection. The limit protects the request rate of the vendor's bucket.
MAX_CONCURRENT_ATTACHMENT_TASKS = 8


@dataclass(frozen=True)
class FanOut:
    max_concurrent_parts: int
    max_concurrent_files: int
    max_concurrent_accounts: int
    max_concurrent_rechecks: int

    @classmethod
    def from_connection_cap(cls, connection_cap: int) -> Self:
        try:
            pools = ConnectionPools.from_cap(connection_cap)
        except ValueError as error:
            raise OfframpError(Code.INVALID_REQUEST, str(error)) from None
        return cls(
            max_concurrent_parts=len(pools.full),
            max_concurrent_files=pools.max_tasks_per_run,
            # A run spends much of its time between steps, where it holds no connection.
            max_concurrent_accounts=3 * len(pools.warehouse),
            # A re-check scans without a pause, during the product's working hours.
            max_concurrent_rechecks=math.ceil(len(pools.warehouse) / 4),
        )
