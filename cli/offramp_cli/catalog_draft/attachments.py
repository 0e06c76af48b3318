"""Propose an attachment for a column that is named like the key of an object in storage."""

import re
from dataclasses import dataclass

import tomlkit

from offramp.catalog.diagnostics import format_key_path
from offramp.catalog.quoting import quote_identifier
from offramp.catalog.schema import Column, Relation
from offramp_cli.catalog_draft.naming import Words, build_word_set, get_base_name, get_last_word, split_words

DEFAULT_STORE_NAME = "uploads"
REVIEW_REASON = "Named like the key of an uploaded file, which is exported only if you declare an attachment."

_KEY_WORDS = build_word_set("key path")
_STORAGE_WORDS = build_word_set("storage s3 gcs r2 bucket object blob")
_FILE_WORDS = build_word_set("file upload attachment")
_CONTENT_WORDS = build_word_set("image photo picture avatar logo thumbnail pdf document video audio recording")
_FILE_TABLE_WORDS = _FILE_WORDS | _CONTENT_WORDS | build_word_set("blob asset media")
# In order of preference.
_FILE_NAME_WORDS = [
    split_words(name) for name in ("original_filename", "original_file_name", "original_name", "filename", "file_name")
]


@dataclass(frozen=True)
class AttachmentProposal:
    name: str
    key: str
    filename: str | None

    def format_entry(self, store_name: str = DEFAULT_STORE_NAME) -> str:
        """Return the line for the table's section."""
        settings = {"store": store_name, "key": self.key, "filename": self.filename}
        pairs = (f"{name} = {tomlkit.item(value).as_string()}" for name, value in settings.items() if value)
        return f"{format_key_path('attachments', self.name)} = {{ {', '.join(pairs)} }}"


def build_attachment_proposals(relation: Relation) -> dict[str, AttachmentProposal]:
    """Return a proposal for each column of `relation` that seems to hold object keys, by the column's name."""
    is_file_table = get_last_word(get_base_name(relation)) in _FILE_TABLE_WORDS
    referencing_names = {name for key in relation.foreign_keys for name in key.columns}
    text_names = [name for name, column in relation.columns.items() if _is_text(column)]
    key_names = [
        name
        for name in text_names
        if name not in referencing_names and _is_object_key(split_words(name), is_file_table)
    ]
    names_by_words = {split_words(name): name for name in text_names}
    proposals: dict[str, AttachmentProposal] = {}
    for name in key_names:
        words = split_words(name)
        subject = tuple(word for word in words if word not in _KEY_WORDS | _STORAGE_WORDS)
        # A general name, such as filename, describes the row's main file.
        is_main_file = len(key_names) == 1 or _FILE_WORDS.issuperset(subject)
        candidates = [(*subject, suffix) for suffix in ("filename", "name")] if subject else []
        candidates += [(*subject, "file", "name")] if subject else []
        candidates += [*_FILE_NAME_WORDS, *([("name",)] if is_file_table else [])] if is_main_file else []
        filename = next((_quote_name(names_by_words[words]) for words in candidates if words in names_by_words), None)
        if filename is None and words[-1:] != split_words("key"):
            filename = f"substring({_quote_name(name)} from '[^/]*$')"
        proposals[name] = AttachmentProposal("file" if len(key_names) == 1 else name, _quote_name(name), filename)
    return proposals


def _is_text(column: Column) -> bool:
    return column.type in ("text", "character varying")


def _is_object_key(words: Words, is_file_table: bool) -> bool:
    match words:
        case (word,) if word in _KEY_WORDS:
            return is_file_table  # as in ActiveStorage
        case (*_, qualifier, word) if word in _KEY_WORDS:
            return qualifier in _STORAGE_WORDS | _FILE_WORDS | _CONTENT_WORDS
        case (*_, word):
            return word in _FILE_WORDS or word == "filepath"  # as for Django's FileField
    return False


def _quote_name(name: str) -> str:
    """None of the names that this module selects is a reserved word."""
    return name if re.fullmatch(r"[a-z_][a-z0-9_]*", name) else quote_identifier(name)
