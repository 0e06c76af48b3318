"""Compares docs/catalog.md with the catalog's model."""

from offramp.catalog.loader import parse_catalog
from offramp.catalog.model import Section
from tests.support.manual import DOCS_DIRECTORY, read_code_blocks


def test_reference_documents_every_key():
    page = (DOCS_DIRECTORY / "catalog.md").read_text("utf-8")
    keys = {field.alias or name for section in Section.__subclasses__() for name, field in section.model_fields.items()}
    assert [key for key in keys if not any(f"{prefix}{key}" in page for prefix in "`[.")] == []


def test_examples_in_the_reference_are_valid_catalogs():
    example, scopes, two_kinds = [text for language, text in read_code_blocks("catalog.md") if language == "toml"]
    assert list(parse_catalog(example).tables) == ["teams", "tickets", "replies"]
    assert "snippets" in parse_catalog(example + scopes).tables
    assert parse_catalog(two_kinds).account.query
