"""Runs the Python examples of docs/integrating.md against the stack."""

import os
import subprocess
import sys

from offramp.accounts.audit import Action
from offramp_cli.local import names
from tests.support.manual import read_code_blocks


def test_host_integration_examples_run(stack, stack_account):
    script = "\n".join(text for language, text in read_code_blocks("integrating.md") if language == "python")
    script += "\nprint(*(f\"{entry['action']} by {entry['actor']['name']}\" for entry in log), sep='\\n')"
    variables = {
        "OFFRAMP_URL": stack.url,
        "OFFRAMP_REGION": names.REGION,
        "ACCOUNT": stack_account.id,
        "APP": stack_account.app_id,
    }
    environment = os.environ | stack.emulator.environment | variables | {"no_proxy": "*", "PYTHONUTF8": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, check=False, timeout=240
    )
    assert result.returncode == 0, result.stderr.decode()
    # The run ends asynchronously, so its entry can be at any position or missing.
    lines = [line for line in result.stdout.decode().splitlines() if not line.startswith(Action.DATA_EXPORTED)]
    assert (lines[0], lines[-1]) == ("Account closed by None", "Export key created by Zoë")
    assert "Warehouse run requested by Zoë" in lines
    assert stack_account.get_audit_log() == []
