"""The resources and options of one suite's run."""

from dataclasses import dataclass
from pathlib import Path

from offramp_cli.local.postgres import Postgres


@dataclass(frozen=True)
class BenchmarkConfig:
    server: Postgres
    temporary_directory: Path
    round_count: int
    scale: float

    @property
    def output_directory(self) -> Path:
        return self.temporary_directory / "output"

    def scale_row_count(self, row_count: int) -> int:
        return max(1, round(row_count * self.scale))
