"""/openapi.json: every endpoint, described from the models that it takes and gives."""

from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue

from turnkeep import __version__
from turnkeep.core.values import Json, to_text
from turnkeep.server import models
from turnkeep.server.endpoints import Endpoint
from turnkeep.server.envelope import Failure, Success
from turnkeep.server.routes import api_endpoints

_SCHEMAS = "#/components/schemas/"
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}
_DESCRIPTION = (
    "The conversation store for LLM agents that never loses a message. Percent-encode every id in a path. "
    "Unless the key belongs to one user, X-OpenViking-Account and X-OpenViking-User say who is calling."
)


class _Generator(GenerateJsonSchema):
    def field_is_required(self, field: Any, total: bool) -> bool:
        """A reply holds every field, whether or not it has a default."""
        return self.mode == "serialization" or super().field_is_required(field, total)

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        """openapi-typescript would require every field that has a default, so defaults are told in words."""
        described = super().model_schema(schema)
        for field in described["properties"].values():
            default = field.pop("default", None)
            if default is not None and self.mode == "validation":
                field["description"] = f"{field.get('description', '')} Default: {to_text(default)}.".lstrip()
        return described


@cache
def document() -> Json:
    endpoints = api_endpoints()
    references, schemas = _schemas(endpoints)
    paths: Json = {}
    for endpoint in endpoints:
        methods = paths.setdefault(endpoint.path, {})
        methods[endpoint.method.lower()] = _operation(endpoint, references, schemas)
    paths |= _probes(references)
    for methods in paths.values():
        for operation in methods.values():
            operation["responses"]["default"] = _content("A failure.", references[Failure])
    return {
        "openapi": "3.1.0",
        "info": {"title": "turnkeep", "description": _DESCRIPTION, "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
        "security": [{}, *({name: []} for name in _KEYS)],
    }


def _schemas(endpoints: list[Endpoint]) -> tuple[dict[Any, Json], Json]:
    """A reference for each type that is taken or given, and the schemas that those refer to."""
    wanted: dict[tuple[Any, JsonSchemaMode], Any] = {
        (Failure, "serialization"): Failure,
        (models.Health, "validation"): models.Health,
        (models.Readiness, "serialization"): models.Readiness,
    }
    for endpoint in endpoints:
        wanted[endpoint.gives, "serialization"] = Success[endpoint.gives]  # type: ignore[name-defined]
        if endpoint.takes:
            wanted[endpoint.takes, "validation"] = endpoint.takes
    found, definitions = TypeAdapter.json_schemas(
        [(key, mode, TypeAdapter(model)) for (key, mode), model in wanted.items()],
        ref_template=_SCHEMAS + "{model}",
        schema_generator=_Generator,
    )
    return {key: reference for (key, _), reference in found.items()}, definitions["$defs"]


def _probes(references: dict[Any, Json]) -> Json:
    ready = _content("Whether the store can be used.", references[models.Readiness])
    responses = {
        "health": {"200": _content("The daemon is up.", references[models.Health])},
        "ready": {"200": ready, "503": ready},
        "metrics": {"200": _content("Prometheus metrics.", {"type": "string"}, "text/plain")},
    }
    return {
        f"/{name}": {"get": {"operationId": name, "summary": by_status["200"]["description"], "responses": by_status}}
        for name, by_status in responses.items()
    }


def _operation(endpoint: Endpoint, references: dict[Any, Json], schemas: Json) -> Json:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in endpoint.parameters
    ]
    operation: Json = {
        "operationId": endpoint.name,
        "summary": endpoint.summary,
        "parameters": parameters,
        "responses": {"200": _content("Success.", references[endpoint.gives])},
    }
    if endpoint.takes is None:
        return operation
    reference = references[endpoint.takes]
    model = schemas[reference["$ref"].removeprefix(_SCHEMAS)]
    in_path = set(endpoint.parameters) - {"session_id"}
    fields = {name: schema for name, schema in model["properties"].items() if name not in in_path}
    required = [name for name in model.get("required", ()) if name in fields]
    if endpoint.in_query:
        for name, schema in fields.items():
            parameters.append(
                {"name": name, "in": "query", "required": name in required, "schema": _never_null(schema)}
            )
    else:
        body = model | {"properties": fields, "required": required} if in_path else reference
        operation["requestBody"] = _content("", body) | {"required": bool(required)}
    return operation


def _never_null(schema: Json) -> Json:
    """A query has no way to say null."""
    if "anyOf" not in schema:
        return schema
    kind: Json = next(option for option in schema["anyOf"] if option != {"type": "null"})
    return {name: value for name, value in schema.items() if name != "anyOf"} | kind


def _content(description: str, schema: Json, media_type: str = "application/json") -> Json:
    return {"description": description, "content": {media_type: {"schema": schema}}}
