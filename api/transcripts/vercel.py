"""The Vercel AI SDK's UI messages, as `useChat` keeps them, turned into OpenAI chat.

One assistant message holds a whole Turn: `step-start` parts divide its Steps, and a tool part holds both a call and its
result. Messages with nothing but text parts are turnkeep's own as well, and are read as those.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats.base import expect
from turnkeep.core.values import Json, own, to_text
from turnkeep.transcripts.entries import Entry, Found, object_or_empty, text_or_none
from turnkeep.transcripts.lines import Value, records_of

_TYPES = ("step-start", "dynamic-tool", "source-url", "source-document")
_DENIED = "The user did not allow this call."


def read(values: list[Value]) -> Found | None:
    records = list(records_of(values))
    holder = object_or_empty(values[0].value) if len(values) == 1 else {}
    if isinstance(holder.get("messages"), list):
        records = [(f"messages[{index}]", record) for index, record in enumerate(holder["messages"])]
    if not any(_is_ui_message(record) for _, record in records):
        return None
    entries = []
    for_the_screen = Counter[str]()
    for place, record in records:
        try:
            bodies = list(_bodies(expect(own(record), dict, ()), for_the_screen))
        except InvalidArgument as error:
            raise type(error)(f"{place}: {error.message}") from None
        entries += [Entry(place, body, text_or_none(record.get("createdAt"))) for body in bodies]
    listed = ", ".join(f"{count} {kind!r:.40}" for kind, count in for_the_screen.most_common(12))
    notes = [f"Skipped parts that no model is sent: {listed}."] if listed else []
    return Found(entries, ["openai"], "Vercel AI SDK chat", notes, title=text_or_none(holder.get("title")))


def _is_ui_message(record: Any) -> bool:
    record = object_or_empty(record)
    if record.keys() & {"toolInvocations", "experimental_attachments"}:
        return True
    parts = record.get("parts")
    if not isinstance(parts, list) or "seq" in record:
        return False
    for part in map(object_or_empty, parts):
        kind = str(part.get("type"))
        if kind in _TYPES or kind.startswith(("tool-", "data-")) or part.keys() & {"mediaType", "mimeType"}:
            return True
        if kind in ("text", "reasoning") and "state" in part:
            return True
    return False


def _bodies(message: Json, for_the_screen: Counter[str]) -> Iterator[Json]:
    step: list[Json] = []
    for part in _parts(message):
        kind = expect(part.get("type"), str, ("parts", "type"))
        # Where no part marks the next Step, words that follow a call do.
        if kind == "step-start" or (kind in ("text", "reasoning") and step and _is_tool(step[-1])):
            yield from _step(message.get("role"), step)
            step = []
        if kind in ("text", "reasoning", "file") or _is_tool(part):
            step.append(part)
        elif kind != "step-start":
            for_the_screen[kind] += 1
    yield from _step(message.get("role"), step)


def _parts(message: Json) -> list[Json]:
    """In the shape of version 5 and later. Version 4 kept calls and attachments beside the parts."""
    parts = message.get("parts")
    if parts is None:
        calls = expect(message.get("toolInvocations") or [], list, ("toolInvocations",))
        parts = [{"type": "tool-invocation", "toolInvocation": call} for call in calls]
        parts.append({"type": "text", "text": message.get("content")})
    parts = [expect(part, dict, ("parts", index)) for index, part in enumerate(expect(parts, list, ("parts",)))]
    for file in map(object_or_empty, expect(message.get("experimental_attachments") or [], list, ("attachments",))):
        parts.append({**file, "type": "file", "mediaType": file.get("contentType"), "filename": file.get("name")})
    return parts


def _is_tool(part: Json) -> bool:
    return bool(part["type"] == "dynamic-tool" or part["type"].startswith("tool-"))


def _step(role: Any, parts: list[Json]) -> Iterator[Json]:
    """One message, and the results of its calls."""
    blocks, thoughts, calls, results = [], [], [], []
    for part in parts:
        if part["type"] == "text":
            if expect(part.get("text"), str, ("parts", "text")):
                blocks.append({"type": "text", "text": part["text"]})
        elif part["type"] == "reasoning":
            thoughts.append(expect(part.get("text", part.get("reasoning")), str, ("parts", "text")))
        elif part["type"] == "file":
            blocks.append(_file(part))
        else:
            call, output = _tool(part)
            calls.append(call)
            if output is not None:
                results.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    body: Json = {"role": role, "content": blocks or None}
    if len(blocks) == 1 and blocks[0]["type"] == "text":
        body["content"] = blocks[0]["text"]
    if any(thoughts):
        body["reasoning_content"] = "\n".join(thoughts)
    if calls:
        body["tool_calls"] = calls
    if blocks or calls or any(thoughts):
        yield body
    yield from results


def _file(part: Json) -> Json:
    media_type = text_or_none(part.get("mediaType") or part.get("mimeType")) or "application/octet-stream"
    if "url" not in part and "data" in part:
        url = f"data:{media_type};base64,{part['data']}"
    else:
        url = expect(part.get("url"), str, ("parts", "url"))
    name = text_or_none(part.get("filename")) or "file"
    if media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    if url.startswith("data:"):
        return {"type": "file", "file": {"filename": name, "file_data": url}}
    return {"type": "text", "text": f"[{name}]({url})"}  # chat takes no other file by its address


def _tool(part: Json) -> tuple[Json, str | None]:
    """The call, and its output if it has ended."""
    name = part["type"].removeprefix("tool-")
    if "toolInvocation" in part:
        old = object_or_empty(part["toolInvocation"])
        part = old | {"input": old.get("args"), "output": old.get("result")}
        name = part.get("toolName")
    elif name == "dynamic-tool":
        name = part.get("toolName")
    arguments = part.get("input", part.get("rawInput"))
    function = {"name": name, "arguments": _as_text({} if arguments is None else arguments)}
    call = {
        "id": expect(part.get("toolCallId"), str, ("parts", "toolCallId")),
        "type": "function",
        "function": function,
    }
    state = part.get("state")
    if state in ("output-available", "result"):
        return call, _as_text(part.get("output"))
    if state == "output-error":
        return call, f"Error: {_as_text(part.get('errorText', ''))}"
    if state == "output-denied":
        reason = text_or_none(object_or_empty(part.get("approval")).get("reason")) or ""
        return call, f"{_DENIED} {reason}".strip()
    return call, None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_text(value)
