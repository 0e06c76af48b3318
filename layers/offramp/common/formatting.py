"""Text formatting that the command line and the portal share."""


def format_count(count: int, noun: str) -> str:
    """Return `count` with thousands separators, followed by `noun` in singular or plural: `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
