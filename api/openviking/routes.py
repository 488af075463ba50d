"""The routes through which OpenViking's hooks and SDK recall: find, search, grep, read and ls."""

from collections import Counter
from contextlib import suppress
from itertools import chain, islice
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from turnkeep.core.errors import InvalidArgument, NotFound
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import iso_time
from turnkeep.core.operations.table import API
from turnkeep.core.policies import Count, Positive, Request
from turnkeep.core.requests import Search
from turnkeep.core.results import Hit
from turnkeep.core.search import uris
from turnkeep.core.values import Json, clean, encode
from turnkeep.engine import Engine
from turnkeep.openviking.grep import Grep
from turnkeep.openviking.names import OVERVIEW
from turnkeep.openviking.recall import recalled, rendered
from turnkeep.openviking.tree import Node, Tree, within
from turnkeep.server.endpoints import Call, Endpoints
from turnkeep.server.envelope import Answer
from turnkeep.server.identity import Caller

routes = Endpoints()

_UNSUPPORTED = ("filter", "tags", "since", "until", "image", "image_url")
_DIRECTORY_MODE, _FILE_MODE = 0o700, 0o600

Uri = Annotated[str, Field(max_length=16_384), AfterValidator(clean)]
Limit = Annotated[int, Field(ge=1, le=1000)]


class _SearchOptions(Request):
    """Clients send options that mean nothing here. One that would narrow the results is refused, not ignored."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _no_unknown_filters(self) -> Self:
        for name in _UNSUPPORTED:
            if (self.model_extra or {}).get(name):
                raise ValueError(f"turnkeep cannot search by {name}; leave it out")
        return self


class FindRequest(_SearchOptions):
    query: Annotated[str, Field(min_length=1, max_length=100_000)]
    target_uri: Uri | Annotated[list[Uri], Field(max_length=32)] | None = None
    limit: Limit = 10
    node_limit: Limit | None = None
    score_threshold: Annotated[float, Field(allow_inf_nan=False)] | None = None
    context_type: str | list[str] | None = None
    session_id: str | None = Field(default=None, description="The asking session. Its live messages are left out.")
    exclude_uris: Annotated[list[Uri], Field(max_length=1000)] | None = None


class RecallRequest(FindRequest):
    mode: Literal["list", "context"] = "list"
    max_tokens: Positive = Field(default=1600, description="The most that `rendered` may take.")
    purpose: str | None = None


class GrepRequest(_SearchOptions):
    uri: Uri
    pattern: Annotated[str, Field(min_length=1, max_length=2000), AfterValidator(clean)]
    case_insensitive: bool = False
    node_limit: Annotated[int, Field(ge=1, le=10_000)] | None = 256
    exclude_uri: Uri | None = None
    level_limit: Count | None = None


class ListRequest(Request):
    uri: Uri
    simple: bool = False
    recursive: bool = False
    output: Literal["original", "agent"] = "agent"
    abs_limit: Count = 256
    show_all_hidden: bool = False
    node_limit: Annotated[int, Field(ge=1, le=100_000)] = 1000
    limit: Annotated[int, Field(ge=1, le=100_000)] | None = None
    offset: Count = 0
    sort_by: Literal["name", "mtime"] | None = None
    sort_order: Literal["asc", "desc"] = "asc"


class ReadRequest(Request):
    uri: Uri
    offset: Count = 0
    limit: Annotated[int, Field(ge=-1, le=2**40)] = -1


@routes.add("POST", API + "/search/find", takes=FindRequest, gives=dict[str, Any])
def find(call: Call, request: FindRequest) -> Json:
    """The caller's memories and messages that best match the query."""
    return _listed(_hits(call.engine, call.caller, request))


@routes.add("POST", API + "/search/search", takes=RecallRequest, gives=dict[str, Any])
def recall(call: Call, request: RecallRequest) -> Json:
    """The same as find. With `mode` "context", also the hits as text for a prompt."""
    hits = _hits(call.engine, call.caller, request)
    if request.mode == "context":
        return _context(hits, request)
    return _listed(hits)


@routes.add("POST", API + "/search/grep", takes=GrepRequest, gives=dict[str, Any])
def grep(call: Call, request: GrepRequest) -> Json:
    """The lines under a URI that match a regular expression."""
    return _grep(_tree(call), request)


@routes.add("GET", API + "/content/read", takes=ReadRequest, gives=str)
def read(call: Call, request: ReadRequest) -> str:
    """The text at a URI. `offset` and `limit` count lines."""
    node = _tree(call).at(request.uri, "file")
    if node.text is None:
        raise InvalidArgument(f"uri: {request.uri!r:.300} is a directory; list it with /api/v1/fs/ls")
    lines = node.text().split("\n")[request.offset :]
    if request.limit >= 0:
        lines = lines[: request.limit]
    return "\n".join(lines)


@routes.add("GET", API + "/fs/ls", takes=ListRequest, gives=list[Any])
def ls(call: Call, request: ListRequest) -> Answer:
    """What lies under a URI."""
    entries, has_more = _ls(_tree(call), request)
    return Answer(encode({"status": "ok", "result": entries, "has_more": has_more}))


def _tree(call: Call) -> Tree:
    return Tree(call.engine, call.caller.account, call.caller.user)


def _several(value: str | list[str] | None) -> list[str]:
    return list(filter(None, value if isinstance(value, list) else [value]))


