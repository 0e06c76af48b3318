"""The outbox for mail to an account's admins.

A mail is committed atomically with the change that it reports, so a crash or an outage only delays it.
"""

from contextlib import suppress
from datetime import datetime, timedelta

from pydantic import Field

from offramp.accounts.lookup import AccountLookup
from offramp.aws.errors import AwsError
from offramp.aws.messaging import MailSender
from offramp.aws.record_store import DeleteRecord, QueueEntry, Record, RecordStore, WriteConflictError
from offramp.aws.telemetry import log_exception
from offramp.common.clock import Clock
from offramp.common.ids import generate_id
from offramp.common.models import Timestamp
from offramp.common.storage_ids import parse_account_id
from offramp.errors import OfframpError

UNSENT_QUEUE = "unsent"
MAIL_TTL = timedelta(days=3)
# After a worker claims a mail, no other worker sends it for this long.
_CLAIM_DURATION = timedelta(minutes=2)
_MALFORMED_ADDRESS_CODE = "InvalidParameterValue"


class Mail(Record):
    KIND = "mail"

    created_at: Timestamp = Field(alias="at")
    next_attempt_at: Timestamp = Field(alias="nextTryAt")
    subject: str
    body: str
    pending_recipients: list[str] | None = Field(default=None, alias="to")  # None means all admins

    @property
    def queue_entry(self) -> QueueEntry:
        return QueueEntry(UNSENT_QUEUE, self.next_attempt_at)

    @property
    def ttl_at(self) -> datetime:
        return self.created_at + MAIL_TTL


class MailOutbox:
    def __init__(self, records: RecordStore, mail_sender: MailSender, accounts: AccountLookup, clock: Clock) -> None:
        self._records = records
        self._mail_sender = mail_sender
        self._accounts = accounts
        self._clock = clock

    def build_mail(self, account: str, subject: str, body: str) -> Mail:
        """Return an unsaved mail, to be committed with the change that it reports."""
        now = self._clock()
        return Mail(
            account=account,
            id=generate_id(now),
            created_at=now,
            next_attempt_at=now,
            subject=subject,
            body=f"{body}\nAccount: {parse_account_id(account)}\n",
        )

    def send_pending_mail(self, account: str) -> None:
        """Send `account`'s due mail. Errors are logged, not raised: the reconciler retries what is left."""
        try:
            for mail in self._records.query_records(Mail, account):
                if mail.next_attempt_at <= self._clock():
                    self.send_mail(mail)
        except (OfframpError, AwsError) as error:
            log_exception(error)

    def send_mail(self, mail: Mail) -> None:
        """Send `mail` at least once to each recipient, separately, so that none sees another's address."""
        with suppress(WriteConflictError):
            claimed_mail = self._records.save_record(
                mail.copy_with_changes(next_attempt_at=self._clock() + _CLAIM_DURATION)
            )
            recipients = mail.pending_recipients or self._accounts.list_admin_addresses(mail.account)
            pending_recipients = [recipient for recipient in recipients if not self._try_send(mail, recipient)]
            if pending_recipients:
                self._records.commit(claimed_mail.copy_with_changes(pending_recipients=pending_recipients))
            else:
                self._records.commit(DeleteRecord(claimed_mail))

    def _try_send(self, mail: Mail, recipient: str) -> bool:
        """Return False if `recipient` needs another attempt. A malformed address does not: it would fail again."""
        try:
            self._mail_sender.send_email(recipient, mail.subject, mail.body)
        except AwsError as error:
            log_exception(error)
            return error.code == _MALFORMED_ADDRESS_CODE
        return True
