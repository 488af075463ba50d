"""/openapi.json: what FastAPI knows of its routers, and the table of routes, described from their models."""

import inspect
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue

from turnkeep.core.values import Json, to_text
from turnkeep.server import shapes
from turnkeep.server.envelope import Failure, Success
from turnkeep.server.routes import routes
from turnkeep.server.routing import Route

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
            if (default := field.pop("default", None)) is not None and self.mode == "validation":
                field["description"] = f"{field.get('description', '')} Default: {to_text(default)}.".lstrip()
        return described


def describe(app: FastAPI) -> Json:
    document = get_openapi(title=app.title, version=app.version, description=_DESCRIPTION, routes=app.routes)
    wanted: dict[tuple[Any, JsonSchemaMode], Any] = {(Failure, "serialization"): Failure}
    wanted |= {(shapes.Health, "validation"): shapes.Health, (shapes.Readiness, "serialization"): shapes.Readiness}
    for route in routes:
        wanted[route.gives, "serialization"] = Success[route.gives]  # type: ignore[name-defined]
        if route.takes:
            wanted[route.takes, "validation"] = route.takes
    found, definitions = TypeAdapter.json_schemas(
        [(key, mode, TypeAdapter(model)) for (key, mode), model in wanted.items()],
        ref_template=_SCHEMAS + "{model}",
        schema_generator=_Generator,
    )
    references = {key: reference for (key, _), reference in found.items()}
    components = document.setdefault("components", {})
    schemas = components["schemas"] = components.get("schemas", {}) | definitions["$defs"]
    paths = document["paths"]
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, references, schemas)
    ready = _content("Whether the store can be used.", references[shapes.Readiness])
    scrape = _content("Prometheus metrics.", {"type": "string"}, "text/plain")
    for name, responses in (
        ("health", {"200": _content("The daemon is up.", references[shapes.Health])}),
        ("ready", {"200": ready, "503": ready}),
        ("metrics", {"200": scrape}),
    ):
        summary = responses["200"]["description"]
        paths[f"/{name}"] = {"get": {"operationId": name, "summary": summary, "responses": responses}}
    for operation in (operation for path in paths.values() for operation in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"]["default"] = _content("A failure.", references[Failure])
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    components["securitySchemes"] = _KEYS
    return document | {"security": [{}, *({name: []} for name in _KEYS)]}


def _operation(route: Route, references: dict[Any, Json], schemas: Json) -> Json:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in route.pattern.groupindex
    ]
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": inspect.getdoc(route.handler),
        "parameters": parameters,
        "responses": {"200": _content("Success.", references[route.gives])} if route.gives else {},
    }
    if route.takes:
        model = schemas[references[route.takes]["$ref"].removeprefix(_SCHEMAS)]
        required = model.get("required", ())
        if route.method == "GET":
            parameters += [
                {"name": name, "in": "query", "required": name in required, "schema": _never_null(schema)}
                for name, schema in model["properties"].items()
                if name not in route.pattern.groupindex
            ]
        else:
            operation["requestBody"] = _content("", references[route.takes]) | {"required": bool(required)}
    return operation


def _never_null(schema: Json) -> Json:
    """A query has no way to say null."""
    if "anyOf" not in schema:
        return schema
    kind: Json = next(option for option in schema["anyOf"] if option != {"type": "null"})
    return {name: value for name, value in schema.items() if name != "anyOf"} | kind


def _content(description: str, schema: Json, media_type: str = "application/json") -> Json:
    return {"description": description, "content": {media_type: {"schema": schema}}}
