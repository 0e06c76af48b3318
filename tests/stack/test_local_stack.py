"""The shared stack enforces IAM, so every end-to-end test also checks the roles. These tests verify that."""

import json

import psutil
import pytest
from botocore.exceptions import ClientError


def create_function_client(stack, function, service):
    """Return a client for `service` that has assumed the role of `function`."""
    role_arn = stack.client("lambda").get_function_configuration(FunctionName=stack.functions[function])["Role"]
    stack.client("iam").update_assume_role_policy(
        RoleName=role_arn.rpartition("/")[2],
        PolicyDocument=json.dumps(
            {
                "Version": "2012-10-17",
                "Statement": [{"Effect": "Allow", "Principal": {"AWS": "*"}, "Action": "sts:AssumeRole"}],
            }
        ),
    )
    credentials = stack.client("sts").assume_role(RoleArn=role_arn, RoleSessionName="test")["Credentials"]
    return stack.emulator.create_client(
        service, credentials["AccessKeyId"], credentials["SecretAccessKey"], credentials["SessionToken"]
    )


def test_a_function_is_denied_actions_outside_its_role(stack):
    s3 = create_function_client(stack, "daily_list", "s3")
    s3.put_object(Bucket=stack.bucket, Key="work/allowed", Body=b"")
    stack.client("s3").delete_object(Bucket=stack.bucket, Key="work/allowed")
    with pytest.raises(ClientError, match="AccessDenied"):
        s3.put_object(Bucket=stack.bucket, Key="full/denied", Body=b"")


def test_the_gateway_rejects_an_unsigned_management_call(stack):
    assert stack.manage("GET", "bikeshop", "/export-keys").status_code == 200
    assert stack.http.get("/v1/accounts/bikeshop/export-keys").status_code == 403


def test_the_emulator_listens_on_two_loopback_ports_only(stack):
    connections = psutil.Process(stack.emulator.pid).net_connections()
    listening_urls = {
        f"http://{connection.laddr.ip}:{connection.laddr.port}"
        for connection in connections
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening_urls == {stack.url, stack.emulator.url}
    assert all(url.startswith("http://127.0.0.1:") for url in listening_urls)


@pytest.mark.parametrize("headers", [{"Sec-Fetch-Site": "cross-site"}, {"Host": "example.com"}])
def test_the_emulator_rejects_cross_site_requests(stack, headers):
    health_url = f"{stack.emulator.url}/_ministack/health"
    assert stack.http.get(health_url).status_code == 200
    assert stack.http.get(health_url, headers=headers).status_code == 403


def test_the_reconciler_publishes_the_metric_that_its_alarm_monitors(stack):
    stack.invoke_function("reconciler")
    *_, metric_record = (json.loads(line) for line in stack.logs("reconciler") if '"RunsLate"' in line)
    [directive] = metric_record["_aws"]["CloudWatchMetrics"]
    alarms = stack.client("cloudwatch").describe_alarms()["MetricAlarms"]
    [alarm] = [alarm for alarm in alarms if alarm["MetricName"] == "RunsLate"]
    assert alarm["Namespace"] == directive["Namespace"]
    assert [alarm["Dimensions"]] == [
        [{"Name": name, "Value": metric_record[name]} for name in names] for names in directive["Dimensions"]
    ]
