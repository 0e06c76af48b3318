"""Text formatting for terminal output."""

from offramp.common.formatting import format_count


def escape_unprintable(text: str) -> str:
    """Return `text` with its unprintable characters escaped.

    Text from a database, a manifest or a server then stays on one line and cannot send control sequences to a terminal.
    """
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def describe_attachments(file_count: int, byte_count: int) -> str:
    from rich.filesize import decimal

    return f"{format_count(file_count, 'attachment')} ({decimal(byte_count)})"


def describe_omitted_attachments(missing_count: int, too_large_count: int) -> str:
    """Return a sentence about the attachments that an export does not include, or "" if it includes all."""
    causes = {"missing from the storage": missing_count, "too large": too_large_count}
    counts = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
    return counts and f"Attachments that are not included: {counts}. The table export_files lists them."
