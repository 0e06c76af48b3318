"""Creates on the emulator the resources that a team provides in AWS, then deploys the stack."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from psycopg.conninfo import conninfo_to_dict

from offramp.catalog.diagnostics import CatalogError
from offramp.catalog.loader import load_catalog
from offramp.common.deployment import GRANTS_VARIABLE, FunctionGrants, FunctionPermission
from offramp.errors import Code, OfframpError
from offramp_cli.local import names
from offramp_cli.local.emulator import Emulator
from offramp_cli.local.template import Template
from offramp_infra.packaging import collect_function_files, write_zip
from offramp_infra.store_grants import list_store_grants

DEPLOY_TIMEOUT_SECONDS = 300


def deploy_stack(
    emulator: Emulator, get_template: Callable[[], Template], dsn: str, catalog_path: Path
) -> dict[str, str]:
    """Deploy the stack and return its outputs. `get_template` is called last, so that synthesis overlaps the rest."""
    s3, cloudformation = emulator.get_client("s3"), emulator.get_client("cloudformation")
    s3.create_bucket(Bucket=names.CODE_BUCKET, CreateBucketConfiguration={"LocationConstraint": names.REGION})
    emulator.get_client("secretsmanager").create_secret(Name=names.DATABASE_SECRET, SecretString="{}")
    emulator.get_client("ses").verify_email_identity(EmailAddress=names.SENDER)
    put_database_secret(emulator, dsn)
    upload_function_code(emulator, catalog_path, Path(str(conninfo_to_dict(dsn).get("sslrootcert", os.devnull))))

    s3.put_object(Bucket=names.CODE_BUCKET, Key="template.json", Body=json.dumps(get_template()))
    cloudformation.create_stack(
        StackName=names.STACK,
        TemplateURL=f"{emulator.url}/{names.CODE_BUCKET}/template.json",
        Capabilities=["CAPABILITY_IAM"],
        DisableRollback=True,
    )
    stack = _wait_for_deployment(cloudformation)
    if stack["StackStatus"] != "CREATE_COMPLETE":
        raise OfframpError(Code.INTERNAL, f"The stack did not deploy on the emulator: {stack.get('StackStatusReason')}")
    create_attachment_stores(emulator, catalog_path)
    return {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}


def put_database_secret(emulator: Emulator, dsn: str) -> None:
    parameters = conninfo_to_dict(dsn)
    secret = {
        "username": parameters.get("user"),
        "password": parameters.get("password", ""),
        "host": parameters.get("host"),
        "port": int(parameters.get("port") or 5432),
        "dbname": parameters.get("dbname"),
    }
    secrets_manager = emulator.get_client("secretsmanager")
    secrets_manager.put_secret_value(SecretId=names.DATABASE_SECRET, SecretString=json.dumps(secret))


def upload_function_code(emulator: Emulator, catalog_path: Path, ca_bundle_path: Path = Path(os.devnull)) -> None:
    with tempfile.TemporaryDirectory() as directory:
        archive_path = write_zip(Path(directory, names.CODE_KEY), collect_function_files(catalog_path, ca_bundle_path))
        emulator.get_client("s3").put_object(
            Bucket=names.CODE_BUCKET, Key=names.CODE_KEY, Body=archive_path.read_bytes()
        )


def create_attachment_stores(emulator: Emulator, catalog_path: Path) -> None:
    """Create the catalog's S3 buckets, and add their grants: the cached template does not depend on the catalog."""
    try:
        stores = load_catalog(catalog_path).used_stores.values()
    except CatalogError:
        return  # the functions report it
    s3 = emulator.get_client("s3")
    for bucket in {store.bucket for store in stores if not store.endpoint}:
        with suppress(s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket=bucket, CreateBucketConfiguration={"LocationConstraint": names.REGION})
    grants = list_store_grants(stores, "aws")
    statements = [{"Effect": "Allow", "Action": grant.action, "Resource": grant.resource} for grant in grants]
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    for function in emulator.get_client("lambda").list_functions()["Functions"] if statements else ():
        permissions = FunctionGrants.from_json(function["Environment"]["Variables"][GRANTS_VARIABLE]).permissions
        if FunctionPermission.READ_ATTACHMENTS in permissions:
            role_name = function["Role"].rpartition("/")[2]
            emulator.get_client("iam").put_role_policy(RoleName=role_name, PolicyName="stores", PolicyDocument=policy)


def _wait_for_deployment(cloudformation: Any) -> Any:
    """Return the stack's description once its status is final."""
    deadline = time.monotonic() + DEPLOY_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        [stack] = cloudformation.describe_stacks(StackName=names.STACK)["Stacks"]
        if not stack["StackStatus"].endswith("IN_PROGRESS"):
            return stack
        time.sleep(0.05)
    raise OfframpError(Code.INTERNAL, f"The stack did not deploy on the emulator in {DEPLOY_TIMEOUT_SECONDS} seconds.")
