"""The Lambda functions, each with a dedicated role and log group."""

from collections.abc import Mapping

from aws_cdk import Duration, RemovalPolicy, Size
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from constructs import Construct

from offramp.common.deployment import GRANTS_VARIABLE, FunctionPermission
from offramp_infra.assets import LambdaAssets
from offramp_infra.database import Database
from offramp_infra.function_specs import FUNCTION_SPECS, FunctionSpec
from offramp_infra.packaging import LAMBDA_TARGET
from offramp_infra.suppressions import suppress_role_dependency_warning, suppress_rule

RUNTIME = lambda_.Runtime(f"python{LAMBDA_TARGET.python_version}", lambda_.RuntimeFamily.PYTHON)
# Files are spooled to disk, so that no transaction stays open during an upload.
BUILDER_STORAGE_SIZE = Size.gibibytes(10)


class Functions(Construct):
    def __init__(
        self, scope: Construct, id: str, *, assets: LambdaAssets, database: Database, environment: Mapping[str, str]
    ) -> None:
        super().__init__(scope, id)
        self._code = assets.function_code
        self._database = database
        self._environment = environment
        self._shared_layers = [
            self._create_layer("Common", assets.common_layer),
            self._create_layer("Library", assets.library_layer),
        ]
        self._arrow_layer = self._create_layer("Arrow", assets.arrow_layer)
        self.roles: dict[str, iam.Role] = {}
        self._functions_by_name = {spec.name: self._create_function(spec) for spec in FUNCTION_SPECS}

    def __getitem__(self, name: str) -> lambda_.Function:
        return self._functions_by_name[name]

    def _create_layer(self, id: str, code: lambda_.Code) -> lambda_.LayerVersion:
        return lambda_.LayerVersion(self, id, code=code, compatible_architectures=[lambda_.Architecture.ARM_64])

    def _create_function(self, spec: FunctionSpec) -> lambda_.Function:
        scope = Construct(self, spec.construct_id)
        role = self.roles[spec.name] = iam.Role(scope, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        log_group = create_log_group(scope, "Log")
        log_group.grant_write(role)
        database = self._database if FunctionPermission.READ_DATABASE in spec.permissions else None
        function = lambda_.Function(
            scope,
            "Default",
            description=spec.description,
            runtime=RUNTIME,
            architecture=lambda_.Architecture.ARM_64,
            code=self._code,
            handler=f"offramp_functions.{spec.name}.handler",
            layers=[*self._shared_layers, self._arrow_layer] if spec.builds_files else self._shared_layers,
            memory_size=spec.memory_mb,
            ephemeral_storage_size=BUILDER_STORAGE_SIZE if spec.builds_files or spec.spools_rows else None,
            timeout=Duration.seconds(spec.timeout_seconds),
            environment={**self._environment, GRANTS_VARIABLE: spec.grants.to_json()},
            role=role,
            log_group=log_group,
            vpc=database.vpc if database else None,
            vpc_subnets=_select_subnets(database) if database else None,
            security_groups=list(database.security_groups) if database else None,
            ipv6_allowed_for_dual_stack=True if database and database.ipv6 else None,
        )
        suppress_rule(
            function, "L1", "The layers contain binaries for this Python version, so both are upgraded together."
        )
        suppress_role_dependency_warning(function)
        return function


def create_log_group(scope: Construct, id: str, name: str | None = None) -> logs.LogGroup:
    return logs.LogGroup(
        scope,
        id,
        log_group_name=name,
        retention=logs.RetentionDays.THREE_MONTHS,
        removal_policy=RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE,
    )


def _select_subnets(database: Database) -> ec2.SubnetSelection:
    return database.subnets or ec2.SubnetSelection(subnet_type=ec2.SubnetType.PRIVATE_WITH_EGRESS)
