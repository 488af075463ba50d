"""The routes through which OpenViking's hooks and SDK recall: find and search."""

from collections import Counter
from typing import Any, get_args

from turnkeep.core.errors import NotFound
from turnkeep.core.messages import tokens
from turnkeep.core.operations.table import API
from turnkeep.core.results import Hit
from turnkeep.core.values import Json
from turnkeep.openviking.dedup import Dedup
from turnkeep.openviking.recall import LEVEL, Finder, category_of, rendered
from turnkeep.openviking.search_models import Category, FindRequest, RecallRequest
from turnkeep.openviking.tree import Tree
from turnkeep.server.endpoints import Call, Endpoints

routes = Endpoints()

_CATEGORIES = get_args(Category)


@routes.add("POST", API + "/search/find", takes=FindRequest, gives=dict[str, Any])
def find(call: Call, request: FindRequest) -> Json:
    """The caller's memories and messages that best match the query."""
    return recall(call, RecallRequest.of(dict(request)))


@routes.add("POST", API + "/search/search", takes=RecallRequest, gives=dict[str, Any])
def recall(call: Call, request: RecallRequest) -> Json:
    """The same as find. With `mode` "context", also the hits as text for a prompt."""
    tree = Tree(call.engine, call.caller.owner)
    asking = None
    if request.session_id and request.dedup_turns:
        asking = call.caller.key(request.session_id)
    dedup = Dedup(call.engine, asking, request.dedup_turns)
    hits = Finder(call.engine, tree, request, dedup).hits()
    if request.mode == "context":
        return _context(tree, hits, request, dedup)
    memories = [_listed(tree, hit, request) for hit in hits]  # clients read only these, so messages go there too
    return {"memories": memories, "resources": [], "skills": [], "total": len(hits)}


def _listed(tree: Tree, hit: Hit, request: RecallRequest) -> Json:
    listed = {
        "context_type": "memory",
        "uri": hit.uri,
        "level": LEVEL,
        "score": hit.score,
        "abstract": hit.snippet,
        "tags": [f"memory_type={category_of(hit)}"] if hit.memory_type else [f"role={hit.role}"],
    }
    if request.read_content:
        listed["content"] = _whole_text(tree, hit)
    return listed


def _whole_text(tree: Tree, hit: Hit) -> str:
    if hit.memory_type or hit.tool_result_id:  # a memory's is whole, and a stored output's preview may lack the match
        return hit.snippet
    try:
        return tree.at(hit.uri, "file").overview_text()
    except NotFound:  # it was removed meanwhile
        return hit.snippet


def _detail(hit: Hit, request: RecallRequest) -> str:
    asked: Any = request.detail
    if isinstance(asked, dict):
        asked = asked.get(category_of(hit))
    if request.read_content or asked in ("overview", "full"):
        return "full"
    return "abstract"


def _context(tree: Tree, hits: list[Hit], request: RecallRequest, dedup: Dedup) -> Json:
    detailed = []
    for hit in hits:
        text = _whole_text(tree, hit) if _detail(hit, request) == "full" else hit.snippet
        detailed.append(hit.model_copy(update={"snippet": text}))
    shown, text = rendered(detailed, request.max_tokens)
    dedup.record([hit for hit, _ in shown])
    entries = [
        {
            "uri": hit.uri,
            "category": category_of(hit),
            "score": hit.score,
            "detail": _detail(hit, request),
            "text": said,
            "origin": "self",
        }
        for hit, said in shown
    ]
    used, found = tokens.count(text), Counter(map(category_of, hits))
    stats = {
        "searched": {name: found[name] for name in _CATEGORIES},
        "candidates": len(hits),
        "returned": len(shown),
        "dropped": len(hits) - len(shown),
        "origins": {"actor_peer": 0, "self": len(hits), "other_peer": 0},
        "max_tokens": request.max_tokens,
        "used_tokens": used,
        "per_entry_cap": request.max_tokens,
        "tier_counts": dict(Counter(entry["detail"] for entry in entries)),
        "fill": {"floor_tokens": used, "overview_upgrades": 0, "full_upgrades": 0, "spare_upgrades": 0},
        "purpose": request.purpose,
        "planned_queries": [request.query],
        "score_threshold": request.score_threshold,
        "detail": None if request.detail == "auto" else request.detail,
        "quotas": request.quotas or dict.fromkeys(_CATEGORIES, request.limit),
        "dedup": dedup.stats(),
        # The rest report on steps that turnkeep does not take, or does not count.
        "excluded": 0,
        "deduped": 0,
        "peer_scope": "all",
        "other_peer_penalties": dict.fromkeys((*_CATEGORIES, "memories"), 0.0),
        "query_expansion": "off",
        "rewrite": "off",
        "rewrite_usage": None,
    }
    return {"entries": entries, "rendered": text, "digest": "", "stats": stats}
