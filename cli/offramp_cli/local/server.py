"""Runs the local stack for `offramp serve`, on the example product or on the user's database."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import tomlkit
from psycopg.conninfo import make_conninfo

from offramp.catalog.loader import load_catalog, read_catalog_text
from offramp.catalog.model import Catalog
from offramp.errors import Code, OfframpError
from offramp.postgres.accounts import Account, build_account_key_sql, find_account_by_untrimmed_id
from offramp.postgres.database import Database, open_connection
from offramp.postgres.resolution import find_account_relation
from offramp.postgres.session import Session
from offramp_cli import example
from offramp_cli.local import names
from offramp_cli.local.example_stack import run_example_stack
from offramp_cli.local.host import Host
from offramp_cli.local.progress import create_progress_console, report_step
from offramp_cli.local.stack import local_stack

_MAX_CANDIDATE_ACCOUNTS = 50


@contextmanager
def serve_example(account_id: str | None, port: int) -> Iterator[tuple[Host, list[str]]]:
    """Yield the host, and the lines to print below the stack's addresses."""
    with run_example_stack(create_progress_console(), port=port) as (stack, product):
        variables = {
            "OFFRAMP_DSN": product.dsn,
            "AWS_ENDPOINT_URL": stack.emulator.url,
            "AWS_ACCESS_KEY_ID": names.ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": names.SECRET_KEY,
        }
        notes = [
            "To run other commands on the example's database and uploaded files, in another shell:",
            f"  export {' '.join(f'{name}={shlex.quote(value)}' for name, value in variables.items())}",
            f"  offramp catalog check --catalog {shlex.quote(str(example.CATALOG))}",
        ]
        yield Host(stack, account_id or example.ACCOUNT), notes


@contextmanager
def serve_database(dsn: str, catalog_path: Path, account_id: str | None, port: int) -> Iterator[tuple[Host, list[str]]]:
    """Like `serve_example`. The stack serves the data region of `account_id`, by default the first open account."""
    catalog = load_catalog(catalog_path)
    with Database.from_dsn(dsn).open_session() as session:
        if account_id:
            account = find_account_by_untrimmed_id(session, catalog, account_id).require_exists()
        else:
            account = _find_first_open_account(session, catalog)
    with ExitStack() as exit_stack:
        local_catalog_path = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()), catalog_path.name)
        local_catalog_path.write_text(_redirect_stores(read_catalog_text(catalog_path)), "utf-8")
        with report_step(create_progress_console(), "Deploy the CDK stack on the AWS emulator"):
            data_region = (account.region or "").strip() or "local"
            stack = exit_stack.enter_context(
                local_stack(_resolve_dsn(dsn), local_catalog_path, data_region=data_region, port=port)
            )
        notes = [
            f"Uploaded files are read from the emulator's empty bucket {bucket}, so exports list them as missing."
            for bucket in sorted({store.bucket for store in catalog.used_stores.values()})
        ]
        yield Host(stack, account.id), notes


def _redirect_stores(catalog_text: str) -> str:
    """Return `catalog_text` with every store on the emulator's S3.

    The stack does not get the credentials of the real stores, because every local user can read its secrets.
    """
    document = tomlkit.parse(catalog_text).unwrap()
    for store in document.get("stores", {}).values():
        for key in ("endpoint", "region", "secret_arn", "kms_key_arn"):
            store.pop(key, None)
    return tomlkit.dumps(document)


def _find_first_open_account(session: Session, catalog: Catalog) -> Account:
    section = catalog.account
    relation = find_account_relation(session, section)
    key_sql = build_account_key_sql(relation, section)
    query = (
        f"select {key_sql}::text from {relation.sql_name} where {key_sql} is not null "
        f"order by {key_sql} limit {_MAX_CANDIDATE_ACCOUNTS}"
    )
    for (account_id,) in session.query_rows(query, "account.key"):
        account = find_account_by_untrimmed_id(session, catalog, account_id)
        if not account.closed_at and (account.region or not section.region):
            return account
    raise OfframpError(
        Code.ACCOUNT_NOT_FOUND,
        f"No open account was found in the first {_MAX_CANDIDATE_ACCOUNTS} rows of {relation.name}. "
        "Specify one with --account.",
    )


def _resolve_dsn(dsn: str) -> str:
    """Return `dsn` completed by libpq from the environment and ~/.pgpass, which the functions do not see."""
    with closing(open_connection(dsn)) as connection:
        info = connection.info
        tls_parameters = {
            name: value for name, value in info.get_parameters().items() if name in ("sslmode", "sslrootcert")
        }
        if tls_parameters.get("sslmode", "").startswith("verify"):
            tls_parameters["sslrootcert"] = _resolve_ca_bundle_path(tls_parameters.get("sslrootcert"))
        else:
            tls_parameters.pop("sslrootcert", None)
        return make_conninfo(
            host=info.host, port=info.port, dbname=info.dbname, user=info.user, password=info.password, **tls_parameters
        )


def _resolve_ca_bundle_path(sslrootcert: str | None) -> str:
    if sslrootcert == "system":
        raise OfframpError(Code.INVALID_REQUEST, "sslrootcert is `system`, but the functions need a PEM file.")
    return sslrootcert or str(Path.home() / ".postgresql/root.crt")
