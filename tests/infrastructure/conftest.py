"""The production template, synthesized once per session from realistic settings."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import trustme

from offramp_cli.example import CATALOG
from offramp_cli.local import names
from offramp_cli.local.template import build_node_environment
from offramp_infra.settings import CONTEXT_PREFIX, Settings

PROJECT_ROOT = Path(__file__).parents[2]
REGION_AND_ACCOUNT = f"{names.REGION}:{names.AWS_ACCOUNT}"

os.environ.update(build_node_environment())


@dataclass(frozen=True)
class ProductionStack:
    template_path: Path
    template: dict
    nag_violations: list

    def get_resources(self, resource_type):
        """Return the resources of type `AWS::<resource_type>`, by logical id."""
        return {
            logical_id: resource
            for logical_id, resource in self.template["Resources"].items()
            if resource["Type"] == f"AWS::{resource_type}"
        }

    def list_properties(self, resource_type):
        return [resource["Properties"] for resource in self.get_resources(resource_type).values()]

    @property
    def functions(self):
        return {function["Handler"].split(".")[1]: function for function in self.list_properties("Lambda::Function")}

    def list_role_statements(self, role_arn):
        """Return the statements of the role that `role_arn`, an `Fn::GetAtt`, refers to."""
        role = {"Ref": role_arn["Fn::GetAtt"][0]}
        policies = [policy for policy in self.list_properties("IAM::Policy") if role in policy["Roles"]]
        return [statement for policy in policies for statement in policy["PolicyDocument"]["Statement"]]

    @property
    def workflows(self):
        """Each state machine's definition, with every reference to another resource replaced by `reference`."""
        return {
            logical_id.removeprefix("OfframpWorkflows")[:-8].lower(): json.loads(
                "".join(
                    part if isinstance(part, str) else "reference"
                    for part in machine["Properties"]["DefinitionString"]["Fn::Join"][1]
                )
            )
            for logical_id, machine in self.get_resources("StepFunctions::StateMachine").items()
        }


@pytest.fixture(scope="session")
def context(tmp_path_factory):
    """The context of cdk.json, with a value for every required setting."""
    ca_bundle = tmp_path_factory.mktemp("ca") / "database-ca.pem"
    trustme.CA().cert_pem.write_to_path(ca_bundle)
    settings = {
        "catalog": str(CATALOG),
        "databaseSecretArn": f"arn:aws:secretsmanager:{REGION_AND_ACCOUNT}:secret:offramp-reader-AbC123",
        "databaseSecretKeyArn": f"arn:aws:kms:{REGION_AND_ACCOUNT}:key/0a1b2c3d-0000-0000-0000-000000000000",
        "databaseCaBundle": str(ca_bundle),
        "vpcId": "vpc-0a1b2c3d",
        "subnetIds": "subnet-0a1b2c3d, subnet-1a2b3c4d",
        "securityGroupId": "sg-0a1b2c3d",
        "sender": "Acme <exports@example.com>",
        "dataRegion": "eu",
        "alarmTopicArn": f"arn:aws:sns:{REGION_AND_ACCOUNT}:alarms",
    }
    return {f"{CONTEXT_PREFIX}{key}": value for key, value in settings.items()}


@pytest.fixture(scope="session")
def production(context, tmp_path_factory):
    from aws_cdk import App
    from cdk_nag import AwsSolutionsChecks

    from offramp_infra.stack import OfframpStack

    app = App(outdir=str(tmp_path_factory.mktemp("cdk.out")), stack_traces=False)
    stack = OfframpStack(app, Settings.from_context(context))
    artifact = app.synth().get_stack_by_name(stack.stack_name)
    violations = AwsSolutionsChecks().validate_scope(stack).violations
    return ProductionStack(Path(artifact.template_full_path), artifact.template, violations)
