"""The routes through which OpenViking's hooks and SDK recall: find, search, grep, read and ls."""

from collections import Counter
from contextlib import suppress
from itertools import chain, islice
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Query, Response
from pydantic import AfterValidator, BaseModel, Field, model_validator

from turnkeep.aio import AsyncRuntime
from turnkeep.core.errors import InvalidArgument, NotFound
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import iso_time
from turnkeep.core.policies import Count, Positive
from turnkeep.core.requests import Search
from turnkeep.core.results import Hit
from turnkeep.core.search import uris
from turnkeep.core.store.files.layout import OVERVIEW
from turnkeep.core.values import Json, clean, encode
from turnkeep.engine import Engine
from turnkeep.openviking.grep import Grep
from turnkeep.openviking.recall import recalled, rendered
from turnkeep.openviking.tree import Node, Tree, within
from turnkeep.server.common import Caller, CallerOf, RuntimeOf, documented, ok, response
from turnkeep.server.envelope import Answer

router = APIRouter(prefix="/api/v1", tags=["recall"])

_UNSUPPORTED = ("filter", "tags", "since", "until", "image", "image_url")
_DIRECTORY_MODE, _FILE_MODE = 0o700, 0o600

Uri = Annotated[str, Field(max_length=16_384), AfterValidator(clean)]
Limit = Annotated[int, Field(ge=1, le=1000)]


class Narrowed(BaseModel, extra="allow"):
    """Clients send options that mean nothing here. One that would narrow the results is refused, not ignored."""

    @model_validator(mode="after")
    def _no_unknown_filters(self) -> Self:
        for name in _UNSUPPORTED:
            if (self.model_extra or {}).get(name):
                raise ValueError(f"turnkeep cannot search by {name}; leave it out")
        return self


class FindRequest(Narrowed):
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


class GrepRequest(Narrowed):
    uri: Uri
    pattern: Annotated[str, Field(min_length=1, max_length=2000), AfterValidator(clean)]
    case_insensitive: bool = False
    node_limit: Annotated[int, Field(ge=1, le=10_000)] | None = 256
    exclude_uri: Uri | None = None
    level_limit: Count | None = None


class ListRequest(BaseModel):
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


@router.post("/search/find", responses=documented(dict[str, Any]))
async def find(request: FindRequest, caller: CallerOf, runtime: RuntimeOf) -> Response:
    """The caller's memories and messages that best match the query."""
    return ok(_listed(await runtime.workers.run(lambda: _hits(runtime.sync.engine, caller, request))))


@router.post("/search/search", responses=documented(dict[str, Any]))
async def search(request: RecallRequest, caller: CallerOf, runtime: RuntimeOf) -> Response:
    """The same as find. With `mode` "context", also the hits as text for a prompt."""

    def answer() -> Json:
        hits = _hits(runtime.sync.engine, caller, request)
        return _context(hits, request) if request.mode == "context" else _listed(hits)

    return ok(await runtime.workers.run(answer))


@router.post("/search/grep", responses=documented(dict[str, Any]))
async def grep(request: GrepRequest, caller: CallerOf, runtime: RuntimeOf) -> Response:
    """The lines under a URI that match a regular expression."""
    return ok(await runtime.workers.run(lambda: _grep(_tree(runtime, caller), request)))


@router.get("/content/read", responses=documented(str))
async def read(
    uri: Uri,
    caller: CallerOf,
    runtime: RuntimeOf,
    offset: Count = 0,
    limit: Annotated[int, Query(ge=-1, le=2**40)] = -1,
) -> Response:
    """The text at a URI. `offset` and `limit` count lines."""

    def answer() -> str:
        node = _tree(runtime, caller).at(uri, "file")
        if node.text is None:
            raise InvalidArgument(f"uri: {uri!r:.300} is a directory; list it with /api/v1/fs/ls")
        return "\n".join(node.text().split("\n")[offset : None if limit < 0 else offset + limit])

    return ok(await runtime.workers.run(answer))


@router.get("/fs/ls", responses=documented(list[Any]))
async def ls(request: Annotated[ListRequest, Query()], caller: CallerOf, runtime: RuntimeOf) -> Response:
    """What lies under a URI."""
    entries, has_more = await runtime.workers.run(lambda: _ls(_tree(runtime, caller), request))
    return response(Answer(encode({"status": "ok", "result": entries, "has_more": has_more})))


def _tree(runtime: AsyncRuntime, caller: Caller) -> Tree:
    return Tree(runtime.sync.engine, caller.account, caller.user)


def _several(value: str | list[str] | None) -> list[str]:
    return list(filter(None, value if isinstance(value, list) else [value]))


def _hits(engine: Engine, caller: Caller, request: FindRequest) -> list[Hit]:
    if (types := _several(request.context_type)) and "memory" not in types:
        return []
    limit = request.node_limit or request.limit
    asked = Search.of({"q": request.query, "limit": limit, "asking_session_id": request.session_id})
    hits = recalled(engine, *caller[:2], asked, _several(request.target_uri), request.exclude_uris or ())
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
