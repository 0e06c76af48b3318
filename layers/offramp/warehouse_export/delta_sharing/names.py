"""The names of the share and its tables, and the profile with which a client connects."""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

from offramp.common.deployment import DELTA_SHARING_PATH_PREFIX
from offramp.common.models import JsonModel
from offramp.formats.hashing import hash_text

SCHEMA_NAME = "main"


class SharingProfile(JsonModel):
    """The content of a Delta Sharing profile file."""

    share_credentials_version: Literal[1] = 1
    endpoint: str
    bearer_token: str
    expiration_time: str


def build_endpoint(public_url: str) -> str:
    return public_url.rstrip("/") + DELTA_SHARING_PATH_PREFIX


def build_profile(public_url: str, secret: str, expires_at: datetime) -> SharingProfile:
    return SharingProfile(
        endpoint=build_endpoint(public_url),
        bearer_token=secret,
        expiration_time=f"{expires_at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}",
    )


def build_shared_name(name: str) -> str:
    """Return `name` as clients can use it: they split `share.schema.table` at periods, and do not all encode URLs."""
    return re.sub(r"[^\w-]", "_", name)


def assign_table_names(offered_names: Iterable[str]) -> dict[str, str]:
    """Map each of `offered_names` to a shared name that is unique without regard to case.

    All names that would collide get a suffix, so that offering another table cannot make a name refer to other rows.
    """
    shared_names = {name: build_shared_name(name) for name in offered_names}
    use_counts = Counter(shared_name.casefold() for shared_name in shared_names.values())
    return {
        name: shared_name if use_counts[shared_name.casefold()] == 1 else f"{shared_name}_{hash_text(name)[:8]}"
        for name, shared_name in shared_names.items()
    }
