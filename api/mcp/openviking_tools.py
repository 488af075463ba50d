"""The MCP tools that OpenViking's plugins tell the model to use. They answer in plain text, as the originals do.

All but `remember` go through the routes that OpenViking's SDKs use, whether the store is in this process or a daemon's.
"""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field

from turnkeep.client.backend import HttpBackend
from turnkeep.core.errors import InvalidArgument, NotFound, Unavailable
from turnkeep.core.keys import UserKey
from turnkeep.core.labels import title_from
from turnkeep.core.policies import Count, Positive, Request
from turnkeep.core.values import Json, decode
from turnkeep.engine import Engine
from turnkeep.openviking import search_routes, system_routes, tree_routes
from turnkeep.openviking.search_models import Category, Detail, Limit, OneOrMore, Query
from turnkeep.openviking.tree import ROOT
from turnkeep.runtime import Sessions
from turnkeep.server.endpoints import Call
from turnkeep.server.envelope import Answer, success
from turnkeep.server.identity import Caller
from turnkeep.session import new_session_id

_ENDPOINTS = {one.name: one for one in (*search_routes.routes, *tree_routes.routes, *system_routes.routes)}
_MAX_READ_CHARS = 60_000  # of one call


class TextTool(Request):
    """The fields are the arguments, and the docstring is what the model reads."""

    name: ClassVar[str]
    read_only: ClassVar[bool] = True

    @abstractmethod
    def answer(self, store: Sessions) -> str: ...


class Find(TextTool):
    """Find memories and messages from all your conversations. Best first, each with a URI for `read`."""

    name = "find"
    route: ClassVar[str] = "find"

    query: Query
    target_uri: str = Field(default="", description="Only under this, such as viking://~/sessions/ID.")
    limit: Limit = 10
    min_score: float = Field(default=0, description="From 0 to 1.")
    since: str = Field(default="", description="A date, or an age such as 2h or 7d.")
    until: str = ""
    read_content: bool = Field(default=False, description="Give whole texts.")
    level: Annotated[list[int], OneOrMore] = Field(default=[])
    context_type: Annotated[list[str], OneOrMore] = Field(default=[])

    def answer(self, store: Sessions) -> str:
        fields = self.model_dump(exclude={"min_score"}) | {"score_threshold": self.min_score}
        found = _ask(store, self.route, fields)
        lines = [found["rendered"]] if "rendered" in found else list(map(_hit, found["memories"]))
        return "\n".join(lines) or "Nothing matches. Try other words, or grep."


class Search(Find):
    name = "search"
    route = "recall"

    session_id: str | None = None
    search_type: Literal["semantic", "keywords"] = "semantic"
    mode: Literal["list", "context"] = Field(default="list", description="context gives one block, of max_tokens.")
    max_tokens: Positive = 1600
    exclude_uris: Annotated[list[str], OneOrMore] = Field(default=[])
    dedup_turns: Count = 0
    quotas: dict[Category, Count] = Field(default={})
    purpose: Literal["chat", "coding"] | None = None
    detail: Detail = "auto"
    query_expansion: Literal["off", "auto"] = "auto"
    rewrite: Literal["off", "auto"] = "off"
    peer_scope: Literal["all"] = "all"


class Read(TextTool):
    """Read the text at URIs that `find`, `grep` or `list` gave. `offset` and `limit` count lines."""

    name = "read"

    uris: Annotated[list[str], Field(min_length=1, max_length=50), OneOrMore]
    offset: Count = 0
    limit: int = -1

    def answer(self, store: Sessions) -> str:
        if len(self.uris) == 1:
            return self._text(store, self.uris[0])
        texts = []
        for uri in self.uris:
            try:
                texts.append(f"=== {uri} ===\n{self._text(store, uri)}")
            except (NotFound, InvalidArgument) as error:
                texts.append(f"=== {uri} ===\n{error.code}: {error.message}")
        return "\n\n".join(texts)

    def _text(self, store: Sessions, uri: str) -> str:
        text: str = _ask(store, "read", {"uri": uri, "offset": self.offset, "limit": self.limit})
        room = _MAX_READ_CHARS // len(self.uris)
        if len(text) <= room:
            return text or "[There is no text here.]"
        end = text.rfind("\n", 0, room)
        if end < 0:
            return f"{text[:room]}\n[This line is cut: grep finds the rest. The next has offset={self.offset + 1}.]"
        lines = text.count("\n", 0, end) + 1
        return f"{text[:end]}\n[For more, call again with offset={self.offset + lines}.]"


