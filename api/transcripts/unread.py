"""Files of kinds that are not read. Those that are common are refused by name, since some would pass for text."""

from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.transcripts.entries import object_or_empty
from turnkeep.transcripts.lines import KINDS_READ, Value, records_of

_GEMINI_PARTS = {"functionCall", "functionResponse", "function_call", "function_response", "inlineData", "inline_data"}
_BEDROCK_BLOCKS = {"text", "toolUse", "toolResult", "reasoningContent", "image", "document", "cachePoint"}


def refuse_known(values: list[Value]) -> None:
    for _, record in records_of(values):
        record = object_or_empty(record)
        for candidate in (record, *_objects(record.get("messages"))):
            kind = _kind_of(candidate)
            if kind:
                raise InvalidArgument(f"this looks like {kind}, which turnkeep does not read. {KINDS_READ}")


def _kind_of(record: dict[str, Any]) -> str | None:
    if "role" not in record:
        if isinstance(record.get("mapping"), dict):
            return "ChatGPT's export"
        if "chat_messages" in record:
            return "claude.ai's export"
        if record.keys() & {"contents", "chunkedPrompt", "projectHash"}:
            return "a Gemini conversation"
        return None
    if record["role"] == "model" or any(part.keys() & _GEMINI_PARTS for part in _objects(record.get("parts"))):
        return "a Gemini conversation"
    for block in _objects(record.get("content")):
        if len(block) == 1 and block.keys() <= _BEDROCK_BLOCKS:
            return "a Bedrock Converse conversation"
        if "toolCallId" in block:
            return "the Vercel AI SDK's model messages"
    return None


def _objects(value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]
