"""Takes the names of recall tools out of a context's notices, where the request offers the model no such tool."""

import re
from collections.abc import Sequence

from turnkeep.core.values import Json, decode, encode

# For each tool, the words with which notices point to it, and what is left of them.
_POINTERS = (
    ("search_history", re.compile(r"(Overview of earlier messages); search_history finds them in full"), r"\1"),
    ("read_history", re.compile(r"; read_history has (?:all of|it as attachment) [^…\"]{1,600}…\]"), " …]"),
    ("read_tool_result", re.compile(r"; read_tool_result has all of tr_\w+ …\]"), " …]"),
    ("read_tool_result", re.compile(r"\. Use read_tool_result or search_tool_result on tr_\w+ …\]"), " …]"),
    ("search_tool_result", re.compile(r"(Use read_tool_result) or search_tool_result( on tr_\w+ …\])"), r"\1\2"),
)


def without_missing_tools(messages: list[Json], tool_names: Sequence[str]) -> list[Json]:
    """A tool counts as offered under a prefix too, as clients name those of an MCP server."""
    text = original = encode(messages).decode()
    for tool, pointer, remainder in _POINTERS:
        if tool in text and not any(name.endswith(tool) for name in tool_names):
            text = pointer.sub(remainder, text)
    if text == original:
        return messages
    changed: list[Json] = decode(text.encode())
    return changed
