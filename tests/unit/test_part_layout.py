"""Properties of the part layout and of the file names, for arbitrary tables."""

from hypothesis import given, settings
from hypothesis import strategies as st

from offramp.common.sizing import ZERO_SIZE, DataSize
from offramp.engine.full.file_names import build_file_names, build_file_stems
from offramp.engine.full.part_layout import assign_parts

LIMIT = DataSize(row_count=100, byte_count=1000)
RANGE_SIZES = st.lists(st.builds(DataSize, st.integers(1, 100), st.integers(1, 1200)), max_size=8)
deterministic_settings = settings(max_examples=300, derandomize=True, deadline=None, database=None)


class FakeKeyRanges:
    """Its conditions are the start and stop index of the ranges that they select."""

    def __init__(self, sizes):
        self.sizes = sizes

    def build_condition(self, span):
        return f"{span.start} {span.stop}"


@deterministic_settings
@given(st.lists(RANGE_SIZES, max_size=8))
def test_each_range_is_assigned_once_in_order_and_no_part_is_oversized_or_unnecessary(tables):
    table_sizes = [sum(range_sizes, ZERO_SIZE) for range_sizes in tables]
    parts = assign_parts(table_sizes, lambda table_index: FakeKeyRanges(tables[table_index]), LIMIT)

    def list_ranges(slices):
        """Return the table index and range index of each range in `slices`."""
        ranges = []
        for table_slice in slices:
            if table_slice.condition == "true":
                span = range(len(tables[table_slice.table_index]))
            else:
                span = range(*map(int, table_slice.condition.split()))
            ranges += [(table_slice.table_index, range_index) for range_index in span]
        return ranges

    slices = [table_slice for part in parts for table_slice in part]
    assert list_ranges(slices) == [
        (table_index, range_index) for table_index, sizes in enumerate(tables) for range_index in range(len(sizes))
    ]
    for table_index in range(len(tables)):
        sequences = [table_slice.sequence for table_slice in slices if table_slice.table_index == table_index]
        assert sequences == list(range(1, max(len(sequences), 1) + 1))
    sizes_by_part = [[tables[table_index][index] for table_index, index in list_ranges(part)] for part in parts]
    for sizes, next_sizes in zip(sizes_by_part, [*sizes_by_part[1:], None], strict=True):
        assert sum(sizes, ZERO_SIZE).fits_within(LIMIT) or len(sizes) == 1
        assert next_sizes is None or not sum(sizes, next_sizes[0]).fits_within(LIMIT)


@deterministic_settings
@given(st.lists(st.text("aA./\\~%20 ", min_size=1, max_size=7), unique=True, max_size=8))
def test_file_names_are_unique_and_stay_in_their_directory(table_names):
    paths = [build_file_names(stem, sequence)[0] for stem in build_file_stems(table_names) for sequence in (1, 2)]
    assert len({path.casefold() for path in paths}) == len(paths)
    assert all(path.count("/") == 1 and "\\" not in path and "/." not in path for path in paths)