class Grep(TextTool):
    """Find the lines under a URI that match any of some regular expressions. viking://~ is all that you have."""

    name = "grep"

    uri: str
    pattern: Annotated[list[str], Field(min_length=1, max_length=20), OneOrMore]
    case_insensitive: bool = False
    node_limit: Limit = Field(default=10, description="The most lines for each pattern.")

    def answer(self, store: Sessions) -> str:
        lines = []
        for pattern in self.pattern:
            fields = self.model_dump() | {"pattern": pattern, "node_limit": self.node_limit + 1}
            matches = _ask(store, "grep", fields)["matches"]
            lines += [f"{one['uri']}\n  L{one['line']}: {one['content']}" for one in matches[: self.node_limit]]
            if len(matches) > self.node_limit:
                lines.append(f"[More lines match {pattern}. Raise node_limit, or narrow the uri.]")
        return "\n".join(dict.fromkeys(lines)) or "No line matches."


class List(TextTool):
    """List what lies under a URI. Memories are under viking://~/memories, and conversations under viking://~/sessions."""

    name = "list"

    uri: str = ROOT
    recursive: bool = False
    offset: Count = 0
    limit: Limit = 200
    sort_by: Literal["name", "mtime"] | None = None
    sort_order: Literal["asc", "desc"] = "asc"

    def answer(self, store: Sessions) -> str:
        entries = _ask(store, "ls", self.model_dump() | {"limit": self.limit + 1})
        lines = []
        for entry in entries[: self.limit]:
            kind = "dir" if entry["isDir"] else "file"
            lines.append(f"[{kind}] {entry['uri']}")
            if entry["abstract"]:
                lines.append(_indented(entry["abstract"]))
        if len(entries) > self.limit:
            lines.append(f"[For more, call again with offset={self.offset + self.limit}.]")
        return "\n".join(lines) or "There is nothing here."


class Said(Request):
    role: Literal["user", "assistant"]
    content: Annotated[str, Field(pattern=r"\S")]


class Remember(TextTool):
    """Keep something for later conversations. `find` has it at once, in the words that you give."""

    name = "remember"
    read_only = False

    messages: Annotated[list[Said], Field(min_length=1, max_length=1000)]

    def answer(self, store: Sessions) -> str:
        """Each call makes a session, so that it can be deleted alone. The commit has a model extract its memories."""
        title = title_from(self.messages[0].content)
        id = f"remembered-{new_session_id()}"
        session = store.session(id, format="native", title=title, metadata={"source": "remember"})
        session.append([message.model_dump() for message in self.messages])
        session.commit()
        return f"Stored in {session.info().uri}."  # with a daemon, only it knows whose key this is


class Health(TextTool):
    """Check that the store can be reached and used."""

    name = "health"

    def answer(self, store: Sessions) -> str:
        observed = _ask(store, "observe_system", {})
        if not observed["is_healthy"]:
            raise Unavailable(" ".join(observed["errors"]))
        return " ".join(["turnkeep is healthy.", *observed["errors"]])


TOOLS: tuple[type[TextTool], ...] = (Find, Read, Grep, List, Remember, Health)


def _hit(hit: Json) -> str:
    kind = hit["tags"][0].partition("=")[2]
    return f"- [{kind} {hit['score']:.0%}] {hit['uri']}\n{_indented(hit.get('content') or hit['abstract'])}"


def _indented(text: str) -> str:
    """So that no stored text can pass for another entry."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _ask(store: Sessions, route: str, fields: Json) -> Any:
    """The `result` of a route that only reads."""
    endpoint, owner = _ENDPOINTS[route], UserKey(store.account, store.user).checked()
    if isinstance(store.backend, HttpBackend):
        return store.backend.read(owner, endpoint.method, endpoint.path, fields)
    arguments = [endpoint.takes.of(fields)] if endpoint.takes else []
    answer = endpoint.handler(Call(cast(Engine, store.backend), Caller(*owner, "user"), {}), *arguments)
    if not isinstance(answer, Answer):
        answer = success(answer)
    return decode(answer.body)["result"]
