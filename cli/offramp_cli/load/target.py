"""What the two kinds of target database share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from zoneinfo import ZoneInfo

from offramp.catalog.quoting import quote_identifier
from offramp.errors import Code, OfframpError
from offramp_cli.formatting import escape_unprintable
from offramp_cli.load.reader import ExportReader
from offramp_cli.load.sql_types import QualifiedName
from offramp_cli.load.tables import Table

ROWS_VIOLATE_PRIMARY_KEY = "its values are repeated or NULL"
ROWS_VIOLATE_FOREIGN_KEY = "a row refers to one that is not in the export"
PARENT_NOT_UNIQUE = "the values that it refers to are not unique"


@dataclass(frozen=True)
class LoadRequest:
    reader: ExportReader
    tables: Sequence[Table]
    time_zone: ZoneInfo | None  # of timestamps without a zone; None for UTC
    schema: str | None  # if set, everything is created there
    replace: bool
    show_progress: Callable[[str], None]

    def resolve_name(self, name: QualifiedName, default_schema: str) -> QualifiedName:
        """Return the target's name for the table or type `name`."""
        if self.schema:
            return QualifiedName(self.schema, str(name))
        return QualifiedName(name.schema or default_schema, name.name)

    def wait_for_verification(self) -> None:
        self.show_progress("Verifying the export")
        self.reader.wait_for_verification()

    def require_replace(self, existing_names: Sequence[QualifiedName]) -> None:
        """Raise CONFLICT if there are `existing_names` in the target, unless they may be replaced."""
        if existing_names and not self.replace:
            suffix = f" and {len(existing_names) - 1} more of the export's names" if existing_names[1:] else ""
            message = f"The target already has {existing_names[0]}{suffix}. Use --schema, or --replace to overwrite."
            raise OfframpError(Code.CONFLICT, escape_unprintable(message))


def quote_columns(names: Sequence[str]) -> str:
    return ", ".join(map(quote_identifier, names))


def build_target_error(cause: str) -> OfframpError:
    return OfframpError(Code.QUERY_FAILED, escape_unprintable(f"The target refused the load: {cause.rstrip('.')}."))
