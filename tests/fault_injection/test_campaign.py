"""The fault campaign, which docs/reliability.md describes."""

import os
import time
from itertools import cycle, islice

import pytest

from offramp_cli.local.postgres import run_embedded_postgres
from tests.fault_injection.campaign import Campaign, Round
from tests.fault_injection.faults import COMMAND_OUTPUT, FAULT_KINDS, KILL_WORKER, OUTAGES
from tests.fault_injection.harness import start_fault_harness
from tests.support.postgres import Database

pytestmark = pytest.mark.long

# Each seed is a shard with a stack and databases of its own, so shards can run in parallel.
SEEDS = [int(seed) for seed in os.environ.get("FAULT_SEEDS", "1,2,3").split(",")]
MIN_FAULTS_PER_SHARD = int(os.environ.get("FAULT_COUNT", "167"))
FIRST_ROUND_INDEX = int(os.environ.get("FAULT_FIRST_ROUND", "0"))
# A round's checks cost the same for any number of faults. These kinds rarely fail an execution, so they come twice.
_REPEATED_KINDS = [kind for kind in FAULT_KINDS if kind.service in ("attachments", "api", "link", COMMAND_OUTPUT)]
MIXED_KINDS = (*FAULT_KINDS, *_REPEATED_KINDS, *[KILL_WORKER] * 13)
ROUNDS = (
    Round(MIXED_KINDS, 4, "hourly", "parquet"),
    Round(MIXED_KINDS, 1, "daily", "ndjson", backfill_day_count=8),
    Round(MIXED_KINDS, 2, "daily", "parquet"),
)


@pytest.fixture
def target_database():
    with run_embedded_postgres() as server:
        yield Database.create_database(server)


def test_exports_survive_one_fault_of_every_kind(fault_harness, target_database, tmp_path):
    campaign = Campaign(fault_harness, SEEDS[0], target_database, tmp_path)
    campaign.run_round(Round(FAULT_KINDS, 1, "hourly", "parquet"))
    campaign.check_retention()
    print(campaign.format_report())
    assert len(campaign.injected_faults) > len(FAULT_KINDS) / 2


def test_exports_survive_outages_that_outlast_leases_and_retries(target_database, tmp_path):
    with start_fault_harness() as harness:
        harness.expires_leases_early = False
        campaign = Campaign(harness, SEEDS[0], target_database, tmp_path)
        campaign.run_round(Round((*OUTAGES, *[KILL_WORKER] * 4), 40, "hourly", "ndjson"))
        campaign.check_retention()
    print(campaign.format_report())
    assert {fault.kind for fault in campaign.injected_faults} >= set(OUTAGES)


@pytest.mark.parametrize("seed", SEEDS)
def test_exports_survive_hundreds_of_faults(seed, target_database, tmp_path):
    with start_fault_harness() as harness:
        campaign, started_at = Campaign(harness, seed, target_database, tmp_path), time.monotonic()
        try:
            for round_ in islice(cycle(ROUNDS), FIRST_ROUND_INDEX, None):
                campaign.run_round(round_)
                print(f"{len(campaign.injected_faults)} faults after {time.monotonic() - started_at:.0f} s.")
                if len(campaign.injected_faults) >= MIN_FAULTS_PER_SHARD:
                    break
            campaign.check_retention()
        finally:
            print(campaign.format_report())
    assert {fault.kind for fault in campaign.injected_faults} == set(FAULT_KINDS)
