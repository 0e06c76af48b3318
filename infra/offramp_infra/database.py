"""The connection and network settings of the product's database."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aws_cdk import Tokenization
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_secretsmanager as secretsmanager


@dataclass(frozen=True, kw_only=True)
class Database:
    secret: secretsmanager.ISecret
    """JSON in the RDS format: username, password, host, port, dbname."""
    ca_bundle: Path | str
    """A PEM file with the certificate authorities that the server's certificate is verified against."""
    vpc: ec2.IVpc
    security_groups: Sequence[ec2.ISecurityGroup]
    """The functions' security groups. The database must allow inbound connections from them."""
    subnets: ec2.SubnetSelection | None = None
    """Defaults to the VPC's private subnets with egress."""
    host: str | None = None
    """`host`, `port` and `name` override the values in the secret, for example to select a replica."""
    port: int | None = None
    name: str | None = None
    ipv6: bool = False
    """Allows outbound IPv6, for a database without an IPv4 address. Every subnet must be dual-stack."""

    @property
    def environment(self) -> dict[str, str]:
        variables = {
            "OFFRAMP_DATABASE_SECRET": self.secret.secret_full_arn or self.secret.secret_name,
            "OFFRAMP_DATABASE_HOST": self.host,
            "OFFRAMP_DATABASE_PORT": Tokenization.stringify_number(self.port) if self.port else None,
            "OFFRAMP_DATABASE_NAME": self.name,
            "OFFRAMP_DATABASE_SSLMODE": "verify-full",
        }
        return {name: value for name, value in variables.items() if value}
