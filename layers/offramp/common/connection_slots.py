"""Division of the stack's connection cap into pools. Each database connection requires a lease on one slot."""

from dataclasses import dataclass
from typing import Self

MIN_CONNECTION_CAP = 4


@dataclass(frozen=True)
class ConnectionPools:
    """The slot numbers that each kind of connection can lease."""

    lookups: range  # queries that take milliseconds: an account's plan, its admins, the lock monitor's poll
    snapshot_holders: range  # one slot for each running full export
    full: range  # the warehouse slots plus one for each snapshot holder, so that every held snapshot can get a reader
    warehouse: range

    @property
    def max_tasks_per_run(self) -> int:
        """Half of the warehouse pool, so that one large account does not starve the others."""
        return (len(self.warehouse) + 1) // 2

    @classmethod
    def from_cap(cls, connection_cap: int) -> Self:
        if connection_cap < MIN_CONNECTION_CAP:
            raise ValueError(f"The connection cap must be at least {MIN_CONNECTION_CAP}, not {connection_cap}.")
        lookup_count, holder_count = max(1, connection_cap // 8), max(1, connection_cap // 5)
        return cls(
            lookups=range(lookup_count),
            snapshot_holders=range(lookup_count, lookup_count + holder_count),
            full=range(lookup_count + holder_count, connection_cap),
            warehouse=range(lookup_count + 2 * holder_count, connection_cap),
        )
