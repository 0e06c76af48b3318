"""Selects and runs the probes of the function that this process serves."""

from collections.abc import Iterator, Mapping
from typing import Any

from offramp.common.deployment import FunctionGrants, FunctionPermission
from offramp.common.probe_models import ProbeRequest, ProbeResponse
from offramp.context import ServiceContext
from offramp.probes import attachments, catalog, database, services, storage
from offramp.probes.runner import Probe, run_probes

# The response must be sent before the function times out.
_RESPONSE_MARGIN_SECONDS = 2


def handle_probe_request(
    context: ServiceContext, raw_request: Mapping[str, Any], remaining_seconds: float
) -> dict[str, Any]:
    """Return the `ProbeResponse` to `raw_request` as JSON values, within `remaining_seconds`."""
    request = ProbeRequest.model_validate(raw_request)
    # Lambda resumes an abandoned probe during a later invocation, which the probe's expired lease must not stop.
    context = context.create_unfenced_copy()
    grants = FunctionGrants.from_json(context.settings.grants)
    key_prober = services.KeyProber(context, grants.permissions, request.ciphertext)
    findings = run_probes(
        _iterate_probes(context, grants, request, key_prober),
        min(request.timeout_seconds, remaining_seconds - _RESPONSE_MARGIN_SECONDS),
    )
    return ProbeResponse(findings=findings, ciphertext=key_prober.ciphertext).model_dump(mode="json")


def _iterate_probes(
    context: ServiceContext, grants: FunctionGrants, request: ProbeRequest, key_prober: services.KeyProber
) -> Iterator[Probe]:
    permissions = grants.permissions
    yield storage.build_table_probe(context, permissions)
    if grants.read_prefixes or grants.write_prefixes or grants.delete_prefixes:
        yield storage.build_bucket_probe(context, grants)
    if FunctionPermission.ABORT_UPLOADS in permissions:
        yield attachments.build_multipart_probe(context)
    if FunctionPermission.READ_ATTACHMENTS in permissions:
        yield attachments.build_store_probe(context, request.store_account)
    if FunctionPermission.READ_DATABASE in permissions:
        yield database.build_secret_probe(context)
        yield database.build_connection_probe(context)
    if request.account is not None:
        yield database.build_role_probe(context)
        yield from catalog.CatalogProber(context, request.account, request.timeout_seconds).build_probes()
    if permissions & (FunctionPermission.ENCRYPT | FunctionPermission.DELIVER):
        yield key_prober.build_probe()
    if FunctionPermission.SEND_MAIL in permissions:
        yield services.build_mail_probe(context)
    if FunctionPermission.PUBLISH_EVENTS in permissions:
        yield services.build_event_bus_probe(context)
    if permissions & FunctionPermission.USE_WORKFLOWS:
        yield services.build_workflow_probe(context, permissions)
    if FunctionPermission.DELIVER in permissions:
        yield services.build_sts_probe()
        yield services.build_outbound_probe(context, request)
