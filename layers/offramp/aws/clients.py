"""The boto3 clients, each created on first use."""

import os
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING

import boto3
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials

if TYPE_CHECKING:
    from mypy_boto3_dynamodb import DynamoDBClient
    from mypy_boto3_events import EventBridgeClient
    from mypy_boto3_kms import KMSClient
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_secretsmanager import SecretsManagerClient
    from mypy_boto3_ses import SESClient
    from mypy_boto3_stepfunctions import SFNClient

_BASE_CONFIG = Config(connect_timeout=3, read_timeout=10, retries={"mode": "standard", "total_max_attempts": 4})


class AwsClients:
    def __init__(self) -> None:
        self._session = boto3.Session()
        # Clients are thread-safe, but the session that creates them is not.
        self._lock = Lock()

    def get_credentials(self) -> ReadOnlyCredentials:
        """Return the credentials with which the clients sign."""
        with self._lock:
            credentials = self._session.get_credentials()
        assert credentials is not None, "a client has already signed a request"
        return credentials.get_frozen_credentials()

    @cached_property
    def dynamodb(self) -> "DynamoDBClient":
        with self._lock:
            return self._session.client("dynamodb", config=_BASE_CONFIG)

    @cached_property
    def s3(self) -> "S3Client":
        # By default botocore presigns with SigV2 in older regions, and for the global endpoint, which redirects
        # requests for a new bucket. An emulator needs path-style addressing: it has no host name for each bucket.
        config = Config(
            read_timeout=60,
            signature_version="s3v4",
            s3={"addressing_style": "path" if "AWS_ENDPOINT_URL" in os.environ else "virtual"},
        )
        with self._lock:
            return self._session.client("s3", config=_BASE_CONFIG.merge(config))

    @cached_property
    def kms(self) -> "KMSClient":
        with self._lock:
            return self._session.client("kms", config=_BASE_CONFIG)

    @cached_property
    def secretsmanager(self) -> "SecretsManagerClient":
        with self._lock:
            return self._session.client("secretsmanager", config=_BASE_CONFIG)

    @cached_property
    def ses(self) -> "SESClient":
        with self._lock:
            return self._session.client("ses", config=_BASE_CONFIG)

    @cached_property
    def events(self) -> "EventBridgeClient":
        with self._lock:
            return self._session.client("events", config=_BASE_CONFIG)

    @cached_property
    def stepfunctions(self) -> "SFNClient":
        with self._lock:
            return self._session.client("stepfunctions", config=_BASE_CONFIG)
