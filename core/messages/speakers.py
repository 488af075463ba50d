"""Tells apart the authors who share a role, as the people in a group chat do.

A host names an author in a message's `name` or `peer_id`. Neither survives a conversion, and not every provider takes
such a field. So a context in another format opens a user's message with a *label*, such as "Ada: ". A Unit is charged
for its labels in every format, which lets one count of tokens serve all of them.

Replies get none, since a model would learn from them to open its own with a name.
"""

import unicodedata

from msgspec.structs import replace

from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Media, Opaque, Part, Text
from turnkeep.core.text_cache import remembered

_READ_CHARS = 200
_NAME_CHARS = 60


def given_name(message: Message) -> str:
    """Its author's name as the host wrote it, or nothing. The `name` of a tool's call or output is no author's."""
    name = message.peer_id
    if not name and message.body.get("role") == message.role:
        name = message.body.get("name")
    return name if isinstance(name, str) else ""


def plain_name(name: str) -> str:
    """The name on one short line, with nothing in it that could pass for its end."""
    words = "".join(map(_as_in_a_name, name[:_READ_CHARS])).split()
    return " ".join(words)[:_NAME_CHARS].strip()


def label_tokens(message: Message) -> int:
    """The most that `labelled_parts` adds to the message."""
    name = _name_in_label(message)
    return _label_tokens(name) if name else 0


def labelled_parts(message: Message) -> tuple[Part, ...]:
    """Its parts with the label before its first words, or before its attachments if it has no words."""
    parts = message.parts
    name = plain_name(_name_in_label(message))
    if not name:
        return parts
    for index, part in enumerate(parts):
        if type(part) is Text and part.text.strip():
            if part.text.startswith(f"{name}:"):
                return parts
            return (*parts[:index], replace(part, text=f"{name}: {part.text}"), *parts[index + 1 :])
    for index, part in enumerate(parts):
        if isinstance(part, Media | Opaque):
            return (*parts[:index], Text(f"{name}:"), *parts[index:])
    return parts


def _name_in_label(message: Message) -> str:
    """The given name, if the message is a user's and holds more than tool traffic."""
    name = given_name(message)
    if not name or message.role != "user":
        return ""
    if any(isinstance(part, Text | Media | Opaque) for part in message.parts):
        return name[:_READ_CHARS]
    return ""


@remembered(100_000)
def _label_tokens(name: str) -> int:
    """One is added, because the word after the label may be split differently once a space stands before it."""
    return tokens.count(f"{plain_name(name)}: ") + 1


def _as_in_a_name(character: str) -> str:
    """A space for punctuation, which could end the name. Vowel signs and emoji stay: two names may differ by one."""
    if character in "_.@-" or unicodedata.category(character).startswith(("L", "M", "N", "So")):
        return character
    return " "
