"""An account's bearer tokens: export keys open its full export, and read keys its hosted warehouse export."""

import re
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from offramp.accounts.actors import SINGLE_LINE, Actor, ActorIdentity, ActorKind, Capability
from offramp.accounts.audit import Action, AuditDetails, AuditTrail
from offramp.accounts.callers import Caller, load_conditions_early
from offramp.accounts.lookup import AccountLookup
from offramp.accounts.status import raise_if_error
from offramp.accounts.token_hashing import hash_token
from offramp.aws.rate_limiter import RateLimit, RateLimiter
from offramp.aws.record_store import ConditionCheck, DeleteRecord, Record, RecordAddress, RecordStore, retry_on_conflict
from offramp.common.clock import Clock
from offramp.common.ids import generate_id
from offramp.common.models import JsonModel, Timestamp
from offramp.errors import Code, OfframpError

MAX_ACTIVE_KEYS = 50
MAX_VALID_DAYS = 365
MAX_NAME_LENGTH = 100

_EXPIRED_KEY_RETENTION = timedelta(days=400)
_REMEDIATION = "Ask the account's admin for a new one."
_BEARER_PATTERN = re.compile(r"\s*bearer\s+(([a-z]k_)[A-Za-z0-9]{64})\s*", re.IGNORECASE)


class KeyRequest(JsonModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH), SINGLE_LINE]
    valid_days: int = Field(default=30, ge=1, le=MAX_VALID_DAYS)


class Key(Record):
    name: str
    secret_hash: str
    created_at: Timestamp
    created_by: ActorIdentity
    expires_at: Timestamp
    revoked_at: Timestamp | None = None

    def get_status(self, now: datetime) -> Literal["active", "expired", "revoked"]:
        if self.revoked_at:
            return "revoked"
        return "active" if now < self.expires_at else "expired"

    @property
    def audit_details(self) -> AuditDetails:
        return {"key": self.id, "keyName": self.name}

    @property
    def ttl_at(self) -> datetime:
        return self.expires_at + _EXPIRED_KEY_RETENTION


class ExportKey(Key):
    KIND = "key"


class ReadKey(Key):
    """It has a record kind of its own, so that an earlier release cannot take it for an export key."""

    KIND = "read-key"


class KeyPointer(Record):
    """Maps the hash of a secret, which includes the prefix of its kind, to its key."""

    KIND = "pointer"
    SPACE = "key"

    secret_hash: str
    key_id: str = Field(alias="key")
    retain_until: Timestamp = Field(alias="keptUntil")

    @property
    def owner(self) -> str:
        return self.secret_hash

    @property
    def ttl_at(self) -> datetime:
        return self.retain_until


@dataclass(frozen=True, kw_only=True)
class KeyKind:
    record_type: type[Key]
    label: str
    secret_prefix: str
    actor_kind: ActorKind
    # An actor with it creates, lists and revokes these keys. The host may list and revoke them too.
    capability: Capability
    created_action: Action
    revoked_action: Action
    request_limit: RateLimit  # shared by an account's keys of this kind


EXPORT_KEYS = KeyKind(
    record_type=ExportKey,
    label="export key",
    secret_prefix="xk_",
    actor_kind=ActorKind.EXPORT_KEY,
    capability=Capability.EXPORT_ALL_DATA,
    created_action=Action.KEY_CREATED,
    revoked_action=Action.KEY_REVOKED,
    request_limit=RateLimit(counter_name="requests", description="requests", max_count=300, window_seconds=60),
)
READ_KEYS = KeyKind(
    record_type=ReadKey,
    label="read key",
    secret_prefix="wk_",
    actor_kind=ActorKind.READ_KEY,
    capability=Capability.MANAGE_WAREHOUSE,
    created_action=Action.READ_KEY_CREATED,
    revoked_action=Action.READ_KEY_REVOKED,
    request_limit=RateLimit(counter_name="read requests", description="requests", max_count=600, window_seconds=60),
)
_KINDS_BY_PREFIX = {kind.secret_prefix: kind for kind in (EXPORT_KEYS, READ_KEYS)}


