"""Matching a user-supplied name against table or column names."""

from collections.abc import Collection


def find_name(input_name: str, names: Collection[str]) -> str | None:
    """Return the element of `names` that `input_name` refers to, or None if there is no unambiguous match.

    An exact match takes precedence. Otherwise SQL quotes, letter case and surrounding whitespace are ignored.
    """
    unquoted_name = input_name.strip().replace('"', "")
    for variant in (input_name, input_name.strip(), unquoted_name):
        if variant in names:
            return variant
    matches = [name for name in names if name.strip().casefold() == unquoted_name.strip().casefold()]
    return matches[0] if len(matches) == 1 else None


def normalize_name(name: str) -> str:
    """Return a form of `name` that is equal for all names that `find_name` could match with each other."""
    return name.replace('"', "").strip().casefold()


def flatten_name(name: str) -> str:
    """Return `name` in a form that is the same for snake case and camel case."""
    return name.replace("_", "").lower()
