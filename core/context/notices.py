"""Takes the names of recall tools out of a context's notices, where the request offers the model no such tool."""

import re
from collections.abc import Sequence
from typing import TypeVar

from turnkeep.core.values import decode, encode

T = TypeVar("T")

# A bit stands for each of these in a stored recipe, so their order must stay.
_TOOLS = ("search_history", "read_history", "read_tool_result", "search_tool_result")

# For each tool, the words with which notices point to it, and what is left of them.
_POINTERS = (
    ("search_history", re.compile(r"(Overview of earlier messages); search_history finds them in full"), r"\1"),
    ("read_history", re.compile(r"; read_history has (?:all of|it as attachment) [^…\"]{1,600}…\]"), " …]"),
    ("read_tool_result", re.compile(r"; read_tool_result has all of tr_\w+ …\]"), " …]"),
    ("read_tool_result", re.compile(r"\. Use read_tool_result or search_tool_result on tr_\w+ …\]"), " …]"),
    ("search_tool_result", re.compile(r"(Use read_tool_result) or search_tool_result( on tr_\w+ …\])"), r"\1\2"),
)


def missing_tools(tool_names: Sequence[str]) -> int:
    """A bit for each that is not offered. One counts under a prefix too, as clients name those of an MCP server."""
    return sum(1 << bit for bit, tool in enumerate(_TOOLS) if not any(name.endswith(tool) for name in tool_names))


def without_tools(shown: T, missing: int) -> T:
    """`shown` is a context's messages, or a text in them. `missing` is from `missing_tools`."""
    if not missing:
        return shown
    text = original = encode(shown).decode()
    for tool, pointer, remainder in _POINTERS:
        if missing & (1 << _TOOLS.index(tool)) and tool in text:
            text = pointer.sub(remainder, text)
    if text == original:
        return shown
    changed: T = decode(text.encode())
    return changed
