"""External programs that some tests need and that `make install` does not install."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

TOOLS_DIRECTORY = Path(__file__).parents[2] / ".tools" / "minio" / "bin"
DELTA_SHARING_PYTHON = str(Path(__file__).parents[2] / ".tools" / "delta-sharing" / "bin" / "python")


def require_program(*names):
    """Return the path of the first of `names` that is installed.

    If none is, skip the test, or fail it if REQUIRE_TEST_PROGRAMS is set, as it is in CI.
    """
    search_path = os.pathsep.join([str(TOOLS_DIRECTORY), os.environ.get("PATH", ""), "/usr/sbin"])
    for name in names:
        if program_path := shutil.which(name, path=search_path):
            return program_path
    reason = f"{names[0]} is not installed; .ci/install-programs installs it"
    if os.environ.get("REQUIRE_TEST_PROGRAMS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def read_member_sizes_with_java(archive_paths):
    """Map the name of each member of `archive_paths` to its size in bytes, as read by Java's ZipInputStream."""
    require_program("javac")  # Running a source file needs the compiler.
    command = [require_program("java"), Path(__file__).with_name("ReadZip.java"), *archive_paths]
    lines = subprocess.check_output(command, encoding="utf-8", env=os.environ | {"LC_ALL": "C.UTF-8"}).splitlines()
    return {name: int(size) for name, _, size in (line.rpartition(" ") for line in lines)}


def extract_with_unzip(archive_paths):
    """Return the concatenated content of all members of `archive_paths`."""
    return b"".join(subprocess.check_output([require_program("unzip"), "-p", path]) for path in archive_paths)
