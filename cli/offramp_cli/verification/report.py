"""The result of a verification."""

from dataclasses import dataclass, field
from pathlib import Path

from offramp.errors import Code, OfframpError
from offramp_cli.formatting import escape_unprintable


class VerificationError(Exception):
    """One file is invalid. The message is printed after the file's name, as in "is missing"."""


@dataclass
class VerificationReport:
    path: Path
    summary: str = ""
    row_count: int = 0
    consistent: bool = True  # as in the manifest of a full export
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_error(self, file_name: str, cause: object) -> None:
        self.errors.append(escape_unprintable(f"{file_name} {cause}"))

    def add_note(self, text: str) -> None:
        self.notes.append(escape_unprintable(text))

    def raise_if_invalid(self) -> None:
        if self.errors:
            suffix = f" (and {len(self.errors) - 1} more)" if self.errors[1:] else ""
            raise OfframpError(Code.VERIFICATION_FAILED, f"{self.path}: {self.errors[0]}{suffix}")
