"""Reading and validating a catalog: its TOML structure first, then the isolation rules."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from offramp.catalog.diagnostics import CatalogError, Diagnostic, format_key_path, format_suggestion
from offramp.catalog.isolation_rules import find_isolation_violations
from offramp.catalog.model import Catalog, Section

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

MAX_CATALOG_BYTES = 8 * 2**20

_KNOWN_KEYS = {
    field.alias or name for section in Section.__subclasses__() for name, field in section.model_fields.items()
}


def load_catalog(path: Path) -> Catalog:
    return parse_catalog(read_catalog_text(path), str(path))


def read_catalog_text(path: Path) -> str:
    """Return the text at `path`. Raises CatalogError if the file is unreadable, too large or not UTF-8."""
    try:
        if (byte_count := path.stat().st_size) > MAX_CATALOG_BYTES:
            raise _build_file_error(str(path), f"is larger than {MAX_CATALOG_BYTES // 2**20} MiB: {byte_count:,} bytes")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise _build_file_error(str(path), f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise _build_file_error(str(path), "is not UTF-8; save it with that encoding") from None


def parse_catalog(text: str, source_name: str = "catalog.toml") -> Catalog:
    """Parse `text` and apply the isolation rules. Raises CatalogError, whose message begins with `source_name`."""
    catalog = parse_catalog_structure(text, source_name)
    if violations := find_isolation_violations(catalog):
        raise CatalogError(source_name, violations)
    return catalog


def parse_catalog_structure(text: str, source_name: str) -> Catalog:
    """Parse `text` without applying the isolation rules, for tools that report all findings at once."""
    try:
        return Catalog.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise _build_file_error(source_name, f"is not valid TOML: {error}{_describe_character(text, error)}") from None
    except ValidationError as error:
        # A misspelled key is also reported as a missing key. The unknown key is the cause, so it sorts first.
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        diagnostics = [Diagnostic(format_key_path(*detail["loc"]), _describe_error(detail)) for detail in details]
        raise CatalogError(source_name, diagnostics) from None


def _build_file_error(source_name: str, message: str) -> CatalogError:
    return CatalogError(source_name, [Diagnostic("", message)])


def _describe_character(text: str, error: Exception) -> str:
    """Name the character at which `error` occurred, unless it is printable ASCII: an editor may show it as such."""
    if position := re.search(r"\(at line (\d+), column (\d+)\)", str(error)):
        line = text.split("\n")[int(position[1]) - 1].removesuffix("\r")
        for character in line[int(position[2]) - 1 :][:1]:
            if not (character.isascii() and character.isprintable()):
                name = unicodedata.name(character, "a control character")
                return f": the character there is U+{ord(character):04X} ({name}); retype or delete it"
    return ""


def _describe_error(detail: "ErrorDetails") -> str:
    """Return the message for pydantic's error `detail`, in TOML's terms."""
    match detail["type"]:
        case "extra_forbidden":
            return "unknown key" + format_suggestion(str(detail["loc"][-1]), _KNOWN_KEYS)
        case "missing":
            return "is required"
        case "tuple_type":
            return 'must be a list, like ["a", "b"]'
        case "model_type" | "dict_type":
            return "must be a table of keys and values"
        case "too_short" | "string_too_short":
            return "must not be empty"
        case "string_pattern_mismatch" if detail["loc"][-1] == "name":
            return "is used in file names, so it must contain only letters, digits, '.', '_' and '-'"
        case "string_pattern_mismatch":
            return "must begin with https://"
        case _:
            return detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
