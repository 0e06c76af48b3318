"""What the portal asks before it saves the warehouse settings, and what it reports afterwards."""

from offramp.warehouse_export.configuration_requests import SetupRequest
from offramp.warehouse_export.overview import WarehouseView
from offramp_functions.portal.filters import FORMAT_LABELS
from offramp_functions.portal.form_results import FormResult
from offramp_functions.portal.forms import is_format_confirmed
from offramp_functions.portal.requests import PortalRequest


def find_settings_question(request: PortalRequest, view: WarehouseView, setup: SetupRequest) -> FormResult | None:
    """Return one dialog for all changes from `view` to `setup` that need confirmation, or None if none does."""
    questions = []
    if view.destination and not setup.destination:
        consequence = (
            f"The settings and credentials for {view.destination.bucket} are deleted, and new files are only kept "
            "here. Files in the bucket stay."
        )
        questions.append(("Stop delivering to your bucket?", consequence, "Stop delivering"))
    if setup.event_format and _is_format_changed(view, setup.event_format) and not is_format_confirmed(request.form):
        old_label, new_label = FORMAT_LABELS[view.event_format], FORMAT_LABELS[setup.event_format]
        consequence = (
            f"All events are exported again from the start day, as {new_label}. A recipe that you installed for "
            f"{old_label} gets no more events, so you must replace it with the one that this page shows next."
        )
        questions.append((f"Switch events to {new_label}?", consequence, f"Switch to {new_label}"))
    if not questions:
        return None
    titles, consequences, labels = zip(*questions, strict=True)
    confirm_label = labels[0] if len(labels) == 1 else "Do both"
    return FormResult.request_confirmation(" ".join(titles), " ".join(consequences), confirm_label, "Back")


def build_saved_result(old_view: WarehouseView, view: WarehouseView, *, is_run_started: bool) -> FormResult:
    if _is_format_changed(old_view, view.event_format):
        message = (
            f"Events are exported again as {FORMAT_LABELS[view.event_format]}. Stop the load that you have scheduled, "
            "drop the table that it filled, and install the recipe below."
        )
        return FormResult(section="recipes", title="Saved.", message=message)
    if not is_run_started:
        return FormResult(section="warehouse", title="Saved.", message="Runs use these settings from now on.")
    is_restarted = view.has_events and view.restarted_at != old_view.restarted_at
    message = "The export has begun from the start day." if is_restarted else "A run is exporting the tables."
    return FormResult(section="warehouse", title="Saved.", message=message, reports_progress=True)


def _is_format_changed(old_view: WarehouseView, event_format: str) -> bool:
    return old_view.state != "not_set_up" and old_view.event_format != event_format
