"""What the re-check reads from an output directory: the fingerprints of delivered events, and past manifests."""

import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from offramp.engine.warehouse.ledger import Ledger
from offramp.engine.warehouse.legacy_history import PastRun
from offramp.engine.warehouse.paths import get_manifest_path
from offramp.engine.warehouse.plan import RunManifest, parse_partition
from offramp_cli.export.output_directory import OutputDirectory

_SEGMENT_DIRECTORY = ".offramp/fingerprints"
_STAGING_PREFIX = "segment-"


@dataclass(frozen=True)
class DirectorySegmentStore:
    """A written segment is staged. The caller publishes it together with the run's data files."""

    output: OutputDirectory

    def generate_segment_name(self) -> str:
        return secrets.token_hex(8)

    def write_segment(self, name: str, content: bytes) -> None:
        self.output.get_staging_path(_STAGING_PREFIX + name).write_bytes(content)

    def read_segment(self, name: str) -> bytes | None:
        for path in (
            self.output.get_staging_path(_STAGING_PREFIX + name),
            self.output.root / _SEGMENT_DIRECTORY / name,
        ):
            with suppress(FileNotFoundError):
                return path.read_bytes()
        return None

    def list_staged_segments(self, ledger: Ledger) -> dict[str, Path]:
        """Return the staged segments that `ledger` refers to, as the argument for `OutputDirectory.publish_files`."""
        staging_paths = self.output.staging_directory.glob(f"{_STAGING_PREFIX}*")
        paths_by_name = {path.name.removeprefix(_STAGING_PREFIX): path for path in staging_paths}
        used_names = paths_by_name.keys() & ledger.segment_names.values()
        return {f"{_SEGMENT_DIRECTORY}/{name}": paths_by_name[name] for name in sorted(used_names)}

    def delete_unused_segments(self, committed_ledger: Ledger) -> None:
        used_names = set(committed_ledger.segment_names.values())
        for path in (self.output.root / _SEGMENT_DIRECTORY).glob("*"):
            if path.name not in used_names:
                path.unlink()


def read_past_runs(output_directory: Path) -> list[PastRun]:
    """Return a run for each valid manifest in `output_directory`."""
    runs = []
    for path in sorted(output_directory.glob(get_manifest_path("*"))):
        with suppress(ValueError):
            manifest, rows_by_day = RunManifest.model_validate_json(path.read_bytes()), Counter[date]()
            for file in manifest.files:
                if day := parse_partition(file.path, "dt"):
                    rows_by_day[date.fromisoformat(day)] += file.row_count
            runs.append(PastRun(manifest.days, manifest.complete_through, rows_by_day))
    return runs


def read_complete_through(output_directory: Path) -> date | None:
    """Return the last complete day of events, according to the newest valid manifest in `output_directory`."""
    for path in sorted(output_directory.glob(get_manifest_path("*")), reverse=True):
        with suppress(ValueError):
            return RunManifest.model_validate_json(path.read_bytes()).complete_through
    return None
