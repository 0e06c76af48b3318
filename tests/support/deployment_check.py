"""Runs `offramp deployment check` against a local stack, and parses its report."""

import re
from dataclasses import dataclass

from offramp_cli.local import names
from tests.support.commands import start_command

# Long enough for cold starts on a busy machine.
DEFAULT_TIMEOUT_SECONDS = 240


@dataclass(frozen=True)
class CheckResult:
    exit_code: int
    output: str

    def get_texts(self, outcome):
        """Map each check that was printed with `outcome` to its lines."""
        texts = {}
        for check, text in re.findall(rf"(?m)^{outcome} +(\S.*?)  +(.*(?:\n +.*)*)", self.output):
            texts[check] = texts.get(check, "") + text
        return texts

    def assert_failures(self, expected_texts_by_check):
        """Assert that exactly these checks failed, each with all of its expected texts."""
        failures = self.get_texts("FAILED")
        assert (self.exit_code, set(failures)) == (1, set(expected_texts_by_check)), self.output
        for check, expected_texts in expected_texts_by_check.items():
            assert [text for text in expected_texts if text not in failures[check]] == [], self.output


def start_check(stack, account_id, *options, environment=None):
    """Start the command against the emulator of `stack`. `options` override the defaults."""
    defaults = ("--stack", names.STACK, "--account", account_id, "--timeout", DEFAULT_TIMEOUT_SECONDS)
    return start_command(
        "deployment", "check", *defaults, *options, environment=stack.emulator.environment | (environment or {})
    )


def run_check(stack, account_id, *options, environment=None):
    with start_check(stack, account_id, *options, environment=environment) as command:
        exit_code = command.wait_for_exit()
        assert list(command.temporary_directory.iterdir()) == []
        return CheckResult(exit_code, command.output)
