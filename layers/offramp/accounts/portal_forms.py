"""What a portal session stores between requests: the result of each form, and secrets that are displayed once."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from offramp.accounts.portal_sessions import PortalSession
from offramp.aws.encryption import SecretCipher
from offramp.aws.record_store import ConditionCheck, DeleteRecord, Record, RecordStore, WriteConflictError
from offramp.common.clock import EPOCH, Clock
from offramp.common.models import Timestamp
from offramp.errors import Code, OfframpError

# Longer than the timeout of the functions that serve the portal, so an older submission without a result has crashed.
_MAX_ACTION_DURATION = timedelta(seconds=30)
_JOIN_TIMEOUT_SECONDS = 25
_POLL_INTERVAL_SECONDS = 0.1


class _SessionRecord(Record):
    """Its id begins with the id of its session, with which it expires."""

    TRANSIENT = True

    expires_at: Timestamp

    @property
    def ttl_at(self) -> datetime:
        return self.expires_at


class FormSubmission(_SessionRecord):
    KIND = "portal-form"

    updated_at: Timestamp
    result: str | None = None  # None while the action is in progress
    data_version: str | None = None  # read before the action began


@dataclass(frozen=True)
class ReuseCondition:
    """A result is reused only if it was stored at or after `not_before`, by a request with the same `data_version`."""

    not_before: datetime = EPOCH
    data_version: str | None = None

    def is_met_by(self, submission: FormSubmission) -> bool:
        return submission.updated_at >= self.not_before and submission.data_version == self.data_version


class DisplayedSecret(_SessionRecord):
    KIND = "portal-secret"

    encrypted_secret: str


class PortalFormStore:
    def __init__(self, records: RecordStore, cipher: SecretCipher, clock: Clock) -> None:
        self._records = records
        self._cipher = cipher
        self._clock = clock

    def run_action_once(
        self, session: PortalSession, submission_id: str, action: Callable[[], str], reuse_condition: ReuseCondition
    ) -> str:
        """Return the result of `action`, which is called only for the first request with `submission_id`.

        A concurrent request waits for that result. A result that fails `reuse_condition` is replaced. If `action`
        raises, nothing is stored, so the next request calls it again.
        """
        submission = self._claim_or_join(session, submission_id, reuse_condition)
        if submission.result is not None:
            return submission.result
        try:
            result = action()
        except Exception:
            with suppress(WriteConflictError):
                self._records.commit(DeleteRecord(submission))
            raise
        with suppress(WriteConflictError):  # the account was deleted
            self._records.commit(submission.copy_with_changes(result=result, updated_at=self._clock()))
        return result

    def find_result(self, session: PortalSession, submission_id: str) -> str | None:
        submission = self._records.get_record(FormSubmission, session.account, _build_id(session, submission_id))
        return submission.result if submission else None

    def save_secret(self, session: PortalSession, key_id: str, secret: str) -> None:
        """Store `secret` encrypted, until `delete_secret` is called or `session` expires."""
        record = DisplayedSecret(
            account=session.account,
            id=_build_id(session, key_id),
            expires_at=session.expires_at,
            encrypted_secret=self._cipher.encrypt_secret(secret, session.account),
        )
        self._records.commit(record, ConditionCheck(session))

    def load_secrets(self, session: PortalSession) -> dict[str, str]:
        """Return the secrets that `session` has saved, by key id."""
        id_prefix = _build_id(session, "")
        return {
            record.id.removeprefix(id_prefix): self._cipher.decrypt_secret(record.encrypted_secret, session.account)
            for record in self._records.query_records(DisplayedSecret, session.account, id_prefix=id_prefix)
        }

    def delete_secret(self, session: PortalSession, key_id: str) -> None:
        self._records.delete_records(DisplayedSecret, session.account, [_build_id(session, key_id)])

    def _claim_or_join(
        self, session: PortalSession, submission_id: str, reuse_condition: ReuseCondition
    ) -> FormSubmission:
        """Return either a submission with a reusable result, or one without a result that this request now owns."""
        record_id, deadline = _build_id(session, submission_id), time.monotonic() + _JOIN_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            stored, now = self._records.get_record(FormSubmission, session.account, record_id), self._clock()
            if stored and stored.result is not None and reuse_condition.is_met_by(stored):
                return stored
            if stored is None or stored.result is not None or now - stored.updated_at > _MAX_ACTION_DURATION:
                claim = FormSubmission(
                    account=session.account,
                    id=record_id,
                    revision=stored.revision if stored else None,
                    expires_at=session.expires_at,
                    updated_at=now,
                    data_version=reuse_condition.data_version,
                )
                with suppress(WriteConflictError):
                    return self._records.save_record(claim, ConditionCheck(session))
                if self._records.get_record(PortalSession, session.account, session.id) is None:
                    raise OfframpError(Code.LINK_EXPIRED, "Your session has ended.")
            time.sleep(_POLL_INTERVAL_SECONDS)
        raise OfframpError(Code.CONFLICT, "This form was already sent and has no result yet. Reload the page shortly.")


def _build_id(session: PortalSession, name: str) -> str:
    return f"{session.id}#{name}"
