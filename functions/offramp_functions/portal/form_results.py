"""The result of a form submission. It is stored with the session, and displayed once after the redirect."""

from typing import Literal, Self

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from offramp.common.models import Failure, JsonModel
from offramp.errors import Code, OfframpError

Section = Literal["warehouse", "settings", "recipes", "full", "keys", "read-keys"]

# By pydantic's error type, whose own messages are written for programmers. A placeholder names a key of its context.
_VALIDATION_MESSAGES = {
    "destination": "{message}",
    "string_too_short": "Fill in this field.",
    "string_too_long": "Use at most {max_length:,} characters.",
    "too_long": "Use at most {max_length:,} characters.",
    "date_from_datetime_parsing": "Enter a date, such as 2026-10-18.",
    "greater_than_equal": "Choose at least {ge}.",
    "less_than_equal": "Choose at most {le}.",
}


class Confirmation(JsonModel):
    """A dialog that submits the form again. The result's `title` is its question."""

    confirm_label: str
    cancel_label: str
    path: str = ""


class FormResult(JsonModel):
    section: Section | None = None
    title: str = ""
    message: str = ""
    error_code: str | None = None
    status: int = 200
    field_errors: dict[str, str] = {}
    confirmation: Confirmation | None = None
    keeps_input: bool = False  # nothing was saved, so the form is rendered with `submitted_values`
    submitted_values: dict[str, str] = {}  # never a secret
    reports_progress: bool = False  # the notice is true only while the section's job or run is active
    object_key: str | None = None  # of a file that the browser downloads instead of loading the page

    @classmethod
    def request_confirmation(cls, question: str, consequence: str, confirm_label: str, cancel_label: str) -> Self:
        confirmation = Confirmation(confirm_label=confirm_label, cancel_label=cancel_label)
        return cls(title=question, message=consequence, confirmation=confirmation, keeps_input=True)

    @classmethod
    def from_error(cls, title: str, error: OfframpError, product_name: str) -> Self:
        if error.code is Code.INVALID_REQUEST and error.field:
            return cls._from_field_errors(title, {error.field: error.message})
        status = error.code.status
        return cls(
            title=title,
            message=Failure(code=error.code, message=error.message).get_customer_message(product_name),
            error_code=error.store_code or (error.code if status >= 500 else None),
            status=status,
            keeps_input=True,
        )

    @classmethod
    def from_validation_error(cls, title: str, error: ValidationError) -> Self:
        return cls._from_field_errors(
            title, {str(details["loc"][-1]): _format_validation_error(details) for details in error.errors()}
        )

    @classmethod
    def _from_field_errors(cls, title: str, field_errors: dict[str, str]) -> Self:
        message = "Correct the marked fields."
        return cls(title=title, message=message, status=400, field_errors=field_errors, keeps_input=True)


def _format_validation_error(details: ErrorDetails) -> str:
    return _VALIDATION_MESSAGES.get(details["type"], "This value is not valid.").format_map(details.get("ctx", {}))
