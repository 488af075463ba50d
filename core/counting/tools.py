"""What the host's tool schemas take of a budget.

A tool with `defer_loading` is not shown to the model until a search loads it, so until then it costs nothing.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Opaque, Result
from turnkeep.core.values import encode, own

_DEFERRED = b'"defer_loading":true'


@lru_cache(maxsize=16)
def tools_tokens(schemas: bytes) -> int:
    """What tool schemas, encoded as JSON, take of the budget."""
    return tokens.count(schemas.decode()) if schemas else 0


def schemas_of(tools: list[Any], messages: Iterable[Message]) -> bytes:
    """The tools that the model is shown after `messages`, as JSON."""
    try:
        schemas = encode(tools)
    except (TypeError, RecursionError):  # an SDK's objects, or something that `own` will name
        schemas = encode(own(tools, ("tools",)))
    if _DEFERRED not in schemas:
        return schemas
    loaded = {name for message in messages for name in _loaded_by(message)}
    shown = _shown(own(tools, ("tools",)), loaded)
    return encode(shown) if shown else b""


def _shown(tools: list[Any], loaded: set[str]) -> list[Any]:
    shown = []
    for tool in tools:
        if isinstance(tool, list):
            tool = _shown(tool, loaded)
        elif isinstance(tool, dict):
            function = tool["function"] if isinstance(tool.get("function"), dict) else tool
            is_deferred = tool.get("defer_loading") is True or function.get("defer_loading") is True
            if is_deferred and str(function.get("name")) not in loaded:
                continue
            if isinstance(tool.get("tools"), list):  # a namespace
                tool = tool | {"tools": _shown(tool["tools"], loaded)}
        shown.append(tool)
    return shown


def _loaded_by(message: Message) -> Iterator[str]:
    """The tools that Anthropic's references in `message` stand for.

    OpenAI's search puts whole schemas in its output, which is counted as the message that it is.
    """
    for part in message.parts:
        for block in part.attachments if type(part) is Result else (part,):
            if type(block) is Opaque and "tool_reference" in block.text:
                yield from _references(block.source)


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if value.get("type") == "tool_reference":
            yield str(value.get("tool_name"))
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _references(item)
