"""PostgreSQL fixtures: one server for the pytest session, and one database for each test."""

import itertools
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import psycopg
import pytest

from offramp_cli.example import ACCOUNT, CATALOG, SMALL, create_example
from offramp_cli.local.postgres import Postgres, run_embedded_postgres

_name_suffixes = itertools.count(1)


@dataclass(frozen=True)
class Database:
    """Superuser access to a database. Each SQL method opens a new connection in autocommit mode."""

    server: Postgres
    name: str

    @classmethod
    def create_database(cls, server):
        name = f"test_{next(_name_suffixes)}"
        server.create_database(name)
        return cls(server, name)

    @property
    def dsn(self):
        return self.server.build_dsn(self.name)

    def open_connection(self, **options):
        return psycopg.connect(self.dsn, **options)

    def execute_sql(self, sql, params=None):
        """Execute `sql`, which can contain several statements if `params` is None."""
        with self.open_connection(autocommit=True) as connection:
            connection.execute(sql, params)

    def query_rows(self, sql, params=None):
        with self.open_connection(autocommit=True) as connection:
            return connection.execute(sql, params).fetchall()

    def query_value(self, sql, params=None):
        """Return the result of `sql`, which must be one row of one column."""
        [(value,)] = self.query_rows(sql, params)
        return value

    def create_role(self, options=""):
        """Create a login role with no privileges beyond `options`. Return its name and its DSN."""
        role = f"role_{next(_name_suffixes)}"
        self.execute_sql(f"create role {role} login password '{role}' {options}")
        return role, self.server.build_dsn(self.name, role, role)

    def drop_database(self):
        Database(self.server, "postgres").execute_sql(f"drop database {self.name} with (force)")


@dataclass(frozen=True)
class ExampleDatabase(Database):
    """A database with the example product. `dsn` is the superuser's; `reader_dsn` is the read-only export role's."""

    reader_dsn: str
    first_day: date
    catalog: Path = CATALOG
    account: str = ACCOUNT

    @classmethod
    def load_example(cls, database, size=SMALL):
        """Create the example product's schema and rows in the empty `database`."""
        example = create_example(database.dsn, size)
        return cls(database.server, database.name, example.dsn, example.first_day)


@pytest.fixture(scope="session")
def postgres():
    with run_embedded_postgres() as server:
        yield server


@pytest.fixture
def database(postgres):
    database = Database.create_database(postgres)
    yield database
    database.drop_database()


@pytest.fixture(scope="session")
def example(postgres):
    """Shared by all tests, so it must not be modified. For a private copy, call `ExampleDatabase.load_example`."""
    return ExampleDatabase.load_example(Database.create_database(postgres))
