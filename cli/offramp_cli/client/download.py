"""Downloads files in parallel, resuming each after the bytes that an earlier attempt stored."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

import httpx

from offramp.errors import Code, OfframpError
from offramp_cli.client.api import ApiClient
from offramp_cli.formatting import escape_unprintable
from offramp_cli.verification.files import verify_hash, verify_size
from offramp_cli.verification.manifests import FileEntry
from offramp_cli.verification.report import VerificationError


@contextmanager
def open_thread_pool(client: ApiClient, thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool for requests of `client`. An exception cancels those that are running or queued."""
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            yield pool
        except BaseException:
            client.cancel_requests()
            pool.shutdown(cancel_futures=True)
            raise


class _PartialFile:
    """A file that is open for appending, with the size and SHA-256 of its content, so that it is not read back."""

    def __init__(self, file: BufferedRandom) -> None:
        self._file = file
        self.byte_count = self.max_byte_count = file.tell()
        self.hasher = hashlib.sha256()
        if self.byte_count:
            file.seek(0)
            self.hasher = hashlib.file_digest(file, "sha256")

    def append_block(self, block: bytes) -> None:
        self._file.write(block)
        self._file.flush()
        self.hasher.update(block)
        self.byte_count += len(block)
        self.max_byte_count = max(self.max_byte_count, self.byte_count)

    def discard_content(self) -> None:
        self._file.truncate(0)
        self.byte_count, self.hasher = 0, hashlib.sha256()


@dataclass(frozen=True)
class FileDownloader:
    client: ApiClient
    name: str  # for error messages
    expected: FileEntry
    partial_path: Path
    open_response: Callable[[int], AbstractContextManager[httpx.Response]]  # takes the offset
    on_progress: Callable[[int], None]  # takes the number of bytes stored so far

    def download_file(self) -> None:
        """Complete and verify the file at `partial_path`. The caller gives it its final name."""
        try:
            self._download_and_verify()
        except VerificationError:
            # The corrupt bytes may come from an earlier attempt or from the network, so start over once.
            try:
                self._download_and_verify()
            except VerificationError as error:
                message = f"{self.name} {error}, also after a second download. Contact the vendor."
                raise OfframpError(Code.VERIFICATION_FAILED, escape_unprintable(message)) from None

    def _download_and_verify(self) -> None:
        try:
            with self.partial_path.open("a+b") as file:
                partial_file = _PartialFile(file)
                while partial_file.byte_count < self.expected.size:
                    self.client.retry_on_transient_error(lambda: self._download_remaining_bytes(partial_file))
            verify_size(partial_file.byte_count, self.expected)
            verify_hash(partial_file.hasher.hexdigest(), self.expected)
        except VerificationError:
            self.partial_path.unlink()
            raise
        self.on_progress(self.expected.size)

    def _download_remaining_bytes(self, file: _PartialFile) -> None:
        """Send one request for the rest of the file.

        A transient error is ignored if the request stored new bytes, so that an unreliable connection does not
        exhaust the retries.
        """
        max_byte_count = file.max_byte_count
        try:
            with self.open_response(file.byte_count) as response:
                if file.byte_count and response.status_code != httpx.codes.PARTIAL_CONTENT:
                    file.discard_content()
                for block in response.iter_raw():
                    self.client.sleep_unless_cancelled(0)
                    if file.byte_count + len(block) > self.expected.size:
                        raise VerificationError(f"is too long: the manifest lists {self.expected.size:,} bytes")
                    file.append_block(block)
                    self.on_progress(file.byte_count)
        except OfframpError as error:
            if not error.is_retryable or file.max_byte_count == max_byte_count:
                raise
        else:
            verify_size(file.byte_count, self.expected)
