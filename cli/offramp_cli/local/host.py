"""A minimal host application: calls the management API for one account."""

from dataclasses import dataclass
from typing import Any

import httpx

from offramp.errors import Code, OfframpError
from offramp_cli.local.stack import LocalStack


@dataclass(frozen=True)
class Host:
    stack: LocalStack
    account: str

    def call_api(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send a management request for `account`, and raise the API's error if it fails."""
        response = self.stack.manage(method, self.account, path, follow_redirects=True, **options)
        if response.is_success:
            return response
        try:
            error_fields = response.json()["error"]
            error = OfframpError(Code(error_fields["code"]), error_fields["message"])
        except (ValueError, KeyError):
            error = OfframpError(Code.INTERNAL, f"{method} {path} returned {response.status_code}: {response.text}")
        raise error

    def create_export_key(self, name: str) -> str:
        return str(self.call_api("POST", "/export-keys", json={"name": name}).json()["secret"])

    def create_read_key(self, name: str) -> str:
        return str(self.call_api("POST", "/warehouse/read-keys", json={"name": name}).json()["secret"])

    def create_portal_link(self) -> str:
        return str(self.call_api("POST", "/portal-links", json={}).json()["url"])
