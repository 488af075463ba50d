"""The MCP tools: one for each row of the table of operations that names a tool, and those of OpenViking."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, create_model

from turnkeep.core import policies, requests
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FormatName
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.labels import Metadata, Title
from turnkeep.core.operations.table import OPERATIONS, Operation, Tool
from turnkeep.core.policies import Request
from turnkeep.core.results import plain
from turnkeep.core.values import Json
from turnkeep.mcp import openviking_tools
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
    expect_last: str | None = Field(default=None, description=requests.EXPECT_LAST)
    title: Title | None = Field(default=None, description="Saved with the session.")
    metadata: Metadata | None = Field(default=None, description="Likewise. It replaces what was there.")
    recall: Literal["session", "user"] | None = Field(default=None, description="What its contexts recall from.")


class McpTool(Protocol):
    about: Tool

    def schema(self) -> Json:
        """Of its arguments."""

    def call(self, store: Sessions, given: Json) -> Json | str:
        """`store` is the caller's own view of the store. No argument can name another user."""


class _RowTool:
    """Parses a model's arguments into the row's request, and gives the result as a JSON object."""

    def __init__(self, operation: Operation, about: Tool) -> None:
        self._operation, self.about = operation, about
        self.arguments = _arguments_model(operation, about)

    def schema(self) -> Json:
        return self.arguments.model_json_schema()

    def call(self, store: Sessions, given: Json) -> Json:
        arguments = self.arguments.of(given)
        result = self._operation.wrap(plain(self._run(store, arguments)), dict(arguments))
        if isinstance(result, dict):
            return result
        return {self.about.name: result}  # MCP's structured content must be an object

    def _run(self, store: Sessions, arguments: Any) -> Any:
        if isinstance(arguments, AppendArguments):
            settings = arguments.model_dump(include={"token_budget", "title", "metadata", "recall"}, exclude_unset=True)
            session = store.session(arguments.session_id, format=arguments.format, **settings)
            return session.append(
                arguments.messages,
                ids=arguments.ids,
                pinned=arguments.pinned,
                created_at=arguments.created_at,
                usage=arguments.usage,
                expect_last=arguments.expect_last,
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


class _TextTool:
    def __init__(self, tool: type[openviking_tools.TextTool]) -> None:
        self._tool = tool
        self.about = Tool(name=tool.name, description=tool.__doc__ or "", read_only=tool.read_only)

    def schema(self) -> Json:
        return self._tool.model_json_schema()

    def call(self, store: Sessions, given: Json) -> str:
        return self._tool.of(given).answer(store)


class _Search:
    """turnkeep and OpenViking each have a tool of this name. A call with `query` is for OpenViking's."""

    def __init__(self, own: McpTool) -> None:
        self._own, self._theirs = own, _TextTool(openviking_tools.Search)
        self.about = replace(
            own.about,
            description=f"{own.about.description} Pass q, with any of limit, session_id, kinds and asking_session_id. "
            "Or pass query, with the others, for what `find` gives; session_id then names the conversation that asks.",
        )

    def schema(self) -> Json:
        properties = self._theirs.schema()["properties"] | self._own.schema()["properties"]
        return {"type": "object", "properties": properties, "additionalProperties": False}

    def call(self, store: Sessions, given: Json) -> Json | str:
        if ("q" in given) == ("query" in given):
            raise InvalidArgument("pass the words to look for as either q or query")
        if "query" in given:
            return self._theirs.call(store, given)
        return self._own.call(store, given)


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


def _all_tools() -> dict[str, McpTool]:
    tools: dict[str, McpTool] = {row.tool.name: _RowTool(row, row.tool) for row in OPERATIONS if row.tool}
    tools["search"] = _Search(tools["search"])
    return tools | {tool.name: _TextTool(tool) for tool in openviking_tools.TOOLS}


TOOLS = _all_tools()
