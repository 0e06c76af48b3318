"""Executes recipes with local tools.

The DuckDB recipe runs unchanged. sqlglot transpiles the BigQuery and Snowflake SQL to DuckDB. Their loaders exist only
in the cloud, and are simulated from the paths, tables and write modes in the recipe.
"""

import gzip
import json
import re
import shlex
import subprocess
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import sqlglot
from sqlglot import exp

from offramp.engine.warehouse.paths import get_table_directory
from offramp.engine.warehouse.plan import FileEntry, TableEntry, TableField
from offramp.formats.delta_log import build_log_objects
from tests.support.programs import require_program

# Needs quoting in SQL and in the shell, and resembles a partition.
SPECIAL_PREFIX = "it's/my app=1"
SYNC_DIRECTORY = "acme-warehouse"
_ARROW_TYPES = {"long": pa.int64(), "string": pa.string(), "decimal(12,2)": pa.decimal128(12, 2)}


def connect_duckdb():
    """Return an in-memory DuckDB connection with the httpfs extension loaded."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    load_extension(database, "httpfs")
    return database


def load_extension(database, name):
    """Load the extension `name` from its Python package, so that DuckDB downloads nothing."""
    database.load_extension(str(next(Path(str(files(f"duckdb_extension_{name}"))).rglob("*.duckdb_extension"))))


def build_event(event_id, received_at=100, app_id="web", **fields):
    return {"app_id": app_id, "id": event_id, "ts": 1772928000000, "received_at": received_at, **fields}


class FakeExport:
    """Writes files in the layout of the warehouse export to `output_directory`."""

    def __init__(self, output_directory, *, is_parquet=False):
        self.output_directory = output_directory
        self.is_parquet = is_parquet
        self.run_count = 0
        self._tables = {}

    def write_run(self, events=(), erasures=(), *, has_manifest=True, tables=()):
        """`tables` are the results of `write_table`."""
        self.run_count += 1
        run_id = f"{self.run_count:04}"
        prefix, suffix = ("events_parquet", "parquet") if self.is_parquet else ("events", "ndjson.gz")
        rows_by_path = {}
        for event in events:
            path = f"{prefix}/app={event['app_id']}/dt=2026-03-08/part-0-{run_id}.{suffix}"
            rows_by_path.setdefault(path, []).append(event)
        if erasures:
            rows_by_path[f"erasures/dt=2026-03-09/erasures-{run_id}.ndjson.gz"] = erasures
        for path, rows in rows_by_path.items():
            if path.endswith(".parquet"):
                self._write_file(path, _encode_parquet(_build_event_table(rows)))
            else:
                self._write_file(path, gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
        if has_manifest:
            manifest = {"run": run_id, "files": [{"path": path, "rows": 1} for path in rows_by_path]}
            manifest |= {"tables": [table.model_dump(mode="json") for table in tables]} if tables else {}
            self._write_file(f"runs/{run_id}.json", json.dumps(manifest, indent=2).encode())

    def write_table(self, name, types_by_column, rows_by_file_name):
        """Write the next version of the table `name`, and return its entry for a manifest."""
        schema = pa.schema({column: _ARROW_TYPES[type_name] for column, type_name in types_by_column.items()})
        directory, previous, entries = get_table_directory(name), self._tables.get(name), []
        for file_name, rows in rows_by_file_name.items():
            path = f"{directory}part-{file_name}.parquet"
            content = _encode_parquet(pa.table(list(zip(*rows, strict=True)), schema=schema))
            self._write_file(path, content)
            entries.append(FileEntry(path=path, row_count=len(rows), size=len(content), sha256=""))
        fields = [TableField(name=column, type=type_name) for column, type_name in types_by_column.items()]
        version = previous.version + 1 if previous else 7
        row_count = sum(entry.row_count for entry in entries)
        table = TableEntry(
            name=name, version=version, row_count=row_count, is_changed=True, fields=fields, files=entries
        )
        for log_object in build_log_objects(directory, table, previous, datetime.now(UTC)):
            self._write_file(log_object.path, log_object.content)
        self._tables[name] = table
        return table

    def _write_file(self, path, content):
        output_path = self.output_directory / path
        output_path.parent.mkdir(parents=True, exist_ok=True)
        output_path.write_bytes(content)


def _build_event_table(events):
    """Return `events` as Parquet holds them. Each time is 999 microseconds after its millisecond."""

    def convert_value(name, value):
        if name in ("ts", "received_at"):
            return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=value, microseconds=999)
        return json.dumps(value) if isinstance(value, dict) else value

    names = dict.fromkeys(name for event in events for name in event)
    return pa.table({name: [convert_value(name, event.get(name)) for event in events] for name in names})


def _encode_parquet(table):
    pq.write_table(table, sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


class Warehouse:
    def __init__(self, recipes, name, schema="acme_export"):
        (self.recipe,) = [recipe for recipe in recipes if recipe.warehouse == name]
        self.database = connect_duckdb()
        self.schema = schema
        self.database.execute("SET TimeZone = 'UTC'")

    def get_step_code(self, purpose):
        (step,) = [step for step in self.recipe.steps if step.purpose == purpose]
        return step.code

    def create_schema(self):
        self.run_step("tables")
        self.run_step("view")
        return self

    def run_daily_load(self):
        self.load_files()
        self.run_step("erase")

    def query_rows(self, table, columns="*", schema=None):
        return self.database.sql(f"SELECT {columns} FROM {schema or self.schema}.{table} ORDER BY ALL").fetchall()


class DuckDB(Warehouse):
    def __init__(self, recipes, credentials=None):
        super().__init__(recipes, "DuckDB")
        self._credentials = credentials
        if credentials:
            self.database.execute(self._fill_in_credentials("connect"))

    def _fill_in_credentials(self, purpose):
        access_key_id, secret = self._credentials
        return self.get_step_code(purpose).replace("<access key ID>", access_key_id).replace("<secret>", secret)

    def run_cleanup(self, working_directory):
        for program in ("aws", "jq"):
            require_program(program)
        subprocess.run(["bash", "-c", self._fill_in_credentials("cleanup")], cwd=working_directory, check=True)

    def run_step(self, purpose):
        if purpose == "delta_tables":
            load_extension(self.database, "delta")
        self.database.execute(self.get_step_code(purpose))

    def load_files(self):
        self.run_step("load")


class CloudWarehouse(Warehouse):
    """A simulated warehouse. `bucket_directory` has the objects of the bucket as files, or the directory of sync."""

    PROGRAM = ""

    def __init__(self, recipes, bucket_directory: Path):
        super().__init__(recipes, type(self).__name__)
        self.bucket_directory = bucket_directory
        self.dialect = self.recipe.warehouse.lower()
        self.loaded_paths = defaultdict(set)
        self.uses_sync = self.recipe.steps[0].purpose == "sync"

    def parse_statements(self, purpose):
        return sqlglot.parse(self.get_step_code(purpose), read=self.dialect)

    def run_step(self, purpose):
        if self.uses_sync and purpose in ("load", "erase", "delta_tables"):
            assert self.run_script(purpose) == 0
        else:
            self.execute_statements(self.get_step_code(purpose))

    def run_script(self, *purposes, failing_call=0):
        """Run the shell steps in bash, replay their calls of the warehouse's program, and return the exit code.

        The call with the number `failing_call` fails without an effect.
        """
        require_program("jq")
        recorder = rf"""
            offramp() {{ :; }}
            : > calls
            {self.PROGRAM}() {{
              echo >> calls
              [ "$(wc -l < calls)" != {failing_call} ] || return 1
              printf '%s\037' "$@" "$(cat)"; printf '\036'
            }}
        """
        script = "\n".join([recorder, *map(self.get_step_code, ("sync", *purposes))])
        process = subprocess.run(
            ["bash", "-c", script], cwd=self.bucket_directory, input="", stdout=subprocess.PIPE, text=True, check=False
        )
        self.calls = [call.split("\037")[:-1] for call in process.stdout.split("\036")[:-1]]
        for *arguments, stdin in self.calls:
            self.replay_call(arguments, stdin)
        return process.returncode

    def execute_statements(self, sql):
        for statement in sqlglot.parse(sql, read=self.dialect):
            assert not isinstance(statement, exp.Command), f"sqlglot cannot parse {statement}"
            self.database.execute(self.adapt_statement(statement).sql("duckdb"))

    def adapt_statement(self, statement):
        """Rewrite the parts of `statement` that sqlglot does not transpile to DuckDB."""
        return statement

    def append_files(self, table, paths, *, is_parquet):
        """Insert the rows of all `paths` that are not yet loaded into `table`, matching columns by name."""
        column_types = {name.lower(): type_ for name, type_, *_ in self.database.sql(f"DESCRIBE {table}").fetchall()}
        for path in sorted(set(paths) - self.loaded_paths[table]):
            if is_parquet:
                source_sql = "SELECT COLUMNS(lambda name: list_contains($2, lower(name))) FROM read_parquet($1"
                parameters = [str(path), list(column_types)]
            else:
                source_sql, parameters = "FROM read_json($1, columns = $2", [str(path), column_types]
            self.database.execute(f"INSERT INTO {table} BY NAME {source_sql}, hive_partitioning = false)", parameters)
            self.loaded_paths[table].add(path)


class BigQuery(CloudWarehouse):
    PROGRAM = "bq"

    def load_files(self):
        code = self.get_step_code("load")
        if self.uses_sync:
            self.run_step("load")
        elif code.startswith("bq mk"):
            self._run_s3_transfers(code)
        else:
            self._run_load_script(code)
        # BigQuery stores a missing array as an empty one.
        assignments = ", ".join(f"{name} = coalesce({name}, [])" for name in ("visitor_ids", "user_ids"))
        self.database.execute(f"UPDATE {self.schema}.erasures SET {assignments}")

    def replay_call(self, arguments, stdin):
        if arguments[0] == "query":
            self.execute_statements(stdin or arguments[-1])
        else:
            *flags, table, path = arguments
            self.loaded_paths[table].clear()
            self.append_files(table, [self.bucket_directory / path], is_parquet="--source_format=PARQUET" in flags)

    def adapt_statement(self, statement):
        if clone := statement.find(exp.Clone):
            return exp.Create(
                this=statement.this, kind="TABLE", replace=True, expression=exp.select("*").from_(clone.this)
            )
        for safe_call in list(statement.find_all(exp.SafeFunc)):
            safe_call.replace(exp.TryCast(this=safe_call.find(exp.Column), to=exp.DataType.build("JSON")))
        for data_type in statement.find_all(exp.DataType):
            if data_type.is_type("bigdecimal"):
                data_type.replace(exp.DataType.build("DECIMAL(38, 9)"))
        if statement.find(exp.ExternalProperty):
            pattern = self._resolve_uri(statement.find(exp.Array).expressions[0].name)
            path_sql = exp.Literal.string(str(pattern)).sql("duckdb")
            source_sql = f"SELECT unnest(string_split(content, chr(10))) AS line FROM read_text({path_sql})"
            return sqlglot.parse_one(
                f"CREATE OR REPLACE VIEW {self.schema}.manifest_lines AS {source_sql}", read="duckdb"
            )
        if isinstance(statement, exp.Create):
            statement.set("properties", None)
        return statement

    def _resolve_uri(self, uri):
        return self.bucket_directory / uri.split("/", 3)[3]

    def _run_s3_transfers(self, script):
        tokens = shlex.split(script.replace("\\\n", ""))
        for transfer in (json.loads(token.partition("=")[2]) for token in tokens if token.startswith("--params=")):
            table = f"{self.schema}.{transfer['destination_table_name_template']}"
            if transfer["write_disposition"] == "WRITE_TRUNCATE":
                self.database.execute(f"TRUNCATE {table}")
                self.loaded_paths[table].clear()
            # Only a single wildcard spans prefixes, and only then can a transfer take more than 10,000 files.
            prefix, suffix = transfer["data_path"].split("*")
            paths = self._resolve_uri(prefix).rglob(f"*{suffix}")
            self.append_files(table, paths, is_parquet=transfer["file_format"] == "PARQUET")

    def _run_load_script(self, script):
        """Interpret each FOR loop. DuckDB evaluates its query, the text of its LOAD DATA statement, and its INSERT."""
        loop_pattern = r"(?s)FOR batch IN \((.*?)\n\) DO\s+EXECUTE IMMEDIATE (.*?);\n\s+(INSERT .*?);\nEND FOR;"
        assert not re.sub(loop_pattern, "", script).strip()
        for batch_sql, statement_expression, insert_sql in re.findall(loop_pattern, script):
            for (uris,) in self._execute_sql(batch_sql):
                uris_sql = exp.convert(uris).sql("bigquery")
                [(statement,)] = self._execute_sql(f"SELECT {statement_expression}".replace("batch.uris", uris_sql))
                assert len(statement) < 1_000_000, "BigQuery limits the length of a statement"
                table, uris_json = re.fullmatch(r"LOAD DATA INTO (\S+) \(.*uris = (.*)\)", statement).groups()
                # LOAD DATA does not skip a file that it has loaded before.
                self.loaded_paths[table].clear()
                paths = map(self._resolve_uri, json.loads(uris_json))
                self.append_files(table, paths, is_parquet='format = "PARQUET"' in statement)
                self._execute_sql(insert_sql.replace("batch.uris", uris_sql))

    def _execute_sql(self, sql):
        return self.database.execute(sqlglot.transpile(sql, read="bigquery", write="duckdb")[0]).fetchall()


class Snowflake(CloudWarehouse):
    PROGRAM = "snow"

    def load_files(self):
        if self.uses_sync:
            self.run_step("load")
            return
        stage_prefix = re.search(r"URL = '\w+://[^/]+/(.*)'", self.get_step_code("connect"))[1].replace("''", "'")
        for statement in self.parse_statements("load"):
            (source,) = statement.args["files"]
            source_prefix = source.sql("snowflake").removeprefix(f"@{self.schema}.files/")
            paths = (self.bucket_directory / stage_prefix / source_prefix).rglob("*")
            (pattern,) = [option.expression.name for option in statement.args["params"] if option.name == "PATTERN"]
            self._copy_files(statement, [path for path in paths if re.fullmatch(pattern, str(path))])

    def replay_call(self, arguments, stdin):
        """Interpret one session, in which PUT uploads to a table's stage."""
        assert arguments == ["sql", "--stdin"]
        paths_by_stage = defaultdict(list)
        for sql in filter(str.strip, stdin.split(";")):
            if match := re.fullmatch(r"\s*PUT 'file://(.*)' (@\S+) AUTO_COMPRESS = FALSE", sql):
                paths_by_stage[match[2]].append(Path(match[1]))
            elif match := re.match(r"\s*COPY INTO (\w+)\.(\w+) FROM (@\1\.%\2) ", sql):
                self.loaded_paths[f"{match[1]}.{match[2]}"].clear()
                self._copy_files(sqlglot.parse_one(sql, read="snowflake"), paths_by_stage.pop(match[3], []))
            else:
                self.execute_statements(sql)

    def _copy_files(self, statement, paths):
        self.append_files(statement.this.sql(), paths, is_parquet="TYPE=PARQUET" in statement.sql("snowflake"))

    def adapt_statement(self, statement):
        if isinstance(statement, exp.TruncateTable):
            # In Snowflake, TRUNCATE also deletes the table's load metadata.
            self.loaded_paths[statement.expressions[0].sql()].clear()
        if isinstance(statement, exp.Create):
            statement.set("properties", None)
        if isinstance(statement, exp.Create) and statement.kind == "VIEW":
            # A string in a VARIANT loses its quotes in a cast.
            for cast in list(statement.find_all(exp.Cast)):
                if cast.to.is_type("varchar"):
                    cast.replace(exp.func("json_extract_string", cast.this, "'$'", dialect="duckdb"))
        for flatten in statement.find_all(exp.Lateral):
            array_sql = flatten.find(exp.Kwarg).expression.sql()
            from_clause = sqlglot.parse_one(f"FROM UNNEST({array_sql}) AS {flatten.alias}(value)", read="duckdb")
            flatten.replace(from_clause.find(exp.Unnest))
        for data_type in statement.find_all(exp.DataType):
            if data_type.is_type("array"):
                data_type.replace(exp.DataType.build("VARCHAR[]", dialect="duckdb"))
            elif data_type.is_type("variant"):
                data_type.replace(exp.DataType.build("JSON"))
        return statement
