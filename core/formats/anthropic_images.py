"""Anthropic refuses a whole request for one image that is too large, empty, or not of the type that it claims.

Tools make such images, as a screenshot of a long page, or a JPEG saved under a PNG's name. So a wrong type is put
right, and any other such image gives way to a notice.
"""

from turnkeep.core.formats.base import text_at
from turnkeep.core.messages.media import image_size, image_type
from turnkeep.core.values import Json

IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_MOST_CHARS = 10 * 2**20  # of base64
_LONGEST_SIDE = 8000


def with_usable_images(holder: Json) -> Json:
    """A message, or a result in one, with only images that Anthropic takes."""
    if type(holder.get("content")) is not list:
        return holder
    return {**holder, "content": [_usable(block) for block in holder["content"]]}


def _usable(block: Json) -> Json:
    if block["type"] == "tool_result":
        return with_usable_images(block)
    if block["type"] != "image" or text_at(block.get("source"), "type") != "base64":
        return block
    source = block["source"]
    data = text_at(source, "data")
    media_type = image_type(data) or source.get("media_type")
    if not data or media_type not in IMAGE_TYPES:
        return _notice("it is no JPEG, PNG, GIF or WebP")
    if len(data) > _MOST_CHARS:
        return _notice("it is over 10 MB")
    if max(image_size(data) or (0,)) > _LONGEST_SIDE:
        return _notice(f"a side is over {_LONGEST_SIDE} pixels")
    return {**block, "source": {**source, "media_type": media_type}}


def _notice(reason: str) -> Json:
    return {"type": "text", "text": f"[image not shown: {reason}]"}
