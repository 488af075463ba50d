"""Makes what a provider sent fit the types of its requests, where those differ from the types of its replies.

A reply's optional fields are null in a host's `model_dump()`, and left out when turnkeep is given the SDK's object.
A request refuses some of them as null, and requires others even then.
"""

from typing import Any

from turnkeep.core.values import Json

# By the type of a Responses item: the fields that a request requires, though they may be null.
_REQUIRED = {"code_interpreter_call": ("code", "outputs"), "image_generation_call": ("result",)}


def replayed_item(item: Json) -> Json:
    """A Responses item as a request takes it. Most nulls stay: the provider takes them, though its types do not."""
    kind = item.get("type") or ""
    if kind == "custom_tool_call_output" or (kind == "reasoning" and item.get("status") is None):
        return {key: value for key, value in item.items() if key != "status"}
    if kind == "shell_call_output":
        return {**item, "output": [_without(run, "created_by") for run in item["output"]]}
    if kind in _REQUIRED:
        return item | {key: item.get(key) for key in _REQUIRED[kind]}
    return item


def replayed_blocks(holder: Json) -> Json:
    """An Anthropic message, or a block in one, as a request takes it: with no null `caller`, and no cited `file_id`."""
    sent = {key: value for key, value in holder.items() if key != "caller" or value is not None}
    if isinstance(sent.get("citations"), list):
        sent["citations"] = [_without(citation, "file_id") for citation in sent["citations"]]
    if isinstance(sent.get("content"), list):
        sent["content"] = [replayed_blocks(block) if isinstance(block, dict) else block for block in sent["content"]]
    return sent


def _without(holder: Any, field: str) -> Any:
    if not isinstance(holder, dict):
        return holder
    return {key: value for key, value in holder.items() if key != field}
