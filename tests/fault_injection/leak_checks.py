"""Searches exported files for another account's data. An account's id marks its rows and its uploaded files."""

import re

from tests.support.exports import read_file_rows

_ACCOUNT_ID_PATTERN = re.compile(rb"account-\d+")


def check_no_other_account(account, files):
    """Check that no path or content in the dict `files` has the id of another account.

    Wallets and transfers have no marker. They are compared with the source instead, which is faster for the wallets.
    """
    for path, content in files.items():
        if not path.startswith("tables/wallets/"):
            is_compressed = path.endswith((".parquet", ".gz"))
            text = str(read_file_rows(path, content)).encode() if is_compressed else content
            assert set(_ACCOUNT_ID_PATTERN.findall(path.encode() + b" " + text)) <= {account.id.encode()}, path
