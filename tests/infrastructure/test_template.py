"""Properties that can be checked only in the template, because the emulator does not enforce them."""

import json

import pytest

from offramp.common.deployment import RETENTION_CLASSES
from offramp_cli.local.template import patch_for_emulator
from offramp_infra.function_specs import FUNCTION_SPECS


def iterate_states(definition):
    for state in definition["States"].values():
        yield state
        for nested_definition in state.get("Branches", [state["ItemProcessor"]] if "ItemProcessor" in state else []):
            yield from iterate_states(nested_definition)


def find_states(production, state_type):
    states = [
        state
        for definition in production.workflows.values()
        for state in iterate_states(definition)
        if state["Type"] == state_type
    ]
    assert states
    return states


def to_list(value):
    return value if isinstance(value, list) else [value]


def find_allowed_functions(production, action, resource_fragment=""):
    """Return the names of the functions that are allowed `action` on a resource that contains `resource_fragment`."""
    return {
        name
        for name, function in production.functions.items()
        for statement in production.list_role_statements(function["Role"])
        if statement["Effect"] == "Allow" and action in to_list(statement["Action"])
        if resource_fragment in json.dumps(statement["Resource"])
    }


def test_files_expire_after_7_and_30_days_and_ledgers_never(production):
    [bucket] = production.list_properties("S3::Bucket")
    rules = [rule for rule in bucket["LifecycleConfiguration"]["Rules"] if rule["Status"] == "Enabled"]
    expiration_days = {rule.get("Prefix"): rule["ExpirationInDays"] for rule in rules if "ExpirationInDays" in rule}
    assert expiration_days == {"full/": 7, "warehouse/": 30, "work/": 3}
    assert "VersioningConfiguration" not in bucket


def test_the_bucket_is_private_encrypted_and_denies_plain_http(production):
    [bucket], [policy] = production.list_properties("S3::Bucket"), production.list_properties("S3::BucketPolicy")
    assert list(bucket["PublicAccessBlockConfiguration"].values()) == [True] * 4
    assert bucket["BucketEncryption"]["ServerSideEncryptionConfiguration"]
    assert [(statement["Effect"], statement["Condition"]) for statement in policy["PolicyDocument"]["Statement"]] == [
        ("Deny", {"Bool": {"aws:SecureTransport": "false"}}),
        ("Deny", {"NumericLessThan": {"s3:TlsVersion": 1.2}}),
    ]


def test_stateful_resources_keep_their_logical_ids_and_are_retained(production):
    """A changed id makes CloudFormation replace the resource with an empty one."""
    stores = production.get_resources("S3::Bucket") | production.get_resources("DynamoDB::Table")
    stores |= production.get_resources("KMS::Key")
    assert set(stores) == {
        "OfframpStorageFiles7D831706",
        "OfframpStorageRecords58EBCD06",
        "OfframpStorageTransient8E9CFA8C",
        "OfframpStorageSecretsKey34F2FFB0",
    }
    for store in stores.values():
        assert (store["DeletionPolicy"], store["UpdateReplacePolicy"]) == ("RetainExceptOnCreate", "Retain")


def test_records_are_backed_up_and_erased_ids_are_not(production):
    records, transient = production.list_properties("DynamoDB::Table")
    assert records["PointInTimeRecoverySpecification"] == {"PointInTimeRecoveryEnabled": True}
    assert transient["PointInTimeRecoverySpecification"] == {"PointInTimeRecoveryEnabled": False}
    for table in records, transient:
        assert table["TimeToLiveSpecification"] == {"AttributeName": "ttl", "Enabled": True}
        assert table["SSESpecification"]["SSEEnabled"]
        assert "StreamSpecification" not in table


def test_only_delivery_functions_can_decrypt(production):
    delivery_functions = {"management_api", "portal", "warehouse_chunk", "warehouse_tables", "warehouse_finish"}
    assert find_allowed_functions(production, "kms:Decrypt", resource_fragment="SecretsKey") == delivery_functions
    assert find_allowed_functions(production, "sts:AssumeRole") == delivery_functions
    assert find_allowed_functions(production, "kms:Encrypt") == {"management_api", "portal"}
    [key] = production.list_properties("KMS::Key")
    [admin_statement] = key["KeyPolicy"]["Statement"]
    assert ":root" in json.dumps(admin_statement["Principal"])


def test_the_export_key_functions_cannot_read_warehouse_files(production):
    readers = find_allowed_functions(production, "s3:GetObject", resource_fragment="/warehouse/")
    assert not {"key_api", "direct_download"} & readers
    writers = find_allowed_functions(production, "s3:PutObject", resource_fragment="/warehouse/")
    manifest_writers = find_allowed_functions(production, "s3:PutObject", resource_fragment="/warehouse/*/runs/")
    assert manifest_writers == {"management_api", "portal", "reconciler"}
    assert writers - manifest_writers == {"warehouse_chunk", "warehouse_tables", "warehouse_finish"}


