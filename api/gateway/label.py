"""What the gateway knows of a session. It is kept in the session's metadata, so that every replica knows the same."""

import hashlib
from typing import Any

import msgspec

from turnkeep.core.values import Json, encode

KEY = "gateway"
UNANSWERED = "none"


class Label(msgspec.Struct, frozen=True, omit_defaults=True):
    """Its strings are digests and ids, so it holds none of the conversation's text."""

    system: str = ""  # of how the agent's system prompt begins
    tools: str = ""  # of the names of its tools
    first_reply: str = ""  # only if others open alike. UNANSWERED: the first call failed, and may be retried here.
    note: str = ""  # of how the client's passing note begins
    churn: int = 0  # rises when the client rewrites its history, and falls when it does not
    budget: int = 0  # the last that was given to the session to plan commits by
    fitted_from: int = 0  # how many messages the first fitted request had, where thinking may be signed
    masks_from: str = ""  # the session from which this one's messages came, if they have had a text redacted there

    @classmethod
    def of(cls, metadata: Json) -> "Label":
        try:
            return msgspec.convert(metadata.get(KEY, {}), cls)
        except msgspec.ValidationError:  # a host has put something else there
            return cls()

    def written_into(self, metadata: Json) -> Json:
        return metadata | {KEY: msgspec.json.decode(encode(self))}


def digest(*values: Any) -> str:
    return hashlib.blake2b(encode(values), digest_size=6).hexdigest()
