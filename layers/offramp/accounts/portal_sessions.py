"""Portal authentication: a single-use link, and the session for which it is exchanged."""

import base64
import re
import secrets
from contextlib import suppress
from datetime import datetime, timedelta

from pydantic import ConfigDict, Field, HttpUrl

from offramp.accounts.actors import Actor, ActorKind, Capability
from offramp.accounts.callers import Caller
from offramp.accounts.status import raise_if_error
from offramp.accounts.token_hashing import hash_token
from offramp.aws.record_store import DeleteRecord, Record, RecordStore, RecordT, retry_on_conflict
from offramp.common.clock import Clock
from offramp.common.models import JsonModel, Timestamp
from offramp.errors import Code, OfframpError

LINK_TTL = timedelta(minutes=5)
# A session keeps the role that the host sent, so this also bounds how long it outlasts a role change.
SESSION_TTL = timedelta(hours=1)
# How long the error page of a used or expired link can still link back to the host.
_EXPIRED_LINK_RETENTION = timedelta(days=1)

# A token begins with its account, so that its record is stored in the account's partition and deleted with it.
_TOKEN_PATTERN = re.compile(r"(?P<account>[\w-]{1,2000})\.[0-9a-f]{64}", re.ASCII)


class LinkRequest(JsonModel):
    model_config = ConfigDict(extra="forbid")

    return_url: HttpUrl | None = Field(default=None, description="Where the page's link back to the host leads.")


class PortalLink(JsonModel):
    """Redirect the user's browser to it. It works once."""

    url: str
    expires_at: Timestamp


class _TokenRecord(Record):
    """Its id is the hash of its token."""

    TRANSIENT = True

    actor: Actor
    return_url: str | None
    expires_at: Timestamp

    @property
    def ttl_at(self) -> datetime:
        return self.expires_at


class PortalLinkRecord(_TokenRecord):
    KIND = "portal-link"


class PortalReturnUrl(Record):
    """Outlives the link with the same id, and grants no access."""

    KIND = "portal-return"
    TRANSIENT = True

    return_url: str
    retain_until: Timestamp

    @property
    def ttl_at(self) -> datetime:
        return self.retain_until


class PortalSession(_TokenRecord):
    KIND = "portal-session"


class PortalSessionManager:
    def __init__(self, records: RecordStore, public_url: str, clock: Clock) -> None:
        self._records = records
        self._clock = clock
        self.portal_url = f"{public_url.rstrip('/')}/portal"

    @retry_on_conflict
    def create_link(self, caller: Caller, return_url: HttpUrl | None) -> PortalLink:
        if caller.actor.kind is not ActorKind.USER:
            raise OfframpError(Code.FORBIDDEN, "The portal is for users. Name the signed-in user as the actor.")
        caller.require_capability(Capability.READ_WAREHOUSE)
        raise_if_error(caller.account_status.service_access_error)
        token = _generate_token(caller.account)
        link = PortalLinkRecord(
            account=caller.account,
            id=hash_token(token),
            actor=caller.actor,
            return_url=str(return_url) if return_url else None,
            expires_at=self._clock() + LINK_TTL,
        )
        self._records.commit(link, *_build_return_records(link), *caller.get_commit_conditions())
        return PortalLink(url=f"{self.portal_url}/enter?link={token}", expires_at=link.expires_at)

    @retry_on_conflict
    def open_session(self, link_token: str) -> str:
        """Consume the link of `link_token`, and return the token of a new session."""
        if (link := self._find_record(PortalLinkRecord, link_token)) is None:
            raise OfframpError(Code.LINK_EXPIRED, "This link has expired or was already used.")
        token = _generate_token(link.account)
        session = PortalSession(
            account=link.account,
            id=hash_token(token),
            actor=link.actor,
            return_url=link.return_url,
            expires_at=self._clock() + SESSION_TTL,
        )
        self._records.commit(DeleteRecord(link), session)
        return token

    def get_session(self, token: str) -> PortalSession:
        """Return the session of `token`. Raises LINK_EXPIRED if it is unknown or has expired."""
        if (session := self._find_record(PortalSession, token)) is None:
            raise OfframpError(Code.LINK_EXPIRED, "Your session has ended.")
        return session

    def find_return_url(self, link_token: str) -> str | None:
        """Return the `return_url` of the link of `link_token`, also after the link was used or has expired."""
        record = self._find_record(PortalReturnUrl, link_token)
        return record.return_url if record else None

    def end_sessions(self, caller: Caller) -> None:
        """Delete all links and sessions of the account, as when the host removes or demotes a user.

        The account's other users only have to open the portal again.
        """
        caller.require_capability(Capability.ADMINISTER_ACCOUNT)
        self.delete_sessions(caller.account)

    def delete_sessions(self, account: str) -> None:
        for record_type in (PortalLinkRecord, PortalSession):
            self._records.delete_account_records(account, record_type)

    def _find_record(self, record_type: type[RecordT], token: str) -> RecordT | None:
        account = _parse_account(token)
        return self._records.get_record(record_type, account, hash_token(token)) if account else None


def _build_return_records(link: PortalLinkRecord) -> list[PortalReturnUrl]:
    if link.return_url is None:
        return []
    retain_until = link.expires_at + _EXPIRED_LINK_RETENTION
    return [PortalReturnUrl(account=link.account, id=link.id, return_url=link.return_url, retain_until=retain_until)]


def _generate_token(account: str) -> str:
    return f"{base64.urlsafe_b64encode(account.encode()).decode().rstrip('=')}.{secrets.token_hex(32)}"


def _parse_account(token: str) -> str | None:
    """Return the account that `token` begins with, or None if the token is malformed."""
    if match := _TOKEN_PATTERN.fullmatch(token):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(match["account"] + "==").decode()
    return None
