"""The open questions in a catalog's text."""

from dataclasses import dataclass, field

from offramp.catalog.diagnostics import format_key_path
from offramp.catalog.loader import parse_catalog_structure
from offramp.catalog.names import find_name
from offramp_cli.catalog_draft.naming import split_words
from offramp_cli.catalog_draft.proposals import Proposal, list_proposals


@dataclass(frozen=True)
class SettingQuestion:
    proposal: Proposal

    @property
    def subject(self) -> str:
        return format_key_path(*self.proposal.key)

    @property
    def text(self) -> str:
        return self.proposal.question


@dataclass(frozen=True)
class TableQuestion:
    table: str
    text: str
    proposal: Proposal | None = field(compare=False)

    @property
    def subject(self) -> str:
        return self.table


@dataclass(frozen=True)
class ColumnQuestion:
    table: str
    column: str
    text: str

    @property
    def subject(self) -> str:
        return f"{self.table}.{self.column}"

    @property
    def key_path(self) -> tuple[str, ...]:
        return "tables", self.table, "review", self.column

    def is_similar(self, other: "ColumnQuestion") -> bool:
        return self.text == other.text or split_words(self.column) == split_words(other.column)


Question = SettingQuestion | TableQuestion | ColumnQuestion


def list_questions(text: str, source_name: str) -> list[Question]:
    """Return the open questions of the catalog `text`: tables with parents first, then columns, then settings."""
    catalog = parse_catalog_structure(text, source_name)
    proposals = list_proposals(text)
    table_proposals = {proposal.key[1]: proposal for proposal in proposals if proposal.key[0] == "tables"}
    table_questions = [
        TableQuestion(name, question, table_proposals.get(find_name(name, table_proposals) or ""))
        for name, question in catalog.review.items()
    ]
    # The draft writes a parent's proposal before its children's.
    table_questions.sort(key=lambda question: [*proposals, None].index(question.proposal))
    column_questions = [
        ColumnQuestion(name, column, question)
        for name, section in catalog.tables.items()
        for column, question in section.review.items()
    ]
    settings = {
        ("account", "identity"): catalog.account.identity,
        ("database",): catalog.database.timezone,
        ("events",): catalog.events,
    }
    setting_questions = [
        SettingQuestion(proposal) for proposal in proposals if proposal.key in settings and not settings[proposal.key]
    ]
    return [*table_questions, *column_questions, *setting_questions]
