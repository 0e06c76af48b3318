"""Catalog errors, each with the TOML key that it refers to."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from offramp.errors import Code, OfframpError

_MAX_DIAGNOSTICS_IN_MESSAGE = 3


@dataclass(frozen=True)
class Diagnostic:
    key: str  # empty if the diagnostic refers to the whole file
    message: str

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message


class PrivilegeDiagnostic(Diagnostic):
    """An error that a GRANT resolves."""


class CatalogError(OfframpError):
    """An invalid catalog. The one-line message begins with `source_name` and lists the first few `diagnostics`."""

    def __init__(self, source_name: str, diagnostics: Sequence[Diagnostic], code: Code = Code.CATALOG_INVALID) -> None:
        summary = " | ".join(map(str, diagnostics[:_MAX_DIAGNOSTICS_IN_MESSAGE]))
        if (omitted_count := len(diagnostics) - _MAX_DIAGNOSTICS_IN_MESSAGE) > 0:
            summary += f" | and {omitted_count} more"
        super().__init__(code, f"{source_name}: {summary}")
        self.diagnostics = diagnostics


def format_key_path(*parts: str | int) -> str:
    """Join `parts` into a dotted TOML key, quoting those that are not valid bare keys."""
    return ".".join(part if re.fullmatch(r"[\w-]+", part) else json.dumps(part) for part in map(str, parts))


def format_suggestion(input_name: str, known_names: Iterable[str]) -> str:
    """Return a "did you mean" suffix with the known name closest to `input_name`, or "" if none is similar."""
    matches = difflib.get_close_matches(input_name.lower(), list(known_names), n=1, cutoff=0.7)
    return f" (did you mean {matches[0]}?)" if matches else ""
