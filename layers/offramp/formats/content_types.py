"""The Content-Type of each kind of file that Offramp uploads."""

from pathlib import PurePosixPath

_CONTENT_TYPES_BY_SUFFIX = {
    ".gz": "application/gzip",
    ".json": "application/json",
    ".parquet": "application/vnd.apache.parquet",
    ".txt": "text/plain; charset=utf-8",
    ".zip": "application/zip",
}


def get_content_type(path: str) -> str:
    """Return the Content-Type for the last suffix of `path`, or application/octet-stream if it is unknown."""
    return _CONTENT_TYPES_BY_SUFFIX.get(PurePosixPath(path).suffix, "application/octet-stream")
