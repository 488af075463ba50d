"""What a provider says that a request used: reading it from each provider's shape, and adding it up.

Inside turnkeep, usage is a plain dict with the names of `FIGURES`. One that is 0 is left out. That dict is itself a
shape that `usage_of` takes, so it can travel over HTTP.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from turnkeep.core.errors import InvalidArgument

Figures = dict[str, int]

_MOST = 2**40

# Where each figure stands in the shapes of OpenAI, litellm, Anthropic, LangChain, pydantic-ai, Codex and Gemini.
_PLACES = {
    "input_tokens": "prompt_tokens input_tokens prompt_token_count promptTokenCount",
    "output_tokens": "completion_tokens output_tokens candidates_token_count candidatesTokenCount",
    "cached_tokens": "cached_tokens prompt_tokens_details.cached_tokens input_tokens_details.cached_tokens "
    "cache_read_input_tokens input_token_details.cache_read cache_read_tokens cached_input_tokens "
    "prompt_cache_hit_tokens cached_content_token_count cachedContentTokenCount",
    "cache_write_tokens": "cache_write_tokens cache_creation_input_tokens input_token_details.cache_creation "
    "prompt_tokens_details.cache_write_tokens input_tokens_details.cache_write_tokens",
    "reasoning_tokens": "reasoning_tokens completion_tokens_details.reasoning_tokens "
    "output_tokens_details.reasoning_tokens output_tokens_details.thinking_tokens output_token_details.reasoning "
    "details.reasoning_tokens details.thoughts_tokens reasoning_output_tokens thoughts_token_count thoughtsTokenCount",
    "requests": "requests",
    "server_tool_calls": "server_tool_calls server_tool_use.web_search_requests server_tool_use.web_fetch_requests",
}
_PATHS = {name: [place.split(".") for place in places.split()] for name, places in _PLACES.items()}

FIGURES = tuple(_PLACES)


def usage_of(given: Any) -> Figures:
    """The figures in an SDK's usage object or its dict. `input_tokens` includes the cached ones.

    A figure that is no count is taken as 0, since a provider's fault must not cost the host its reply.
    """
    if not is_usage(given):
        raise InvalidArgument(
            f"usage: expected a provider's usage, with prompt_tokens or input_tokens, got {given!r:.80}"
        )
    figures = {name: _first_count(given, paths) for name, paths in _PATHS.items()}
    if _field(given, "prompt_tokens") is None:
        # Anthropic alone leaves what its cache held out of the input, and Gemini its thoughts out of the output.
        figures["input_tokens"] += _count(_field(given, "cache_read_input_tokens"))
        figures["input_tokens"] += _count(_field(given, "cache_creation_input_tokens"))
        figures["output_tokens"] += _first_count(given, [["thoughts_token_count"], ["thoughtsTokenCount"]])
    passes = _field(given, "iterations")  # Anthropic ran the model several times for this reply
    if isinstance(passes, list) and len(passes) > 1:
        figures["server_tool_calls"] = max(figures["server_tool_calls"], len(passes) - 1)
    figures["requests"] = figures["requests"] or 1
    return {name: count for name, count in figures.items() if count}


def is_usage(given: Any) -> bool:
    """Whether `given` has the shape of a provider's usage, even if its figures are missing."""
    names = [name for [name] in (*_PATHS["input_tokens"], *_PATHS["output_tokens"], *_PATHS["requests"])]
    if isinstance(given, Mapping):
        return not given or any(name in given for name in (*names, "total_tokens"))
    return any(hasattr(given, name) for name in names)


def total(usages: Iterable[Figures | None]) -> Figures:
    """The sum of each figure."""
    sums = Counter[str]()
    for usage in usages:
        if usage:
            sums.update(usage)
    return {name: sums[name] for name in FIGURES if sums[name]}


def _first_count(given: Any, paths: list[list[str]]) -> int:
    for path in paths:
        value = given
        for name in path:
            value = _field(value, name)
        if _count(value):
            return _count(value)
    return 0


def _field(holder: Any, name: str) -> Any:
    if holder is None:
        return None
    if isinstance(holder, dict | Mapping):
        return holder.get(name)
    return getattr(holder, name, None)


def _count(value: Any) -> int:
    if type(value) in (int, float) and 0 < value <= _MOST:
        return int(value)
    return 0
