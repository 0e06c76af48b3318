"""The HTTP API: its routes, authorization, throttling and access log."""

import json

from aws_cdk import Stack
from aws_cdk import aws_apigatewayv2 as apigw
from aws_cdk import aws_iam as iam
from aws_cdk.aws_apigatewayv2_authorizers import HttpIamAuthorizer
from aws_cdk.aws_apigatewayv2_integrations import HttpLambdaIntegration
from constructs import Construct

from offramp.common.deployment import DELTA_SHARING_PATH_PREFIX, HOSTED_COPY_PATH_PREFIX, MANAGEMENT_PATH_PREFIX
from offramp_infra.functions import Functions, create_log_group
from offramp_infra.suppressions import suppress_rule, suppress_wildcard_findings

# Both limits apply per route. Anyone can call the public routes, so their limit is lower: they must not exhaust
# the function concurrency and database connections that the host needs.
PUBLIC_THROTTLE = apigw.ThrottleSettings(rate_limit=25, burst_limit=50)
MANAGEMENT_THROTTLE = {"ThrottlingRateLimit": 100, "ThrottlingBurstLimit": 200}
FUNCTION_NAMES_BY_ROUTE = {
    "$default": "key_api",
    "ANY /v1/exports/{proxy+}": "key_api",
    "GET /v1/exports/full.zip": "direct_download",
    f"ANY {HOSTED_COPY_PATH_PREFIX}/{{proxy+}}": "read_api",
    f"ANY {DELTA_SHARING_PATH_PREFIX}/{{proxy+}}": "read_api",
    f"ANY {MANAGEMENT_PATH_PREFIX}/{{account}}": "management_api",
    f"ANY {MANAGEMENT_PATH_PREFIX}/{{account}}/{{proxy+}}": "management_api",
    f"GET {MANAGEMENT_PATH_PREFIX}/{{account}}/full.zip": "direct_download",
    "ANY /portal": "portal",
    "ANY /portal/{proxy+}": "portal",
    "POST /portal/full.zip": "direct_download",
}
# Log the route key, never the path: a portal link's path and query are the credential that opens a session.
ACCESS_LOG_FORMAT = {
    "requestId": "$context.requestId",
    "time": "$context.requestTimeEpoch",
    "method": "$context.httpMethod",
    "route": "$context.routeKey",
    "status": "$context.status",
    "milliseconds": "$context.responseLatency",
    "caller": "$context.identity.userArn",
    "error": "$context.error.message",
    "integrationError": "$context.integrationErrorMessage",
}


class Api(Construct):
    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        stack_name = Stack.of(self).stack_name
        self.http = apigw.HttpApi(self, "Http", api_name=stack_name, create_default_stage=False)
        self.stage = apigw.HttpStage(self, "Stage", http_api=self.http, auto_deploy=True, throttle=PUBLIC_THROTTLE)
        cfn_stage = self.stage.node.default_child
        assert isinstance(cfn_stage, apigw.CfnStage)
        cfn_stage.route_settings = {
            route_key: MANAGEMENT_THROTTLE
            for route_key in FUNCTION_NAMES_BY_ROUTE
            if MANAGEMENT_PATH_PREFIX in route_key
        }
        # Log groups under /aws/vendedlogs/ share one entry in CloudWatch's resource policy, which is limited to
        # 5,120 characters. The API id is unique to a stack, so a retained log group cannot collide with a later one.
        log_group = create_log_group(self, "AccessLog", f"/aws/vendedlogs/{stack_name}/api-{self.http.api_id}")
        cfn_stage.access_log_settings = apigw.CfnStage.AccessLogSettingsProperty(
            destination_arn=log_group.log_group_arn, format=json.dumps(ACCESS_LOG_FORMAT)
        )

    def add_routes(self, functions: Functions) -> None:
        for route_key, function_name in FUNCTION_NAMES_BY_ROUTE.items():
            method, _, path = route_key.partition(" ")
            requires_signature = path.startswith(MANAGEMENT_PATH_PREFIX)
            route = apigw.HttpRoute(
                self,
                route_key.replace("/", " "),
                http_api=self.http,
                route_key=apigw.HttpRouteKey.with_(path, apigw.HttpMethod[method])
                if path
                else apigw.HttpRouteKey.DEFAULT,
                integration=HttpLambdaIntegration("Integration", functions[function_name]),
                authorizer=HttpIamAuthorizer() if requires_signature else None,
            )
            if requires_signature:
                # API Gateway rejects stage settings for a route that does not exist yet.
                self.stage.node.add_dependency(route)
            else:
                suppress_rule(
                    route,
                    "APIG4",
                    "The function checks the key or session itself: an authorizer's cache would delay a revocation.",
                )

    def grant_management(self, grantee: iam.IGrantable) -> iam.Grant:
        api_arn = Stack.of(self).format_arn(service="execute-api", resource=self.http.api_id)
        # An IAM wildcard also matches slashes, so the stage and the methods are listed explicitly.
        route_arns = [
            f"{api_arn}/$default/{method}{MANAGEMENT_PATH_PREFIX}/*" for method in ("GET", "POST", "PUT", "DELETE")
        ]
        if isinstance(grantee, iam.ManagedPolicy):
            suppress_wildcard_findings(grantee, route_arns, "The host acts for every account.")
        return iam.Grant.add_to_principal(grantee=grantee, actions=["execute-api:Invoke"], resource_arns=route_arns)

    def create_management_policy(self) -> iam.ManagedPolicy:
        """Return `grant_management`'s permission as a managed policy, for a role that is defined outside this app."""
        # Changing the description makes CloudFormation replace the policy, and so changes its ARN.
        policy = iam.ManagedPolicy(self, "ManagementPolicy", description="Lets the host call Offramp's management API.")
        self.grant_management(policy)
        return policy
