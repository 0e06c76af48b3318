import pytest

from tests.postgres.isolation.shop import SCHEMA
from tests.support.postgres import Database


@pytest.fixture(scope="session")
def shop(postgres):
    """Shared by all tests, so they must not modify its rows or tables."""
    database = Database.create_database(postgres)
    database.execute_sql(SCHEMA)
    return database
