"""Summaries that a provider or a client made itself, and put into the conversation in place of earlier messages.

Such a summary may be all that is left of those messages, so it is kept. It often comes in the user's role, but it is
generated text, so it is kept as a note and never quoted as the user's.
"""

import re

from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Opaque

UNREADABLE = "The provider summarised earlier messages here, in a form that only it can read."

# How Claude Code, Codex, pi, LangChain and the providers' SDKs open theirs.
_OPENING = re.compile(
    r"\s*(?:This session is being continued from a previous conversation"
    r"|Another language model started to solve this problem"
    r"|The conversation history before this point was compacted"
    r"|\W{0,3}(?:(?:Here is|This is) a )?summary of (?:the |our )?(?:earlier |previous )?conversation\b"
    r"[^\n:?]{0,30}[:\n]"
    r"|\W{0,3}(?:Previous )?conversation summary\W{0,3}[:\n]"
    r"|<(?:conversation[-_])?summary>)",
    re.IGNORECASE,
)


def handover_in(message: Message) -> str:
    """The summary that `message` holds, or nothing. A provider's is a block of type `compaction`."""
    for part in message.parts:
        if type(part) is Opaque and part.source and part.source.get("type") == "compaction":
            content = part.source.get("content")
            if isinstance(content, str) and content.strip():
                return content
            return UNREADABLE
    if message.message_kind == "checkpoint":
        return "\n".join(part.text for part in message.parts if type(part) is Opaque) or message.text
    if _OPENING.match(message.text):
        return message.text
    return ""
