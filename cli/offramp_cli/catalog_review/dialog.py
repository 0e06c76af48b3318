"""The interactive review: shows each question with its evidence, and saves each answer at once."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from tomlkit.exceptions import TOMLKitError

from offramp.catalog.diagnostics import CatalogError
from offramp.catalog.loader import parse_catalog_structure, read_catalog_text
from offramp.catalog.object_keys import ACCOUNT_PLACEHOLDER
from offramp.errors import OfframpError
from offramp_cli.catalog_draft import replace_catalog_file
from offramp_cli.catalog_draft.attachments import DEFAULT_STORE_NAME, AttachmentProposal
from offramp_cli.catalog_draft.proposals import Proposal, accept_proposal
from offramp_cli.catalog_draft.scopes import Settings
from offramp_cli.catalog_draft.secret_detection import detect_secret_name
from offramp_cli.catalog_review import edits
from offramp_cli.catalog_review.evidence import EvidenceReader
from offramp_cli.catalog_review.prompts import print_heading, print_lines, read_choice, read_indexes, read_text
from offramp_cli.catalog_review.questions import (
    ColumnQuestion,
    Question,
    SettingQuestion,
    TableQuestion,
    list_questions,
)

SimilarQuestion = TypeVar("SimilarQuestion", TableQuestion, ColumnQuestion)

_REASON_LABEL = "Reason, which your customers will read"
_SECRET_REASON = "A credential or other security data."
_INTERNAL_REASON = "Internal data of the product."


class ReviewDialog:
    """The file is read again for each question and each answer, so it can be edited during the review."""

    def __init__(self, dsn: str, path: Path) -> None:
        self._path = path
        self._evidence = EvidenceReader(dsn)
        self._skipped_questions: list[Question] = []
        self._history: list[tuple[str, str]] = []  # the text before and after each answer
        self._has_quit = False

    def run_dialog(self) -> None:
        while not self._has_quit and (questions := self._list_open_questions()):
            question, *other_questions = questions
            print_heading(f"{question.subject} ({len(questions)} left)")
            print_lines([question.text])
            if isinstance(question, TableQuestion):
                self._handle_table_question(question, other_questions)
            elif isinstance(question, ColumnQuestion):
                self._handle_column_question(question, other_questions)
            else:
                self._handle_setting_question(question)

    def _list_open_questions(self) -> list[Question]:
        questions = list_questions(read_catalog_text(self._path), str(self._path))
        return [question for question in questions if question not in self._skipped_questions]

    def _handle_table_question(self, question: TableQuestion, other_questions: Sequence[Question]) -> None:
        print_lines(self._evidence.describe_table(question.table))
        proposal = question.proposal
        while True:
            choices = []
            if proposal:
                choices = [*self._show_proposal(proposal), "(w)here", "(g)lobal"]
            choice = self._read_action(question, [*choices, "e(x)clude"])
            if proposal and choice == "global":
                proposal = edits.replace_scope(proposal, "global", True)
            elif proposal and choice == "where":
                if condition := read_text("SQL condition with :account"):
                    proposal = edits.replace_scope(proposal, "where", condition)
            else:
                break
        if proposal and choice == "accept":
            self._save_edit(partial(accept_proposal, proposal=proposal))
        elif choice == "exclude":
            edit = partial(edits.exclude_table, reason=read_text(_REASON_LABEL, _INTERNAL_REASON))
            similar_questions = [
                other for other in other_questions if isinstance(other, TableQuestion) and other.text == question.text
            ]
            self._apply_decision(choice, edit, question, similar_questions, lambda _: [])

    def _handle_column_question(self, question: ColumnQuestion, other_questions: Sequence[Question]) -> None:
        print_lines(self._evidence.describe_column(question))
        choices = ["(e)xport", "(d)rop", "show (v)alues"]
        if attachment := self._evidence.find_attachment_proposal(question):
            print_lines(["", attachment.format_entry(), ""], indent=4)
            choices.insert(0, "(a)ttach the files")
        while (choice := self._read_action(question, choices)) == "show values":
            print_lines(self._evidence.describe_values(question), indent=4)
        if attachment and choice == "attach the files":
            self._attach_files(question, attachment)
        if choice not in ("export", "drop"):
            return
        edit: Callable[[str, ColumnQuestion], str] = edits.export_column
        if choice == "drop":
            default_reason = _SECRET_REASON if detect_secret_name(question.column) else _INTERNAL_REASON
            edit = partial(edits.drop_column, reason=read_text(_REASON_LABEL, default_reason))
        similar_questions = [
            other for other in other_questions if isinstance(other, ColumnQuestion) and question.is_similar(other)
        ]
        self._apply_decision(choice, edit, question, similar_questions, self._evidence.describe_column)

    def _attach_files(self, question: ColumnQuestion, attachment: AttachmentProposal) -> None:
        """Ask for the store, and save the attachment. After an invalid setting, the question stays open."""
        stores = parse_catalog_structure(read_catalog_text(self._path), str(self._path)).stores
        store_name = read_text("Store", next(iter(stores), DEFAULT_STORE_NAME))
        settings = None if store_name in stores else _read_store_settings()

        def update_catalog(text: str) -> str:
            attach = partial(edits.attach_column, proposal=attachment, store_name=store_name)
            text = self._apply_to_open_questions(text, attach, [question])
            return edits.add_store(text, store_name, settings) if settings else text

        try:
            self._save_edit(update_catalog)
        except CatalogError as error:
            print_lines(error.message.splitlines())

    def _handle_setting_question(self, question: SettingQuestion) -> None:
        proposal = question.proposal
        change_choices = ["(c)hange"] if proposal.key != ("events",) else []
        while (choice := self._read_action(question, [*self._show_proposal(proposal), *change_choices])) == "change":
            if value := read_text("New value"):
                proposal = edits.replace_value(proposal, value)
        if choice == "accept":
            self._save_edit(partial(edits.accept_setting, proposal=proposal))

    def _show_proposal(self, proposal: Proposal) -> list[str]:
        """Print `proposal` with its effect, and return the choice to accept it if that is possible."""
        print_lines(["", *proposal.toml.splitlines(), ""], indent=4)
        if not proposal.is_complete:
            print_lines(["The draft could not complete this proposal."])
            return []
        try:
            catalog = parse_catalog_structure(accept_proposal(read_catalog_text(self._path), proposal), str(self._path))
        except (OfframpError, TOMLKitError) as error:
            print_lines([f"The proposal cannot be accepted: {error}"])
            return []
        if proposal.key[0] == "tables":
            print_lines(self._evidence.describe_scope(catalog, proposal.key[1]))
        elif proposal.key == ("database",) and catalog.database.timezone:
            print_lines(self._evidence.describe_time_zone(catalog.database.timezone))
        return ["(a)ccept"]

    def _read_action(self, question: Question, choices: Sequence[str]) -> str:
        """Return the user's choice, after executing it if it is to skip, undo or quit."""
        choice = read_choice([*choices, "(s)kip", *(["(u)ndo"] if self._history else []), "(q)uit"])
        if choice == "skip":
            self._skipped_questions.append(question)
        elif choice == "undo":
            self._restore_previous_text()
        self._has_quit = choice == "quit"
        return choice

    def _apply_decision(
        self,
        verb: str,
        edit: Callable[[str, SimilarQuestion], str],
        question: SimilarQuestion,
        similar_questions: Sequence[SimilarQuestion],
        describe_subject: Callable[[SimilarQuestion], list[str]],
    ) -> None:
        """Save `edit` for `question`, and then for those of `similar_questions` that the user selects."""
        self._save_edit(lambda text: self._apply_to_open_questions(text, edit, [question]))
        if not similar_questions:
            return
        print_lines(["Similar:"])
        for number, other in enumerate(similar_questions, 1):
            print_lines([f"{number:>3}. {other.subject}{'' if other.text == question.text else f': {other.text}'}"])
            print_lines(describe_subject(other), indent=7)
        if indexes := read_indexes(f"Also {verb}", len(similar_questions)):
            selected_questions = [similar_questions[index] for index in indexes]
            self._save_edit(lambda text: self._apply_to_open_questions(text, edit, selected_questions))

    def _apply_to_open_questions(
        self, text: str, edit: Callable[[str, SimilarQuestion], str], questions: Sequence[SimilarQuestion]
    ) -> str:
        """Return `text` after `edit` for each of `questions` that the user has not answered in the file meanwhile."""
        open_questions = list_questions(text, str(self._path))
        for question in questions:
            if question in open_questions:
                text = edit(text, question)
        return text

    def _save_edit(self, edit: Callable[[str], str]) -> None:
        old_text = read_catalog_text(self._path)
        new_text = edit(old_text)
        parse_catalog_structure(new_text, f"The answer was not written to {self._path}")
        replace_catalog_file(self._path, new_text)
        self._history.append((old_text, new_text))

    def _restore_previous_text(self) -> None:
        old_text, new_text = self._history.pop()
        if read_catalog_text(self._path) == new_text:
            replace_catalog_file(self._path, old_text)
        else:
            self._history.clear()
            print_lines(["The file was edited after that answer, so it was not undone."])


def _read_store_settings() -> Settings:
    settings: Settings = {"bucket": read_text("Bucket")}
    if endpoint := read_text("Endpoint URL, or nothing for Amazon S3"):
        settings["endpoint"] = endpoint
    if prefix := read_text(f"Prefix before each key, in which {ACCOUNT_PLACEHOLDER} is the account's id"):
        settings["prefix"] = prefix
    if ACCOUNT_PLACEHOLDER not in prefix:
        print_lines(["With this prefix, a user who can set a key could export another account's file."])
        settings["key_trusted"] = read_choice(["only the (p)roduct generates keys", "a (u)ser can"]) != "a user can"
    return settings
