"""The routes through which OpenViking's hooks and SDK walk the tree: grep, read, ls, abstract and overview."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from turnkeep.core.errors import InvalidArgument, NotFound
from turnkeep.core.messages.message import iso_time
from turnkeep.core.operations.table import API
from turnkeep.core.policies import Count, Request
from turnkeep.core.values import Json, clean, encode
from turnkeep.openviking.grep import Grep
from turnkeep.openviking.names import OVERVIEW
from turnkeep.openviking.search_models import Options, Refused, Uri
from turnkeep.openviking.tree import Node, Tree, within
from turnkeep.server.endpoints import Call, Endpoints
from turnkeep.server.envelope import Answer

routes = Endpoints()

_DIRECTORY_MODE, _FILE_MODE = 0o700, 0o600
_CONTEXT_CHARS = 1000  # of each line beside a match

ContextLines = Annotated[int, Field(ge=0, le=100)]


class GrepRequest(Options):
    uri: Uri
    pattern: Annotated[str, Field(min_length=1, max_length=2000), AfterValidator(clean)]
    case_insensitive: bool = False
    node_limit: Annotated[int, Field(ge=1, le=10_000)] | None = 256
    exclude_uri: Uri | None = None
    level_limit: Count | None = None
    before_context: ContextLines = 0
    after_context: ContextLines = 0
    tags: Refused = None
    include_tags: bool = False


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
    include_abstract: bool | None = Field(default=None, description='Default: if `output` is "agent".')
    include_overview: bool = False
    overview_limit: Count = 4000
    include_tags: bool = False
    tags: Refused = None
    extra_fields: Refused = None


class SummaryRequest(Request):
    uri: Uri


class ReadRequest(Request):
    uri: Uri
    offset: Count = 0
    limit: Annotated[int, Field(ge=-1, le=2**40)] = -1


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


@routes.add("GET", API + "/content/abstract", takes=SummaryRequest, gives=str)
def abstract(call: Call, request: SummaryRequest) -> str:
    """A line about what lies at a URI."""
    return _tree(call).at(request.uri, "resource").abstract_text()


@routes.add("GET", API + "/content/overview", takes=SummaryRequest, gives=str)
def overview(call: Call, request: SummaryRequest) -> str:
    """The overview of a session or an archive, the text of a memory or a message, or else what a folder holds."""
    return _tree(call).at(request.uri, "resource").overview_text()


@routes.add("GET", API + "/fs/ls", takes=ListRequest, gives=list[Any])
def ls(call: Call, request: ListRequest) -> Answer:
    """What lies under a URI."""
    entries, has_more = _ls(_tree(call), request)
    return Answer(encode({"status": "ok", "result": entries, "has_more": has_more}))


def _tree(call: Call) -> Tree:
    return Tree(call.engine, call.caller.owner)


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
                matches += islice(_matches(pattern, node.uri, node.text(), request), limit - len(matches))
        if len(matches) == limit:
            break
    return {"matches": matches, "count": len(matches), "match_count": len(matches), "files_scanned": scanned}


def _matches(pattern: Grep, uri: str, text: str, request: GrepRequest) -> Iterator[Json]:
    lines = []
    if request.before_context or request.after_context:
        lines = text.removesuffix("\n").split("\n")

    def between(first: int, last: int) -> list[Json]:
        numbers = range(max(1, first), min(len(lines), last) + 1)
        return [{"line": number, "content": lines[number - 1][:_CONTEXT_CHARS]} for number in numbers]

    for number, line in pattern.matches(text):
        match: Json = {"line": number, "uri": uri, "content": line}
        if request.before_context:
            match["before_context"] = between(number - request.before_context, number - 1)
        if request.after_context:
            match["after_context"] = between(number + 1, number + request.after_context)
        if request.include_tags:
            match["tags"] = []
        yield match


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
    entry: Json = {"uri": node.uri, "size": 0, "isDir": node.text is None}
    if node.text:
        entry["size"] = len(node.abstract.encode())
    entry |= {"modTime": node.changed_at or iso_time(0)} | ({"rel_path": path} if request.recursive else {})
    if request.include_abstract or (request.include_abstract is None and request.output == "agent"):
        entry["abstract"] = node.abstract[: request.abs_limit]
    if request.include_overview:
        entry["overview"] = "" if node.text else node.overview_text()[: request.overview_limit]
    if request.include_tags:
        entry["tags"] = []
    if request.output == "agent":
        return entry
    name = path.rpartition("/")[2] if request.recursive else path
    return entry | {"name": name, "mode": _FILE_MODE if node.text else _DIRECTORY_MODE}
