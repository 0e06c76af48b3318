"""Row counts and estimated byte counts of a selection."""

from dataclasses import dataclass

from offramp.catalog.quoting import quote_literal
from offramp.catalog.schema import Relation
from offramp.common.sizing import DataSize
from offramp.formats.fields import Kind
from offramp.postgres.selection import SelectedField, Selection, identify_invalid_field
from offramp.postgres.session import Session

SAMPLE_ROW_COUNT = 2_000
_NARROW_ROW_BYTES = 4_096
_SMALL_TOAST_BYTES = 8 * 2**20
_FIXED_WIDTH_BYTES = 16


@dataclass(frozen=True)
class RowSizeEstimate:
    sample_size: DataSize  # covers all rows if there are fewer than SAMPLE_ROW_COUNT
    row_size_sql: str  # a constant if the rows are known to be narrow, because measuring each row costs database CPU


def estimate_row_size(
    session: Session, selection: Selection, relation: Relation | None, condition: str = "true"
) -> RowSizeEstimate:
    """Sample the rows of `selection` that match `condition`, and choose the SQL for a row's size in bytes."""
    field_name_bytes = sum(len(column.name) + 4 for column in selection.columns)
    row_size_sql = " + ".join([f"{field_name_bytes}::bigint", *map(_build_value_size_sql, selection.columns)])
    sample_query = f"select {row_size_sql} as size {selection.build_from_clause(condition)} limit {SAMPLE_ROW_COUNT}"
    query = f"select count(*), sum(size)::bigint from ({sample_query}) sample"
    with identify_invalid_field(session, selection, condition):
        [(row_count, byte_count)] = session.query_rows(query, selection.subject)
    sample_size = DataSize(row_count, byte_count or 0)
    if (
        row_count == SAMPLE_ROW_COUNT
        and byte_count // row_count < _NARROW_ROW_BYTES
        and relation
        and not relation.query
        and _has_no_large_values(session, relation)
    ):
        return RowSizeEstimate(sample_size, str(byte_count // row_count))
    return RowSizeEstimate(sample_size, row_size_sql)


def measure_table_size(
    session: Session, selection: Selection, estimate: RowSizeEstimate, row_limit: int | None = None
) -> DataSize:
    """Return the size of `selection`. Unless the sample of `estimate` has every row, scans at most `row_limit` rows."""
    if estimate.sample_size.row_count < SAMPLE_ROW_COUNT:
        return estimate.sample_size
    size_query = f"select {estimate.row_size_sql} as size {selection.build_from_clause()}"
    if row_limit:
        size_query += f" limit {row_limit}"
    query = f"select count(*), coalesce(sum(size), 0)::bigint from ({size_query}) sized"
    with identify_invalid_field(session, selection, "true"):
        return DataSize(*session.query_rows(query, selection.subject)[0])


def build_total_size_sql(row_size_sql: str) -> str:
    """Return an aggregate expression for the sum of `row_size_sql`."""
    return f"count(*) * {row_size_sql}" if row_size_sql.isdigit() else f"sum({row_size_sql})::bigint"


def _build_value_size_sql(column: SelectedField) -> str:
    """Return SQL for the size of `column` before PostgreSQL's compression, which avoids formatting the value."""
    match column.type.kind:
        case Kind.TEXT | Kind.JSON:
            size_sql = f"octet_length({column.sql}::text)"
        case Kind.BASE64:
            size_sql = f"octet_length({column.sql}) / 3 * 4"
        case Kind.JSONB:
            size_sql = f"pg_column_size({column.sql} #> '{{}}')"
        case _:
            return str(_FIXED_WIDTH_BYTES)
    return f"coalesce({size_sql}, 4)"


def _has_no_large_values(session: Session, relation: Relation) -> bool:
    """Return whether the TOAST storage of `relation`, where PostgreSQL stores values over about 2 kB, is small."""
    regclass = f"{quote_literal(relation.sql_name)}::regclass"
    [(is_toast_small,)] = session.query_metadata(
        "select bool_and(relkind = 'p' or relkind in ('r', 'm') and not relhassubclass) "
        f"and coalesce(sum(pg_relation_size(nullif(reltoastrelid, 0))), 0) < {_SMALL_TOAST_BYTES} from pg_class "
        f"where oid = any(array(select relid::oid from pg_partition_tree({regclass})) || {regclass}::oid)",
        relation.name,
    )
    return bool(is_toast_small)
