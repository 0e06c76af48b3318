"""Resolves a store's address and credentials, by the AWS SDK's rules."""

import json
import os
import re
import ssl
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import SplitResult, urlsplit

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from offramp.catalog.model import StoreSection
from offramp.errors import Code, OfframpError

_TIMEOUT_SECONDS = 20
_AMAZON_ENDPOINT = re.compile(r"https://s3[\w.-]*\.amazonaws\.com(\.cn)?")
_SECRET_CONFIG = Config(connect_timeout=3, read_timeout=10, retries={"mode": "standard"})


@dataclass(frozen=True)
class Endpoint:
    bucket_url: SplitResult
    region: str
    credentials: Credentials
    tls_context: ssl.SSLContext | None  # None for an http:// endpoint
    proxy_url: SplitResult | None

    def create_connection(self) -> HTTPConnection:
        """Return a connection, which connects on its first request and again after it is closed."""
        if self.tls_context is None:
            return HTTPConnection(self.bucket_url.netloc, timeout=_TIMEOUT_SECONDS)
        address = (self.proxy_url or self.bucket_url).netloc.rpartition("@")[2]
        connection = HTTPSConnection(address, timeout=_TIMEOUT_SECONDS, context=self.tls_context)
        if self.proxy_url:
            connection.set_tunnel(self.bucket_url.netloc)
        return connection


def resolve_endpoint(subject: str, store: StoreSection) -> Endpoint:
    """Return the endpoint of `store`. `subject` is the prefix of error messages."""
    try:
        session = botocore.session.Session()
        credentials = (
            _fetch_secret(session, subject, store.secret_arn) if store.secret_arn else session.get_credentials()
        )
        if credentials is None:
            raise OfframpError(
                Code.ATTACHMENTS_DENIED,
                f"{subject}: no AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY.",
            )
        region = store.region or os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
        client = session.create_client(
            "s3", region, endpoint_url=store.endpoint, config=Config(signature_version=UNSIGNED)
        )
    except (BotoCoreError, ValueError) as error:
        raise OfframpError(Code.ATTACHMENTS_DENIED, f"{subject}: {error}") from None
    url = client.meta.endpoint_url.rstrip("/")
    # Amazon's wildcard certificate does not cover a name with dots. Other stores need not have a host for each bucket.
    if _AMAZON_ENDPOINT.fullmatch(url) and re.fullmatch(r"[a-z0-9-]+", store.bucket):
        url = url.replace("://", f"://{store.bucket}.")
    else:
        url = f"{url}/{store.bucket}"
    bucket_url = urlsplit(url)
    if bucket_url.scheme == "http":
        return Endpoint(bucket_url, region, credentials, None, None)
    tls_context = ssl.create_default_context(cafile=session.get_config_variable("ca_bundle") or get_cert_path(True))
    proxy = get_environ_proxies(url).get("https")
    proxy_url = urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
    return Endpoint(bucket_url, region, credentials, tls_context, proxy_url)


def _fetch_secret(session: botocore.session.Session, subject: str, secret_arn: str) -> Credentials:
    client = session.create_client("secretsmanager", secret_arn.split(":")[3], config=_SECRET_CONFIG)
    try:
        secret = json.loads(client.get_secret_value(SecretId=secret_arn)["SecretString"])  # type: ignore[attr-defined]
        return Credentials(secret["accessKeyId"].strip(), secret["secretAccessKey"].strip())
    except (ConnectionError, HTTPClientError):
        message = f"{subject}.secret_arn: Secrets Manager is unreachable. Check the network."
        raise OfframpError(Code.ATTACHMENTS_UNAVAILABLE, message) from None
    except ClientError as error:
        error_code = error.response["Error"]["Code"]
        is_transient = error_code in ("ThrottlingException", "InternalServiceError")
        raise OfframpError(
            Code.ATTACHMENTS_UNAVAILABLE if is_transient else Code.ATTACHMENTS_DENIED,
            f"{subject}.secret_arn: Secrets Manager answered {error_code}. Check the ARN and the secret's KMS key.",
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError):
        message = f"{subject}.secret_arn: the secret must be a JSON object with accessKeyId and secretAccessKey."
        raise OfframpError(Code.ATTACHMENTS_DENIED, message) from None
