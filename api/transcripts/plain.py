"""Messages as a provider takes them: a list, one on each line, or inside a request or an export."""

from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FORMATS
from turnkeep.core.formats.base import expect
from turnkeep.transcripts.entries import Entry, Found, text_or_none, usage_or_none
from turnkeep.transcripts.lines import KINDS_READ, Value, records_of

# The order in which formats are tried, where nothing in the file suggests one. Any others come after these.
_LIKELIEST_FIRST = ("openai", "anthropic", "responses")

# OpenAI chat lets these through, because litellm does.
_LIKELY_ANTHROPIC = ("thinking", "redacted_thinking", "document")


def read(values: list[Value]) -> Found:
    wholes = [line for line, value in values if isinstance(value, list) or _list_key(value)]
    if wholes and len(values) > 1:
        raise InvalidArgument(f"line {wholes[0]}: a whole conversation, with more beside it; give each its own file")
    formats = list(dict.fromkeys([*_LIKELIEST_FIRST, *FORMATS]))
    whole = values[0].value if wholes else None
    if not isinstance(whole, dict):
        entries = [Entry(place, record) for place, record in records_of(values)]
    else:
        entries = _request(whole)
        first = _likeliest_format(whole)
        formats.sort(key=lambda format: format != first)
    bodies = [entry.body for entry in entries if isinstance(entry.body, dict)]
    if any(map(_looks_anthropic, bodies)):
        formats.sort(key=lambda format: format != "anthropic")
    elif any(body.get("type") == "message" and "stop_reason" not in body for body in bodies):
        formats.sort(key=lambda format: format != "responses")
    if entries and not any(map(_is_message, bodies)):
        # Responses would take any object with a type, as an item of a kind that is new.
        raise InvalidArgument(f"this is not a kind of file that turnkeep reads. {KINDS_READ}")
    title = text_or_none(whole.get("title")) if isinstance(whole, dict) else None
    return Found(list(map(_with_usage, entries)), formats, "", [], title=title)


def _likeliest_format(request: dict[str, Any]) -> Any:
    """What the request's own fields say of the format of its messages, if they say anything."""
    if "messages" not in request:
        return "responses"
    if request.get("system"):
        return "anthropic"
    return request.get("format")


def _is_message(body: dict[str, Any]) -> bool:
    return "call_id" in body or ("role" in body and bool(body.keys() & {"content", "parts", "tool_calls"}))


def _with_usage(entry: Entry) -> Entry:
    if isinstance(entry.body, dict) and entry.body.get("role") == "assistant":
        return entry._replace(usage=usage_or_none(entry.body.get("usage")))
    return entry


def _list_key(value: Any) -> str | None:
    if not isinstance(value, dict) or value.keys() & {"role", "call_id"}:
        return None
    return next((key for key in ("messages", "input") if key in value), None)


def _request(request: dict[str, Any]) -> list[Entry]:
    key, system_key = ("messages", "system") if "messages" in request else ("input", "instructions")
    messages = request[key]
    if key == "input" and isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    entries = [Entry(f"{key}[{index}]", message) for index, message in enumerate(expect(messages, list, (key,)))]
    system = request.get(system_key)
    if system:
        entries.insert(0, Entry(system_key, {"role": "system", "content": system}))
    return entries


def _looks_anthropic(body: dict[str, Any]) -> bool:
    blocks = body["content"] if isinstance(body.get("content"), list) else []
    return any(isinstance(block, dict) and block.get("type") in _LIKELY_ANTHROPIC for block in blocks)
