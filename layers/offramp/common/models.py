"""The base class of Offramp's JSON models, and the types that several packages use in them."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema
from pydantic.alias_generators import to_camel

from offramp.common.clock import format_timestamp
from offramp.errors import Code, OfframpError

Timestamp = Annotated[
    datetime,
    PlainSerializer(format_timestamp, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


class JsonModel(BaseModel):
    """An immutable model with camelCase JSON keys."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, frozen=True, defer_build=True
    )

    def copy_with_changes(self, **fields: object) -> Self:
        """Return a copy with `fields` replaced. Raises TypeError for an unknown name, which pydantic would drop."""
        if unknown_names := fields.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown_names))}")
        return self.model_copy(update=fields)

    def to_json_bytes(self, *, exclude_none: bool = False) -> bytes:
        """Return the model as the content of a JSON file: indented, with a final newline."""
        return self.model_dump_json(indent=2, exclude_none=exclude_none).encode() + b"\n"


class Failure(JsonModel):
    code: Code
    message: str
    store_code: str | None = Field(default=None, description="The error code that the customer's store returned.")

    @classmethod
    def from_error(cls, error: OfframpError) -> Self:
        """Convert `error`. A failure has no `field` attribute, so `error.field` becomes a prefix of the message."""
        message = f"{error.field}: {error.message}" if error.field else error.message
        return cls(code=error.code, message=message, store_code=error.store_code)

    def get_customer_message(self, product_name: str) -> str:
        """Return `message`, or a generic text for a 5xx code, whose message can name the vendor's tables and hosts."""
        if self.code.status < 500:
            return self.message
        return f"The cause is on {product_name}'s side. Try again; if the error persists, give this code to support."
