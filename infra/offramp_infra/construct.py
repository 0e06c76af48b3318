"""The whole service as one construct, for any CDK app."""

from pathlib import Path

from aws_cdk import Stack, Token
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_sns as sns
from constructs import Construct

from offramp.common.deployment import DEFAULT_CONNECTION_CAP, DEFAULT_RECHECK_EVENTS_PER_DAY, FunctionPermission
from offramp_infra.api import Api
from offramp_infra.assets import LambdaAssets
from offramp_infra.database import Database
from offramp_infra.fan_out import FanOut
from offramp_infra.function_specs import FUNCTION_SPECS
from offramp_infra.functions import Functions
from offramp_infra.monitoring import METRICS_NAMESPACE, Monitoring
from offramp_infra.permissions import FunctionPolicyBuilder
from offramp_infra.regions import validate_region
from offramp_infra.storage import Storage
from offramp_infra.suppressions import suppress_wildcard_findings
from offramp_infra.triggers import Triggers
from offramp_infra.validation import normalize_public_url, parse_sender_address
from offramp_infra.workflows import Workflows

__all__ = ["Database", "Offramp"]

# AWS operates this address, but no VPC endpoint serves it, so a response proves a route to the internet.
OUTBOUND_PROBE_URL = "https://checkip.amazonaws.com/"


class Offramp(Construct):
    """Both exports, their API and the portal, for one database. docs/deploying.md describes the arguments."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        catalog: Path | str,
        database: Database,
        sender: str,
        data_region: str,
        alarm_topic: sns.ITopic,
        connection_cap: int = DEFAULT_CONNECTION_CAP,
        recheck_events_per_day: int = DEFAULT_RECHECK_EVENTS_PER_DAY,
        event_bus: events.IEventBus | None = None,
        public_url: str | None = None,
        packages: LambdaAssets | None = None,
    ) -> None:
        super().__init__(scope, id)
        stack = Stack.of(self)
        validate_region(data_region, None if Token.is_unresolved(stack.region) else stack.region)
        sender_address = parse_sender_address(sender)
        public_url = public_url and normalize_public_url(public_url)
        fan_out = FanOut.from_connection_cap(connection_cap)
        assets = packages or LambdaAssets.build_archives(self, Path(catalog), Path(database.ca_bundle))
        event_bus = event_bus or events.EventBus.from_event_bus_name(self, "EventBus", "default")
        service_name = stack.stack_name

        self.storage = Storage(self, "Storage")
        self.api = Api(self, "Api")
        self.url = public_url or self.api.http.api_endpoint
        environment = {
            **database.environment,
            "OFFRAMP_RECORDS_TABLE": self.storage.records.table_name,
            "OFFRAMP_TRANSIENT_TABLE": self.storage.transient.table_name,
            "OFFRAMP_BUCKET": self.storage.bucket.bucket_name,
            "OFFRAMP_SECRETS_KEY": self.storage.secrets_key.key_arn,
            "OFFRAMP_CONNECTION_CAP": str(connection_cap),
            "OFFRAMP_DATA_REGION": data_region,
            "OFFRAMP_SENDER": sender,
            "OFFRAMP_EVENT_BUS": event_bus.event_bus_arn,
            "OFFRAMP_AWS_ACCOUNT": stack.account,
            "OFFRAMP_PUBLIC_URL": self.url,
            "OFFRAMP_OUTBOUND_PROBE_URL": OUTBOUND_PROBE_URL,
            "POWERTOOLS_SERVICE_NAME": service_name,
            "POWERTOOLS_METRICS_NAMESPACE": METRICS_NAMESPACE,
        }
        self.functions = functions = Functions(
            self, "Functions", assets=assets, database=database, environment=environment
        )
        # Otherwise glibc gives each thread that reads attachments an arena, which retains its freed buffers.
        functions["full_part"].add_environment("MALLOC_ARENA_MAX", "2")
        functions["daily_list"].add_environment("OFFRAMP_RECHECK_EVENTS_PER_DAY", str(recheck_events_per_day))
        self.workflows = workflows = Workflows(
            self, "Workflows", functions=functions, bucket=self.storage.bucket, fan_out=fan_out
        )
        self.api.add_routes(functions)
        self.triggers = Triggers(self, "Triggers", workflows=workflows, functions=functions)
        self.monitoring = Monitoring(
            self,
            "Monitoring",
            service_name=service_name,
            api=self.api.http,
            functions=functions,
            workflows=workflows,
            alarm_topic=alarm_topic,
        )

        policy_builder = FunctionPolicyBuilder(
            storage=self.storage,
            workflows=workflows,
            database=database,
            event_bus=event_bus,
            sender_address=sender_address,
            attachment_stores=assets.attachment_stores,
        )
        for spec in FUNCTION_SPECS:
            function = functions[spec.name]
            policy_builder.grant_permissions(functions.roles[spec.name], spec)
            if spec.permissions & FunctionPermission.USE_WORKFLOWS:
                function.add_environment("OFFRAMP_FULL_WORKFLOW", workflows.full.state_machine_arn)
                function.add_environment("OFFRAMP_WAREHOUSE_WORKFLOW", workflows.warehouse.state_machine_arn)

    def grant_management(self, host: iam.IGrantable) -> iam.Grant:
        """Allow `host` to call the management API, for every account and as any actor."""
        return self.api.grant_management(host)

    def grant_deployment_check(self, operator: iam.IGrantable) -> None:
        """Allow `operator` to run `offramp deployment check`. This includes `grant_management`."""
        stack = Stack.of(self)
        stack_arn = stack.format_arn(service="cloudformation", resource="stack", resource_name=f"{stack.stack_name}/*")
        function_arns = [self.functions[spec.name].function_arn for spec in FUNCTION_SPECS]
        for actions, resource_arns in (
            (["cloudformation:DescribeStacks", "cloudformation:ListStackResources"], [stack_arn]),
            (["lambda:GetFunctionConfiguration", "lambda:InvokeFunction"], function_arns),
            (["lambda:GetAccountSettings", "ses:GetAccount"], ["*"]),
        ):
            iam.Grant.add_to_principal(grantee=operator, actions=actions, resource_arns=resource_arns)
        self.grant_management(operator)
        if isinstance(operator, iam.ManagedPolicy):
            reason = "A request names the stack without its id, and account-wide settings have no ARN."
            suppress_wildcard_findings(operator, [stack_arn, "*"], reason)

    def create_deployment_check_policy(self) -> iam.ManagedPolicy:
        """Return `grant_deployment_check`'s permissions as a managed policy, for a role outside this app."""
        policy = iam.ManagedPolicy(self, "DeploymentCheckPolicy", description="Allows `offramp deployment check`.")
        self.grant_deployment_check(policy)
        return policy
