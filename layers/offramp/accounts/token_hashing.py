"""The hash under which a key's secret or a portal token is stored."""

import hashlib


def hash_token(token: str) -> str:
    """Return the SHA-256 of `token` in hex. A token has 256 random bits, so it needs no slow password hash."""
    return hashlib.sha256(token.encode()).hexdigest()
