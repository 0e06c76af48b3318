"""Extracts and runs the code examples in docs/."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
_SCRIPT_TIMEOUT_SECONDS = 240


def read_page(page_name):
    return (DOCS_DIRECTORY / page_name).read_text("utf-8")


def read_code_blocks(page_name):
    """Return each fenced code block of docs/`page_name` as (language, text)."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", read_page(page_name))


def run_shell(script, working_directory):
    """Run `script` in bash and return its stdout. Fail at the first command with a nonzero exit status."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=working_directory,
        env={**os.environ, "PATH": search_path, "no_proxy": "*"},
        capture_output=True,
        text=True,
        check=False,
        timeout=_SCRIPT_TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
