"""The functions' code and their three layers, as CDK assets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from aws_cdk import Annotations, Stage
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from offramp.catalog.loader import load_catalog
from offramp.catalog.model import StoreSection
from offramp_infra import packaging
from offramp_infra.validation import validate_ca_bundle


@dataclass(frozen=True)
class LambdaAssets:
    function_code: lambda_.Code
    library_layer: lambda_.Code
    common_layer: lambda_.Code
    arrow_layer: lambda_.Code
    attachment_stores: tuple[StoreSection, ...] = ()  # of the catalog in `function_code`

    @classmethod
    def build_archives(cls, scope: Construct, catalog_path: Path, ca_bundle_path: Path) -> Self:
        """Validate the catalog and the CA bundle, then build the four ZIP files."""
        catalog = load_catalog(catalog_path)
        validate_ca_bundle(ca_bundle_path)
        if packaging.find_interpreter(packaging.LAMBDA_TARGET) is None:
            python_version = packaging.LAMBDA_TARGET.python_version
            Annotations.of(scope).add_warning_v2(
                "offramp:noBytecode",
                f"Python {python_version} was not found, so the layers contain no bytecode and cold starts take "
                f"longer. Install it with `uv python install {python_version}`.",
            )
        stage = Stage.of(scope)
        assert stage is not None
        build_directory = Path(stage.outdir, f"offramp-{scope.node.addr[:8]}")
        build_directory.mkdir(parents=True, exist_ok=True)
        function_files = packaging.collect_function_files(catalog_path, ca_bundle_path)
        archive_paths = (
            packaging.write_zip(build_directory / "functions.zip", function_files),
            packaging.build_library_layer(build_directory / "library.zip"),
            packaging.build_dependency_layer(packaging.COMMON_LAYER),
            packaging.build_dependency_layer(packaging.ARROW_LAYER),
        )
        functions, library, common, arrow = (lambda_.Code.from_asset(str(path)) for path in archive_paths)
        return cls(functions, library, common, arrow, tuple(catalog.used_stores.values()))
