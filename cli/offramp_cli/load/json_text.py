"""Splits JSON text without parsing its values, so that digits, duplicate keys and escapes stay as they are."""

import re

_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[\[\]{},:]')


def split_array(text: str) -> list[str]:
    """Return the JSON text of each element. Raises ValueError unless `text` is an array."""
    return _split_container(text, "[", "]")


def split_object_values(text: str) -> list[str]:
    """Return the JSON text of each value, in order. Raises ValueError unless `text` is an object."""
    return _split_container(text, "{", "}")[1::2]


def _split_container(text: str, opening: str, closing: str) -> list[str]:
    if not (text.startswith(opening) and text.endswith(closing)):
        raise ValueError(f"The JSON text is not enclosed in {opening}{closing}.")
    items, start, depth = [], 1, 0
    for match in _TOKEN.finditer(text, 1, len(text) - 1):
        token = text[match.start()]
        if token in "[{":
            depth += 1
        elif token in "]}":
            depth -= 1
        elif depth == 0 and token in ",:":
            items.append(text[start : match.start()].strip())
            start = match.end()
    last_item = text[start:-1].strip()
    return [*items, last_item] if last_item else items
