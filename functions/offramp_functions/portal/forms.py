"""Converts between the settings form's fields and the warehouse export's requests and view."""

from collections.abc import Mapping
from datetime import date, timedelta

from offramp.delivery.destination import ENDPOINT_EXAMPLES, Store
from offramp.errors import Code, OfframpError
from offramp.warehouse_export.configuration_requests import ConnectionRequest, SetupRequest
from offramp.warehouse_export.overview import WarehouseView
from offramp_functions.portal.requests import PortalRequest

_DEFAULT_HISTORY = timedelta(days=30)
_SECRET_FIELD = "secretAccessKey"
# Set if a secret was entered, and is no longer in its field because the page was loaded again.
_SECRET_LOST_FIELD = "isSecretLost"
# The event format that the user has confirmed. Without it, a form that asks for its secret again would never be saved.
_CONFIRMED_FORMAT_FIELD = "confirmedFormat"
# A checkbox is named after its table. A browser omits unchecked ones, so `hasTables` says that the form has them.
_TABLE_FIELD_PREFIX = "table:"
_SETTINGS_FIELDS = (
    "revision",
    _SECRET_LOST_FIELD,
    _CONFIRMED_FORMAT_FIELD,
    "startDay",
    "eventFormat",
    "frequency",
    "delivery",
    "store",
    "bucket",
    "folder",
    "endpoint",
    "region",
    "access",
    "roleArn",
    "accessKeyId",
)


def build_settings_values(
    warehouse: WarehouseView, today: date, submitted_form: Mapping[str, str] | None
) -> dict[str, str]:
    """Return the form's values from `submitted_form`, or from `warehouse` if that is None. Never the secret."""
    source = _build_saved_values(warehouse, today) if submitted_form is None else submitted_form
    table_fields = [name for name in source if name.startswith(_TABLE_FIELD_PREFIX)]
    values = {name: source.get(name, "") for name in (*_SETTINGS_FIELDS, *table_fields)}
    return values | dict.fromkeys(_get_hidden_fields(values["store"]), "")


def extract_storable_values(request: PortalRequest) -> dict[str, str]:
    """Return the submitted values without the tokens and the secret. With the script, a secret stays in its field."""
    excluded_names = {"token", "idempotencyToken", "confirmed", _SECRET_FIELD}
    values = {name: value for name, value in request.form.items() if name not in excluded_names}
    if _SECRET_FIELD in request.form and not request.is_from_script:
        values[_SECRET_LOST_FIELD] = "true"
    if request.is_confirmed and "eventFormat" in values:
        values[_CONFIRMED_FORMAT_FIELD] = values["eventFormat"]
    return values


def is_settings_form(form: Mapping[str, str]) -> bool:
    """Without the script, Run now also submits the settings form, so that its input is not lost."""
    return "delivery" in form


def is_format_confirmed(form: Mapping[str, str]) -> bool:
    return form.get(_CONFIRMED_FORMAT_FIELD) == form.get("eventFormat")


def parse_connection_request(form: Mapping[str, str]) -> ConnectionRequest:
    return ConnectionRequest.model_validate(_extract_connection_fields(form))


def parse_setup_request(form: Mapping[str, str]) -> SetupRequest:
    connection_fields = {} if form.get("delivery") == "hosted" else _extract_connection_fields(form)
    fields = {name: form.get(name) for name in ("startDay", "revision", "eventFormat", "frequency")}
    table_names = [name.removeprefix(_TABLE_FIELD_PREFIX) for name in form if name.startswith(_TABLE_FIELD_PREFIX)]
    tables = table_names if "hasTables" in form else None
    return SetupRequest.model_validate({**fields, "tables": tables, **connection_fields})


def _build_saved_values(warehouse: WarehouseView, today: date) -> dict[str, str]:
    destination = warehouse.destination
    return {
        "revision": warehouse.revision,
        "startDay": str(warehouse.start_day or today - _DEFAULT_HISTORY) if warehouse.has_events else "",
        "eventFormat": warehouse.event_format if warehouse.has_events else "",
        "frequency": warehouse.frequency,
        **{f"{_TABLE_FIELD_PREFIX}{name}": "on" for name in warehouse.table_names},
        "delivery": "bucket" if destination else "hosted",
        "store": Store.S3,
        "access": "key" if destination and destination.access_key_id else "role",
        **(destination.model_dump(exclude_none=True) if destination else {}),
    }


def _extract_connection_fields(form: Mapping[str, str]) -> dict[str, object]:
    """Return the fields that apply to the selected store. A browser also submits the hidden ones."""
    store = form.get("store", "")
    uses_role = store == Store.S3 and form.get("access") == "role"
    names = {"store", "bucket", "folder", "endpoint", "region", "roleArn" if uses_role else "accessKeyId"}
    destination = {name: form.get(name, "") for name in names - _get_hidden_fields(store)}
    secret = None if uses_role else form.get(_SECRET_FIELD, "").strip()
    if secret == "" and _SECRET_LOST_FIELD in form:
        # An empty field would keep the saved secret, which the user meant to replace.
        raise OfframpError(Code.INVALID_REQUEST, "Enter the secret again.", field=_SECRET_FIELD)
    return {"destination": destination, _SECRET_FIELD: secret}


def _get_hidden_fields(store: str) -> set[str]:
    """Return the names of the fields that the form hides because `store` determines their values."""
    visibility = {"endpoint": store in ENDPOINT_EXAMPLES, "region": store in (Store.S3, Store.MINIO)}
    return {name for name, is_visible in visibility.items() if not is_visible}
