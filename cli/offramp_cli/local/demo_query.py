"""The query with which the demo ends."""

import glob
from pathlib import Path
from textwrap import indent

import duckdb

# After a sync, a table's directory has only its current files. So the query needs no Delta extension, which DuckDB
# would download.
_QUERY = """\
SELECT identities.traits ->> 'country' AS country, count(*) AS purchases, sum(value::DECIMAL(12, 2)) AS revenue
FROM '{directory}/events/*/*/*.ndjson.gz' AS events
JOIN '{directory}/tables/identities/*.parquet' AS identities ON identities.external_id = events.user_id
WHERE events.type = 'purchase'
GROUP BY ALL ORDER BY revenue DESC;
"""


def run_demo_query(directory: Path) -> str:
    """Return the query for the synced `directory`, followed by its result."""
    sql = _QUERY.format(directory=glob.escape(str(directory)).replace("'", "''"))
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        return indent(f"{sql}{database.sql(sql)}", "  ")
