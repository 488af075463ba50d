"""A provider refuses a whole request for one image that is too large, empty, or not of a type that it takes.

Tools make such images, as a screenshot of a long page, an SVG, or a JPEG saved under a PNG's name. So a wrong type is
put right, and any other such image gives way to a notice. OpenAI scales a large image down, and Anthropic does not.

In OpenAI's chat format, litellm also takes other kinds of file in an `image_url`. Those are left alone.
"""

from turnkeep.core.formats.base import text_at
from turnkeep.core.messages.media import image_size, image_type
from turnkeep.core.values import Json

IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_MOST_ANTHROPIC_CHARS = 10 * 2**20  # of base64
_LONGEST_ANTHROPIC_SIDE = 8000
_OTHER_TYPE = "it is no JPEG, PNG, GIF or WebP"
_OTHER_FILES = ("data:application/pdf", "data:text/plain", "data:audio/", "data:video/")
_BASE64 = ";base64,"
_MARKUP = ("PD94bW", "PHN2Zy", "PCFET0", "PCFkb2", "PGh0bW")  # how XML, SVG and a web page begin, in base64


def with_usable_images(holder: Json, key: str = "content") -> Json:
    """A rendered message, or a result in one, with only images that its provider takes. `key` has its blocks."""
    if type(holder.get(key)) is not list:
        return holder
    return {**holder, key: [_usable(block) for block in holder[key]]}


def usable_url(url: str) -> str | None:
    """An image's URL with the right type, or None if it holds no image that OpenAI takes. A link is left alone."""
    if not url.startswith("data:"):
        return url
    head, _, data = url.partition(_BASE64)
    claimed = head.removeprefix("data:")
    media_type = _type_of(data, claimed)
    if media_type is None:
        return None
    return url if media_type == claimed else f"data:{media_type}{_BASE64}{data}"


def _usable(block: Json) -> Json:
    match block.get("type"):
        case "tool_result":
            return with_usable_images(block)
        case "image" if text_at(block.get("source"), "type") == "base64":
            return _for_anthropic(block)
        case "image_url" if _holds_another_file(block):
            return block
        case "image_url" if isinstance(block.get("image_url"), dict):
            url = usable_url(text_at(block["image_url"], "url"))
            return {**block, "image_url": {**block["image_url"], "url": url}} if url else _notice(_OTHER_TYPE)
        case "image_url" | "input_image" if text_at(block, "image_url"):
            url = usable_url(block["image_url"])
            text_type = "text" if block["type"] == "image_url" else "input_text"
            return {**block, "image_url": url} if url else _notice(_OTHER_TYPE, text_type)
    return block


def _holds_another_file(block: Json) -> bool:
    url = text_at(block, "image_url") or text_at(block.get("image_url"), "url")
    return url.startswith(_OTHER_FILES)


def _for_anthropic(block: Json) -> Json:
    source = block["source"]
    data = text_at(source, "data")
    media_type = _type_of(data, text_at(source, "media_type"))
    if media_type is None:
        return _notice(_OTHER_TYPE)
    if len(data) > _MOST_ANTHROPIC_CHARS:
        return _notice("it is over 10 MB")
    if max(image_size(data) or (0,)) > _LONGEST_ANTHROPIC_SIDE:
        return _notice(f"a side is over {_LONGEST_ANTHROPIC_SIDE} pixels")
    return {**block, "source": {**source, "media_type": media_type}}


def _type_of(data: str, claimed: str) -> str | None:
    """By its own bytes, or else as `claimed`. None unless providers take that type."""
    if not data or data.startswith(_MARKUP):
        return None
    return image_type(data) or (claimed if claimed in IMAGE_TYPES else None)


def _notice(reason: str, text_type: str = "text") -> Json:
    return {"type": text_type, "text": f"[image not shown: {reason}]"}
