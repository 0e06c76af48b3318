"""Identifies a request's caller: a key, or the host on behalf of an actor."""

from collections.abc import Mapping
from functools import partial
from urllib.parse import unquote

from aws_lambda_powertools.utilities.data_classes.common import BaseProxyEvent

from offramp.accounts.actors import Actor, ActorKind
from offramp.accounts.callers import Caller
from offramp.accounts.keys import KeyManager
from offramp.aws.telemetry import logger
from offramp.errors import Code, OfframpError
from offramp_functions.api.account_paths import parse_account_segment, reject_ambiguous_path, validate_account_headers
from offramp_functions.bootstrap import get_service_context

MAX_HEADER_LENGTH = 1_000
ACTOR_KINDS = (ActorKind.USER, ActorKind.API_TOKEN, ActorKind.HOST)
ACTOR_HEADERS = {
    "Offramp-Actor-Kind": "user, api_token, or host for the application itself.",
    "Offramp-Actor-Id": "The user's or token's id in the host. Not required for host.",
    "Offramp-Actor-Role": "The actor's role in the account. Users with the role owner or admin have full access.",
    "Offramp-Actor-Permissions": "Comma-separated. Only warehouse.manage and data.export are evaluated.",
    "Offramp-Actor-Name": "For the audit log; percent-encoded UTF-8.",
}


def authenticate_key(event: BaseProxyEvent) -> Caller:
    """Return the caller for the export key in `event`, and add its account to the log context."""
    return _authenticate_bearer(event, get_service_context().export_keys)


def authenticate_read_key(event: BaseProxyEvent) -> Caller:
    """Like `authenticate_key`, for a read key."""
    return _authenticate_bearer(event, get_service_context().read_keys)


def _authenticate_bearer(event: BaseProxyEvent, keys: KeyManager) -> Caller:
    caller = keys.authenticate_key(event.headers.get("authorization"))
    logger.append_keys(account=caller.account)
    return caller


def authenticate_host(event: BaseProxyEvent, encoded_account_id: str) -> Caller:
    """Return the caller for the actor headers in `event`, and add its account to the log context."""
    account_id = parse_account_segment(encoded_account_id)
    is_confirmed = validate_account_headers(event.headers, account_id)
    validate_path = None if is_confirmed else partial(reject_ambiguous_path, event.http_method, event.path, account_id)
    caller = get_service_context().accounts.create_host_caller(account_id, parse_actor(event.headers), validate_path)
    logger.append_keys(account=caller.account)
    return caller


def parse_actor(headers: Mapping[str, str]) -> Actor:
    kind, actor_id, role, permissions, name = (_read_header(headers, header_name) for header_name in ACTOR_HEADERS)
    kind = kind.lower().replace("-", "_").replace(" ", "_")
    if kind not in ACTOR_KINDS:
        message = f"Must be one of {', '.join(ACTOR_KINDS)}."
        raise OfframpError(Code.INVALID_REQUEST, message, field="Offramp-Actor-Kind")
    if not actor_id and kind != ActorKind.HOST:
        raise OfframpError(Code.INVALID_REQUEST, f"Required for the actor kind {kind}.", field="Offramp-Actor-Id")
    return Actor(
        kind=ActorKind(kind),
        id=actor_id or kind,
        name=unquote(name) or None,
        role=role.lower() or None,
        permissions=frozenset(permissions.lower().replace(",", " ").split()),
    )


def _read_header(headers: Mapping[str, str], name: str) -> str:
    value = str(headers.get(name) or "").strip()
    # The host may forward all of a user's permissions, not only Offramp's.
    max_length = MAX_HEADER_LENGTH * (8 if name.endswith("Permissions") else 1)
    if len(value) > max_length:
        raise OfframpError(Code.INVALID_REQUEST, f"Has {len(value)} characters; the limit is {max_length}.", field=name)
    return value
