"""The MCP tools: one for each row of the table of operations that names a tool."""

from typing import Annotated, Any

from pydantic import Field, create_model

from turnkeep.core import policies, requests
from turnkeep.core.formats import FormatName
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.operations.table import OPERATIONS, Operation, Tool
from turnkeep.core.policies import Request
from turnkeep.core.results import plain
from turnkeep.core.values import Json
from turnkeep.runtime import Sessions


class AppendArguments(Request):
    """An append's request holds drafts, so its tool has arguments of its own."""

    session_id: str
    messages: list[Json]
    format: FormatName = "native"
    ids: list[str | None] | None = Field(default=None, description="One for each. They make it safe to repeat.")
    created_at: list[str | None] | None = Field(default=None, description="One for each, in ISO 8601.")
    pinned: bool | str = Field(
        default=False, description="Keep these in context across commits. A name replaces what was pinned under it."
    )
    usage: Json | None = Field(default=None, description="The provider's own, for the last reply among these.")
    token_budget: policies.Positive | None = Field(
        default=None, description="Save this budget with the session, which then commits on its own."
    )


class McpTool:
    """Parses a model's arguments into the row's request, and gives the result as a JSON object."""

    def __init__(self, operation: Operation, about: Tool) -> None:
        self._operation, self.about = operation, about
        self.arguments = _arguments_model(operation, about)

    def call(self, store: Sessions, given: Json) -> Json:
        """`store` is the caller's own view of the store. No argument can name another user."""
        arguments = self.arguments.of(given)
        result = self._operation.wrap(plain(self._run(store, arguments)), dict(arguments))
        if isinstance(result, dict):
            return result
        return {self.about.name: result}  # MCP's structured content must be an object

    def _run(self, store: Sessions, arguments: Any) -> Any:
        if isinstance(arguments, AppendArguments):
            session = store.session(arguments.session_id, format=arguments.format, token_budget=arguments.token_budget)
            return session.append(
                arguments.messages,
                ids=arguments.ids,
                pinned=arguments.pinned,
                created_at=arguments.created_at,
                usage=arguments.usage,
            )
        model = self._operation.request
        request = model.of({name: getattr(arguments, name) for name in model.model_fields})
        owner = UserKey(store.account, store.user).checked()
        if not self._operation.asks_user:
            return store.backend.ask(SessionKey(*owner, arguments.session_id).checked(), request)
        session_id = getattr(request, "session_id", None)
        if session_id is not None:
            store.session(session_id, create=False).info()  # a mistyped id is an error, and not an empty result
        return store.backend.ask_user(owner, request)


def _arguments_model(operation: Operation, about: Tool) -> type[Request]:
    if operation.request is requests.Append:
        return AppendArguments
    fields: dict[str, Any] = {}
    if not operation.asks_user:
        fields["session_id"] = str
    for name, default in about.defaults.items():
        field = operation.request.model_fields[name]
        fields[name] = (Annotated[field.annotation, field], default)
    model: type[Request] = create_model(about.name, __base__=operation.request, **fields)
    return model


TOOLS = {operation.tool.name: McpTool(operation, operation.tool) for operation in OPERATIONS if operation.tool}
