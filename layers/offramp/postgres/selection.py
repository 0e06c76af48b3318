"""The columns and rows to read, as self-contained SQL, so that a worker can build a file without the catalog."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from offramp.catalog.placeholder import bind_account
from offramp.catalog.resolver import ExportedTable
from offramp.errors import Code, OfframpError
from offramp.formats.fields import Field, Kind
from offramp.postgres.errors import ENCODING_SQLSTATES, SIZE_LIMIT_SQLSTATE, RowError
from offramp.postgres.row_size import build_row_size_error
from offramp.postgres.session import Session
from offramp.postgres.types import ValueType, query_value_types


@dataclass(frozen=True)
class SelectedField:
    """One column of a `Selection`. The field names are JSON keys in stored plans."""

    name: str
    sql: str
    type: ValueType


@dataclass(frozen=True)
class Selection:
    """The query `select <columns> from <source> where <scope>`. The field names are JSON keys in stored plans."""

    subject: str  # the prefix of error messages
    source: str
    scope: str
    columns: list[SelectedField]
    time_zone: str | None = None  # in which timestamps without a zone are read; None if there are none

    @property
    def fields(self) -> list[Field]:
        return [Field(column.name, column.type.kind, column.type.delta_type) for column in self.columns]

    def build_from_clause(self, condition: str = "true") -> str:
        """Return the FROM and WHERE clauses for the rows in `scope` that match `condition`."""
        return f"from {self.source} where {self.scope} and ({condition})"


def build_selection(
    session: Session, subject: str, source: str, scope: str, expressions: Mapping[str, str], time_zone: str | None
) -> Selection:
    """Return a selection of `expressions`, keyed by field name. The database validates the SQL, but reads no row.

    `time_zone` is the catalog's database.timezone.
    """
    value_types, resolved_zone = query_value_types(session, expressions, f"{source} where {scope}", subject, time_zone)
    columns = [
        SelectedField(name, sql, value_type)
        for (name, sql), value_type in zip(expressions.items(), value_types, strict=True)
    ]
    return Selection(subject, source, scope, columns, resolved_zone)


def build_table_selection(session: Session, table: ExportedTable, account: str, time_zone: str | None) -> Selection:
    """Return the selection of the rows that `account` has in `table`."""
    expressions = {field.name: bind_account(field.sql, account) for field in table.fields}
    source, scope = table.relation.sql_name, bind_account(table.scope, account)
    try:
        return build_selection(session, table.key, source, scope, expressions, time_zone)
    except OfframpError as error:
        if not error.is_retryable:
            # Validate each SQL fragment separately, so that the error names the catalog key of the invalid one.
            session.query_result_types(f"select from {source} where {scope}", table.key)
            for field in table.fields:
                if field.sql_key:
                    session.query_result_types(f"select {expressions[field.name]} from {source}", field.sql_key)
        raise


@contextmanager
def identify_invalid_field(session: Session, selection: Selection, condition: str) -> Iterator[None]:
    """Replace a `RowError` from the block with an error that names the failing column of `selection`.

    The database's message can quote the value, so each column is evaluated separately on the rows matching `condition`.
    """
    try:
        yield
    except RowError as error:
        from_clause, max_sizes = selection.build_from_clause(condition), {}
        session.query_rows(f"select count(*) {from_clause}", selection.subject)
        for column in selection.columns:
            # Converted as COPY does when it sends the value.
            size_sql = f"octet_length(convert_to({column.type.build_select_expression(column.sql)}::text, 'UTF8'))"
            query = f"select coalesce(max({size_sql}), 0) {from_clause}"
            try:
                [(max_sizes[column.name],)] = session.query_rows(query, selection.subject)
            except RowError as column_error:
                raise _build_column_error(selection.subject, column, column_error.sqlstate) from None
        if error.sqlstate == SIZE_LIMIT_SQLSTATE:
            raise build_row_size_error(selection.subject, max_sizes) from None
        raise


def _build_column_error(subject: str, column: SelectedField, sqlstate: str) -> OfframpError:
    if sqlstate == SIZE_LIMIT_SQLSTATE:
        return build_row_size_error(subject, {column.name: 0})
    if sqlstate in ENCODING_SQLSTATES:
        message = f"a row's {column.name} has bytes that cannot be converted to UTF-8. Correct the row."
        # This SQLSTATE arises in a SQL_ASCII database, which stores any bytes.
        if sqlstate == "22021" and column.type.kind is Kind.TEXT:
            latin1_sql = f"convert_from(convert(convert_to({column.sql}, 'SQL_ASCII'), 'LATIN1', 'UTF8'), 'UTF8')"
            message += f" If the whole column is Latin-1, set the field's SQL to {latin1_sql}"
    else:
        message = (
            f"a row's {column.name} cannot be read as {column.type.manifest_name} (SQLSTATE {sqlstate}); the "
            "database's log has the details. Correct the row, or change the field's SQL to handle it."
        )
    return OfframpError(Code.QUERY_FAILED, f"{subject}: {message}")
