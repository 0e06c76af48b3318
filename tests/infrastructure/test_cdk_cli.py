"""Runs the CDK CLI, with the checkout's cdk.json and the production layers, against the emulator."""

import json
import os
import subprocess

import pytest

from offramp_cli.local import names
from offramp_cli.local.emulator import run_emulator
from offramp_cli.local.template import build_node_environment
from tests.infrastructure.conftest import PROJECT_ROOT

CDK_EXECUTABLE = PROJECT_ROOT / ".tools/cdk/node_modules/aws-cdk/bin/cdk"


@pytest.mark.skipif(
    not (CDK_EXECUTABLE.exists() or os.environ.get("REQUIRE_TEST_PROGRAMS")),
    reason=".ci/install-programs installs the CDK CLI",
)
@pytest.mark.long
def test_bootstrap_deploy_update_and_destroy(context, production, tmp_path):
    # With IAM enforced, the emulator denies CDK's bootstrap roles access to the bootstrap bucket.
    with run_emulator(enforce_iam=False) as emulator:
        environment = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], "CDK_HOME": str(tmp_path)}
        environment |= {
            **emulator.environment,
            **build_node_environment(),
            "CI": "true",
            "CDK_DISABLE_VERSION_CHECK": "1",
        }
        environment["CDK_VALIDATION"] = "false"
        environment |= {name: value for name, value in os.environ.items() if name.startswith(("XDG_", "UV_"))}

        def run_cdk(*arguments):
            command = [environment["JSII_NODE"], CDK_EXECUTABLE, *arguments, "--no-notices"]
            result = subprocess.run(
                command, cwd=PROJECT_ROOT, env=environment, capture_output=True, text=True, check=False
            )
            assert result.returncode == 0, result.stdout + result.stderr

        def get_function_variables():
            functions = emulator.get_client("lambda").list_functions()["Functions"]
            assert len(functions) == len(production.functions)
            [reconciler] = [function for function in functions if ".reconciler." in function["Handler"]]
            return reconciler["Environment"]["Variables"]

        app_option = ("--app", str(production.template_path.parent))
        run_cdk("bootstrap", f"aws://{names.AWS_ACCOUNT}/{names.REGION}", *app_option)
        outputs_path = tmp_path / "outputs.json"
        run_cdk("deploy", *app_option, "--require-approval=never", f"--outputs-file={outputs_path}")
        initial_variables = get_function_variables()
        assert initial_variables["OFFRAMP_CONNECTION_CAP"] == "16"
        assert json.loads(outputs_path.read_text())["Offramp"]["Url"] == initial_variables["OFFRAMP_PUBLIC_URL"]
        emulator.get_client("s3").put_object(
            Bucket=initial_variables["OFFRAMP_BUCKET"], Key="ledgers/retained", Body=b"retained"
        )

        changed_context = context | {"offramp:connectionCap": 24, "offramp:databaseHost": "replica.internal"}
        overrides = [f"--context={key}={value}" for key, value in changed_context.items()]
        run_cdk("deploy", *overrides, "--require-approval=never", f"--output={tmp_path / 'cdk.out'}")
        assert get_function_variables() == initial_variables | {
            "OFFRAMP_CONNECTION_CAP": "24",
            "OFFRAMP_DATABASE_HOST": "replica.internal",
        }

        run_cdk("destroy", *app_option, "--force")
        assert emulator.get_client("lambda").list_functions()["Functions"] == []
        retained_object = emulator.get_client("s3").get_object(
            Bucket=initial_variables["OFFRAMP_BUCKET"], Key="ledgers/retained"
        )
        assert retained_object["Body"].read() == b"retained"
        table_names = {initial_variables["OFFRAMP_RECORDS_TABLE"], initial_variables["OFFRAMP_TRANSIENT_TABLE"]}
        assert set(emulator.get_client("dynamodb").list_tables()["TableNames"]) == table_names
        secrets_key = emulator.get_client("kms").describe_key(KeyId=initial_variables["OFFRAMP_SECRETS_KEY"])
        assert secrets_key["KeyMetadata"]["Enabled"]
