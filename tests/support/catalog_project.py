"""A database and a catalog file, for tests of the `offramp catalog` commands."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomlkit

from offramp.catalog.loader import load_catalog
from offramp.catalog.placeholder import bind_account
from offramp.postgres.database import Database as ProductDatabase
from offramp.postgres.resolution import read_resolved_catalog
from offramp_cli.catalog_check import check_catalog
from offramp_cli.catalog_draft import CatalogAdditions, write_draft
from offramp_cli.catalog_draft.proposals import accept_proposal, list_proposals
from tests.support.drivers import CATALOG_HEADER
from tests.support.postgres import Database


@dataclass
class CatalogProject:
    """A database whose table `accounts` has the ids 1 and 2, and the path of its catalog file."""

    database: Database
    path: Path
    last_additions: CatalogAdditions | None = None

    def draft_catalog(self, setup_sql="", account_table="accounts", second_account_table=None, **options):
        """Execute `setup_sql`, draft or extend the catalog, and return the parsed file."""
        self.database.execute_sql(setup_sql)
        account_tables = filter(None, (account_table, second_account_table))
        self.last_additions = write_draft(self.database.dsn, self.path, *account_tables, **options)
        return tomllib.loads(self.path.read_text("utf-8-sig"))

    def accept_proposals(self):
        """Accept every complete proposal, exclude the other tables and drop the columns under review.

        Returns the parsed file.
        """
        text = accept_complete_proposals(self.path.read_text("utf-8"))
        document = tomlkit.parse(re.sub(r"(?m)^review\.", "dropped.", text))
        for table_name in list(document["review"]):
            document["excluded"][table_name] = document["review"].pop(table_name)
        self.path.write_text(document.as_string(), "utf-8")
        return document.unwrap()

    def query_exported_values(self, table_name, account_id, column="id"):
        """Return the sorted values of `column` in the rows of `table_name` that the catalog gives to `account_id`."""
        with ProductDatabase.from_dsn(self.database.dsn).open_session() as session:
            resolved = read_resolved_catalog(session, load_catalog(self.path)).require_valid()
        [table] = [table for table in resolved.tables if table.name == table_name]
        scope = bind_account(table.scope, str(account_id))
        rows = self.database.query_rows(f"select {column} from {table.relation.sql_name} where {scope} order by 1")
        return [value for (value,) in rows]

    def write_catalog(self, sections):
        self.path.write_text(CATALOG_HEADER + sections, "utf-8")

    def check_catalog(self, setup_sql="", sections=None, *, dsn=None, **options):
        """Execute `setup_sql`, write the catalog unless `sections` is None, and return the check's findings."""
        self.database.execute_sql(setup_sql)
        if sections is not None:
            self.write_catalog(sections)
        return check_catalog(dsn or self.database.dsn, self.path, **options)


def accept_complete_proposals(text):
    """Return the catalog `text` after accepting every complete proposal whose required tables can be accepted."""
    while True:
        listed_tables = tomllib.loads(text)["tables"].keys()
        proposals = [
            proposal
            for proposal in list_proposals(text)
            if proposal.is_complete and listed_tables >= {*proposal.required_tables}
        ]
        if not proposals:
            return text
        for proposal in proposals:
            text = accept_proposal(text, proposal)


@pytest.fixture
def catalog_project(database, tmp_path):
    database.execute_sql("create table accounts (id bigint primary key); insert into accounts values (1), (2)")
    return CatalogProject(database, tmp_path / "catalog.toml")
