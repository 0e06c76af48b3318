"""IAM statements with explicit actions, because CDK's grant methods allow more actions than are used."""

from collections.abc import Iterable, Mapping

from aws_cdk import ArnFormat, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_stepfunctions as sfn

from offramp_infra.suppressions import suppress_wildcard_findings


def allow_actions(
    grantee: iam.Role | iam.Policy,
    actions: Iterable[str],
    resources: Iterable[str],
    *,
    conditions: Mapping[str, Mapping[str, str]] | None = None,
    wildcard_reason: str | None = None,
) -> None:
    """Add an Allow statement to `grantee`. `wildcard_reason` justifies a wildcard in `resources` to cdk-nag."""
    arns = list(resources)
    statement = iam.PolicyStatement(actions=list(actions), resources=arns, conditions=conditions)
    if isinstance(grantee, iam.Role):
        grantee.add_to_policy(statement)
    else:
        grantee.add_statements(statement)
    if wildcard_reason:
        suppress_wildcard_findings(grantee, arns, wildcard_reason)


def allow_execution_actions(
    grantee: iam.Role | iam.Policy,
    actions: Iterable[str],
    *state_machines: sfn.StateMachine,
    include_map_children: bool = False,
) -> None:
    """Allow `actions` on every execution of `state_machines`.

    `include_map_children` adds the child executions that a distributed Map starts for its items.
    """
    arns = [
        Stack.of(state_machine).format_arn(
            service="states",
            resource="execution",
            resource_name=state_machine.state_machine_name + suffix,
            arn_format=ArnFormat.COLON_RESOURCE_NAME,
        )
        for state_machine in state_machines
        for suffix in ((":*", "/*") if include_map_children else (":*",))
    ]
    allow_actions(grantee, actions, arns, wildcard_reason="Execution names are not known at deployment time.")
