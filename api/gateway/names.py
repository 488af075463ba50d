"""The name that a request gives its conversation, in a header of turnkeep's or of the client's own."""

from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.keys import MAX_NAME_CHARS
from turnkeep.server.identity import Headers

# The headers in which clients name a conversation, and the prefix of its session's id. The first that is sent counts.
_CLIENT_IDS = (
    (b"x-claude-code-session-id", "claude-code"),
    (b"thread-id", "codex"),
    (b"x-session-id", "client"),
    (b"session-id", "client"),
    (b"session_id", "client"),
)
_SUB_AGENT = b"x-claude-code-agent-id"


class Name(NamedTuple):
    session_id: str
    is_chosen: bool  # by the user, and not by their client


def name_in(headers: Headers) -> Name | None:
    """Raises InvalidArgument for a bad `X-Turnkeep-Session`."""
    agent = headers.get(_SUB_AGENT, b"").decode("latin-1")[:200]
    suffix = f"-{agent}" if agent else ""
    if b"x-turnkeep-session" in headers:
        try:
            id = unquote_to_bytes(headers[b"x-turnkeep-session"]).decode()
        except UnicodeDecodeError:
            id = ""
        if not id or len(id + suffix) > MAX_NAME_CHARS:
            raise InvalidArgument(f"X-Turnkeep-Session: expected 1 to {MAX_NAME_CHARS} characters in UTF-8")
        return Name(id + suffix, is_chosen=True)
    for header, prefix in _CLIENT_IDS:
        if headers.get(header):
            return Name(f"{prefix}-{headers[header].decode('latin-1')[:200]}{suffix}", is_chosen=False)
    return None
