"""Tests Offramp as an installed package, outside its checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import uv

from offramp_cli.example import CATALOG
from tests.infrastructure.conftest import PROJECT_ROOT
from tests.support.commands import start_command


def run_checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def install_package(directory, requirement):
    run_checked(uv.find_uv_bin(), "venv", "--python", sys.executable, directory / "venv")
    run_checked(
        uv.find_uv_bin(),
        "pip",
        "install",
        "--compile-bytecode",
        "--python",
        directory / "venv",
        requirement,
        cwd=directory,
    )
    return directory / "venv/bin"


def synthesize_documented_app(python, directory, context, environment=None):
    [app_source] = re.findall(r"```python\n(.*?)```", (PROJECT_ROOT / "docs/deploying.md").read_text(), re.S)
    (directory / "app.py").write_text(app_source)
    shutil.copy(CATALOG, directory / "catalog.toml")
    shutil.copy(context["offramp:databaseCaBundle"], directory / "database-ca.pem")
    run_checked(
        python,
        "app.py",
        cwd=directory,
        env={**os.environ, "CDK_OUTDIR": "cdk.out", "CDK_VALIDATION": "false", **(environment or {})},
    )
    return json.loads((directory / "cdk.out/Exports.template.json").read_text())["Resources"]


def assert_management_policy(resources):
    [policy] = [
        resource["Properties"] for logical_id, resource in resources.items() if logical_id.startswith("HostPolicy")
    ]
    [statement] = policy["PolicyDocument"]["Statement"]
    assert statement["Action"] == "execute-api:Invoke"
    assert [arn["Fn::Join"][1][-1] for arn in statement["Resource"]] == [
        f"/$default/{method}/v1/accounts/*" for method in ("GET", "POST", "PUT", "DELETE")
    ]


@pytest.mark.long
def test_the_documented_construct_synthesizes_and_grants_the_host_its_routes(tmp_path, context):
    assert_management_policy(synthesize_documented_app(sys.executable, tmp_path, context))


@pytest.fixture(scope="module", params=["wheel", "git"])
def package_url(request, tmp_path_factory):
    """The URL of a wheel built from the work tree, or of the git repository, which has only committed changes."""
    if request.param == "git":
        return f"git+{PROJECT_ROOT.as_uri()}"
    directory = tmp_path_factory.mktemp("dist")
    run_checked(uv.find_uv_bin(), "build", "--out-dir", directory, PROJECT_ROOT)
    [wheel] = directory.glob("*.whl")
    return wheel.as_uri()


@pytest.mark.long
def test_the_demo_runs_from_an_installation(package_url, tmp_path):
    bin_directory = install_package(tmp_path, f"offramp[local] @ {package_url}")
    working_directory = tmp_path / "empty"
    working_directory.mkdir()
    with start_command(
        "demo", program=bin_directory / "offramp", cwd=working_directory, environment={"XDG_CACHE_HOME": str(tmp_path)}
    ) as demo:
        assert demo.wait_for_exit() == 0, demo.output
    run_checked(bin_directory / "offramp", "verify", "offramp-demo/full", cwd=working_directory)
    run_checked(bin_directory / "offramp", "verify", "offramp-demo/warehouse", cwd=working_directory)


@pytest.mark.long
def test_the_construct_synthesizes_from_an_installation_without_the_local_extra(package_url, tmp_path, context):
    bin_directory = install_package(tmp_path, f"offramp[cdk] @ {package_url}")
    assert_management_policy(
        synthesize_documented_app(bin_directory / "python", tmp_path, context, {"XDG_CACHE_HOME": str(tmp_path)})
    )
    with start_command("demo", program=bin_directory / "offramp", cwd=tmp_path) as demo:
        assert demo.wait_for_exit() == 1
    assert "needs the `local` extra" in demo.output
