"""Runs the local stack on an embedded PostgreSQL with the example product."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from rich.console import Console

from offramp.common.deployment import DEFAULT_CONNECTION_CAP
from offramp_cli import example
from offramp_cli.example import uploads
from offramp_cli.local.postgres import run_embedded_postgres
from offramp_cli.local.progress import report_step
from offramp_cli.local.stack import LocalStack, local_stack
from offramp_cli.local.template import load_template


@contextmanager
def run_example_stack(console: Console, *, port: int = 0) -> Iterator[tuple[LocalStack, example.Example]]:
    with ExitStack() as exit_stack, ThreadPoolExecutor() as pool:
        template_future = pool.submit(load_template, DEFAULT_CONNECTION_CAP)
        with report_step(console, "Start PostgreSQL with the example product"):
            server = exit_stack.enter_context(run_embedded_postgres())
            owner_dsn = server.create_database("acme")
            product = example.create_example(owner_dsn)
        with report_step(console, "Deploy the CDK stack on the AWS emulator"):
            template_future.result()
            stack = exit_stack.enter_context(
                local_stack(product.dsn, example.CATALOG, data_region=example.DATA_REGION, port=port)
            )
            s3 = stack.client("s3")
            uploads.add_uploads(owner_dsn, lambda key, body: s3.put_object(Bucket=uploads.BUCKET, Key=key, Body=body))
        yield stack, product
