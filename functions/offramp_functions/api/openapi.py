"""The API's OpenAPI document. `python -m offramp_functions.api.openapi` prints it."""

import json
from itertools import groupby
from typing import Any

from offramp.common.deployment import DELTA_SHARING_PATH_PREFIX, HOSTED_COPY_PATH_PREFIX, MANAGEMENT_PATH_PREFIX
from offramp.errors import Code
from offramp_functions.api import (
    account_routes,
    direct_routes,
    hosted_copy_routes,
    job_routes,
    key_management_routes,
    key_routes,
    portal_routes,
    sharing_routes,
    warehouse_routes,
)
from offramp_functions.api.account_paths import ACCOUNT_HEADER
from offramp_functions.api.app import ApiApp, is_management_path
from offramp_functions.api.authentication import ACTOR_HEADERS, ACTOR_KINDS, MAX_HEADER_LENGTH

_SECURITY_SCHEMES = {
    "exportKey": {"type": "http", "scheme": "bearer", "description": "An export key: xk_…"},
    "readKey": {"type": "http", "scheme": "bearer", "description": "A read key: wk_…"},
    "iam": {"type": "apiKey", "in": "header", "name": "Authorization", "description": "AWS SigV4 for execute-api."},
}
_TAGS_AND_SCHEMES_BY_PREFIX = {
    "/v1/exports": ("Export key", "exportKey"),
    HOSTED_COPY_PATH_PREFIX: ("Read key", "readKey"),
    DELTA_SHARING_PATH_PREFIX: ("Delta Sharing", "readKey"),
    MANAGEMENT_PATH_PREFIX: ("Host", "iam"),
}
_HOST_HEADERS = ACTOR_HEADERS | {
    ACCOUNT_HEADER: "The account's id again, percent-encoded. Required if another account's id gives the same path."
}
# Powertools adds these for its default validation response, which the API never returns.
_UNUSED_SCHEMAS = ("HTTPValidationError", "ValidationError")


def build_openapi_document() -> dict[str, Any]:
    modules = (
        key_routes,
        direct_routes,
        hosted_copy_routes,
        sharing_routes,
        job_routes,
        key_management_routes,
        warehouse_routes,
        portal_routes,
        account_routes,
    )
    resolver = ApiApp(*(module.router for module in modules)).resolver
    document: dict[str, Any] = json.loads(resolver.get_openapi_json_schema(title="Offramp", version="1"))
    components = document["components"]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            _complete_operation(operation, path)
            if request_body := operation.get("requestBody"):
                # The API reads an empty body as {}.
                schema_name = request_body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                request_body["required"] = "required" in components["schemas"][schema_name]
    for schema_name in _UNUSED_SCHEMAS:
        del components["schemas"][schema_name]
    components |= {
        "securitySchemes": _SECURITY_SCHEMES,
        "responses": _describe_error_responses(),
        "parameters": _describe_actor_parameters(),
    }
    return document


def render_openapi_json() -> str:
    return json.dumps(build_openapi_document(), indent=1, ensure_ascii=False) + "\n"


def _complete_operation(operation: dict[str, Any], path: str) -> None:
    """Add the tag, security scheme, error responses and actor headers to `operation`."""
    tag, scheme = next(names for prefix, names in _TAGS_AND_SCHEMES_BY_PREFIX.items() if path.startswith(prefix))
    operation["tags"] = [tag]
    operation["security"] = [{scheme: []}]
    operation["responses"] |= {
        status: {"$ref": f"#/components/responses/{status}"} for status in _describe_error_responses()
    }
    if is_management_path(path):
        operation["parameters"] += [{"$ref": f"#/components/parameters/{name}"} for name in _HOST_HEADERS]


def _describe_error_responses() -> dict[str, Any]:
    body = {"type": "object", "required": ["error"], "properties": {"error": {"$ref": "#/components/schemas/Failure"}}}
    return {
        str(status): {
            "description": "\n".join(f"- `{code}`: {code.description}" for code in codes),
            "content": {"application/json": {"schema": body}},
        }
        for status, codes in groupby(sorted(Code, key=lambda code: code.status), key=lambda code: code.status)
    }


def _describe_actor_parameters() -> dict[str, Any]:
    parameters: dict[str, Any] = {
        name: {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}
        for name, description in _HOST_HEADERS.items()
    }
    parameters["Offramp-Actor-Kind"] |= {"required": True, "schema": {"type": "string", "enum": list(ACTOR_KINDS)}}
    parameters["Offramp-Actor-Id"]["schema"]["maxLength"] = MAX_HEADER_LENGTH
    return parameters


if __name__ == "__main__":
    print(render_openapi_json(), end="")
