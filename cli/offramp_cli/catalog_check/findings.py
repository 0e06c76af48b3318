"""The result of a catalog check."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from offramp.catalog.diagnostics import CatalogError, Diagnostic
from offramp.errors import OfframpError
from offramp.postgres.errors import PrivilegeError
from offramp.postgres.time_zone import AMBIGUITY_PREFIX


@dataclass(frozen=True)
class TablePreview:
    name: str
    row_count: int
    json_keys: dict[str, list[str]]  # by column


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # the queries that did not finish
    grants: list[str] = field(default_factory=list)
    index_statements: list[str] = field(default_factory=list)
    # The two counts cover the tables whose rows were compared.
    table_count: int = 0
    row_count: int = 0
    account_count: int = 0
    previews: list[TablePreview] = field(default_factory=list)

    @property
    def script(self) -> list[str]:
        """The SQL statements that add the missing privileges and indexes."""
        return [*self.grants, *self.index_statements]

    def add_error(self, key: str, message: str) -> None:
        self.add_errors([Diagnostic(key, message)])

    def add_warning(self, key: str, message: str) -> None:
        self.add_warnings([Diagnostic(key, message)])

    def add_note(self, key: str, message: str) -> None:
        self.notes.append(str(Diagnostic(key, message)))

    def add_errors(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.errors += map(str, diagnostics)

    def add_warnings(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.warnings += map(str, diagnostics)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Catch an `OfframpError` and add it to `errors`. A retryable one, such as a lost connection, propagates."""
        try:
            yield
        except CatalogError as error:
            self.add_errors(diagnostic for diagnostic in error.diagnostics if str(diagnostic) not in self.errors)
        except OfframpError as error:
            if error.is_retryable:
                raise
            is_covered_by_grants = isinstance(error, PrivilegeError) and self.grants
            # One catalog key resolves every ambiguous timestamp, so only the first is reported.
            prefix = AMBIGUITY_PREFIX if error.message.startswith(AMBIGUITY_PREFIX) else error.message
            if not (is_covered_by_grants or any(message.startswith(prefix) for message in self.errors)):
                self.errors.append(error.message)