def _hits(engine: Engine, caller: Caller, request: FindRequest) -> list[Hit]:
    types = _several(request.context_type)
    if types and "memory" not in types:
        return []
    limit = request.node_limit or request.limit
    asked = Search.of({"q": request.query, "limit": limit, "asking_session_id": request.session_id})
    hits = recalled(
        engine, caller.account, caller.user, asked, _several(request.target_uri), request.exclude_uris or ()
    )
    return [hit for hit in hits if hit.score >= (request.score_threshold or 0)][:limit]


def _category(hit: Hit) -> str:
    return uris.category(hit.memory_type or "event")


def _listed(hits: list[Hit]) -> Json:
    """Clients read only `memories`, so messages go there too."""
    memories = [
        {
            "context_type": "memory",
            "uri": hit.uri,
            "level": 2,
            "score": hit.score,
            "abstract": hit.snippet,
            "tags": [f"memory_type={_category(hit)}"] if hit.memory_type else [f"role={hit.role}"],
        }
        for hit in hits
    ]
    return {"memories": memories, "resources": [], "skills": [], "total": len(hits)}


def _context(hits: list[Hit], request: RecallRequest) -> Json:
    shown, text = rendered(hits, request.max_tokens)
    used, found = tokens.count(text), Counter(map(_category, hits))
    categories = (*uris.CATEGORIES.values(), "experiences", "skills", "resources")
    entries = [
        {"uri": h.uri, "category": _category(h), "score": h.score, "detail": "abstract", "text": said, "origin": "self"}
        for h, said in shown
    ]
    stats = {
        "searched": {name: found[name] for name in categories},
        "candidates": len(hits),
        "returned": len(shown),
        "dropped": len(hits) - len(shown),
        "origins": {"actor_peer": 0, "self": len(hits), "other_peer": 0},
        "max_tokens": request.max_tokens,
        "used_tokens": used,
        "per_entry_cap": request.max_tokens,
        "tier_counts": {"abstract": len(shown)} if shown else {},
        "fill": {"floor_tokens": used, "overview_upgrades": 0, "full_upgrades": 0, "spare_upgrades": 0},
        "purpose": request.purpose,
        "planned_queries": [request.query],
        "score_threshold": request.score_threshold,
        # The rest report on steps that turnkeep does not take.
        "excluded": 0,
        "deduped": 0,
        "detail": None,
        "peer_scope": "all",
        "quotas": dict.fromkeys(categories, request.limit),
        "other_peer_penalties": dict.fromkeys((*categories, "memories"), 0.0),
        "query_expansion": "off",
        "rewrite": "off",
        "rewrite_usage": None,
        "dedup": {"turns": 0, "status": "off", "cooled": 0, "turn": None},
    }
    return {"entries": entries, "rendered": text, "digest": "", "stats": stats}


def _is_hidden(node: Node) -> bool:
    return node.text is not None and node.uri.endswith(f"/{OVERVIEW}")


def _grep(tree: Tree, request: GrepRequest) -> Json:
    pattern, top = Grep(request.pattern, request.case_insensitive), tree.at(request.uri, "file")
    left_out = tree.spelled_out(request.exclude_uri) if request.exclude_uri else None
    limit, scanned = request.node_limit or 10_000, 0
    matches: list[Json] = []
    for node in chain([top], top.walk() if request.level_limit is None else top.walk(request.level_limit + 1)):
        if node.text and (node is top or not _is_hidden(node)) and not (left_out and within(node.uri, left_out)):
            scanned += 1
            with suppress(NotFound):
                lines = islice(pattern.matches(node.text()), limit - len(matches))
                matches += [{"line": number, "uri": node.uri, "content": line} for number, line in lines]
        if len(matches) == limit:
            break
    return {"matches": matches, "count": len(matches), "match_count": len(matches), "files_scanned": scanned}


def _ls(tree: Tree, request: ListRequest) -> tuple[list[Any], bool]:
    top = tree.at(request.uri, "directory")
    if top.text:
        raise InvalidArgument(f"uri: {request.uri!r:.300} is a file; read it with /api/v1/content/read")
    below = top.walk() if request.recursive else top.walk(1)
    nodes = (node for node in below if request.show_all_hidden or not _is_hidden(node))
    if request.sort_by:
        ordered = sorted(nodes, key=lambda node: node.uri if request.sort_by == "name" else node.changed_at)
        nodes = (node for node in ordered[:: -1 if request.sort_order == "desc" else 1])
    limit = request.limit or request.node_limit
    page = list(islice(nodes, request.offset, request.offset + limit + 1))
    return [node.uri if request.simple else _entry(node, top, request) for node in page[:limit]], len(page) > limit


def _entry(node: Node, top: Node, request: ListRequest) -> Json:
    """Only a memory has a size: the other files are made when they are read."""
    path = node.uri.removeprefix(top.uri).removeprefix("/")
    entry = {"uri": node.uri, "size": len(node.abstract.encode()), "isDir": node.text is None}
    entry |= {"modTime": node.changed_at or iso_time(0)} | ({"rel_path": path} if request.recursive else {})
    if request.output == "agent":
        return entry | {"abstract": node.abstract[: request.abs_limit]}
    name = path.rpartition("/")[2] if request.recursive else path
    return entry | {"name": name, "mode": _FILE_MODE if node.text else _DIRECTORY_MODE}
