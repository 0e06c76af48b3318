from contextlib import ExitStack

import httpx
import pytest

from offramp_cli.local.stack import ADMIN
from tests.support.portal_client import PortalClient


@pytest.fixture
def open_portal(stack):
    """A function that returns a PortalClient with a new session."""
    with ExitStack() as exit_stack:

        def create_client(tenant, actor=ADMIN):
            http = exit_stack.enter_context(httpx.Client(base_url=stack.url, trust_env=False, timeout=60))
            return PortalClient(http, tenant, actor)

        yield create_client
