import cfnlint.api

from offramp_cli.local import names


def test_cdk_nag_reports_no_unsuppressed_violation(production):
    violations = [
        f"{violation.rule_name} {resource.construct_path}"
        for violation in production.nag_violations
        for resource in violation.violating_resources
    ]
    assert violations == []


def test_cfn_lint_reports_no_finding(production):
    matches = cfnlint.api.lint(
        production.template_path.read_text(), config=cfnlint.api.ManualArgs(regions=[names.REGION])
    )
    assert [str(match) for match in matches] == []
