"""The OpenAPI file, made from the operations that serve the requests."""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from headrace import errors
from headrace.protocols.rest import schemas
from headrace.protocols.rest.typed_route import TypedRoute

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_REMARKS = {
    errors.Unauthenticated.code: ": the broker has keys, and got none of them",
    errors.Unroutable.code: " for a routing key that reaches no queue",
    errors.OutcomeUnknown.code: ": in a cluster, the queue's owner did not answer",
}
_RAW = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


def document(operations: Sequence[TypedRoute]) -> Json:
    used = {shape for each in operations for shape in (each.body, each.result)} - {None, bytes}
    ordered = sorted({*used, schemas.Error}, key=lambda shape: shape.__name__)
    references, components = msgspec.json.schema_components(ordered, ref_template=_REFERENCE)

    def content(shape: Any) -> Json:
        return {"application/json": {"schema": references[ordered.index(shape)]}}

    paths: Json = {}
    for each in operations:
        paths.setdefault(each.path, {})[each.method.lower()] = _describe(each, content)
    failures = {
        str(status): {"description": meaning, "content": content(schemas.Error)}
        for status, meaning in _failures().items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": version("headrace")},
        "security": [{"key": []}, {}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": failures,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _failures() -> dict[int, str]:
    """Each status that a refusal can have, and the codes that come with it."""
    statuses = {kind.code: kind.http_status for kind in errors.all_kinds()}
    described = {}
    for status in sorted({*statuses.values()} - {errors.HeadraceError.http_status}):
        codes = [code for code in statuses if statuses[code] == status]
        separator = ", or " if _REMARKS.keys() & codes else " or "
        described[status] = separator.join(f"`{code}`{_REMARKS.get(code, '')}" for code in codes)
    return described


def _describe(operation: TypedRoute, content: Callable[[Any], Json]) -> Json:
    success: Json = {"description": "Done, and durable."}
    if operation.result:
        success["content"] = content(operation.result)
    failures = {str(status): {"$ref": f"#/components/responses/{status}"} for status in _failures()}
    described: Json = {
        "operationId": operation.function.__name__,
        "summary": operation.function.__doc__,
        "parameters": _path_parameters(operation.path) + _query_parameters(operation.query),
        "responses": {str(operation.status): success, **failures},
    }
    if operation.body is bytes:
        described["requestBody"] = {"content": _RAW}
    elif operation.body:
        required = any(field.required for field in msgspec.structs.fields(operation.body))
        described["requestBody"] = {"required": required, "content": content(operation.body)}
    return described


def _path_parameters(path: str) -> list[Json]:
    schema = {"type": "string", "minLength": 1}
    names = re.findall(r"\{(\w+)\}", path)
    return [{"name": name, "in": "path", "required": True, "schema": schema} for name in names]


def _query_parameters(shape: Any) -> list[Json]:
    if shape is None:
        return []
    [schema] = msgspec.json.schema_components([shape])[1].values()
    return [
        {
            "name": name,
            "in": "query",
            "required": name in schema["required"],
            "schema": field.get("anyOf", [field])[0],  # A parameter is left out, never null.
        }
        for name, field in schema["properties"].items()
    ]
