"""Assuming a customer's role. Emulators ignore trust conditions, so a fake STS checks the external ID."""

import io
import json
from urllib.parse import parse_qsl

import pytest
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from offramp.delivery import assume_role
from offramp.errors import Code, OfframpError

ROLE_DESTINATION = {
    "store": "s3",
    "bucket": "data",
    "folder": "x",
    "region": "eu-west-1",
    "roleArn": "arn:aws:iam::222222222222:role/w",
}


ASSUME_ROLE_RESPONSE = """<AssumeRoleResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleResult>
<Credentials><AccessKeyId>ASIAROLE</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>
<SessionToken>token</SessionToken><Expiration>2026-10-18T10:15:00Z</Expiration></Credentials>
</AssumeRoleResult></AssumeRoleResponse>"""
ERROR_RESPONSE = """<ErrorResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
<Error><Type>Sender</Type><Code>{}</Code><Message>Rejected</Message></Error></ErrorResponse>"""


class FakeSts:
    """Responds to botocore's HTTP requests. `trust_policy` maps an external ID to an error code, or to None."""

    def __init__(self):
        self.trust_policy = lambda external_id: None if external_id == "external-1" else "AccessDenied"
        self.requests = []

    def send_response(self, request, **_):
        parameters = dict(parse_qsl(request.body))
        self.requests.append(parameters | {"url": request.url})
        if error_code := self.trust_policy(parameters.get("ExternalId")):
            status, body = 400 if error_code == "Throttling" else 403, ERROR_RESPONSE.format(error_code)
        else:
            status, body = 200, ASSUME_ROLE_RESPONSE
        return AWSResponse(request.url, status, {}, HTTPResponse(io.BytesIO(body.encode()), preload_content=False))


@pytest.fixture
def stack_region():
    return "eu-central-1"


@pytest.fixture
def sts(monkeypatch, no_network, stack_region):
    monkeypatch.setenv("AWS_DEFAULT_REGION", stack_region)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    fake_sts, client = FakeSts(), assume_role._get_sts_client.__wrapped__()
    client.meta.events.register("before-send", fake_sts.send_response)
    monkeypatch.setattr(assume_role, "_get_sts_client", lambda: client)
    return fake_sts


def test_upload_uses_role_credentials_limited_to_prefix(open_test_bucket, sts, recorded_transport):
    open_test_bucket(ROLE_DESTINATION, None).put_object("runs/1.json", b"{}")
    (request,) = recorded_transport.requests
    assert "Credential=ASIAROLE/" in request.headers["Authorization"]
    assert request.headers["X-Amz-Security-Token"] == "token"
    assert json.loads(sts.requests[0]["Policy"])["Statement"][0]["Resource"] == "arn:aws:s3:::data/x/*"


@pytest.mark.parametrize(
    ("trust_policy", "code", "store_code"),
    [
        (lambda external_id: None, Code.ROLE_REFUSED, "ExternalIdNotRequired"),
        (lambda external_id: None if external_id else "AccessDenied", Code.ROLE_REFUSED, "ExternalIdNotRequired"),
        (lambda external_id: "RegionDisabledException", Code.ROLE_REFUSED, "RegionDisabledException"),
        (lambda external_id: "AccessDenied", Code.ROLE_REFUSED, "AccessDenied"),
        (
            lambda external_id: None if external_id == "external-1" else "Throttling",
            Code.STORE_UNAVAILABLE,
            "Throttling",
        ),
    ],
    ids=[
        "no external ID required",
        "any external ID accepted",
        "region deactivated",
        "access denied",
        "verification throttled",
    ],
)
def test_unverified_role_is_rejected(open_test_bucket, sts, trust_policy, code, store_code):
    sts.trust_policy = trust_policy
    with pytest.raises(OfframpError) as raised:
        open_test_bucket(ROLE_DESTINATION, None)
    assert (raised.value.code, raised.value.store_code) == (code, store_code)


def test_role_in_service_account_is_rejected_without_sts_request(open_test_bucket, sts):
    with pytest.raises(OfframpError) as raised:
        open_test_bucket(ROLE_DESTINATION, None, service_aws_account="222222222222")
    assert (raised.value.code, sts.requests) == (Code.ROLE_REFUSED, [])


def test_session_can_use_the_buckets_kms_key_only_through_s3(open_test_bucket, sts):
    open_test_bucket(ROLE_DESTINATION, None)
    statement = json.loads(sts.requests[0]["Policy"])["Statement"][1]
    assert statement["Action"] == ["kms:GenerateDataKey", "kms:Decrypt"]
    assert statement["Condition"] == {"StringLike": {"kms:ViaService": "s3.*"}}


@pytest.mark.parametrize(
    ("stack_region", "sts_region"),
    [("eu-west-3", "eu-west-3"), ("eu-south-2", "eu-central-1"), ("af-south-1", "us-east-1")],
)
def test_role_is_assumed_in_a_region_that_needs_no_opt_in(open_test_bucket, sts, sts_region):
    open_test_bucket(ROLE_DESTINATION, None)
    assert {request["url"] for request in sts.requests} == {f"https://sts.{sts_region}.amazonaws.com/"}


@pytest.mark.parametrize("stack_region", ["eusc-de-east-1"])
def test_role_must_be_in_the_partition_of_the_stack(open_test_bucket, sts):
    with pytest.raises(OfframpError, match=r"partition aws-eusc.*access key"):
        open_test_bucket(ROLE_DESTINATION, None)
    assert sts.requests == []

    fields = {"region": "eusc-de-east-1", "roleArn": "arn:aws-eusc:iam::222222222222:role/w"}
    open_test_bucket(ROLE_DESTINATION | fields, None)
    assert sts.requests[0]["url"] == "https://sts.eusc-de-east-1.amazonaws.eu/"
    assert json.loads(sts.requests[0]["Policy"])["Statement"][0]["Resource"] == "arn:aws-eusc:s3:::data/x/*"
