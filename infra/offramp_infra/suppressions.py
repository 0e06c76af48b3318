"""Suppressions of cdk-nag's AWS Solutions rules and of cfn-lint checks, recorded on the affected resource."""

import json
from collections.abc import Iterable
from typing import Any

from aws_cdk import Acknowledgment, CfnResource, Stack, Validations
from constructs import Construct, IConstruct


def suppress_rule(resource: IConstruct, rule_id: str, reason: str) -> None:
    Validations.of(resource).acknowledge(Acknowledgment(id=f"AwsSolutions-{rule_id}", reason=reason))


def suppress_wildcard_findings(grantee: IConstruct, arns: Iterable[str], reason: str) -> None:
    """Suppress rule IAM5 for exactly `arns` in `grantee`'s policy. Any other wildcard is still reported."""
    for arn in arns:
        suppress_rule(grantee, f"IAM5[Resource::{_format_finding_resource(Stack.of(grantee).resolve(arn))}]", reason)


def suppress_role_dependency_warning(resource: Construct) -> None:
    cfn_resource = resource.node.default_child
    assert isinstance(cfn_resource, CfnResource)
    reason = "CDK adds DependsOn for the role together with its policy, although the role is already referenced."
    cfn_resource.add_metadata("cfn-lint", {"config": {"ignore_checks": ["W3005"]}, "reason": reason})


def _format_finding_resource(value: Any) -> str:
    """Return the template value `value` as cdk-nag formats it in a finding id."""
    match value:
        case str():
            return value
        case {"Fn::Join": [separator, parts]}:
            return str(separator).join(map(_format_finding_resource, parts))
        case {"Fn::GetAtt": [logical_id, attribute]}:
            return f"<{logical_id}.{attribute}>"
        case {"Ref": logical_id}:
            return f"<{logical_id}>"
    return json.dumps(value, separators=(",", ":"))
