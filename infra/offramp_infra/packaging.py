"""Builds the Lambda ZIP files without Docker, from the versions in requirements.lock."""

import hashlib
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

import uv
from platformdirs import user_cache_path

from offramp.errors import Code, OfframpError

# Maps each name in an archive to its source file.
ArchiveContents = Mapping[str, Path]


@dataclass(frozen=True)
class BuildTarget:
    python_version: str
    platform: str


LAMBDA_TARGET = BuildTarget("3.13", "aarch64-manylinux_2_28")


@dataclass(frozen=True)
class DependencyLayer:
    """A layer of third-party packages. Files for which `is_unused` returns true are pruned."""

    name: str
    packages: tuple[str, ...]
    is_unused: Callable[[Path], bool]


_AWS_SERVICES = {"dynamodb", "events", "kms", "s3", "secretsmanager", "ses", "sesv2", "stepfunctions", "sts"}


def _is_unused_service_model(path: Path) -> bool:
    return path.parts[:2] == ("botocore", "data") and len(path.parts) > 3 and path.parts[2] not in _AWS_SERVICES


# pyarrow's core modules link against its Parquet and dataset libraries, so those cannot be pruned.
_UNUSED_ARROW_FILE_NAME = re.compile(r".*(_s3|_gcs|_azure|_hdfs|flight|encryption|\.pyx$|\.pxd$|\.pxi$)")


def _is_unused_arrow_file(path: Path) -> bool:
    return path.parts[0] == "pyarrow" and (
        path.parts[1] in {"include", "src", "tests"} or bool(_UNUSED_ARROW_FILE_NAME.match(path.name))
    )


COMMON_LAYER = DependencyLayer(
    "common",
    (
        "aws-lambda-powertools",
        "boto3",
        "jinja2",
        "psycopg[binary]",
        "pydantic",
        "sqlglot",
        "tenacity",
        "xxhash",
    ),
    _is_unused_service_model,
)
ARROW_LAYER = DependencyLayer("arrow", ("isal", "pyarrow"), _is_unused_arrow_file)


def get_cache_directory() -> Path:
    return user_cache_path("offramp", ensure_exists=True)


def collect_function_files(catalog_path: Path, ca_bundle_path: Path) -> ArchiveContents:
    handler_files = _collect_package_files("offramp_functions")
    return {**handler_files, "catalog.toml": catalog_path, "database-ca.pem": ca_bundle_path}


def build_library_layer(archive_path: Path, target: BuildTarget = LAMBDA_TARGET) -> Path:
    """Write the `offramp` package and its bytecode to `archive_path`, and return that path."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        layer_directory = Path(temporary_directory)
        for name, source_path in _collect_package_files("offramp").items():
            copy_path = layer_directory / name
            copy_path.parent.mkdir(parents=True, exist_ok=True)
            copy_path.write_bytes(source_path.read_bytes())
        _compile_bytecode(layer_directory, find_interpreter(target))
        return write_zip(archive_path, _collect_directory_files(layer_directory, prefix="python"))


def build_dependency_layer(layer: DependencyLayer, target: BuildTarget = LAMBDA_TARGET) -> Path:
    """Return the path of `layer`'s archive in the user's cache, building it on a cache miss."""
    constraints, interpreter = _read_lock_file(), find_interpreter(target)
    build_inputs = f"{constraints}{target}{interpreter is None}{Path(__file__).read_text(encoding='utf-8')}"
    cache_key = hashlib.sha256(build_inputs.encode()).hexdigest()[:16]
    archive_path = get_cache_directory() / f"{layer.name}-{cache_key}.zip"
    if not archive_path.exists():
        with tempfile.TemporaryDirectory(dir=archive_path.parent) as temporary_directory:
            layer_directory = Path(temporary_directory, "python")
            _install_packages(layer, constraints, target, layer_directory)
            for path in _list_files(layer_directory):
                relative_path = path.relative_to(layer_directory)
                if layer.is_unused(relative_path) or relative_path.parts[0] in {"bin", ".lock"}:
                    path.unlink()
            _compile_bytecode(layer_directory, interpreter)
            contents = _collect_directory_files(layer_directory, prefix="python")
            write_zip(Path(temporary_directory, archive_path.name), contents).replace(archive_path)
    return archive_path


def find_interpreter(target: BuildTarget) -> str | None:
    """Return the path of an installed Python of `target`'s version, or None. Only it can compile the bytecode."""
    result = _run_uv("python", "find", "--no-python-downloads", "--no-project", target.python_version)
    return result.stdout.strip() or None


def write_zip(archive_path: Path, contents: ArchiveContents) -> Path:
    """Write `contents` to `archive_path` reproducibly, so that a deployment updates only the changed assets."""
    with zipfile.ZipFile(archive_path, "w") as archive:
        for name, source_path in sorted(contents.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, source_path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return archive_path


def _read_lock_file() -> str:
    constraints = distribution("offramp").read_text("extra_metadata/requirements.lock")
    if constraints is None:
        raise OfframpError(Code.INTERNAL, "requirements.lock is missing from this installation. Reinstall Offramp.")
    return constraints


def _install_packages(layer: DependencyLayer, constraints: str, target: BuildTarget, layer_directory: Path) -> None:
    options = (
        *("--python-version", target.python_version, "--python-platform", target.platform, "--only-binary", ":all:"),
        *("--python", sys.executable, "--target", str(layer_directory), "--link-mode", "copy"),
    )
    result = _run_uv("pip", "install", "--quiet", *options, "--constraint", "-", *layer.packages, stdin=constraints)
    if result.returncode:
        cause = " ".join(result.stderr.split())
        raise OfframpError(Code.SERVICE_UNAVAILABLE, f"Installing the {layer.name} layer's packages failed: {cause}")


def _compile_bytecode(directory: Path, interpreter: str | None) -> None:
    """Precompile `directory`. It is read-only in Lambda, so every cold start would otherwise compile its imports."""
    if interpreter:
        options = ("-q", "-j", "0", "--invalidation-mode", "unchecked-hash", "-d", "/opt/python")
        subprocess.run([interpreter, "-I", "-m", "compileall", *options, directory], check=True)


def _run_uv(*arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run([uv.find_uv_bin(), *arguments], input=stdin, capture_output=True, text=True, check=False)


def _collect_package_files(package_name: str) -> ArchiveContents:
    contents = _collect_directory_files(Path(str(files(package_name))), prefix=package_name)
    return {name: path for name, path in contents.items() if path.parent.name != "__pycache__"}


def _collect_directory_files(directory: Path, *, prefix: str) -> ArchiveContents:
    return {f"{prefix}/{path.relative_to(directory).as_posix()}": path for path in _list_files(directory)}


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]
