"""`offramp catalog check`: validate a catalog against the database, and report all errors and warnings together."""

from offramp_cli.catalog_check.check import check_catalog
from offramp_cli.catalog_check.findings import Findings

__all__ = ["Findings", "check_catalog"]
