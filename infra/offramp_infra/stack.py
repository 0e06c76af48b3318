"""The stack that `cdk deploy` creates from the settings in cdk.json."""

from aws_cdk import Annotations, CfnOutput, Environment, Stack
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_events as events
from aws_cdk import aws_kms as kms
from aws_cdk import aws_secretsmanager as secretsmanager
from aws_cdk import aws_sns as sns
from constructs import Construct

from offramp.errors import Code, OfframpError
from offramp_infra.construct import Database, Offramp
from offramp_infra.settings import Settings


class OfframpStack(Stack):
    def __init__(self, scope: Construct, settings: Settings) -> None:
        super().__init__(
            scope,
            settings.stack_name,
            env=Environment(account=settings.account, region=settings.region),
            description="Offramp: lets the customers of a SaaS product take their data out.",
        )
        alarm_topic_region = settings.alarm_topic_arn.split(":")[3]
        if alarm_topic_region != settings.region:
            raise OfframpError(
                Code.INVALID_REQUEST,
                f"cdk.json: offramp:alarmTopicArn must be in {settings.region}, the region of "
                f"offramp:databaseSecretArn, but is in {alarm_topic_region}.",
            )
        self.offramp = offramp = Offramp(
            self,
            "Offramp",
            catalog=settings.catalog,
            database=self._import_database(settings),
            sender=settings.sender,
            data_region=settings.data_region,
            connection_cap=settings.connection_cap,
            recheck_events_per_day=settings.recheck_events_per_day,
            alarm_topic=sns.Topic.from_topic_arn(self, "AlarmTopic", settings.alarm_topic_arn),
            event_bus=self._import_event_bus(settings.event_bus_name),
            public_url=settings.public_url,
        )
        CfnOutput(self, "Url", value=offramp.url)
        CfnOutput(self, "ManagementPolicyArn", value=offramp.api.create_management_policy().managed_policy_arn)
        CfnOutput(self, "DeploymentCheckPolicyArn", value=offramp.create_deployment_check_policy().managed_policy_arn)
        CfnOutput(self, "DailyWorkflowArn", value=offramp.workflows.daily.state_machine_arn)
        CfnOutput(self, "Dashboard", value=offramp.monitoring.dashboard.dashboard_name)

    def _import_event_bus(self, name_or_arn: str) -> events.IEventBus:
        if name_or_arn.startswith("arn:"):
            return events.EventBus.from_event_bus_arn(self, "EventBus", name_or_arn)
        return events.EventBus.from_event_bus_name(self, "EventBus", name_or_arn)

    def _import_database(self, settings: Settings) -> Database:
        key_arn = settings.database_secret_key_arn
        subnets = [
            ec2.Subnet.from_subnet_id(self, subnet_id, subnet_id) for subnet_id in dict.fromkeys(settings.subnet_ids)
        ]
        Annotations.of(self).acknowledge_warning("@aws-cdk/aws-ec2:noSubnetRouteTableId", "No route is added.")
        return Database(
            secret=secretsmanager.Secret.from_secret_attributes(
                self,
                "DatabaseSecret",
                secret_complete_arn=settings.database_secret_arn,
                encryption_key=kms.Key.from_key_arn(self, "DatabaseSecretKey", key_arn) if key_arn else None,
            ),
            ca_bundle=settings.database_ca_bundle,
            # The subnet ids are explicit, so CDK never reads the availability zones and needs no context lookup.
            vpc=ec2.Vpc.from_vpc_attributes(self, "Vpc", vpc_id=settings.vpc_id, availability_zones=["unused"]),
            subnets=ec2.SubnetSelection(subnets=subnets),
            security_groups=[
                ec2.SecurityGroup.from_security_group_id(
                    self, "SecurityGroup", settings.security_group_id, mutable=False
                )
            ],
            host=settings.database_host,
            port=settings.database_port,
            name=settings.database_name,
            ipv6=settings.database_ipv6,
        )
