"""The host's routes for export keys and read keys."""

from typing import Literal

from aws_lambda_powertools.event_handler import Response
from aws_lambda_powertools.event_handler.router import APIGatewayHttpRouter
from pydantic import Field

from offramp.accounts.actors import ActorIdentity
from offramp.accounts.keys import Key, KeyManager, KeyRequest
from offramp.common.models import JsonModel, Timestamp
from offramp.warehouse_export.delta_sharing.names import SharingProfile, build_profile
from offramp_functions.api.authentication import authenticate_host
from offramp_functions.api.parameters import ACCOUNT_PATH, parse_record_id
from offramp_functions.api.responses import build_json_response
from offramp_functions.bootstrap import get_service_context

router = APIGatewayHttpRouter()
EXPORT_KEYS_PATH = f"{ACCOUNT_PATH}/export-keys"
READ_KEYS_PATH = f"{ACCOUNT_PATH}/warehouse/read-keys"


class KeyView(JsonModel):
    id: str
    name: str
    status: Literal["active", "expired", "revoked"]
    created_at: Timestamp
    created_by: ActorIdentity
    expires_at: Timestamp
    revoked_at: Timestamp | None


class NewKey(KeyView):
    secret: str = Field(description="Returned only in this response.")


class NewReadKey(NewKey):
    profile: SharingProfile


class KeyList(JsonModel):
    keys: list[KeyView]


@router.post(EXPORT_KEYS_PATH, operation_id="create_key", summary="Create an export key", status_code=201)
def create_key(account: str, request: KeyRequest) -> Response[NewKey]:
    return build_json_response(201, _create_key(get_service_context().export_keys, account, request))


@router.get(EXPORT_KEYS_PATH, operation_id="list_keys", summary="List export keys, newest first")
def list_keys(account: str) -> KeyList:
    return _list_keys(get_service_context().export_keys, account)


@router.delete(f"{EXPORT_KEYS_PATH}/<key>", operation_id="revoke_key", summary="Revoke an export key")
def revoke_key(account: str, key: str) -> KeyView:
    return _revoke_key(get_service_context().export_keys, account, key)


@router.post(READ_KEYS_PATH, operation_id="create_read_key", summary="Create a read key", status_code=201)
def create_read_key(account: str, request: KeyRequest) -> Response[NewReadKey]:
    context = get_service_context()
    key = _create_key(context.read_keys, account, request)
    profile = build_profile(context.settings.public_url, key.secret, key.expires_at)
    return build_json_response(201, NewReadKey(**dict(key), profile=profile))


@router.get(READ_KEYS_PATH, operation_id="list_read_keys", summary="List read keys, newest first")
def list_read_keys(account: str) -> KeyList:
    return _list_keys(get_service_context().read_keys, account)


@router.delete(f"{READ_KEYS_PATH}/<key>", operation_id="revoke_read_key", summary="Revoke a read key")
def revoke_read_key(account: str, key: str) -> KeyView:
    return _revoke_key(get_service_context().read_keys, account, key)


def _create_key(keys: KeyManager, account: str, request: KeyRequest) -> NewKey:
    key, secret = keys.create_key(authenticate_host(router.current_event, account), request)
    return NewKey(**dict(_build_key_view(key)), secret=secret)


def _list_keys(keys: KeyManager, account: str) -> KeyList:
    caller = authenticate_host(router.current_event, account)
    return KeyList(keys=[_build_key_view(key) for key in keys.list_keys(caller)])


def _revoke_key(keys: KeyManager, account: str, key_id: str) -> KeyView:
    return _build_key_view(keys.revoke_key(authenticate_host(router.current_event, account), parse_record_id(key_id)))


def _build_key_view(key: Key) -> KeyView:
    return KeyView(**dict(key), status=key.get_status(get_service_context().clock()))
