"""Tests the built layers. On the emulator, functions import from the venv, which hides a missing package."""

import json
import platform
import re
import subprocess
import sys
import zipfile

import pytest

from offramp_cli.example import CATALOG
from offramp_infra import packaging
from offramp_infra.function_specs import FUNCTION_SPECS
from tests.infrastructure.conftest import PROJECT_ROOT

LOCAL_TARGET = packaging.BuildTarget(
    f"{sys.version_info.major}.{sys.version_info.minor}", f"{platform.machine()}-manylinux_2_28"
)
MAX_UNZIPPED_BYTES = 250 * 2**20
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="the layers contain Linux binaries")


@pytest.fixture(scope="module")
def run_in_layers(tmp_path_factory):
    """A function that runs Python code with only the standard library, the functions' code and the layers."""
    directory = tmp_path_factory.mktemp("lambda")
    archive_paths = {
        "task": packaging.write_zip(directory / "task.zip", packaging.collect_function_files(CATALOG, CATALOG)),
        "library": packaging.build_library_layer(directory / "library.zip", LOCAL_TARGET),
        "common": packaging.build_dependency_layer(packaging.COMMON_LAYER, LOCAL_TARGET),
        "arrow": packaging.build_dependency_layer(packaging.ARROW_LAYER, LOCAL_TARGET),
    }
    for name, archive_path in archive_paths.items():
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(directory / name)

    def run_code(code, *, with_arrow):
        layers = ["library", "common", "arrow"] if with_arrow else ["library", "common"]
        import_path = [f"{directory}/task", *(f"{directory}/{layer}/python" for layer in layers)]
        result = subprocess.run(
            [sys.executable, "-I", "-S", "-c", f"import sys; sys.path[:0] = {import_path}\n{code}"],
            env={"AWS_EC2_METADATA_DISABLED": "true"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_code


@requires_linux
@pytest.mark.parametrize("with_arrow", [False, True])
@pytest.mark.long
def test_every_handler_imports_from_its_layers_alone(run_in_layers, with_arrow):
    names = [spec.name for spec in FUNCTION_SPECS if spec.builds_files == with_arrow]
    code = "\n".join(f"from offramp_functions.{name} import handler; print(callable(handler))" for name in names)
    code += "\nimport offramp.probes.function"  # every handler imports it late
    assert run_in_layers(code, with_arrow=with_arrow).split() == ["True"] * len(names)


@requires_linux
@pytest.mark.long
def test_pruning_keeps_every_aws_service_that_the_code_uses(run_in_layers):
    sources = [
        path.read_text() for directory in ("layers", "functions") for path in (PROJECT_ROOT / directory).rglob("*.py")
    ]
    services = sorted({name for text in sources for name in re.findall(r'(?:client|resource)\(\s*"([\w-]+)"', text)})
    assert "sts" in services
    code = f"""
import boto3
session = boto3.Session("test", "test", region_name="eu-central-1")
print(len([session.client(name) for name in {services}]))"""
    assert run_in_layers(code, with_arrow=False).strip() == str(len(services))


@requires_linux
@pytest.mark.long
def test_pruned_arrow_still_parses_and_computes(run_in_layers):
    code = """
import io, pyarrow.compute, pyarrow.csv
print(pyarrow.compute.replace_substring_regex(pyarrow.csv.read_csv(io.BytesIO(b"a\\nxy\\n"))["a"], "x+", "z")[0])"""
    assert run_in_layers(code, with_arrow=True).strip() == "zy"


@requires_linux
@pytest.mark.long
def test_pruned_arrow_writes_and_reads_parquet(run_in_layers):
    code = r"""
import io, pyarrow.parquet
from offramp.formats.fields import Field, Kind
from offramp.formats.parquet_encoder import write_parquet
fields = [Field("at", Kind.TIMESTAMP_UTC, "timestamp"), Field("price", Kind.NUMBER, "decimal(4,2)")]
write_parquet(fields, [b"1970-01-01 00:00:01+00\t1.50\ninfinity\tNaN\n"], file := io.BytesIO())
times, prices, rescued_data = pyarrow.parquet.ParquetFile(file).read().columns
print(times[0].value, prices[0], rescued_data[1])"""
    assert run_in_layers(code, with_arrow=True).split() == ["1000000", "1.50", '{"at":"infinity","price":"NaN"}']


def test_the_deployed_layers_are_arm64_match_the_lock_file_and_are_below_the_size_limit(production):
    [assets] = production.template_path.parent.glob("*.assets.json")
    paths = [asset["source"]["path"] for asset in json.loads(assets.read_text())["files"].values()]
    entries = []
    for path in paths:
        if path.endswith(".zip"):
            with zipfile.ZipFile(production.template_path.parent / path) as archive:
                entries += archive.infolist()
    names = "\n".join(entry.filename for entry in entries)
    locked = set(
        re.findall(r"^([\w-]+)==(\S+)", (PROJECT_ROOT / "requirements.lock").read_text().replace("-", "_"), re.M)
    )
    installed = set(re.findall(r"^python/(\w+)-(\S+)\.dist-info/METADATA$", names, re.M))

    installed_names = {name for name, _ in installed}
    assert {"pyarrow", "psycopg_binary", "botocore"} <= installed_names
    assert "tomlkit" not in installed_names
    assert installed <= locked
    assert set(re.findall(r"\.(cpython-\d+-\w+)-linux-gnu\.so", names)) == {"cpython-313-aarch64"}
    assert sum(entry.file_size for entry in entries) < 0.75 * MAX_UNZIPPED_BYTES
