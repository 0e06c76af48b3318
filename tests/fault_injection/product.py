"""A product whose past states can be reconstructed: each transfer between wallets increments its account's version."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.postgres import Database

CATALOG = Path(__file__).with_name("catalog.toml")
READER_ROLE = "reader"
OPENING_BALANCE = 100
TABLE_NAMES = ("tenants", "transfers", "wallets")


@dataclass(frozen=True)
class Product(Database):
    @classmethod
    def create_product(cls, server, connection_limit):
        product = cls.create_database(server)
        product.execute_sql(Path(__file__).with_name("schema.sql").read_text())
        product.execute_sql(
            f"create role {READER_ROLE} login password '{READER_ROLE}' connection limit {connection_limit} "
            "in role pg_read_all_data, pg_read_all_stats"
        )
        return product

    @property
    def reader_dsn(self):
        return self.server.build_dsn(self.name, READER_ROLE, READER_ROLE)

    def add_account(self, account_id, *, wallet_count, event_count, day_count):
        """Add an account with one app of the same id.

        Its events are spread over the last `day_count` complete days, three for each visitor id.
        """
        parameters = {
            "account": account_id,
            "wallets": wallet_count,
            "events": event_count,
            "days": day_count,
            "balance": OPENING_BALANCE,
        }
        with self.open_connection() as connection:
            for statement in (
                "insert into tenants (id) values (%(account)s)",
                "insert into apps values (%(account)s, %(account)s)",
                "insert into wallets select %(account)s, n, %(balance)s from generate_series(1, %(wallets)s::int) n",
                "insert into events (app_id, visitor_id, ts, received_at) "
                "select %(account)s, 'visitor-' || n / 3, ts, ts "
                "from generate_series(1, %(events)s::int) n, lateral (select date_trunc('day', now()) "
                "- make_interval(days => %(days)s) * (n::float / %(events)s)) at(ts)",
            ):
                connection.execute(statement, parameters)
        if wallet_count + event_count > 10_000:
            self.execute_sql("analyze")

    def transfer_funds(self, account_id, source_wallet, target_wallet, amount):
        self.execute_sql(
            "with tenant as (update tenants set version = version + 1 where id = %(account)s returning version), "
            "moved as (update wallets set balance = balance + case id when %(source)s then -1 else 1 end * %(amount)s "
            "          where tenant_id = %(account)s and id in (%(source)s, %(target)s)) "
            "insert into transfers select %(account)s, version, %(source)s, %(target)s, %(amount)s from tenant",
            {"account": account_id, "source": source_wallet, "target": target_wallet, "amount": amount},
        )

    def add_event(self, account_id, visitor_id, *, ts, received_at):
        self.execute_sql(
            "insert into events (app_id, visitor_id, ts, received_at) values (%s, %s, %s, %s)",
            [account_id, visitor_id, ts, received_at],
        )

    def add_document(self, account_id, document_id):
        self.execute_sql("insert into documents values (%s, %s, %s)", [account_id, document_id, str(document_id)])

    def delete_events(self, account_id, visitor_id):
        self.execute_sql("delete from events where app_id = %s and visitor_id = %s", [account_id, visitor_id])

    def count_sessions(self, condition="true"):
        """Count the exports' connections whose row in pg_stat_activity meets the SQL `condition`."""
        return self.query_value(
            f"select count(*) from pg_stat_activity where usename = '{READER_ROLE}' and {condition}"
        )

    def count_blocked_copies(self):
        return self.count_sessions("wait_event = 'PgSleep'")

    @contextmanager
    def block_copies(self, table, *account_ids):
        """Keep each COPY of these accounts' rows of `table` running until the block ends."""
        with self.open_connection(autocommit=True) as connection:
            for account_id in account_ids:
                connection.execute("select pg_advisory_lock(hashtext(%s), hashtext(%s))", [account_id, table])
            yield
