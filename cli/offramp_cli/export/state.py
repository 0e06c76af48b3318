"""What `export events` and `export tables` store in their output directory, which they can share."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import ClassVar, Literal, TypeVar

from filelock import FileLock, Timeout
from pydantic import Field, ValidationError

from offramp.common.models import JsonModel
from offramp.engine.warehouse.ledger import Ledger
from offramp.engine.warehouse.plan import EventFormat, TableEntry
from offramp.engine.warehouse.table_ledger import TableLedger
from offramp.errors import Code, OfframpError
from offramp_cli.export.directory_owner import DirectoryOwner
from offramp_cli.export.output_directory import SYNC_STATE_DIRECTORY, OutputDirectory

_LOCK_PATH = ".offramp/lock"


class DirectoryState(JsonModel):
    PATH: ClassVar[str]
    SUBJECT: ClassVar[str]  # in error messages

    version: Literal[1] = 1
    account: str
    owner: DirectoryOwner | None = Field(default=None, exclude_if=lambda owner: owner is None)


class ExportState(DirectoryState):
    PATH = ".offramp/state.json"
    SUBJECT = "events"

    start_day: date
    format: EventFormat = Field(default="ndjson", exclude_if=lambda name: name == "ndjson")
    next_file_number: int = Field(default=0, alias="nextNumber")
    ledger: Ledger = Ledger()


class TableExportState(DirectoryState):
    """A file of its own, because release 0.1.0 would drop unknown keys from the events' state."""

    PATH = ".offramp/tables.json"
    SUBJECT = "tables"

    ledger: TableLedger = TableLedger()
    published: dict[str, TableEntry] = {}  # as in the manifest of the run that committed `ledger`
    reserved_versions: dict[str, int] = {}


StateT = TypeVar("StateT", bound=DirectoryState)


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    if (output_directory / SYNC_STATE_DIRECTORY).exists():
        raise OfframpError(Code.CONFLICT, f"{output_directory} is maintained by `offramp sync`. Choose another --out.")
    try:
        lock = FileLock(output_directory / _LOCK_PATH).acquire(blocking=False)
    except Timeout:
        raise OfframpError(
            Code.CONFLICT, f"Another export is writing to {output_directory}. Wait for it to finish."
        ) from None
    with lock:
        yield


def load_state(state_type: type[StateT], output_directory: Path, account: str) -> StateT | None:
    """Return the state stored in `output_directory`, if any. Raises CONFLICT unless it belongs to `account`."""
    state_path = output_directory / state_type.PATH
    try:
        state = state_type.model_validate_json(state_path.read_bytes()) if state_path.exists() else None
    except ValidationError:
        raise OfframpError(
            Code.CONFLICT, f"{state_path} is damaged or from a later release. Delete it to export everything again."
        ) from None
    if state and state.account != account:
        raise OfframpError(
            Code.CONFLICT,
            f"{output_directory} holds the {state.SUBJECT} of account {state.account}. Choose another --out.",
        )
    return state


def save_state(output: OutputDirectory, state: StateT) -> StateT:
    output.write_file(state.PATH, state.model_dump_json().encode())
    return state
