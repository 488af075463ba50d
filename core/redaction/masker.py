"""Puts a mask wherever one text stands in a message, and leaves a message that its provider still takes."""

import re
from collections.abc import Iterator
from typing import Any

from turnkeep.core.values import Json, decode, to_text

_MASKS = ("███", "***", "xxx")  # for a text that the usual mask could spell again
_USUAL_MASK = "[redacted]"

# A provider goes by the values of these keys, or they hold encoded bytes. Either way a mask would break the message.
_STRUCTURAL: frozenset[str] = frozenset().union(
    ("role", "type", "status", "tool_status", "name", "tool_name", "media_type", "format", "detail"),
    ("id", "tool_call_id", "tool_use_id", "call_id", "tool_id", "approval_request_id"),
    ("signature", "encrypted_content"),
)
# The blocks that have no "type" to be known by. Any other object without one is the user's own data.
_UNTYPED_BLOCKS = frozenset({"function", "function_call", "image_url", "input_audio", "file"})
# Below these is the user's own data, in which no key has a meaning.
_DATA = frozenset({"input", "tool_input", "arguments", "tool_output", "metadata", "json", "args"})
# The fields of a message that hold a provider's blocks. Any other is the host's own data, however it looks.
_BLOCK_FIELDS: frozenset[str] = frozenset().union(
    ("content", "parts", "tool_calls", "function_call", "tools", "audio", "images", "annotations", "extra_content"),
    ("reasoning_details", "reasoning_items", "thinking_blocks", "provider_specific_fields", "provider_data"),
)

_LEAST_MEANINGFUL_NUMBER = 10_000  # a smaller one in a provider's own field is an index or a count

_SHORT_ESCAPES = {'"': '"', "/": "/", "\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_ESCAPE = r"\\{1,7}"  # JSON in a string of JSON has more backslashes: up to 7, at three levels
_BACKSLASHES_AND_ONE_MORE = re.compile(r"(\\*)([^\\]|$)")
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,[\w+/=-]*")


class Masker:
    """For one text, as it is written and as JSON escapes it. What does not hold it comes back equal."""

    def __init__(self, text: str) -> None:
        self.plain = text
        self.pattern = re.compile("".join(_pattern_of(*pair) for pair in _BACKSLASHES_AND_ONE_MORE.findall(text)))
        self._mask = _USUAL_MASK
        if text in _USUAL_MASK or text.startswith("]") or text.endswith("[") or "ed]" in text or "[re" in text:
            self._mask = next((mask for mask in _MASKS if mask[0] not in text), _USUAL_MASK)

    def text(self, text: str) -> str:
        return self.pattern.sub(self._mask, text)

    def raw(self, data: bytes) -> bytes:
        """For bytes that may be damaged."""
        return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def data(self, value: Any) -> Any:
        """Any JSON value. Keys are masked too, and a number that holds the text becomes a string."""
        if isinstance(value, dict):
            return {self.text(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if isinstance(value, str):
            return self._string(value)
        if type(value) in (int, float) and self.pattern.search(str(value)):
            return self.text(str(value))
        return value

    def body(self, body: Json) -> Json:
        """A message in any format, or a block of one."""
        return {key: self._field(body, key, value) for key, value in body.items()}

    def _field(self, block: Json, key: str, value: Any) -> Any:
        if key == "name" and block.get("role") in ("user", "assistant", "system") and isinstance(value, str):
            return "anonymous" if self.pattern.search(value) else value  # a speaker's name may have no brackets
        if isinstance(value, str) and (key in _STRUCTURAL or _is_encoded(block, key)):
            return value
        if key in _DATA or (isinstance(value, dict) and "type" not in value and key not in _UNTYPED_BLOCKS):
            return self.data(value)
        if "role" in block and key not in _BLOCK_FIELDS and isinstance(value, dict | list):
            return self.data(value)
        if type(value) is int and value >= _LEAST_MEANINGFUL_NUMBER:
            return self.data(value)
        return self._inside(value)

    def _inside(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self.body(value)
        if isinstance(value, list):
            return [self._inside(item) for item in value]
        if isinstance(value, str) and not _DATA_URL.fullmatch(value):
            return self._string(value)
        return value

    def _string(self, text: str) -> str:
        """One that was JSON, as arguments are, stays JSON."""
        masked = self.text(text)
        if masked == text:
            return text
        value = _json_in(text)
        if value is None or _json_in(masked) is not None:
            return masked
        inner = self.data(value)
        if inner != value and not self.pattern.search(to_text(inner)):
            return to_text(inner)
        return to_text({self._mask: masked})  # the text took in some of the JSON's own punctuation


def _is_encoded(block: Json, key: str) -> bool:
    """Whether the field `key` holds the bytes of a file, or of reasoning, in base64."""
    is_media = block.get("type") in ("base64", "redacted_thinking") or "format" in block
    return key == "file_data" or (key == "data" and is_media)


def strings_in(value: Any) -> Iterator[str]:
    """Every key, string and number of a JSON value, and those of any JSON that a string holds."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from strings_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)
    elif isinstance(value, str):
        yield value
        yield from strings_in(_json_in(value))
    elif type(value) in (int, float):
        yield str(value)


def _json_in(text: str) -> Any:
    """The object or array that `text` spells, if it does. One that is nested absurdly deep counts as plain text."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value = decode(text.encode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return None if _is_deeper(value, 100) else value


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)


def _pattern_of(backslashes: str, character: str) -> str:
    """The group is atomic, or a text with many backslashes could be matched in countless ways."""
    before = rf"\\{{{len(backslashes)},{8 * len(backslashes)}}}" if backslashes else ""
    if not character:
        return before
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    forms = [re.escape(character), "".join(f"{_ESCAPE}u(?i:{unit})" for unit in units)]
    if character in _SHORT_ESCAPES:
        forms.append(_ESCAPE + _SHORT_ESCAPES[character])
    return f"(?>{before}(?:{'|'.join(forms)}))"
