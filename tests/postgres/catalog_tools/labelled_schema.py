"""Loads a schema from `schemas/`, generates its rows, and scores a draft against its labels.

Labels, in the TOML file beside the SQL file:
    global, excluded   the tables of which every account, or no account, is expected to get the rows
    where              a table's expected rows; `:rows(table)` stands for the keys of the account's generated rows.
                       By default, an account is expected to get the rows that were generated for it.
    secret             the columns that must not be exported
    uncertain          the columns about which a question is justified; a question about any other is a false positive

`values` has a template for a column, or a list of templates that an account's rows cycle through:
    ""         null
    @table     the key of the account's row with the same index; `+1` selects the next account, `:N` the index N,
               and `=N` the first account's row N
    any other  a format string with the fields n, hex, base62 and uuid
"""

import base64
import hashlib
import re
import tomllib
import uuid
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from offramp.catalog.loader import parse_catalog_structure
from offramp.catalog.placeholder import bind_account
from offramp.catalog.quoting import quote_identifier, quote_literal
from offramp.catalog.resolver import resolve_catalog
from offramp.postgres.database import Database
from offramp.postgres.introspection import read_schema
from offramp_cli.catalog_draft.proposals import list_proposals
from tests.support.catalog_project import accept_complete_proposals

SCHEMA_DIRECTORY = Path(__file__).parent / "schemas"
ACCOUNT_COUNT = 3
ROWS_PER_ACCOUNT = 4

_REFERENCE_PATTERN = re.compile(r"@(?P<table>\w+)(?P<next>\+1)?(?:(?P<operator>[:=])(?P<index>\d))?")
_TEMPLATES_BY_TYPE = {
    "boolean": "true",
    "bytea": "{hex}",
    "inet": "192.0.2.{n}",
    "jsonb": '{{"a": {n}}}',
    "point": "({n},1)",
    **dict.fromkeys(("integer", "bigint", "numeric"), "{n}"),
}
_TEMPLATES_BY_NAME = {
    "email$": "person{n}@example.com",
    "(url|uri|link|image|logo|referrer|landing_page)$": "https://example.com/pages/2026-spring-sale-{n}?ref=mail",
    "(content|body|text|message|description)$": "Thank you, the order {n} has arrived and all of it works well.",
    "user_?agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/130.0.0.0",
    "slug|subdomain": "spring-sale-{n}",
    "path$": "/pricing",
    "": "Example {n}",
}


@dataclass
class DraftScore:
    """Lists of table names, and of `table.column` names."""

    correct: list[str] = field(default_factory=list)  # with or without a review mark
    under_review: list[str] = field(default_factory=list)
    without_proposal: list[str] = field(default_factory=list)  # although the labels give it a scope
    wrong_proposals: list[str] = field(default_factory=list)
    wrong_without_review: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    false_positives: list[str] = field(default_factory=list)
    missed_secrets: list[str] = field(default_factory=list)


