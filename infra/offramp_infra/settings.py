"""The settings in cdk.json."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from offramp.common.deployment import DEFAULT_CONNECTION_CAP, DEFAULT_RECHECK_EVENTS_PER_DAY
from offramp.errors import Code, OfframpError

CONTEXT_PREFIX = "offramp:"

_SubnetId = Annotated[str, Field(pattern=r"^subnet-[0-9a-f]+$")]


def _build_arn_pattern(service: str, resource_pattern: str) -> str:
    return rf"^arn:[a-z-]+:{service}:[a-z0-9-]+:\d{{12}}:{resource_pattern}$"


def _split_list(value: object) -> object:
    """Split a string `value` at commas and whitespace, because `--context` can pass only strings."""
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value


class Settings(BaseModel):
    """Each field's description states the expected value, and is quoted in its validation error."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, str_strip_whitespace=True)

    catalog: Path = Field(description="the path of the catalog")
    database_secret_arn: str = Field(
        pattern=_build_arn_pattern("secretsmanager", r"secret:.+-[A-Za-z0-9]{6}"),
        description="the secret's complete ARN, with its six-character suffix",
    )
    database_secret_key_arn: str | None = Field(
        None, pattern=_build_arn_pattern("kms", "key/.+"), description="the ARN of the KMS key that encrypts the secret"
    )
    database_ca_bundle: Path = Field(description="the path of a PEM file with the database's certificate authorities")
    database_host: str | None = Field(None, pattern=r"^[\w.-]+$", description="a host name, without scheme or port")
    database_port: int | None = Field(None, ge=1, le=65535, description="a port number")
    database_name: str | None = Field(None, description="the name of a database")
    database_ipv6: bool = Field(False, description="true or false")
    vpc_id: str = Field(pattern=r"^vpc-[0-9a-f]+$", description="the id of the database's VPC, such as vpc-0a1b2c3d")
    subnet_ids: Annotated[list[_SubnetId], BeforeValidator(_split_list)] = Field(
        min_length=1, description="a list of private subnets with a route to a NAT gateway, such as subnet-0a1b2c3d"
    )
    security_group_id: str = Field(
        pattern=r"^sg-[0-9a-f]+$", description="a security group with access to the database, such as sg-0a1b2c3d"
    )
    sender: str = Field(description="an address verified in SES")
    data_region: str = Field(description="the data region that this stack serves, such as eu")
    alarm_topic_arn: str = Field(
        pattern=_build_arn_pattern("sns", r"[\w-]+"), description="the ARN of a standard SNS topic"
    )
    connection_cap: int = Field(DEFAULT_CONNECTION_CAP, description="an integer number of connections")
    recheck_events_per_day: int = Field(DEFAULT_RECHECK_EVENTS_PER_DAY, ge=1, description="a positive number of events")
    event_bus_name: str = Field(
        "default",
        pattern=r"^(arn:[a-z-]+:events:[a-z0-9-]+:\d{12}:event-bus/)?[\w./-]+$",
        description="the name of an EventBridge bus, or the ARN of one in another account",
    )
    public_url: str | None = Field(None, description="the https address of the API's custom domain")
    stack_name: str = Field(
        "Offramp", pattern=r"^[A-Za-z][A-Za-z0-9-]{0,127}$", description="letters, digits and hyphens, a letter first"
    )

    @classmethod
    def from_context(cls, context: Mapping[str, Any]) -> Self:
        """Parse the `offramp:` keys of `context`. An empty value counts as absent. Report all errors at once."""
        raw_values = {
            key.removeprefix(CONTEXT_PREFIX): value
            for key, value in context.items()
            if key.startswith(CONTEXT_PREFIX)
            and (value.strip() if isinstance(value, str) else value) not in (None, "", [])
        }
        try:
            return cls.model_validate(raw_values)
        except ValidationError as error:
            invalid_keys = dict.fromkeys(str(details["loc"][0]) for details in error.errors())
            lines = [f"cdk.json: {CONTEXT_PREFIX}{key} {cls._describe_error(key, raw_values)}." for key in invalid_keys]
            raise OfframpError(Code.INVALID_REQUEST, "\n".join(lines)) from None

    @classmethod
    def _describe_error(cls, key: str, raw_values: Mapping[str, Any]) -> str:
        descriptions = {to_camel(name): field.description for name, field in cls.model_fields.items()}
        if key not in descriptions:
            [nearest_key] = difflib.get_close_matches(key, descriptions, n=1, cutoff=0)
            return f"is not a setting; the nearest is {CONTEXT_PREFIX}{nearest_key}"
        return f"is {repr(raw_values[key]) if key in raw_values else 'missing'}; it must be {descriptions[key]}"

    @property
    def region(self) -> str:
        """The region of the database's secret. The stack is deployed there, regardless of the shell's default."""
        return self.database_secret_arn.split(":")[3]

    @property
    def account(self) -> str:
        return self.alarm_topic_arn.split(":")[4]
