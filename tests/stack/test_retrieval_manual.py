"""Runs the commands of docs/retrieving.md against the stack."""

import json
import shlex

from tests.support.manual import read_code_blocks, run_shell
from tests.support.programs import require_program


def test_every_documented_retrieval_method_works(stack, stack_account, database, tmp_path):
    for program_name in ("curl", "jq", "sha256sum"):
        require_program(program_name)
    stack_account.add_invoices(5)
    script = "".join(code for _, code in read_code_blocks("retrieving.md"))
    script = script.replace("xk_your-key", stack_account.create_key().secret)
    script = script.replace("https://exports.example.com", stack.url)
    script = script.replace("postgresql://me@localhost/import", shlex.quote(database.dsn))

    output = run_shell(script, tmp_path)

    for expected_text in ("Verified export:", "-001.zip: OK", "Verified export.zip:", "Verified parts:"):
        assert expected_text in output
    tables = json.loads((tmp_path / "export" / "manifest.json").read_text())["tables"]
    assert {table["name"]: table["rows"] for table in tables}["billing.invoices"] == 5
    assert database.query_rows("select count(*) from billing.invoices") == [(5,)]
