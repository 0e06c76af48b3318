"""Writes the Delta log one object at a time, and reads the table after each."""

import json
from datetime import UTC, datetime
from itertools import product
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from offramp.engine.warehouse.paths import get_table_directory
from offramp.engine.warehouse.plan import FileEntry, TableEntry, TableField
from offramp.formats.delta_log import CHECKPOINT_INTERVAL, build_log_objects, choose_next_version
from tests.support.delta import connect_delta_duckdb, read_delta_table

NOW = datetime(2027, 1, 5, tzinfo=UTC)
ARROW_TYPES = {"long": pa.int64(), "string": pa.string()}


@pytest.fixture(scope="module")
def database():
    return connect_delta_duckdb()


@pytest.fixture
def destination(tmp_path, database):
    return Destination(tmp_path, database)


class Destination:
    """A table with one column, `id`, and one row in each data file."""

    def __init__(self, root, database, name="users", *, allows_overwrite=True):
        self.root, self.database, self.name, self.allows_overwrite = root, database, name, allows_overwrite
        self.directory = get_table_directory(name)
        self.log_directory = root / self.directory / "_delta_log"
        self.log_directory.mkdir(parents=True)
        self.written_ids = []

    def write_data_files(self, version, ids, column_type="long"):
        files = []
        for row_id in ids:
            path = f"{self.directory}part {row_id}%41+{column_type}.parquet"
            pq.write_table(pa.table({"id": pa.array([row_id], ARROW_TYPES[column_type])}), self.root / path)
            files.append(FileEntry(path=path, row_count=1, size=(self.root / path).stat().st_size, sha256=""))
        fields = [TableField(name="id", type=column_type)]
        self.written_ids.append(sorted(ids))
        return TableEntry(
            name=self.name, version=version, row_count=len(ids), is_changed=True, fields=fields, files=files
        )

    def deliver_version(self, version, ids, previous, column_type="long", object_count=None):
        """Write the first `object_count` log objects of a version, check the table after each, return the state."""
        table = self.write_data_files(version, ids, column_type)
        for log_object in build_log_objects(self.directory, table, previous, NOW)[:object_count]:
            path = self.root / log_object.path
            assert log_object.is_pointer or not path.exists()
            if self.allows_overwrite or not path.exists():
                path.write_bytes(log_object.content)
            assert self.read_ids() == sorted(ids)
            assert self.replay_consecutive_entries() in [None, *self.written_ids]
        return table

    def read_ids(self):
        return sorted(row["id"] for row in read_delta_table(self.root / self.directory, self.database))

    def replay_consecutive_entries(self):
        """Return the ids that Trino and Athena read: from `_last_checkpoint` up to the first missing entry."""
        if not (pointer_path := self.log_directory / "_last_checkpoint").exists():
            return None
        pointer = json.loads(pointer_path.read_bytes())
        version = pointer["version"]
        actions = pq.read_table(self.log_directory / f"{version:020}.checkpoint.parquet").to_pylist()
        assert len(actions) == pointer["size"]
        while (entry_path := self.log_directory / f"{(version := version + 1):020}.json").exists():
            actions += map(json.loads, entry_path.read_text().splitlines())
        paths = set()
        for action in actions:
            if action.get("add"):
                paths.add(action["add"]["path"])
            elif action.get("remove"):
                paths.remove(action["remove"]["path"])
        return sorted(pq.read_table(self.root / self.directory / unquote(path))["id"][0].as_py() for path in paths)


@pytest.mark.parametrize("version", [0, 7, choose_next_version(None, None, NOW)])
def test_a_log_starts_at_any_version(destination, version):
    first = destination.deliver_version(version, [1, 2], None)
    assert destination.replay_consecutive_entries() == [1, 2]
    destination.deliver_version(version + 1, [2, 3], first)
    assert destination.replay_consecutive_entries() == [2, 3]


