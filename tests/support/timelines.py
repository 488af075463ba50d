"""Stored messages, made without a store, for tests of the pure rules."""

from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import message_tokens
from turnkeep.core.messages.turns import Timeline


def stored(chat):
    messages, had_query = [], False
    for seq, draft in enumerate(drafts_of(chat, "openai"), 1):
        had_query |= draft.role == "user"
        pinned = draft.fields.get("pinned", draft.role == "system" and not had_query)
        messages.append(
            Message(seq, f"m{seq}", draft.role, "openai", draft.body, message_tokens(draft.parts), 0, pinned=pinned)
        )
    return messages


def timeline(chat):
    return Timeline(stored(chat))
