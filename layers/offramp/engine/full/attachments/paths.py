"""The paths of attachments in an export. They are safe to extract on Linux, macOS and Windows."""

import re
import unicodedata
from functools import lru_cache

ATTACHMENT_DIRECTORY = "files/"
# File systems allow 255, but many Windows programs limit a whole path to 260 characters.
MAX_FILENAME_BYTES = 180

_DEFAULT_STEM = "file"
_MAX_DIRECTORY_BYTES = 64
_UNSAFE_CHARACTER = re.compile(
    r"""[\x00-\x1f\x7f-\x9f/\\:*?"<>|]                       # not allowed in Windows
      | [\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]       # would reorder or break the displayed name""",
    re.VERBOSE,
)
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³])\s*(\.|$)", re.IGNORECASE)
_EXTENSION = re.compile(r"(\.tar)?\.[A-Za-z0-9]{1,10}$")


def build_attachment_path(table_name: str, file_number: int, filename: str | None) -> str:
    """Return the path of a file. `file_number` is unique in the export, so no two paths collide, whatever the names."""
    return f"{_build_table_directory(table_name)}{file_number}/{sanitize_filename(filename or '')}"


def build_fallback_filename(key: str) -> str:
    """Return the name of a file whose row has none. The catalog may withhold `key`, so only its extension is used."""
    return _DEFAULT_STEM + _get_extension(key)


def sanitize_filename(name: str, max_byte_count: int = MAX_FILENAME_BYTES) -> str:
    """Return `name` with "_" for each unsafe character, shortened to `max_byte_count` without losing its extension."""
    name = _UNSAFE_CHARACTER.sub("_", name).strip()
    if not name.isascii():
        # macOS rejects a name with an unassigned code point, and some programs convert look-alikes to ASCII.
        name = "".join("_" if _is_unsafe_unicode(character) else character for character in name)
    if len(name.encode()) >= max_byte_count:
        extension = _get_extension(name)
        name = name.encode()[: max_byte_count - 1 - len(extension)].decode(errors="ignore") + extension
    # Windows drops trailing dots and spaces. A leading dot would hide the file.
    name = name.rstrip(". ") or _DEFAULT_STEM
    return f"_{name}" if name.startswith(".") or _WINDOWS_DEVICE.match(name) else name


def _get_extension(name: str) -> str:
    return match[0] if (match := _EXTENSION.search(name)) else ""


def _is_unsafe_unicode(character: str) -> bool:
    return unicodedata.category(character) == "Cn" or character in "\uff0f\uff3c\u2215\u2044"


@lru_cache(maxsize=256)
def _build_table_directory(table_name: str) -> str:
    return f"{ATTACHMENT_DIRECTORY}{sanitize_filename(table_name, _MAX_DIRECTORY_BYTES)}/"
