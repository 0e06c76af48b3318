import json

import pytest

from offramp.errors import OfframpError
from offramp_infra.settings import Settings
from tests.infrastructure.conftest import PROJECT_ROOT


def create_stack(context, **overrides):
    from aws_cdk import App

    from offramp_infra.stack import OfframpStack

    context = context | {f"offramp:{key}": value for key, value in overrides.items()}
    return OfframpStack(App(), Settings.from_context(context))


def test_the_default_cdk_json_reports_every_missing_setting():
    with pytest.raises(OfframpError) as error_info:
        Settings.from_context(json.loads((PROJECT_ROOT / "cdk.json").read_text())["context"])
    missing_keys = [
        "databaseSecretArn",
        "vpcId",
        "subnetIds",
        "securityGroupId",
        "sender",
        "dataRegion",
        "alarmTopicArn",
    ]
    assert [line.partition(";")[0] for line in str(error_info.value).splitlines()] == [
        f"cdk.json: offramp:{key} is missing" for key in missing_keys
    ]


@pytest.mark.parametrize(
    ("key", "value", "expected_pattern"),
    [
        ("databaseSecretArn", "offramp-reader", "offramp:databaseSecretArn is 'offramp-reader'.*complete ARN"),
        ("vpcID", "vpc-0a1b2c3d", "offramp:vpcID is not a setting; the nearest is offramp:vpcId"),
        ("subnetIds", ["sg-0a1b2c3d"], "offramp:subnetIds .* private subnets"),
        ("subnetIds", ",", "offramp:subnetIds .* private subnets"),
        ("databaseHost", "replica.internal:5432", "without scheme or port"),
        ("connectionCap", "many", "offramp:connectionCap is 'many'"),
        ("connectionCap", 2, "at least"),
        ("alarmTopicArn", "arn:aws:sns:us-east-1:000000000000:alarms", "alarmTopicArn must be in eu-central-1"),
        ("sender", "exports", "The sender is 'exports'"),
        ("publicUrl", "http://exports.example.com", "The public URL"),
        ("publicUrl", "https://example.com/exports", "with no path"),
        ("catalog", "no-such.toml", "no-such.toml.*cannot be read"),
        ("catalog", str(PROJECT_ROOT / "pyproject.toml"), "unknown key"),
        ("databaseCaBundle", "no-such.pem", "no-such.pem cannot be read"),
        ("databaseCaBundle", str(PROJECT_ROOT / "cdk.json"), "contains no PEM certificate"),
    ],
)
def test_an_invalid_setting_is_rejected_with_its_cause(context, key, value, expected_pattern):
    with pytest.raises(OfframpError, match=expected_pattern):
        create_stack(context, **{key: value})


def test_whitespace_and_string_values_are_normalized(context):
    raw_context = {key: f" {value}\n" for key, value in context.items()}
    raw_context |= {"offramp:subnetIds": ["subnet-0a1b2c3d ", "subnet-1a2b3c4d"], "offramp:connectionCap": "16"}
    assert Settings.from_context(raw_context | {"offramp:publicUrl": ""}) == Settings.from_context(context)


@pytest.mark.long
def test_a_bus_in_another_account_and_an_ipv6_database_reach_the_functions(context):
    bus_arn = "arn:aws:events:eu-central-1:222222222222:event-bus/audit"
    from aws_cdk.assertions import Template

    stack = create_stack(context, eventBusName=bus_arn, databaseIpv6="true")
    expected_properties = {
        "Handler": "offramp_functions.management_api.handler",
        "Environment": {"Variables": {"OFFRAMP_EVENT_BUS": bus_arn}},
        "VpcConfig": {"Ipv6AllowedForDualStack": True},
    }
    assert (
        len(Template.from_stack(stack).find_resources("AWS::Lambda::Function", {"Properties": expected_properties}))
        == 1
    )


def test_an_eu_stack_is_rejected_in_london(context):
    london_context = {key: value.replace("eu-central-1", "eu-west-2") for key, value in context.items()}
    with pytest.raises(OfframpError, match="eu-west-2 is outside the EU"):
        create_stack(london_context)
