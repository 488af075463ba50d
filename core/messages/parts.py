"""What a message holds, in terms that no provider owns. Each format parses its messages into these.

`source` is the provider's own block. Rendering to the same format builds on it, so unknown fields survive a repair.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

from turnkeep.core.messages import tokens
from turnkeep.core.messages.media import UNMEASURED_TOKENS, file_tokens, image_tokens
from turnkeep.core.values import Json, Path

Role = Literal["system", "user", "assistant", "tool"]

MESSAGE_TOKENS = 4
TOOL_TOKENS = 4  # a call or a result may become a message of its own in another format
MEDIA_TOKENS = UNMEASURED_TOKENS


class Text(Struct, frozen=True):
    """Words that the message's author wrote."""

    text: str
    source: Json | None = None
    thought: str = ""  # a <think> block that stood before `text`: sent with it, but nothing is derived from it


class Media(Struct, frozen=True):
    """An image, a file or a sound. `url` may be a data URL, and is empty when only one provider can fetch it."""

    kind: Literal["image", "file", "audio"]
    url: str = ""
    name: str = ""
    source: Json | None = None


class Call(Struct, frozen=True):
    """The model's request to run a tool. The Result with the same `id` answers it."""

    id: str
    name: str
    arguments: str  # JSON text, as far as the model managed
    source: Json | None = None
    whole_arguments: str = ""  # what `arguments` were, once they are shortened


class Result(Struct, frozen=True):
    """A tool's output. `text` is the strings at `slots` in the message's body, joined by newlines."""

    id: str
    text: str
    slots: tuple[Path, ...] = ()  # empty once `text` is not what `source` holds
    name: str = ""
    is_error: bool = False
    attachments: tuple["Media | Opaque", ...] = ()
    inline: bool = False  # it came in one part with the call just before it
    source: Json | None = None


class Reasoning(Struct, frozen=True):
    """The model's private thinking. `path` is where it stands in the body; an empty one means the whole body."""

    text: str
    path: Path
    signed: bool = False  # valid only while all before it stays as it was
    source: Json | None = None
    hidden_tokens: int = 0  # what the provider counts for it beyond `text`


class Opaque(Struct, frozen=True):
    """A block that only its own format understands. `text` stands in for it everywhere else."""

    text: str
    source: Json | None = None


class Extra(Struct, frozen=True):
    """The unknown fields at `paths` in the body. They are sent with it, so they are counted, but never read."""

    text: str
    paths: tuple[Path, ...]
    media: int = 0  # how many pieces of encoded data `text` leaves out
    source: None = None


Part = Text | Media | Call | Result | Reasoning | Opaque | Extra


def part_tokens(part: Part) -> int:
    """What one part costs in any format."""
    match part:
        case Text():
            return tokens.count(part.thought + part.text) + 1
        case Opaque():
            return tokens.count(part.text) + 1
        case Reasoning():
            return tokens.count(part.text) + 1 + part.hidden_tokens
        case Call():
            return tokens.count(f"{part.name} {part.arguments}") + TOOL_TOKENS
        case Result():
            return tokens.count(part.text) + TOOL_TOKENS + sum(map(part_tokens, part.attachments))
        case Media(kind="image"):
            return image_tokens(part.url)
        case Media(kind="file"):
            return file_tokens(part.url)
        case Media():
            return MEDIA_TOKENS
        case Extra():
            return tokens.count(part.text) + part.media * MEDIA_TOKENS


def attachments_of(parts: Iterable[Part]) -> list[Media]:
    """The images, files and sounds among `parts`, those of results included. One that is only a charge is none."""
    found: list[Media] = []
    for part in parts:
        if type(part) is Media and part.source != {}:
            found.append(part)
        elif type(part) is Result and part.attachments:
            found += attachments_of(part.attachments)
    return found


def with_hidden_tokens(parts: tuple[Part, ...], hidden_tokens: int) -> tuple[Part, ...]:
    """`parts` with that charge on the first Reasoning, so that it goes if that is left out."""
    for index, part in enumerate(parts):
        if type(part) is Reasoning:
            return (*parts[:index], structs.replace(part, hidden_tokens=hidden_tokens), *parts[index + 1 :])
    return parts


def message_tokens(parts: Iterable[Part]) -> int:
    """What a message costs in any format. A blank one is charged for the words that rendering puts in it."""
    return MESSAGE_TOKENS + max(sum(map(part_tokens, parts)), 3)
