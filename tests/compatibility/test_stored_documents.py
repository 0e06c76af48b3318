"""Each document that the release stored parses, and serializes again without loss."""

import gzip
import importlib
import json
import pkgutil

import pytest
from pydantic import ValidationError

import offramp
from offramp.aws.record_store import Record, build_item_attributes
from offramp.engine.full.manifest import Manifest
from offramp.engine.full.plan import FullPlan
from offramp.engine.warehouse.ledger import Ledger
from offramp.engine.warehouse.plan import RunManifest, RunPlan
from offramp_cli.client.pull_directory import PullState
from offramp_cli.export.events import ExportState
from tests.compatibility.released_state import STATE_DIRECTORY, is_superset, read_json

RECORD_SAMPLES = read_json("records.json")
UNRELEASED_RECORD_KINDS = {
    "binding",
    "bucket",
    "claim",
    "holder",
    "probe",
    "sweep",
    "history",
    "portal-form",
    "portal-return",
    "portal-secret",
    "read-key",
    "retry",
    "tables",
}
IDENTIFIERS = read_json("identifiers.json")
DOCUMENTS = {
    "full plan": (FullPlan, f"bucket/work/*/{IDENTIFIERS['unfinishedJob']}/*/plan.json"),
    "split full plan": (FullPlan, "split_full_plan.json"),
    "run plan": (RunPlan, f"bucket/work/*/{IDENTIFIERS['unfinishedRun']}/*/plan.json"),
    "full manifest": (Manifest, "bucket/full/*/*/manifest.json"),
    "run manifest": (RunManifest, f"bucket/warehouse/*/{IDENTIFIERS['finishedRuns'][0]}/runs/*.json"),
    "ledger": (Ledger, "bucket/ledgers/account=finished/*/*.json.gz"),
    "export state": (ExportState, "output_directory/.offramp/state.json"),
    "pull state": (PullState, "pull_directory/.offramp-pull/job.json"),
}


def iter_record_types(base_type):
    for record_type in base_type.__subclasses__():
        if "KIND" in vars(record_type) and record_type.__module__.startswith("offramp."):
            yield record_type
        yield from iter_record_types(record_type)


@pytest.fixture(scope="module")
def record_types():
    for module in pkgutil.walk_packages(offramp.__path__, "offramp."):
        importlib.import_module(module.name)
    return {record_type.KIND: record_type for record_type in iter_record_types(Record)}


def get_record_kind(sample):
    return sample["sk"].partition("#")[0]


def read_document(pattern):
    [path] = STATE_DIRECTORY.glob(pattern)
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def test_every_released_record_kind_has_a_sample(record_types):
    assert set(map(get_record_kind, RECORD_SAMPLES)) == record_types.keys() - UNRELEASED_RECORD_KINDS


@pytest.mark.parametrize("sample", RECORD_SAMPLES, ids=get_record_kind)
def test_a_record_keeps_its_key_its_attributes_and_its_body(record_types, sample):
    record_type = record_types[get_record_kind(sample)]
    record = record_type.model_validate_json(json.dumps(sample["body"]))
    address = (record_type.TRANSIENT, f"{record_type.SPACE}#{record.owner}", f"{record_type.KIND}#{record.id}")
    assert address == (sample["transient"], sample["pk"], sample["sk"])
    attributes = build_item_attributes(record)
    assert is_superset(json.loads(attributes["body"]["S"]), sample["body"])
    assert {name: attributes[name] for name in attributes.keys() & {"queue", "due", "ttl"}} == sample["attributes"]


@pytest.mark.parametrize(("model", "pattern"), DOCUMENTS.values(), ids=DOCUMENTS)
def test_a_document_round_trips_without_loss(model, pattern):
    stored = read_document(pattern)
    assert is_superset(json.loads(model.model_validate_json(json.dumps(stored)).model_dump_json()), stored)


@pytest.mark.parametrize(("model", "pattern"), DOCUMENTS.values(), ids=DOCUMENTS)
def test_a_document_of_an_unknown_version_is_rejected(model, pattern):
    with pytest.raises(ValidationError, match="version"):
        model.model_validate_json(json.dumps(read_document(pattern) | {"version": 99}))