def test_the_read_key_function_can_only_read_warehouse_files(production):
    """A presigned link has the permissions of its signer, so no bug in that function can expose a full export."""
    for prefix in RETENTION_CLASSES:
        readers = find_allowed_functions(production, "s3:GetObject", resource_fragment=f"/{prefix}/")
        assert ("read_api" in readers) == (prefix == "warehouse")
    for action in ("s3:PutObject", "s3:DeleteObject", "states:StartExecution", "sts:AssumeRole"):
        assert "read_api" not in find_allowed_functions(production, action)


def test_each_function_has_a_dedicated_role_and_no_wildcard_action(production):
    roles = [function["Role"] for function in production.functions.values()]
    assert len({json.dumps(role) for role in roles}) == len(FUNCTION_SPECS)
    assert not any("ManagedPolicyArns" in role for role in production.list_properties("IAM::Role"))
    for policy in production.list_properties("IAM::Policy"):
        for statement in policy["PolicyDocument"]["Statement"]:
            assert "*" not in json.dumps(statement["Action"])


def test_functions_that_read_the_database_are_in_its_vpc_and_verify_tls(production):
    database_functions = find_allowed_functions(production, "secretsmanager:GetSecretValue")
    assert "full_part" in database_functions
    assert find_allowed_functions(production, "kms:Decrypt", resource_fragment=":key/0a1b2c3d") == database_functions
    for name, function in production.functions.items():
        variables = function["Environment"]["Variables"]
        assert (function["Runtime"], function["Architectures"]) == ("python3.13", ["arm64"])
        assert variables["OFFRAMP_DATABASE_SSLMODE"] == "verify-full"
        assert "OFFRAMP_LOOPBACK_STORES" not in variables
        assert "ReservedConcurrentExecutions" not in function
        network = {"SecurityGroupIds": ["sg-0a1b2c3d"], "SubnetIds": ["subnet-0a1b2c3d", "subnet-1a2b3c4d"]}
        assert function.get("VpcConfig") == (network if name in database_functions else None)


def test_only_functions_that_build_files_get_pyarrow(production):
    arrow_functions = {name for name, function in production.functions.items() if "Arrow" in str(function["Layers"])}
    assert arrow_functions == {"direct_download", "full_part", "warehouse_chunk", "warehouse_tables"}


def test_every_task_has_a_retry_and_a_timeout(production):
    for task in find_states(production, "Task"):
        assert task["TimeoutSeconds"] > 0
        retried_errors = [
            error for retry in task["Retry"] if retry["MaxAttempts"] > 0 for error in retry["ErrorEquals"]
        ]
        if task["Resource"] == "reference":
            assert {"Lambda.TooManyRequestsException", "States.ALL"} <= set(retried_errors)
        else:
            assert "StepFunctions.ExecutionLimitExceededException" in retried_errors
    assert all(workflow["TimeoutSeconds"] > 0 for workflow in production.workflows.values())


def test_every_map_is_capped_and_keeps_its_items_out_of_the_payload(production):
    maps = find_states(production, "Map")
    assert len(maps) == 7
    for state in maps:
        assert 1 <= state["MaxConcurrency"] <= 32
        assert state["ItemProcessor"]["ProcessorConfig"] == {"Mode": "DISTRIBUTED", "ExecutionType": "STANDARD"}
        assert state["ItemReader"]["Resource"].endswith("s3:getObject")
        assert state["ResultPath"] is None


def test_each_workflow_can_invoke_its_functions_and_start_itself(production):
    """The emulator does not enforce a state machine's role."""
    for logical_id, machine in production.get_resources("StepFunctions::StateMachine").items():
        parts = machine["Properties"]["DefinitionString"]["Fn::Join"][1]
        referenced_arns = [part for part in parts if "Fn::GetAtt" in part]
        statements = production.list_role_statements(machine["Properties"]["RoleArn"])
        allowed_arns = [
            arn
            for statement in statements
            if statement["Action"] == "lambda:InvokeFunction"
            for arn in to_list(statement["Resource"])
        ]
        assert referenced_arns
        assert set(map(str, referenced_arns)) == set(map(str, allowed_arns))
        assert {"Action": "states:StartExecution", "Effect": "Allow", "Resource": {"Ref": logical_id}} in statements


def test_only_management_routes_require_a_signature(production):
    routes = {
        route["RouteKey"]: route["AuthorizationType"] for route in production.list_properties("ApiGatewayV2::Route")
    }
    assert sum("/v1/accounts" in key for key in routes) == 3
    assert routes == {key: "AWS_IAM" if "/v1/accounts" in key else "NONE" for key in routes}


def test_the_api_is_throttled_and_logs_no_path(production):
    [stage] = production.list_properties("ApiGatewayV2::Stage")
    assert stage["DefaultRouteSettings"] == {"ThrottlingBurstLimit": 50, "ThrottlingRateLimit": 25}
    assert "$context.status" in stage["AccessLogSettings"]["Format"]
    assert "path" not in stage["AccessLogSettings"]["Format"].lower()
    assert all(group["RetentionInDays"] for group in production.list_properties("Logs::LogGroup"))


