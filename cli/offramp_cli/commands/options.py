"""The options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from offramp.errors import Code, OfframpError


def read_key(key_name: str) -> str:
    """The key is not an option, because that would expose it in the process list and the shell history."""
    if not (key := os.environ.get("OFFRAMP_KEY")):
        raise OfframpError(Code.KEY_MISSING, f"Set the environment variable OFFRAMP_KEY to the {key_name}.")
    return key


def _expand_home(path: Path) -> Path:
    """A shell does not expand the `~` in `--catalog=~/catalog.toml`."""
    return path.expanduser()


DsnOption = Annotated[
    str, typer.Option("--dsn", envvar="OFFRAMP_DSN", help="The database, as postgresql://user@host/name.")
]
CatalogPathOption = Annotated[Path, typer.Option("--catalog", help="The catalog file.", callback=_expand_home)]
AccountOption = Annotated[str, typer.Option("--account", help="The account's id.")]
OutputDirectoryOption = Annotated[Path, typer.Option("--out", help="The output directory.", callback=_expand_home)]
WorkerCountOption = Annotated[
    int | None,
    typer.Option(
        "--jobs", min=1, max=64, help="Files built in parallel, each with a connection.", show_default="cores, 2 to 8"
    ),
]
