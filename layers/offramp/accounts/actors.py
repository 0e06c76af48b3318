"""Actors and their capabilities."""

import re
from enum import Enum, StrEnum, auto
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict

from offramp.common.models import JsonModel
from offramp.errors import Code, OfframpError


class ActorKind(StrEnum):
    USER = "user"
    API_TOKEN = "api_token"
    HOST = "host"  # the vendor's application, on no user's behalf
    EXPORT_KEY = "export_key"
    READ_KEY = "read_key"
    SCHEDULE = "schedule"


class Capability(Enum):
    READ_WAREHOUSE = auto()
    MANAGE_WAREHOUSE = auto()
    DOWNLOAD_TABLES = auto()
    EXPORT_ALL_DATA = auto()
    ADMINISTER_ACCOUNT = auto()

    @property
    def granted_to(self) -> str:
        """The actors that have the capability, as a noun phrase for an error message."""
        return _GRANTEE_DESCRIPTIONS[self]


_GRANTEE_DESCRIPTIONS = {
    Capability.READ_WAREHOUSE: "owners, admins and those with data.export",
    Capability.MANAGE_WAREHOUSE: "owners, admins and users with warehouse.manage (never API tokens)",
    Capability.DOWNLOAD_TABLES: "owners, admins and users with warehouse.manage (never API tokens)",
    Capability.EXPORT_ALL_DATA: "owners and admins",
    Capability.ADMINISTER_ACCOUNT: "owners, admins and the host",
}


def _normalize_whitespace(raw_value: object) -> object:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", raw_value).strip() if isinstance(raw_value, str) else raw_value


# Replaces each run of whitespace and control characters with one space. Names appear in mail, and pass through
# PostgreSQL into every later export, which would fail on a NUL.
SINGLE_LINE = BeforeValidator(_normalize_whitespace)


class ActorIdentity(JsonModel):
    # Generated clients depend on the OpenAPI schema name, which pydantic takes from `__qualname__`.
    __qualname__ = "Who"
    model_config = ConfigDict(title="Who")

    kind: ActorKind
    id: Annotated[str, SINGLE_LINE]
    name: Annotated[str, SINGLE_LINE] | None = None


class Actor(ActorIdentity):
    role: str | None = None
    permissions: frozenset[str] = frozenset()

    @property
    def identity(self) -> ActorIdentity:
        return ActorIdentity(kind=self.kind, id=self.id, name=self.name)

    def require_capability(self, capability: Capability) -> None:
        if not self.has_capability(capability):
            raise OfframpError(
                Code.FORBIDDEN, f"Only {capability.granted_to} may do this. Ask one of the account's admins."
            )

    def has_capability(self, capability: Capability) -> bool:
        is_user = self.kind is ActorKind.USER
        if is_user and self.role in ("owner", "admin"):
            return True
        if self.kind is ActorKind.READ_KEY:
            return capability in (Capability.READ_WAREHOUSE, Capability.DOWNLOAD_TABLES)
        match capability:
            case Capability.MANAGE_WAREHOUSE | Capability.DOWNLOAD_TABLES:
                return is_user and "warehouse.manage" in self.permissions
            case Capability.READ_WAREHOUSE:
                return "data.export" in self.permissions or self.has_capability(Capability.MANAGE_WAREHOUSE)
            case Capability.EXPORT_ALL_DATA:
                return self.kind is ActorKind.EXPORT_KEY
            case Capability.ADMINISTER_ACCOUNT:
                return self.kind is ActorKind.HOST


SCHEDULE_IDENTITY = ActorIdentity(kind=ActorKind.SCHEDULE, id="schedule")