def test_management_routes_have_a_higher_throttle_and_exist_before_it_is_set(production):
    [stage] = production.get_resources("ApiGatewayV2::Stage").values()
    routes = {name: route["Properties"] for name, route in production.get_resources("ApiGatewayV2::Route").items()}
    signed_routes = {
        name: route["RouteKey"] for name, route in routes.items() if route["AuthorizationType"] == "AWS_IAM"
    }
    throttle = {"ThrottlingBurstLimit": 200, "ThrottlingRateLimit": 100}
    assert stage["Properties"]["RouteSettings"] == dict.fromkeys(signed_routes.values(), throttle)
    assert signed_routes.keys() <= set(stage["DependsOn"])


def test_the_access_log_is_vended_and_named_after_the_api_id(production):
    [name] = [
        group["LogGroupName"] for group in production.list_properties("Logs::LogGroup") if "LogGroupName" in group
    ]
    [api], (prefix, suffix) = production.get_resources("ApiGatewayV2::Api"), name["Fn::Join"][1]
    assert (prefix.startswith("/aws/vendedlogs/"), suffix) == (True, {"Ref": api})


def test_the_daily_workflow_starts_at_0402_utc(production):
    schedules = {rule.get("ScheduleExpression") for rule in production.list_properties("Events::Rule")}
    assert schedules == {"cron(2 4 * * ? *)", "cron(3/5 * * * ? *)", "rate(5 minutes)", "rate(1 day)", None}


def test_every_function_behind_the_gateway_gets_a_keep_alive_event(production):
    rules = [
        rule for rule in production.list_properties("Events::Rule") if rule.get("ScheduleExpression") == "rate(1 day)"
    ]
    integration_arns = {
        str(integration["IntegrationUri"]) for integration in production.list_properties("ApiGatewayV2::Integration")
    }
    assert {str(target["Arn"]) for rule in rules for target in rule["Targets"]} == integration_arns


@pytest.mark.long
def test_a_sixth_function_gets_its_keep_alive_event_from_a_second_rule():
    from aws_cdk import Stack, assertions, aws_lambda

    from offramp_infra.triggers import create_keep_alive_rules

    stack = Stack()
    create_keep_alive_rules(stack, [aws_lambda.Function.from_function_name(stack, name, name) for name in "abcdef"])
    rules = assertions.Template.from_stack(stack).find_resources("AWS::Events::Rule").values()
    assert sorted(len(rule["Properties"]["Targets"]) for rule in rules) == [1, 5]


def test_only_timed_out_and_aborted_executions_trigger_the_reconciler(production):
    [pattern] = [rule["EventPattern"] for rule in production.list_properties("Events::Rule") if "EventPattern" in rule]
    assert pattern["detail"]["status"] == ["TIMED_OUT", "ABORTED"]


@pytest.mark.parametrize("metric", ["JobsFailed", "RunsLate", "ErasuresUndelivered", "CatalogDrift"])
def test_an_alarm_uses_the_namespace_and_dimensions_of_the_functions(production, metric):
    variables = production.functions["reconciler"]["Environment"]["Variables"]
    [alarm] = [alarm for alarm in production.list_properties("CloudWatch::Alarm") if alarm["MetricName"] == metric]
    assert alarm["Namespace"] == variables["POWERTOOLS_METRICS_NAMESPACE"]
    assert alarm["Dimensions"] == [{"Name": "service", "Value": variables["POWERTOOLS_SERVICE_NAME"]}]


def test_every_alarm_notifies_the_topic(production, context):
    alarms = production.list_properties("CloudWatch::Alarm")
    assert "5xx" in {alarm["MetricName"] for alarm in alarms}
    assert all(alarm["AlarmActions"] == [context["offramp:alarmTopicArn"]] for alarm in alarms)


def test_the_local_stack_keeps_every_route_workflow_and_role(production):
    original_resources = production.template["Resources"]
    patched_resources = patch_for_emulator(json.loads(json.dumps(production.template)), {})["Resources"]
    changed_types = {
        resource["Type"] for name, resource in original_resources.items() if patched_resources.get(name) != resource
    }
    assert changed_types == {
        "AWS::Lambda::LayerVersion",
        "AWS::Lambda::Function",
        "AWS::S3::BucketPolicy",
        "AWS::IAM::Policy",
    }
    for name, policy in production.get_resources("IAM::Policy").items():
        original_permissions, patched_permissions = [
            [
                (
                    statement["Effect"],
                    statement["Action"],
                    statement["Action"] == "ses:SendEmail" or statement["Resource"],
                )
                for statement in version["Properties"]["PolicyDocument"]["Statement"]
            ]
            for version in (policy, patched_resources[name])
        ]
        assert original_permissions == patched_permissions


def test_only_the_two_builders_can_read_attachments_and_only_under_the_prefix(production):
    grants = {
        (name, statement["Action"], json.dumps(statement["Resource"]).partition(":s3:::")[2].rstrip('"]}'))
        for name, function in production.functions.items()
        for statement in production.list_role_statements(function["Role"])
        if "acme-uploads" in json.dumps(statement["Resource"])
    }
    expected = [("s3:GetObject", "acme-uploads/creatives/*/*"), ("s3:ListBucket", "acme-uploads")]
    assert grants == {(name, *grant) for name in ("full_part", "direct_download") for grant in expected}
