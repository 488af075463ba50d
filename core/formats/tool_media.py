"""OpenAI chat refuses an image or a file in a tool's message, so a context shows those in a user message after it."""

from itertools import groupby

from turnkeep.core.values import Json

_MEDIA = ("image_url", "file")
MOVED = "[The tool's attachments follow.]"


def with_media_after_results(messages: list[Json]) -> list[Json]:
    """The messages of one unit. All the results of a reply must stand together, so their media follow the last."""
    if not any(map(_media_in, messages)):
        return messages
    moved: list[Json] = []
    for _, run in groupby(messages, key=lambda message: message["role"]):
        media: list[Json] = []
        for message in run:
            blocks = _media_in(message)
            if blocks:
                media += blocks
                words = [block for block in message["content"] if block.get("type") not in _MEDIA]
                message = {**message, "content": [*words, {"type": "text", "text": MOVED}]}
            moved.append(message)
        if media:
            moved.append({"role": "user", "content": media})
    return moved


def _media_in(message: Json) -> list[Json]:
    if message["role"] != "tool" or not isinstance(message.get("content"), list):
        return []
    return [block for block in message["content"] if block.get("type") in _MEDIA]