class KeyManager:
    """Manages and authenticates the keys of one `kind`."""

    def __init__(
        self,
        kind: KeyKind,
        records: RecordStore,
        audit_trail: AuditTrail,
        accounts: AccountLookup,
        rate_limiter: RateLimiter,
        clock: Clock,
    ) -> None:
        self.kind = kind
        self._records = records
        self._audit_trail = audit_trail
        self._accounts = accounts
        self._rate_limiter = rate_limiter
        self._clock = clock

    @retry_on_conflict
    def create_key(self, caller: Caller, request: KeyRequest) -> tuple[Key, str]:
        """Return the new key and its secret. Only the secret's hash is stored."""
        caller.require_data_access(self.kind.capability)
        now, secret = self._clock(), self.kind.secret_prefix + secrets.token_hex(32)
        existing_keys = self._records.query_records(self.kind.record_type, caller.account)
        if sum(key.get_status(now) == "active" for key in existing_keys) >= MAX_ACTIVE_KEYS:
            message = f"An account can have {MAX_ACTIVE_KEYS} active {self.kind.label}s. Revoke one first."
            raise OfframpError(Code.CONFLICT, message)
        key = self.kind.record_type(
            account=caller.account,
            id=generate_id(now),
            name=request.name,
            secret_hash=hash_token(secret),
            created_at=now,
            created_by=caller.actor.identity,
            expires_at=now + timedelta(days=request.valid_days),
        )
        pointer = KeyPointer(account=key.account, secret_hash=key.secret_hash, key_id=key.id, retain_until=key.ttl_at)
        self._audit_trail.commit_action(caller, self.kind.created_action, key.audit_details, key, pointer)
        return key, secret

    def list_keys(self, caller: Caller) -> list[Key]:
        """Return the account's keys in every status, newest first."""
        self._require_list_access(caller)
        return list(self._records.query_records(self.kind.record_type, caller.account, newest_first=True))

    @retry_on_conflict
    def revoke_key(self, caller: Caller, key_id: str) -> Key:
        """Revoke the key and return it. Idempotent."""
        self._require_list_access(caller)
        if (key := self._records.get_record(self.kind.record_type, caller.account, key_id)) is None:
            raise OfframpError(Code.NOT_FOUND, "The account has no such key. List its keys for their ids.")
        if not key.revoked_at:
            key = key.copy_with_changes(revoked_at=self._clock())
            self._audit_trail.commit_action(caller, self.kind.revoked_action, key.audit_details, key)
        return key

    @retry_on_conflict
    def delete_keys(self, account: str) -> None:
        """Delete `account`'s keys and their pointers, which are stored outside the account's partition."""
        for key in self._records.query_records(self.kind.record_type, account):
            pointer = self._records.get_record(KeyPointer, key.secret_hash)
            self._records.commit(DeleteRecord(key), *([DeleteRecord(pointer)] if pointer else []))

    def authenticate_key(self, authorization: str | None) -> Caller:
        """Return the caller for the header value `authorization`, and count the request against its rate limit.

        Nothing is cached, so a revocation takes effect on the next request.
        """
        if not (authorization and authorization.strip()):
            message = f"Send the {self.kind.label} in the header Authorization: Bearer {self.kind.secret_prefix}…"
            raise OfframpError(Code.KEY_MISSING, message)
        match = _BEARER_PATTERN.fullmatch(authorization)
        if match and (sent_kind := _KINDS_BY_PREFIX.get(match[2].lower(), self.kind)).label != self.kind.label:
            raise OfframpError(
                Code.KEY_INVALID,
                f"This route accepts {self.kind.label}s ({self.kind.secret_prefix}…), not {sent_kind.label}s "
                f"({sent_kind.secret_prefix}…). Ask the account's admin for one.",
            )
        pointer = self._records.get_record(KeyPointer, hash_token(match[1].lower())) if match else None
        if pointer is None:
            raise self._build_unknown_key_error()
        key_address = RecordAddress(self.kind.record_type, pointer.account, pointer.key_id)
        with self._accounts.prefetch_status(pointer.account, key_address):
            key = self._get_active_key(pointer)
            get_conditions = load_conditions_early(lambda: [ConditionCheck(self._get_active_key(pointer))])
            self._rate_limiter.check_limit(self.kind.request_limit, key.account)
            account_status = self._accounts.get_account_status(key.account)
        raise_if_error(account_status.data_access_error)
        return Caller(Actor(kind=self.kind.actor_kind, id=key.id, name=key.name), account_status, get_conditions)

    def _require_list_access(self, caller: Caller) -> None:
        if not caller.actor.has_capability(Capability.ADMINISTER_ACCOUNT):
            caller.require_capability(self.kind.capability)

    def _build_unknown_key_error(self) -> OfframpError:
        message = f"The {self.kind.label} is unknown. Check that it is complete and follows the word Bearer."
        return OfframpError(Code.KEY_INVALID, f"{message} {_REMEDIATION}")

    def _get_active_key(self, pointer: KeyPointer) -> Key:
        if (key := self._records.get_record(self.kind.record_type, pointer.account, pointer.key_id)) is None:
            raise self._build_unknown_key_error()
        match key.get_status(self._clock()):
            case "revoked":
                raise OfframpError(Code.KEY_REVOKED, f"This key was revoked. {_REMEDIATION}")
            case "expired":
                raise OfframpError(Code.KEY_EXPIRED, f"This key expired on {key.expires_at:%Y-%m-%d}. {_REMEDIATION}")
            case "active":
                return key
