"""Loads the data of the page's sections for export keys and read keys."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

from offramp.accounts.keys import Key, KeyManager
from offramp.context import ServiceContext
from offramp.warehouse_export.delta_sharing.names import (
    SCHEMA_NAME,
    assign_table_names,
    build_endpoint,
    build_profile,
    build_shared_name,
)
from offramp.warehouse_export.overview import WarehouseView
from offramp_functions.portal.requests import PortalRequest

MAX_DISPLAYED_INACTIVE_KEYS = 5

# Returns the secrets that the session still displays, by key id.
SecretLoader = Callable[[], Mapping[str, str]]


def load_keys_section(
    context: ServiceContext, request: PortalRequest, manager: KeyManager, load_secrets: SecretLoader
) -> dict[str, Any]:
    account_status = request.caller.account_status
    keys = [
        key.copy_with_changes(expires_at=account_status.limit_to_access(key.expires_at))
        for key in manager.list_keys(request.caller)
    ]
    active_keys = [key for key in keys if key.get_status(account_status.now) == "active"]
    inactive_keys = [key for key in keys if key.get_status(account_status.now) != "active"]
    secrets_by_key_id = load_secrets() if active_keys else {}
    return {
        "listed_keys": active_keys + inactive_keys[:MAX_DISPLAYED_INACTIVE_KEYS],
        "new_keys": [(key, secrets_by_key_id[key.id]) for key in active_keys if key.id in secrets_by_key_id],
        "api_url": context.settings.public_url.rstrip("/"),
    }


def load_read_keys_section(
    context: ServiceContext, request: PortalRequest, view: WarehouseView, load_secrets: SecretLoader
) -> dict[str, Any] | None:
    """Return None if there is neither an export to read nor a key to revoke."""
    section = load_keys_section(context, request, context.read_keys, load_secrets)
    if view.state == "not_set_up" and not section["listed_keys"]:
        return None
    return section | {"sharing": _describe_sharing(context, view, section["new_keys"])}


def _describe_sharing(
    context: ServiceContext, view: WarehouseView, new_keys: list[tuple[Key, str]]
) -> dict[str, Any] | None:
    """Return None if the product offers no tables."""
    shared_names = assign_table_names(table.name for table in view.offered_tables)
    if not shared_names:
        return None
    example_name = next(shared_names[name] for name in (*view.table_names, *shared_names) if name in shared_names)
    share, public_url = build_shared_name(context.catalog.product.name), context.settings.public_url
    file_name = f"{share}.share"
    return {
        "file_name": file_name,
        "endpoint": build_endpoint(public_url),
        "table_url": f"{file_name}#{share}.{SCHEMA_NAME}.{example_name}",
        "has_selected_tables": bool(view.table_names),
        # The page already has the secret, so the download needs no request.
        "profile_urls": {
            key.id: "data:application/octet-stream;base64,"
            + base64.b64encode(build_profile(public_url, secret, key.expires_at).to_json_bytes()).decode()
            for key, secret in new_keys
        },
    }
