"""Normalize names to words, so that `ProjectTags`, `project_tag` and `projectTags` compare equal."""

import re
from functools import cache

from offramp.catalog.schema import Relation

Words = tuple[str, ...]

_WORD_PATTERN = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])\d*|[A-Z]?[^\W_A-Z]+")
_TABLE_AFFIX_PATTERN = re.compile(r"^tbl_?(?=.)|(?<=.)(_table|_tbl|_entity|Table|Entity)$")
_SYNONYMS = {"people": "person", "children": "child", "org": "organization", "organisation": "organization"}


@cache
def split_words(name: str) -> Words:
    """Return the words of `name` in lower case and singular.

    The words are only compared with each other, so a singular need not be valid English: `statu`, `cooki`.
    """
    return tuple(_normalize_word(word.lower()) for word in _WORD_PATTERN.findall(name))


def get_base_name(relation: Relation) -> str:
    """Return the name of `relation` without a technical affix: `Team` for `TeamTable`, `team_entity` and `tblTeam`."""
    return _TABLE_AFFIX_PATTERN.sub("", relation.table)


def get_last_word(name: str) -> str:
    return "".join(split_words(name)[-1:])


def has_suffix(name: str, suffixes: frozenset[str]) -> bool:
    """Return whether `name` ends with one of `suffixes`, even without a separator, as in Django's `shop_orderline`."""
    return "".join(split_words(name)).endswith(tuple(suffixes))


def build_word_set(text: str) -> frozenset[str]:
    """Return the space-separated, lower-case words of `text`, normalized as `split_words` does."""
    return frozenset(_normalize_word(word) for word in text.split())


def _normalize_word(word: str) -> str:
    word = _SYNONYMS.get(word) or _SYNONYMS.get(word.removesuffix("s"), word)
    if len(word) <= 2:
        return word
    word = re.sub(r"(?<=[sxzih])es?$", "", word)
    return re.sub(r"(?<=.)y$", "i", re.sub(r"(?<!s)s$", "", word))
