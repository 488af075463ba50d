"""Finding the messages that a store should have, and has not."""

from collections.abc import Iterable

from turnkeep.core.archive.coverage import GapFields
from turnkeep.core.messages.message import Message

MISSING = "messages are missing or unreadable"


def missing_messages(found: Iterable[Message], where: str, first_seq: int, last_seq: int | None) -> list[GapFields]:
    """One gap for each run of seqs that is missing from `first_seq` on."""
    gaps: list[GapFields] = []
    expected = first_seq
    for message in found:
        if message.seq > expected:
            gaps.append((where, MISSING, expected, message.seq - 1))
        expected = max(expected, message.seq + 1)
    if last_seq is not None and expected <= last_seq:
        gaps.append((where, MISSING, expected, last_seq))
    return gaps
