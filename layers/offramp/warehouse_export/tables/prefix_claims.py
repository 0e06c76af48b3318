"""Limits a prefix in a customer's bucket to one account's tables: two accounts would overwrite each other's log.

A run claims the prefix once it has written there, so that nobody can claim a prefix without write access. The claim
lasts until the account is deleted.
"""

from offramp.aws.record_store import Change, DeleteRecord, Record, RecordStore, retry_on_conflict
from offramp.errors import Code, OfframpError
from offramp.formats.hashing import hash_text
from offramp.warehouse_export.tables.models import TableExportState, get_table_export_state


class PrefixClaim(Record):
    KIND = "claim"
    SPACE = "prefix"

    location_hash: str

    @property
    def owner(self) -> str:
        return self.location_hash


def check_location_claim(records: RecordStore, account: str, location: str) -> bool:
    """Raise CONFLICT if another account has claimed `location`. Return whether `account` has."""
    claim = records.get_record(PrefixClaim, hash_text(location))
    if claim and claim.account != account:
        message = "This folder receives the tables of another account. Choose a different folder."
        raise OfframpError(Code.CONFLICT, message, field="destination.folder")
    return claim is not None


def build_claim_changes(records: RecordStore, state: TableExportState, location: str) -> list[Change]:
    """Return the changes that save `state` and claim `location`. Raises CONFLICT if another account has claimed it."""
    if check_location_claim(records, state.account, location):
        return [state]
    location_hash = hash_text(location)
    return [
        state.copy_with_changes(claimed_location_hashes=[*state.claimed_location_hashes, location_hash]),
        PrefixClaim(account=state.account, location_hash=location_hash),
    ]


@retry_on_conflict
def delete_claims(records: RecordStore, account: str) -> None:
    for location_hash in get_table_export_state(records, account).claimed_location_hashes:
        if (claim := records.get_record(PrefixClaim, location_hash)) and claim.account == account:
            records.commit(DeleteRecord(claim))
