"""HTTP client for the read-key routes, and the signed links that it obtains from them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import partial
from threading import Lock
from typing import Annotated, NamedTuple
from urllib.parse import urlencode

import httpx
from pydantic import BaseModel, Field

from offramp.common.ids import ID_PATTERN
from offramp.common.models import JsonModel
from offramp.errors import Code, OfframpError
from offramp_cli.client.api import ApiClient, Failure, LinkRejectedError
from offramp_cli.formatting import escape_unprintable

MAX_LINKS_PER_REQUEST = 500

RunId = Annotated[str, Field(pattern=ID_PATTERN)]


class HostedRun(JsonModel):
    id: RunId
    withdrawn_apps: list[str]


class ExpiredRuns(JsonModel):
    days: list[date]
    exact: bool  # false if runs have expired of which the service has no record any more


class HostedTable(JsonModel):
    name: str


class HostedCopy(JsonModel):
    account: str
    state: str
    paused: Failure | None
    dropped_erasure_count: int = Field(alias="droppedErasures")
    tables_run: RunId | None  # the run whose manifest describes `tables`
    tables: list[HostedTable]
    selected_tables: list[str]
    expired: ExpiredRuns | None
    runs: list[HostedRun]
    next: str | None


class FileReference(NamedTuple):
    run: str
    path: str


class _Link(BaseModel):
    run: str
    path: str
    url: str | None
    error: Failure | None


class _Links(BaseModel):
    files: list[_Link]


class WarehouseApiClient(ApiClient):
    KEY_NAME = "read key"
    KEY_PREFIX = "wk_"

    def get_hosted_copy(self, last_run_id: str | None) -> HostedCopy:
        """Return the hosted copy with all its runs. Its `expired` describes the runs after `last_run_id`."""
        pages = [self._get_runs_page(since=last_run_id)]
        while pages[-1].next:
            pages.append(self._get_runs_page(after=pages[-1].next))
        return pages[0].copy_with_changes(runs=[run for page in pages for run in page.runs])

    def create_links(self, files: Sequence[FileReference]) -> dict[FileReference, str]:
        """Return a signed URL for each of `files`, without retrying. Raises EXPIRED if one is no longer hosted."""
        request = {"files": [file._asdict() for file in files]}
        urls = {}
        for link in self._fetch_model(_Links, "links", "POST", "/v1/warehouse/links", request).files:
            if link.error:
                raise link.error.to_error(message_prefix=f"{link.path[:200]}: ")
            if link.url:
                urls[FileReference(link.run, link.path)] = link.url
        if missing_files := [file for file in files if file not in urls]:
            raise OfframpError(
                Code.NOT_FOUND, escape_unprintable(f"The service has no link for {missing_files[0].path}.")
            )
        return urls

    def _get_runs_page(self, **parameters: str | None) -> HostedCopy:
        query = urlencode({name: value for name, value in parameters.items() if value})
        path = f"/v1/warehouse/runs?{query}".removesuffix("?")
        return self.retry_on_transient_error(partial(self._fetch_model, HostedCopy, "a list of runs", "GET", path))


class LinkBatch:
    """The links of files that are requested together: on first use, and again when the store rejects one.

    Thread-safe. The caller retries, so that a failing request for links is not retried at two levels.
    """

    def __init__(self, client: WarehouseApiClient, files: Sequence[FileReference]) -> None:
        self._client = client
        self._lock = Lock()
        self._pending_files = dict.fromkeys(files)
        self._urls: dict[FileReference, str] = {}

    @contextmanager
    def open_file(self, file: FileReference, offset: int = 0) -> Iterator[httpx.Response]:
        """Stream `file` as `ApiClient.open_link` does."""
        with self._lock:
            if file not in self._urls:
                self._urls = self._client.create_links(list(self._pending_files))
            urls = self._urls
        try:
            with self._client.open_link(urls[file], offset) as response:
                yield response
        except LinkRejectedError:
            with self._lock:
                if self._urls is urls:  # or else another thread has renewed them
                    self._urls = {}
            raise

    def mark_done(self, file: FileReference) -> None:
        """Omit `file` from later requests, each of which the audit log records as a retrieval."""
        with self._lock:
            del self._pending_files[file]


def assign_link_batches(client: WarehouseApiClient, files: Sequence[FileReference]) -> list[LinkBatch]:
    """Return the batch of each of `files`, in order."""
    groups = [files[start : start + MAX_LINKS_PER_REQUEST] for start in range(0, len(files), MAX_LINKS_PER_REQUEST)]
    return [batch for group in groups for batch in [LinkBatch(client, group)] * len(group)]
