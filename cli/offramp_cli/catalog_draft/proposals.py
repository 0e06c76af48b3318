"""Find, accept and remove the proposals in a catalog's text.

A proposal is a commented-out block of TOML. Its first line is the question, which is commented out twice.
"""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tomlkit

from offramp.catalog.diagnostics import format_key_path
from offramp.catalog.names import find_name
from offramp.catalog.via import parse_via
from offramp.errors import Code, OfframpError

# Stands for a value that the draft could not determine.
PLACEHOLDER = "fill_this_in"

_PLACEHOLDERS = (PLACEHOLDER, "name_the_accounts_column_here")  # release 0.1.0 wrote the second
_BLOCK_PATTERN = re.compile(r"^# # (?P<question>.*)\n(?P<body>(?:#.*(?:\n|\Z))+)", re.MULTILINE)


@dataclass(frozen=True)
class Proposal:
    key: tuple[str, ...]  # such as ("tables", "users"), ("account", "identity") or ("events",)
    question: str
    toml: str  # uncommented
    required_tables: tuple[str, ...]  # must be under [tables] before it is accepted

    @property
    def is_complete(self) -> bool:
        return not any(marker in self.toml for marker in (*_PLACEHOLDERS, "\ncolumns = []\n"))


def list_proposals(text: str) -> list[Proposal]:
    """Return the proposals in the catalog `text`, in file order."""
    return [proposal for proposal, _ in _iter_blocks(text)]


def find_table_proposal(text: str, table_name: str) -> Proposal | None:
    proposals = {proposal.key[1]: proposal for proposal in list_proposals(text) if proposal.key[0] == "tables"}
    return proposals.get(find_name(table_name, proposals) or "")


def accept_proposal(text: str, proposal: Proposal) -> str:
    """Return `text` with `proposal` uncommented, and without its table's entry under [review]."""
    key_path, listed_tables = format_key_path(*proposal.key), tomllib.loads(text).get("tables", {})
    if not proposal.is_complete:
        raise OfframpError(Code.INVALID_REQUEST, f"{key_path}: the proposal is incomplete. Edit it in the file.")
    if missing_tables := [name for name in proposal.required_tables if not find_name(name, listed_tables)]:
        raise OfframpError(
            Code.INVALID_REQUEST, f"{key_path}: the proposal needs {', '.join(missing_tables)} under [tables] first."
        )
    start_index, end_index = _find_block_span(text, proposal)
    document: Any = tomlkit.parse(text[:start_index] + proposal.toml + text[end_index:])
    if proposal.key[0] == "tables" and (review_key := find_name(proposal.key[1], document.get("review", {}))):
        del document["review"][review_key]
    return str(document.as_string())


def remove_proposal(text: str, proposal: Proposal) -> str:
    """Return `text` without the block of `proposal`."""
    start_index, end_index = _find_block_span(text, proposal)
    return text[:start_index] + text[end_index:].removeprefix("\n")


def _find_block_span(text: str, proposal: Proposal) -> tuple[int, int]:
    for candidate, span in _iter_blocks(text):
        if candidate.key == proposal.key:
            return span
    raise OfframpError(Code.CONFLICT, f"{format_key_path(*proposal.key)}: the catalog has no such proposal.")


def _iter_blocks(text: str) -> Iterator[tuple[Proposal, tuple[int, int]]]:
    """Yield each proposal with its span in `text`. A comment block that is not valid TOML is skipped."""
    catalog = tomllib.loads(text)
    table_names = [name for section in ("tables", "review", "excluded") for name in catalog.get(section, {})]
    for match in _BLOCK_PATTERN.finditer(text):
        toml = re.sub(r"(?m)^# ?", "", match["body"])
        try:
            settings = tomllib.loads(toml)
        except tomllib.TOMLDecodeError:
            continue
        key: tuple[str, ...]
        match settings:
            case {"tables": dict(tables)} if len(tables) == 1:
                [(name, section)] = tables.items()
                key, required_tables = ("tables", name), _list_via_tables(section, table_names)
            case {"stores": dict(stores)} if len(stores) == 1:
                key, required_tables = ("stores", *stores), ()
            case {"identity": _}:
                key, required_tables = ("account", "identity"), ()
            case {"events": {"table": str(table_name)}}:
                # The table's section decides which of its columns the events include.
                key, required_tables = ("events",), (table_name,)
            case {"database": _} | {"events": _}:
                key, required_tables = (next(iter(settings)),), ()
            case _:
                continue
        yield Proposal(key, match["question"], toml, required_tables), match.span()


def _list_via_tables(section: Any, table_names: list[str]) -> tuple[str, ...]:
    """Return the tables that the `via` of `section` names. An entry that cannot be parsed is returned as it is."""
    via = section.get("via", []) if isinstance(section, dict) else []
    names = []
    for via_text in map(str, via if isinstance(via, list) else [via]):
        try:
            names.append(parse_via(via_text, table_names).parent)
        except ValueError:
            names.append(via_text)
    return tuple(dict.fromkeys(names))
