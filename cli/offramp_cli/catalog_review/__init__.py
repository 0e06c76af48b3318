"""`offramp catalog review`: ask the catalog's open questions, and write the answers to the file."""

from offramp_cli.catalog_review.dialog import ReviewDialog
from offramp_cli.catalog_review.questions import list_questions

__all__ = ["ReviewDialog", "list_questions"]
