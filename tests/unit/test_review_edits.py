"""The edits of `offramp catalog review`, on each way to write the same TOML."""

import re
import tomllib

import pytest

from offramp_cli.catalog_review import edits
from offramp_cli.catalog_review.prompts import parse_selection
from offramp_cli.catalog_review.questions import ColumnQuestion

LAYOUTS = [
    'columns = ["id"]  # one\ndropped.p = "r"\nreview.x = "q"  # two\n# three\nreview."y z" = "q"\n\n# four\n',
    'review.x = "q"\ncolumns = [\n    "id",  # one\n]\ndropped.p = "r"\nreview."y z" = """\nq"""  # two\n',
    'columns = ["id"]\ndropped = { p = "r" }  # one\nreview.x = "q"  # two\nreview."y z" = "q"',
    'columns = ["id"]\ndropped = { p = "r" }\nreview = { x = "q", "y z" = "q" }  # one\n',
    'columns = ["id"]\n[tables.a.review]\nx = "q"  # one\n"y z" = "q"\n[tables.a.dropped]\np = "r"\n# two\n',
    'columns = ["id"]\nreview.x = "q"\nreview."y z" = "q"\n[excluded]\n# one\n[tables.a.dropped]\np = "r"\n',
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_decisions_move_the_columns_and_keep_every_comment(layout):
    text = edits.drop_column(f"[tables.a]\n{layout}", ColumnQuestion("a", "x", "q"), 'Says "é" \\')
    text = edits.export_column(text, ColumnQuestion("a", "y z", "q"))
    section = tomllib.loads(text)["tables"]["a"]
    assert section.pop("review", {}) == {}
    assert section == {"columns": ["id", "y z"], "dropped": {"p": "r", "x": 'Says "é" \\'}}
    assert re.findall("# .*", text) == re.findall("# .*", layout)


def test_dropped_column_stays_on_its_line():
    text = '[tables.a]\n# about x\nreview.x = "q"  # mine\n# about y\nreview.y = "q"\n'
    assert edits.drop_column(text, ColumnQuestion("a", "x", "q"), "r") == text.replace(
        'review.x = "q"', 'dropped.x = "r"'
    )


@pytest.mark.parametrize(
    ("input_text", "expected_indexes"),
    [
        ("", []),
        (" ALL ", [0, 1, 2, 3]),
        ("4, 1-2 2", [0, 1, 3]),
        *((input_text, None) for input_text in ("0", "5", "3-2", "1-", "yes", ",")),
    ],
)
def test_selection_of_similar_questions(input_text, expected_indexes):
    assert parse_selection(input_text, 4) == expected_indexes
