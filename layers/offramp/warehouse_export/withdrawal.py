"""Withdraws the hosted event files of an app, for an erasure that no notice will report."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta

from offramp.aws.object_store import ObjectNotFoundError
from offramp.aws.record_store import ConditionCheck, retry_on_conflict
from offramp.catalog.names import find_name
from offramp.common.concurrency import map_concurrently
from offramp.common.ids import build_id_prefix
from offramp.context import ServiceContext
from offramp.engine.warehouse.paths import get_manifest_path
from offramp.engine.warehouse.plan import RunManifest, parse_partition
from offramp.executions.models import Run, Status

# A run's files expire relative to its start, which can be hours after its creation.
MAX_HOSTED_RUN_AGE = Run.FILE_RETENTION + timedelta(days=1)
ALL_APPS = None  # in place of an app id


def withdraw_event_files(
    context: ServiceContext, account: str, erased_at_by_app: Mapping[str | None, datetime]
) -> None:
    """Delete each app's event files from the hosted runs that can hold the events erased at its time. Idempotent."""
    now = context.clock()

    def process_run(run: Run) -> None:
        app_ids = [
            app_id
            for app_id, erased_at in erased_at_by_app.items()
            if run.created_at <= erased_at or not run.is_erasure_visible(erased_at)
        ]
        if app_ids and run.row_count and run.get_status(now) is Status.SUCCEEDED:
            with suppress(ObjectNotFoundError):  # the run's files have just expired
                _withdraw_run_files(context, run, app_ids)

    runs = context.records.query_records(Run, account, after=build_id_prefix(now - MAX_HOSTED_RUN_AGE))
    # An hourly export has 750 hosted runs. In sequence, their requests would exceed the API's timeout of 29 seconds.
    map_concurrently(process_run, runs)


def is_file_withdrawn(run: Run, path: str) -> bool:
    return parse_partition(path, "app") in run.withdrawn_app_ids


@retry_on_conflict
def _withdraw_run_files(context: ServiceContext, run: Run, input_app_ids: list[str | None]) -> None:
    """The manifest is rewritten last, so a repeated call finds what an interrupted one left."""
    run = context.executions.get_execution(Run, run.account, run.id)
    manifest_key = run.build_prefix() + get_manifest_path(run.id)
    manifest = RunManifest.model_validate_json(context.objects.get_object(manifest_key))
    listed_app_ids = set(filter(None, (parse_partition(file.path, "app") for file in manifest.files)))
    reported_app_ids = filter(None, (find_name(app_id, listed_app_ids) for app_id in input_app_ids if app_id))
    app_ids = {*run.withdrawn_app_ids, *(listed_app_ids if ALL_APPS in input_app_ids else reported_app_ids)}
    if app_ids.isdisjoint(listed_app_ids):
        return
    run = context.records.save_record(run.copy_with_changes(withdrawn_app_ids=sorted(app_ids)))
    withdrawn_files = [file for file in manifest.files if is_file_withdrawn(run, file.path)]
    withdrawn_keys = {run.build_prefix() + file.path for file in withdrawn_files}
    context.objects.delete_prefix(run.build_prefix(), key_filter=withdrawn_keys.__contains__)
    manifest = manifest.copy_with_changes(
        files=[file for file in manifest.files if not is_file_withdrawn(run, file.path)],
        row_count=manifest.row_count - sum(file.row_count for file in withdrawn_files),
    )
    context.objects.put_object(manifest_key, manifest.to_json_bytes())
    # Conflicts if a concurrent call withdrew another app, whose files this manifest can list again.
    context.records.commit(ConditionCheck(run))
