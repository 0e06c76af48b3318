"""The objects under an account's `ledgers/` prefix: its ledger, and the segments that the ledger refers to."""

import secrets
from dataclasses import dataclass

from offramp.aws.object_store import ObjectNotFoundError, ObjectStore, build_prefix
from offramp.aws.telemetry import logger
from offramp.engine.warehouse.ledger import Ledger
from offramp.executions.models import Run
from offramp.warehouse_export.models import WarehouseConfig


@dataclass(frozen=True)
class ObjectSegmentStore:
    """Writes under the prefix of `run`, which the reconciler deletes if `run` fails."""

    objects: ObjectStore
    run: Run

    def generate_segment_name(self) -> str:
        return f"{self.run.id}/{secrets.token_hex(8)}.fingerprints"

    def write_segment(self, name: str, content: bytes) -> None:
        self.objects.put_object(build_prefix("ledgers", self.run.account) + name, content)

    def read_segment(self, name: str) -> bytes | None:
        try:
            return self.objects.get_object(build_prefix("ledgers", self.run.account) + name)
        except ObjectNotFoundError:
            logger.warning("A fingerprint segment does not exist; its events are exported again")
            return None


def load_committed_ledger(objects: ObjectStore, config: WarehouseConfig) -> Ledger:
    try:
        return Ledger.from_bytes(objects.get_object(config.ledger_key)) if config.ledger_key else Ledger()
    except ObjectNotFoundError:
        # Records restored from a backup refer to a deleted ledger. A restart duplicates rows but loses none.
        logger.warning("The ledger object does not exist; the export restarts from the start day")
        return Ledger()


def delete_superseded_objects(objects: ObjectStore, run: Run, ledger_key: str) -> None:
    """Delete the ledgers and segments of `run` and earlier runs that the committed `ledger_key` does not refer to.

    Keys sort by run, and a later ledger refers to no earlier segment that this one lacks. So a delayed repeat of this
    call deletes nothing that later runs need.
    """
    try:
        ledger = Ledger.from_bytes(objects.get_object(ledger_key))
    except ObjectNotFoundError:  # a later run has superseded it
        return
    account_prefix, run_prefix = build_prefix("ledgers", run.account), run.build_prefix("ledgers")
    used_keys = {ledger_key, *(account_prefix + name for name in ledger.segment_names.values())}
    objects.delete_prefix(
        account_prefix, key_filter=lambda key: (key < run_prefix or key.startswith(run_prefix)) and key not in used_keys
    )
