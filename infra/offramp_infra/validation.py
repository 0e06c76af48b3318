"""Rejects invalid settings that would otherwise deploy successfully and fail at the first export."""

import re
import ssl
from email.utils import parseaddr
from pathlib import Path

from offramp.errors import Code, OfframpError


def validate_ca_bundle(path: Path) -> None:
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        is_malformed = isinstance(error, ssl.SSLError)
        reason = "contains no PEM certificate" if is_malformed else f"cannot be read ({error.strerror})"
        raise OfframpError(
            Code.INVALID_REQUEST,
            f"The database's CA bundle {path} {reason}. For RDS and Aurora, save "
            "https://truststore.pki.rds.amazonaws.com/global/global-bundle.pem there.",
        ) from None


def parse_sender_address(sender: str) -> str:
    """Return the email address in `sender`, without the display name."""
    address = parseaddr(sender)[1]
    if not re.fullmatch(r"[^@\s]+@[^@\s]+\.[^@\s]+", address) or not sender.isascii():
        raise OfframpError(
            Code.INVALID_REQUEST,
            f"The sender is {sender!r}; write it in ASCII, as exports@example.com or Acme <exports@example.com>.",
        )
    return address


def normalize_public_url(url: str) -> str:
    """Return `url` as a lower-case origin. A path is rejected, because the portal's URLs and cookie assume none."""
    if not (match := re.fullmatch(r"(https://[a-z0-9.-]+)/*", url.strip().lower())):
        raise OfframpError(
            Code.INVALID_REQUEST, f"The public URL is {url!r}; write it as https://exports.example.com, with no path."
        )
    return match[1]
