"""Line-based prompts. Ctrl-C raises KeyboardInterrupt, and Ctrl-D raises EOFError."""

import re
import readline  # noqa: F401  (importing it gives `input` line editing and a history)
from collections.abc import Iterable, Sequence

import typer

from offramp_cli.formatting import escape_unprintable


def print_heading(heading: str) -> None:
    typer.secho(f"\n{escape_unprintable(heading)}", bold=True)


def print_lines(lines: Iterable[str], indent: int = 2) -> None:
    for line in lines:
        typer.echo((" " * indent + escape_unprintable(line)).rstrip())


def read_choice(choices: Sequence[str]) -> str:
    """Return one of `choices`, each written like `e(x)clude`, without its parentheses. There is no default."""
    words_by_input: dict[str, str] = {}
    for choice in choices:
        word = re.sub("[()]", "", choice)
        words_by_input |= {word: word, choice[choice.index("(") + 1]: word}
    while (input_text := input(f"{', '.join(choices)}? ").strip().lower()) not in words_by_input:
        print_lines(["Type the letter in parentheses, then Enter."])
    return words_by_input[input_text]


def read_text(label: str, default: str = "") -> str:
    while True:
        text = input(f"{label} [{default}]: " if default else f"{label}: ").strip() or default
        if text.isprintable():
            return text
        print_lines(["The text has an unprintable character. Type it again."])


def read_indexes(label: str, item_count: int) -> list[int]:
    """Return the zero-based indexes of the items that the user selects by their numbers. The default is none."""
    while (
        indexes := parse_selection(input(f"{label} (all, none, or numbers like 1 3-5) [none]: "), item_count)
    ) is None:
        print_lines([f"Type all, none, or numbers from 1 to {item_count}."])
    return indexes


def parse_selection(input_text: str, item_count: int) -> list[int] | None:
    """Return the zero-based indexes that `input_text` selects, or None if it is invalid."""
    input_text = input_text.strip().lower()
    if input_text in ("", "n", "no", "none", "a", "all"):
        return list(range(item_count)) if input_text.startswith("a") else []
    indexes: set[int] = set()
    for part in re.split(r"[\s,]+", input_text.strip(",")):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not (match and 1 <= (first := int(match[1])) <= (last := int(match[2] or first)) <= item_count):
            return None
        indexes.update(range(first - 1, last))
    return sorted(indexes)