class LabelledSchema:
    def __init__(self, database, name):
        self.database = database
        self.labels = tomllib.loads((SCHEMA_DIRECTORY / f"{name}.toml").read_text())
        self.account_table = self.labels["account_table"]
        database.execute_sql((SCHEMA_DIRECTORY / f"{name}.sql").read_text())
        with Database.from_dsn(database.dsn).open_session() as session:
            self.schema = read_schema(session)
        self.account_ids = [self._generate_key(self.account_table, index, 0) for index in range(ACCOUNT_COUNT)]
        self._row_ids = {}  # the ctids of the generated rows, by table and account index

    def insert_rows(self, event_time):
        """Insert each account's rows into every table. Every timestamp is `event_time`."""
        with self.database.open_connection() as connection:
            connection.execute("set session_replication_role = replica")  # allows any order of tables
            for relation in self.schema.relations.values():
                for account_index in range(ACCOUNT_COUNT):
                    rows = [
                        [self._generate_value(relation, column, account_index, row_index, event_time)
                         for column in relation.columns.values()]
                        for row_index in range(self._get_row_count(relation))
                    ]  # fmt: skip
                    values = ", ".join(f"({', '.join(map(quote_literal, row))})" for row in rows)
                    cursor = connection.execute(f"insert into {relation.sql_name} values {values} returning ctid")
                    self._row_ids[relation.name, account_index] = {row_id for (row_id,) in cursor}

    def compute_score(self, text):
        """Compare the catalog `text`, with all complete proposals accepted, with the labels."""
        score = DraftScore(under_review=list(tomllib.loads(text)["review"]))
        catalog = parse_catalog_structure(accept_complete_proposals(text), "draft")
        tables = {table.name: table for table in resolve_catalog(catalog, self.schema).tables}
        for name in self.schema.relations:
            is_excluded = name in self.labels["excluded"]
            if name not in tables:
                is_correct = is_excluded
            else:
                is_correct = not is_excluded and all(
                    self._query_row_ids(name, tables[name].scope, index) == self._query_expected_row_ids(name, index)
                    for index in range(ACCOUNT_COUNT)
                )
            if is_correct:
                score.correct.append(name)
            elif name not in score.under_review:
                score.wrong_without_review.append(name)
            else:
                (score.wrong_proposals if name in tables else score.without_proposal).append(name)
        self._add_column_scores(text, score)
        return score

    def _add_column_scores(self, text, score):
        sections = tomllib.loads(text)["tables"]
        for proposal in list_proposals(text):
            sections |= tomllib.loads(proposal.toml).get("tables", {})
        for name, section in sections.items():
            if name not in self.labels["excluded"]:
                secrets, uncertain = (self.labels[label].get(name, "").split() for label in ("secret", "uncertain"))
                questions = section.get("review", {})
                score.questions += [f"{name}.{column}" for column in questions]
                score.false_positives += [
                    f"{name}.{column}" for column in questions if column not in (*secrets, *uncertain)
                ]
                score.missed_secrets += [f"{name}.{column}" for column in secrets if column in section["columns"]]

    def _query_expected_row_ids(self, table_name, account_index):
        def format_keys(match):
            return ", ".join(self._generate_key(match[1], account_index, index) for index in range(ROWS_PER_ACCOUNT))

        condition = "true" if table_name in self.labels["global"] else self.labels["where"].get(table_name)
        if condition is None:
            return self._row_ids[table_name, account_index]
        return self._query_row_ids(table_name, re.sub(r":rows\((\w+)\)", format_keys, condition), account_index)

    def _query_row_ids(self, table_name, condition, account_index):
        bound_condition = bind_account(condition, self.account_ids[account_index])
        query = f"select ctid from {quote_identifier(table_name)} where {bound_condition}"
        return {row_id for (row_id,) in self.database.query_rows(query)}

    def _get_row_count(self, relation):
        """Return the number of rows for each account."""
        unique_keys = [index.columns for index in relation.indexes if index.unique]
        is_one_to_one = any(
            key.parent == self.account_table and key.columns in unique_keys for key in relation.foreign_keys
        )
        return 1 if relation.name == self.account_table or is_one_to_one else ROWS_PER_ACCOUNT

    def _generate_key(self, table_name, account_index, row_index):
        """Return a row's primary key. Integer keys overlap between tables, so that a wrong join selects wrong rows."""
        relation = self.schema.relations[table_name]
        row_count = self._get_row_count(relation)
        row_number = account_index * row_count + row_index % row_count
        if relation.columns[relation.primary_key[0]].type == "bigint":
            return str((row_number + zlib.crc32(table_name.encode())) % (ACCOUNT_COUNT * row_count) + 1)
        return "c" + hashlib.sha256(f"{table_name}{row_number}".encode()).hexdigest()[:24]

    def _generate_value(self, relation, column, account_index, row_index, event_time):
        if relation.primary_key == (column.name,) and column.name not in self.labels["values"].get(relation.name, {}):
            return self._generate_key(relation.name, account_index, row_index)
        templates = self._get_templates(relation, column, event_time)
        template = templates[row_index % len(templates)] if isinstance(templates, list) else templates
        if match := _REFERENCE_PATTERN.fullmatch(template):
            parent_account_index = 0 if match["operator"] == "=" else account_index + bool(match["next"])
            return self._generate_key(
                match["table"], parent_account_index % ACCOUNT_COUNT, int(match["index"] or row_index)
            )
        row_number = account_index * ROWS_PER_ACCOUNT + row_index
        digest = hashlib.sha256(f"{relation.name}{column.name}{row_number}".encode()).digest()
        base62 = re.sub(r"\W", "", base64.b64encode(digest).decode())[:24]
        return template.format(n=row_number, hex=digest.hex(), base62=base62, uuid=uuid.UUID(bytes=digest[:16])) or None

    def _get_templates(self, relation, column, event_time):
        if (templates := self.labels["values"].get(relation.name, {}).get(column.name)) is not None:
            return templates
        for key in relation.foreign_keys:
            if key.columns == (column.name,):
                return f"@{key.parent}" if column.not_null else [f"@{key.parent}"] * (ROWS_PER_ACCOUNT - 1) + [""]
        if column.type.startswith("timestamp"):
            return event_time.isoformat()
        if template := list(column.enum_values) or _TEMPLATES_BY_TYPE.get(column.type):
            return template
        if column.name in self.labels["secret"].get(relation.name, "").split():
            return "{base62}"
        return next(template for name, template in _TEMPLATES_BY_NAME.items() if re.search(name, column.name.lower()))
