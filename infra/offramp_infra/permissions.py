"""Translates a function's spec into the IAM statements of its role."""

from collections.abc import Sequence
from dataclasses import dataclass

from aws_cdk import Stack
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam

from offramp.catalog.model import StoreSection
from offramp.common.deployment import FULL_PREFIX, QUEUE_INDEX_NAME, FunctionPermission
from offramp_infra.database import Database
from offramp_infra.function_specs import FunctionSpec
from offramp_infra.policy import allow_actions, allow_execution_actions
from offramp_infra.storage import Storage
from offramp_infra.store_grants import list_store_grants
from offramp_infra.workflows import Workflows

_ITEM_ACTIONS = (
    "GetItem",
    "BatchGetItem",
    "Query",
    "PutItem",
    "UpdateItem",
    "DeleteItem",
    "ConditionCheckItem",
    "BatchWriteItem",
)
_NETWORK_ACTIONS = [
    "ec2:AssignPrivateIpAddresses",
    "ec2:CreateNetworkInterface",
    "ec2:DeleteNetworkInterface",
    "ec2:DescribeNetworkInterfaces",
    "ec2:DescribeSubnets",
    "ec2:UnassignPrivateIpAddresses",
]
_REQUIRE_ACCOUNT_CONTEXT = {"Null": {"kms:EncryptionContext:account": "false"}}


@dataclass(frozen=True, kw_only=True)
class FunctionPolicyBuilder:
    storage: Storage
    workflows: Workflows
    database: Database
    event_bus: events.IEventBus
    sender_address: str
    attachment_stores: Sequence[StoreSection]

    def grant_permissions(self, role: iam.Role, spec: FunctionSpec) -> None:
        self._grant_table_access(role, spec.permissions)
        self._grant_bucket_access(role, spec)
        self._grant_workflow_access(role, spec.permissions)
        if FunctionPermission.READ_DATABASE in spec.permissions:
            self._grant_database_access(role)
        if FunctionPermission.READ_ATTACHMENTS in spec.permissions:
            for grant in list_store_grants(self.attachment_stores, Stack.of(role).partition):
                reason = "The exported rows name the keys." if grant.resource.endswith("*") else None
                allow_actions(
                    role, [grant.action], [grant.resource], conditions=grant.conditions, wildcard_reason=reason
                )
        if FunctionPermission.ENCRYPT in spec.permissions:
            allow_actions(
                role, ["kms:Encrypt"], [self.storage.secrets_key.key_arn], conditions=_REQUIRE_ACCOUNT_CONTEXT
            )
        if FunctionPermission.DELIVER in spec.permissions:
            self._grant_delivery_access(role)
        if FunctionPermission.SEND_MAIL in spec.permissions:
            self._grant_mail_access(role)
        if FunctionPermission.PUBLISH_EVENTS in spec.permissions:
            allow_actions(role, ["events:DescribeEventBus", "events:PutEvents"], [self.event_bus.event_bus_arn])

    def _grant_table_access(self, role: iam.Role, permissions: FunctionPermission) -> None:
        records_arn, transient_arn = self.storage.records.table_arn, self.storage.transient.table_arn
        allow_actions(role, [f"dynamodb:{action}" for action in _ITEM_ACTIONS], [records_arn, transient_arn])
        if FunctionPermission.READ_QUEUES in permissions:
            allow_actions(role, ["dynamodb:Query"], [f"{records_arn}/index/{QUEUE_INDEX_NAME}"])
        if FunctionPermission.SCAN_RECORDS in permissions:
            allow_actions(role, ["dynamodb:Scan"], [records_arn])

    def _grant_bucket_access(self, role: iam.Role, spec: FunctionSpec) -> None:
        bucket = self.storage.bucket
        for actions, prefixes in (
            (["s3:GetObject"], spec.read_prefixes),
            (["s3:PutObject"], spec.write_prefixes),
            (["s3:DeleteObject"], spec.delete_prefixes),
            (
                ["s3:AbortMultipartUpload"],
                (FULL_PREFIX,) if FunctionPermission.ABORT_UPLOADS in spec.permissions else (),
            ),
        ):
            if prefixes:
                object_arns = [bucket.arn_for_objects(f"{prefix}*") for prefix in prefixes]
                allow_actions(role, actions, object_arns, wildcard_reason="Keys contain the account and job or run id.")
        # Without s3:ListBucket, S3 returns 403 instead of 404 for a missing object.
        if spec.read_prefixes or spec.delete_prefixes:
            allow_actions(role, ["s3:ListBucket"], [bucket.bucket_arn])

    def _grant_workflow_access(self, role: iam.Role, permissions: FunctionPermission) -> None:
        full, warehouse = self.workflows.full, self.workflows.warehouse
        if FunctionPermission.START_FULL_WORKFLOW in permissions:
            allow_actions(role, ["states:StartExecution"], [full.state_machine_arn])
        if FunctionPermission.START_WAREHOUSE_WORKFLOW in permissions:
            allow_actions(role, ["states:StartExecution"], [warehouse.state_machine_arn])
        if FunctionPermission.DESCRIBE_EXECUTIONS in permissions:
            allow_execution_actions(role, ["states:DescribeExecution"], full, warehouse)

    def _grant_database_access(self, role: iam.Role) -> None:
        secret = self.database.secret
        # The ARN of a secret that was imported by name lacks its six-character suffix.
        secret_arn = secret.secret_full_arn or f"{secret.secret_arn}-??????"
        allow_actions(role, ["secretsmanager:GetSecretValue"], [secret_arn])
        if secret.encryption_key:
            via_service = {"StringEquals": {"kms:ViaService": f"secretsmanager.{Stack.of(role).region}.amazonaws.com"}}
            allow_actions(role, ["kms:Decrypt"], [secret.encryption_key.key_arn], conditions=via_service)
        allow_actions(
            role,
            _NETWORK_ACTIONS,
            ["*"],
            wildcard_reason="Lambda requires it in a VPC; a Deny statement excludes the function's code.",
        )
        from_function_code = {"Null": {"lambda:SourceFunctionArn": "false"}}
        role.add_to_policy(
            iam.PolicyStatement(
                effect=iam.Effect.DENY, actions=_NETWORK_ACTIONS, resources=["*"], conditions=from_function_code
            )
        )

    def _grant_delivery_access(self, role: iam.Role) -> None:
        stack = Stack.of(role)
        allow_actions(role, ["kms:Decrypt"], [self.storage.secrets_key.key_arn], conditions=_REQUIRE_ACCOUNT_CONTEXT)
        allow_actions(
            role,
            ["sts:AssumeRole"],
            [f"arn:{stack.partition}:iam::*:role/*"],
            conditions={"StringNotEquals": {"aws:ResourceAccount": stack.account}},
            wildcard_reason="Customers choose the role names; the condition excludes roles in this AWS account.",
        )

    def _grant_mail_access(self, role: iam.Role) -> None:
        resource_types = ("identity", "configuration-set")
        allow_actions(
            role,
            ["ses:SendEmail"],
            [
                Stack.of(role).format_arn(service="ses", resource=resource_type, resource_name="*")
                for resource_type in resource_types
            ],
            conditions={"StringEquals": {"ses:FromAddress": self.sender_address}},
            wildcard_reason="The verified identity can be any parent domain; the condition restricts the sender.",
        )
