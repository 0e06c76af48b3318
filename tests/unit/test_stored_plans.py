"""The JSON keys and versions of plans, manifests and the command line's state."""

import json

import pytest
from pydantic import ValidationError

from offramp.common.sizing import DataSize
from offramp.engine.full.manifest import Manifest
from offramp.engine.full.plan import FullPlan
from offramp.engine.warehouse import plan as plan_module
from offramp.engine.warehouse.ledger import Ledger
from offramp.engine.warehouse.plan import RunManifest, RunPlan
from offramp_cli.export.events import ExportState

CREATED_AT = "2026-03-10T04:00:00+00:00"
MANIFEST = {
    "format": "shop-export",
    "version": 1,
    "createdAt": CREATED_AT,
    "consistent": True,
    "parts": [{"number": 1, "name": "shop.zip", "size": 9, "sha256": "ab", "files": ["json/t.json"]}],
    "tables": [
        {"name": "t", "description": "T.", "rows": 3, "files": ["json/t.json"], "primaryKey": ["id"], "fields": []}
    ],
    "excluded": [{"table": "u", "reason": "Internal."}],
    "droppedColumns": [{"table": "t", "column": "v", "reason": "Internal."}],
}
FULL_PLAN = {
    "version": 1,
    "snapshot": "00000003-00000002-1 740",
    "outline": MANIFEST,
    "tables": [],
    "parts": [[{"table": 1, "sequence": 2, "rows": 3, "condition": "id > 5", "orderBy": "order by id"}]],
}
PLANNED_FILE = {
    "app": "web",
    "day": "2026-03-09",
    "receivedFrom": 10_000,
    "condition": "ts > 5",
    "load": {"rows": 4_000, "size": 900},
}
RUN_PLAN = {
    "version": 1,
    "run": "run-1",
    "createdAt": CREATED_AT,
    "days": ["2026-03-09"],
    "completeThrough": "2026-03-09",
    "caughtUp": False,
    "selection": None,
    "chunks": [PLANNED_FILE] * 3,
    "inLedger": [["web", "2026-03-09", 7]],
    "firstNumber": 40,
    "notices": ["notice-1"],
}
RUN_PLAN_WITH_TASK_RANGES = RUN_PLAN | {"taskRanges": [[0, 1], [1, 3]]}
RUN_MANIFEST = {
    "run": "run-1",
    "version": 1,
    "createdAt": CREATED_AT,
    "days": ["2026-03-09"],
    "completeThrough": "2026-03-09",
    "rows": 3,
    "files": [{"path": "events/a.ndjson.gz", "rows": 3, "size": 9, "sha256": "ab"}],
}
APP_LEDGER = {"start": 20454, "through": 20521, "horizon": 1772841600000, "checksums": "KVAAAMBKwtCcAQAA-aph2nUFdng="}
LEDGER = {"version": 1, "apps": {"web": APP_LEDGER}}
STATE = {"version": 1, "account": "1", "startDay": "2026-01-01", "nextNumber": 43, "ledger": LEDGER}

for_each_document = pytest.mark.parametrize(
    ("model", "document"),
    [
        (Manifest, MANIFEST),
        (FullPlan, FULL_PLAN),
        (RunPlan, RUN_PLAN),
        (RunPlan, RUN_PLAN_WITH_TASK_RANGES),
        (RunManifest, RUN_MANIFEST),
        (Ledger, LEDGER),
        (ExportState, STATE),
    ],
)


@for_each_document
def test_round_trip_preserves_keys_order_and_values(model, document):
    stored_json = json.dumps(document, separators=(",", ":"))
    assert model.model_validate_json(stored_json).model_dump_json() == stored_json


@for_each_document
def test_unknown_version_is_rejected(model, document):
    with pytest.raises(ValidationError) as raised:
        model.model_validate_json(json.dumps(document | {"version": 2}))
    assert [error["loc"] for error in raised.value.errors()] == [("version",)]


def test_task_ranges_are_computed_for_plan_without_them():
    assert RunPlan.model_validate(RUN_PLAN).task_ranges == [range(2), range(2, 3)]


def test_stored_task_ranges_do_not_depend_on_task_limit(monkeypatch):
    monkeypatch.setattr(plan_module, "TASK_LIMIT", DataSize(100_000, 2**30))
    assert RunPlan.model_validate(RUN_PLAN).task_ranges == [range(3)]
    assert RunPlan.model_validate(RUN_PLAN_WITH_TASK_RANGES).task_ranges == [range(1), range(1, 3)]


def test_selected_files_keep_their_paths():
    plan = RunPlan.model_validate(RUN_PLAN_WITH_TASK_RANGES)
    task_plan = plan.select_files(range(1, 3))
    assert [task_plan.get_file_path(index) for index in (0, 1)] == [plan.get_file_path(index) for index in (1, 2)]
    assert task_plan.task_ranges == [range(2)]
