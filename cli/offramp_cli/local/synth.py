"""Prints the construct's template. Run as a subprocess, because CDK starts a long-lived Node.js process."""

import json
import sys

import aws_cdk as cdk
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_secretsmanager as secretsmanager
from aws_cdk import aws_sns as sns

from offramp_cli.local import names
from offramp_infra.assets import LambdaAssets
from offramp_infra.construct import Database, Offramp


def synthesize_template(output_directory: str, connection_cap: int) -> dict[str, object]:
    app = cdk.App(outdir=output_directory, analytics_reporting=False, stack_traces=False, tree_metadata=False)
    stack = cdk.Stack(
        app,
        names.STACK,
        env=cdk.Environment(account=names.AWS_ACCOUNT, region=names.REGION),
        synthesizer=cdk.BootstraplessSynthesizer(),
    )
    code = lambda_.Code.from_bucket(s3.Bucket.from_bucket_name(stack, "Code", names.CODE_BUCKET), names.CODE_KEY)
    vpc = ec2.Vpc.from_vpc_attributes(
        stack, "Vpc", vpc_id="vpc-0", availability_zones=[f"{names.REGION}a"], private_subnet_ids=["subnet-0"]
    )
    offramp = Offramp(
        stack,
        "Offramp",
        catalog="",
        database=Database(
            secret=secretsmanager.Secret.from_secret_name_v2(stack, "Secret", names.DATABASE_SECRET),
            ca_bundle="",
            vpc=vpc,
            security_groups=[ec2.SecurityGroup.from_security_group_id(stack, "Group", "sg-0", mutable=False)],
        ),
        sender=names.SENDER,
        data_region="eu",
        connection_cap=connection_cap,
        alarm_topic=sns.Topic(stack, "Alarms"),
        packages=LambdaAssets(code, code, code, code),
    )
    cdk.Tags.of(offramp.api.http).add("ms-custom-id", names.API_ID)
    for name, value in {
        "DailyWorkflow": offramp.workflows.daily.state_machine_arn,
        "DailyRule": offramp.triggers.daily.rule_name,
        "HourlyRule": offramp.triggers.hourly.rule_name,
        "DeploymentCheckPolicyArn": offramp.create_deployment_check_policy().managed_policy_arn,
    }.items():
        cdk.CfnOutput(stack, name, value=value)
    template: dict[str, object] = app.synth().get_stack_by_name(names.STACK).template
    return template


if __name__ == "__main__":
    json.dump(synthesize_template(sys.argv[1], int(sys.argv[2])), sys.stdout)
