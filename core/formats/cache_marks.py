"""Marks for Anthropic's prompt cache, which caches a request only up to a block that is marked.

A request may have four marks, those on its tools included. One that lasts an hour may not follow one that lasts five
minutes, in the order tools, system text, messages. A call that a program made, and its result, may have none.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from turnkeep.core.values import Json

_MOST_MARKS = 4
_MARKABLE = ("text", "image", "document", "tool_use", "tool_result")


def with_cache_breakpoints(system: Any, messages: list[Json], tools: Sequence[Any] = ()) -> tuple[Any, list[Json]]:
    """Marks the end of the request, the system text, and where the last request ended, as far as there is room.

    These replace the host's own marks, and last as long as those did. The arguments are left as they are.
    """
    blocks = [block for message in messages for block in blocks_of(message["content"])]
    tool_marks = _marks_on(tools)
    message_mark = _mark_like(_marks_on(blocks), tool_marks)
    system_mark = _mark_like([*_marks_on(blocks_of(system or [])), message_mark], tool_marks)
    programmatic = {block["id"] for block in blocks if block["type"] == "tool_use" and _has_program_caller(block)}

    marked_system = [_unmarked(block) for block in blocks_of(system or [])]
    contents = [[_unmarked(block) for block in blocks_of(message["content"])] for message in messages]
    last_reply = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    wanted = [(contents, message_mark), ([marked_system], system_mark), (contents[:last_reply], message_mark)]
    room = _MOST_MARKS - len(tool_marks)
    for candidates, mark in wanted:
        block = _last_markable(candidates, programmatic)
        if block and room > 0 and "cache_control" not in block:
            block["cache_control"] = dict(mark)
            room -= 1
    marked = [{**message, "content": content} for message, content in zip(messages, contents, strict=True)]
    return marked_system or system, marked


def with_newest_marks(system: list[Any], messages: list[Json], tools: Sequence[Any]) -> list[Json]:
    """The messages less the oldest of the host's own marks, if they have piled up to more than a request may have.

    `system` is the content of each system message. Its marks stay, and so do those on `tools`.
    """
    marked = [
        (index, position)
        for index, message in enumerate(messages)
        if type(message["content"]) is list
        for position, block in enumerate(message["content"])
        if ("cache_control" in block or type(block.get("content")) is list) and _marks_in(block)  # few get to the call
    ]
    if not marked:
        return messages
    system_blocks = [block for content in system for block in blocks_of(content)]
    room = _MOST_MARKS - len(_marks_on([*tools, *system_blocks]))
    messages = messages.copy()
    for index, position in reversed(marked):
        content = list(messages[index]["content"])
        room -= _marks_in(content[position])
        if room < 0:
            content[position] = _unmarked(content[position])
            messages[index] = {**messages[index], "content": content}
    return messages


def _marks_in(block: Json) -> int:
    """How many marks a block has, with those inside a result."""
    count = 1 if block.get("cache_control") else 0
    if block["type"] == "tool_result" and type(block.get("content")) is list:
        count += len(_marks_on(block["content"]))
    return count


def blocks_of(content: Any) -> list[Json]:
    """A message's content as a list of blocks."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content)


def _marks_on(holders: Iterable[Any]) -> list[Json]:
    marks = (holder.get("cache_control") for holder in holders if isinstance(holder, dict))
    return [mark for mark in marks if isinstance(mark, dict)]


def _mark_like(marks: list[Json], tool_marks: list[Json]) -> Json:
    """A mark that lasts an hour if one of `marks` does, and the tools' marks allow it."""
    if any(mark.get("ttl") == "1h" for mark in marks) and all(mark.get("ttl") == "1h" for mark in tool_marks):
        return {"type": "ephemeral", "ttl": "1h"}
    return {"type": "ephemeral"}


def _has_program_caller(call: Json) -> bool:
    caller = call.get("caller")
    return isinstance(caller, dict) and caller.get("type") != "direct"


def _last_markable(contents: list[list[Json]], programmatic: set[str]) -> Json | None:
    for blocks in reversed(contents):
        for block in reversed(blocks):
            if block["type"] in _MARKABLE and str(block.get("tool_use_id", block.get("id"))) not in programmatic:
                return block
    return None


def _unmarked(block: Json) -> Json:
    copy = {key: value for key, value in block.items() if key != "cache_control"}
    if block["type"] == "tool_result" and isinstance(block.get("content"), list):
        copy["content"] = [_unmarked(inner) for inner in block["content"]]
    return copy
