"""The three APIs that the gateway fits, which requests are its own, and how each vendor words an error."""

from typing import NamedTuple

from turnkeep.core.errors import TurnkeepError
from turnkeep.core.formats import FormatName
from turnkeep.core.values import Json, encode
from turnkeep.gateway.settings import Vendor
from turnkeep.server.envelope import Answer, failure
from turnkeep.server.identity import Headers
from turnkeep.server.limits import MAX_BODY_VALUES

PREFIX = "/v1/"


class Protocol(NamedTuple):
    """One API that takes a conversation."""

    format: FormatName
    messages_field: str
    system_field: str | None  # of a system prompt that stands beside the messages
    text_type: str  # of a block of the user's text


PROTOCOLS = {
    "/v1/chat/completions": Protocol("openai", "messages", None, "text"),
    "/v1/responses": Protocol("responses", "input", "instructions", "input_text"),
    "/v1/messages": Protocol("anthropic", "messages", "system", "text"),
}

# How the paths begin of the requests that may hold messages, such as one to count their tokens.
_FAMILIES = PROTOCOLS | {"/v1/conversations": PROTOCOLS["/v1/responses"]}

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class UpstreamUnreachable(TurnkeepError):
    """The provider gave no answer, or only part of one."""

    code = "UNAVAILABLE"
    status = 502
    retryable = True


class NoWebSocket(TurnkeepError):
    """Its status makes a client fall back to HTTP at once."""

    code = "UNIMPLEMENTED"
    status = 426


def vendor_of(path: str, headers: Headers) -> Vendor:
    """Whose API a request is for. Both have `/v1/models`, but only Anthropic's clients name a version."""
    if path.startswith("/v1/messages"):
        return "anthropic"
    if path not in PROTOCOLS and b"anthropic-version" in headers:
        return "anthropic"
    return "openai"


def family_of(path: str) -> Protocol | None:
    """The API in whose format a request may hold messages."""
    return next((protocol for start, protocol in _FAMILIES.items() if path.startswith(start)), None)


def needs_metering(path: str, headers: Headers) -> bool:
    """Whether the daemon must measure a body's JSON before the gateway has it.

    Only a conversation is parsed. One that is too short to hold too many values is left to the gateway, which checks
    the depth of only what is new in it.
    """
    declared = int(headers.get(b"content-length", 0))
    return path in PROTOCOLS and not 0 < declared <= 2 * MAX_BODY_VALUES


def provider_failure(error: TurnkeepError, path: str, headers: Headers) -> Answer:
    """An error of the gateway's own, as the vendor's clients expect one."""
    kind = "api_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    problem: Json = {"type": kind, "message": f"turnkeep: {error.message}"}
    if vendor_of(path, headers) == "anthropic":
        body = {"type": "error", "error": problem}
    else:
        body = {"error": problem | {"param": None, "code": error.code.lower()}}
    return failure(error)._replace(body=encode(body))
