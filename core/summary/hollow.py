"""Tells, in any language, that a summariser's notes are *hollow*: a few words that have little to do with the messages.

"There is nothing to summarise" is hollow. So is a true remark in other words, or in another language than the
conversation's. Hollow notes are therefore not refused. They only do not take the place of what the assistant said.
"""

from collections.abc import Iterator, Sequence

from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call, Opaque, Result, Text
from turnkeep.core.search.terms import pairs, words_in

_FEW_TOKENS = 60
_FAR_LONGER = 50
_SHORTEST_WORD = 4  # shorter ones are in any text of their language


def says_nothing_of(notes: Sequence[str], messages: Sequence[Message]) -> bool:
    """Whether the notes are few, and the messages either have under half of their words or are far longer.

    A long conversation has most of the common words of its language, so there the words alone prove nothing.
    """
    text = "\n".join(notes).casefold()
    if tokens.exceeds(text, _FEW_TOKENS):
        return False
    if sum(message.tokens for message in messages) > _FAR_LONGER * tokens.count(text):
        return True
    words = set(_telling_words(text))
    conversation = "\n".join(_texts(messages)).casefold()
    shared = [word for word in words if word in conversation]
    return not shared or 2 * len(shared) < len(words)


def _telling_words(text: str) -> Iterator[str]:
    """In a script that leaves no spaces, each pair of characters counts as a word."""
    for word, is_unspaced in words_in(text):
        if is_unspaced:
            yield from pairs(word)
        elif len(word) >= _SHORTEST_WORD:
            yield word


def _texts(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        for part in message.parts:
            if isinstance(part, Call):
                yield f"{part.name} {part.arguments}"
            elif isinstance(part, Text | Result | Opaque):
                yield part.text
