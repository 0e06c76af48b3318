"""The checksum windows of a run's new days, computed from the rows that were written.

The database would need another scan for them. And since they describe the files and not the plan, an event that was
absent while its file was built differs from the ledger in the next run.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

from offramp.engine.warehouse.fingerprints import CHECKSUM_MODULUS, Fingerprints
from offramp.engine.warehouse.ledger import CHECKSUM_WINDOW_MS, WindowRecord


def pack_windows(fingerprints: Fingerprints, received_at_ms: Sequence[int], cutoff_ms: int | None) -> "array[int]":
    """Return the number, the row count and the checksum of each window of one file since `cutoff_ms`, concatenated."""
    packed_windows = array("q")
    if cutoff_ms is None or max(received_at_ms, default=0) < cutoff_ms:
        return packed_windows
    fingerprints_by_window = defaultdict(list)
    for fingerprint, epoch_ms in zip(fingerprints, received_at_ms, strict=True):
        if epoch_ms >= cutoff_ms:
            fingerprints_by_window[epoch_ms // CHECKSUM_WINDOW_MS].append(fingerprint)
    for window_number, values in fingerprints_by_window.items():
        packed_windows.extend((window_number, len(values), sum(values) % CHECKSUM_MODULUS))
    return packed_windows


def merge_windows(day_number: int, packed_windows: "array[int]") -> Iterator[WindowRecord]:
    """Yield a record for each window in `packed_windows`, which are those of all files of one app and day."""
    totals: dict[int, tuple[int, int]] = {}
    for window_number, row_count, checksum in zip(*(packed_windows[start::3] for start in range(3)), strict=True):
        previous_count, previous_checksum = totals.get(window_number, (0, 0))
        totals[window_number] = previous_count + row_count, (previous_checksum + checksum) % CHECKSUM_MODULUS
    for window_number, (row_count, checksum) in totals.items():
        yield day_number, window_number * CHECKSUM_WINDOW_MS, checksum, row_count
