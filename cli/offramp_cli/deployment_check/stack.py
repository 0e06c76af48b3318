"""Finds Offramp's functions among the resources of a CloudFormation stack, whatever the construct's id and outputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from offramp.common.deployment import GRANTS_VARIABLE, FunctionGrants
from offramp.common.probe_models import Finding
from offramp.common.timers import start_in_background
from offramp.errors import Code, OfframpError
from offramp_cli.deployment_check.session import OperatorSession, translate_operator_errors

_HANDLER_PATTERN = re.compile(r"offramp_functions\.(\w+)\.handler")
# Part of each function's logical id. The operator need not be allowed to read the stack's other functions.
_FUNCTIONS_CONSTRUCT_ID = "Functions"
_DEPLOYED_STATUSES = ("CREATE_COMPLETE", "UPDATE_COMPLETE", "IMPORT_COMPLETE")


@dataclass(frozen=True)
class DeployedFunction:
    name: str
    """The handler's module."""
    arn: str
    grants: FunctionGrants
    url: str
    network: str | None
    """The subnets and security groups as text, or None outside a VPC."""

    @classmethod
    def from_configuration(cls, name: str, configuration: Mapping[str, Any]) -> Self:
        variables = configuration["Environment"].get("Variables", {})
        if GRANTS_VARIABLE not in variables:
            raise OfframpError(
                Code.INVALID_REQUEST,
                f"The function {name} has no variable {GRANTS_VARIABLE}, so it predates this command. "
                "Deploy this version of Offramp first.",
            )
        vpc_config = configuration.get("VpcConfig") or {}
        network_ids = [*vpc_config.get("SubnetIds", ()), *vpc_config.get("SecurityGroupIds", ())]
        return cls(
            name,
            configuration["FunctionArn"],
            FunctionGrants.from_json(variables[GRANTS_VARIABLE]),
            variables["OFFRAMP_PUBLIC_URL"],
            ", ".join(sorted(network_ids)) or None,
        )


@dataclass(frozen=True)
class DeployedStack:
    name: str
    region: str
    status: str
    functions: list[DeployedFunction]

    @property
    def url(self) -> str:
        return self.functions[0].url

    def check_status(self) -> Finding:
        message = f"{self.name} in {self.region} is {self.status}."
        if self.status not in _DEPLOYED_STATUSES:
            return Finding.from_warning(message, "Its last deployment is running or has failed. Read its events.")
        network = next(filter(None, (function.network for function in self.functions)), None)
        return Finding.from_success(f"{message} Its functions use {network}." if network else message)


def find_stack(session: OperatorSession, stack_name: str, timeout_seconds: float) -> DeployedStack:
    try:
        return start_in_background(partial(_describe_stack, session, stack_name)).result(timeout_seconds)
    except TimeoutError:
        raise OfframpError(
            Code.SERVICE_UNAVAILABLE,
            f"AWS did not describe the stack within {timeout_seconds:.0f} s. "
            "Check this machine's network, or raise --timeout.",
        ) from None


def _describe_stack(session: OperatorSession, stack_name: str) -> DeployedStack:
    with translate_operator_errors():
        try:
            [stack] = session.cloudformation.describe_stacks(StackName=stack_name)["Stacks"]
        except session.cloudformation.exceptions.ClientError as error:
            if "does not exist" not in str(error):
                raise
            raise OfframpError(
                Code.NOT_FOUND,
                f"The stack {stack_name} does not exist in {session.region}. Check --stack, --region and --profile.",
            ) from None
        pages = session.cloudformation.get_paginator("list_stack_resources").paginate(StackName=stack_name)
        futures = [
            start_in_background(
                partial(session.lambda_client.get_function_configuration, FunctionName=resource["PhysicalResourceId"])
            )
            for page in pages
            for resource in page["StackResourceSummaries"]
            if resource["ResourceType"] == "AWS::Lambda::Function"
            and _FUNCTIONS_CONSTRUCT_ID in resource["LogicalResourceId"]
            and resource.get("PhysicalResourceId")
            and resource["ResourceStatus"] != "DELETE_COMPLETE"
        ]
        configurations = [future.result() for future in futures]
    functions = [
        DeployedFunction.from_configuration(match[1], configuration)
        for configuration in configurations
        if (match := _HANDLER_PATTERN.fullmatch(configuration.get("Handler", "")))
    ]
    if not functions:
        raise OfframpError(
            Code.NOT_FOUND,
            f"The stack {stack_name} is {stack['StackStatus']}, and has none of Offramp's functions. "
            "If the construct is in a nested stack, pass that stack's name.",
        )
    functions.sort(key=lambda function: function.name)
    return DeployedStack(stack["StackName"], session.region, stack["StackStatus"], functions)