def test_the_next_version_is_one_entry_with_the_difference(destination):
    first, second = destination.write_data_files(1, [1, 2]), destination.write_data_files(2, [2, 3])
    (entry,) = build_log_objects(destination.directory, second, first, NOW)
    actions = [json.loads(line).popitem() for line in entry.content.splitlines()]
    assert [(name, body.get("path")) for name, body in actions] == [
        ("commitInfo", None),
        ("protocol", None),
        ("metaData", None),
        ("remove", "part%201%2541%2Blong.parquet"),
        ("add", "part%203%2541%2Blong.parquet"),
    ]
    assert build_log_objects(destination.directory, second, second, NOW) == []
    with pytest.raises(ValueError, match="version=1 is below previous version=2"):
        build_log_objects(destination.directory, first, second, NOW)


@pytest.mark.long
@pytest.mark.parametrize("allows_overwrite", [True, False])
@pytest.mark.parametrize(("first_count", "second_count"), list(product(range(4), repeat=2)))
def test_a_version_is_right_whatever_arrived_of_two_failed_attempts(
    tmp_path, database, first_count, second_count, allows_overwrite
):
    destination = Destination(tmp_path, database, allows_overwrite=allows_overwrite)
    version = choose_next_version(None, None, NOW) + CHECKPOINT_INTERVAL - 1  # the next one has a checkpoint
    committed = destination.deliver_version(version, [1, 2], None)
    for ids, object_count in [([1, 3], first_count), ([2, 4], second_count), ([1, 5], None)]:
        version = choose_next_version(committed.version, version, NOW)
        table = destination.deliver_version(version, ids, committed, object_count=object_count)
    destination.deliver_version(choose_next_version(version, version, NOW), [5, 6], table)
    assert destination.replay_consecutive_entries() == [5, 6] or not allows_overwrite


@pytest.mark.parametrize("object_count", [0, 1])
def test_a_version_is_right_whether_or_not_the_failed_attempt_arrived(destination, object_count):
    version = choose_next_version(None, None, NOW)
    committed = destination.deliver_version(version, [1, 2], None)
    destination.deliver_version(version + 1, [1, 3], committed, object_count=object_count)
    destination.deliver_version(choose_next_version(version, version + 1, NOW), [2, 4], committed)
    assert destination.replay_consecutive_entries() == [2, 4]


@pytest.mark.parametrize("version", [2, 5])
def test_a_schema_change_replaces_the_schema(destination, version):
    first = destination.deliver_version(1, [1, 2], None)
    destination.deliver_version(version, ["a"], first, "string")


def test_a_table_starts_empty_and_becomes_empty(destination):
    table = None
    for version, ids in [(1, []), (2, [1]), (3, []), (4, [2]), (7, [])]:
        table = destination.deliver_version(version, ids, table)


@pytest.mark.parametrize("allows_overwrite", [True, False])
def test_a_prefix_that_was_used_before_shows_only_the_new_rows(tmp_path, database, allows_overwrite):
    destination = Destination(tmp_path, database, allows_overwrite=allows_overwrite)
    first = destination.deliver_version(choose_next_version(None, None, NOW), [1], None)
    destination.deliver_version(first.version + 1, [1, 2], first)
    restarted = destination.deliver_version(choose_next_version(None, None, NOW.replace(second=1)), [3], None)
    destination.deliver_version(restarted.version + 1, [4], restarted)


@pytest.mark.long
def test_a_reader_needs_no_entry_before_the_last_checkpoint(destination):
    table = None
    for version in range(CHECKPOINT_INTERVAL - 2, CHECKPOINT_INTERVAL + 2):
        table = destination.deliver_version(version, [0, version], table)
    for path in destination.log_directory.iterdir():
        if path.name < f"{CHECKPOINT_INTERVAL:020}":
            path.unlink()
    assert destination.read_ids() == destination.replay_consecutive_entries() == [0, CHECKPOINT_INTERVAL + 1]


@pytest.mark.long
@pytest.mark.parametrize("name", ["billing.Line Items", "a/b", "..", "größe~%41", "_migrations"])
def test_a_table_name_that_needs_encoding(tmp_path, database, name):
    Destination(tmp_path, database, name).deliver_version(1, [1], None)
