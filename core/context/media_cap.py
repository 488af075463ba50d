"""Keeps a context within what providers take of images and files, by their number and by their bytes.

The oldest attachments give way to a notice. As with the cut, one giving way at every append would change every context
near its start, and the prompt cache would never hit. So nothing gives way until a limit is passed, and then enough do
to leave half of it free. And as with the cut, this is a fold over the messages shown, so every process agrees.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from turnkeep.core.messages.media import image_size
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Media, Opaque, Part, Result, Text, attachments_of, message_tokens
from turnkeep.core.messages.turns import Unit
from turnkeep.core.values import encode

MOST_ATTACHMENTS = 50  # Azure's limit. Anthropic's is 100.
MOST_BYTES = 28_000_000  # as they are sent, in base64. Anthropic takes 32 MB, text included.
# Anthropic refuses an image with a longer side than this in a request that has more than so many.
_LARGE_SIDE, _MOST_BESIDE_A_LARGE = 2000, 20

Place = tuple[int, int]  # a message's seq, and an attachment's number in it, from 1


class _Attachment(NamedTuple):
    place: Place
    bytes: int
    is_large: bool


class MediaCap(NamedTuple):
    """Which attachments a context shows, of those in the messages that it has taken in."""

    shown: tuple[_Attachment, ...] = ()
    given_way: Place | None = None  # the newest that has, and so have all before it

    def after(self, messages: Iterable[Message]) -> "MediaCap":
        """The cap once these are in too."""
        cap = self
        for message in messages:
            attachments = attachments_of(message.parts)
            if attachments:
                cap = cap._with(message.seq, attachments)
        return cap

    def applied(self, unit: Unit) -> Unit:
        """The unit with a notice for each attachment that has given way."""
        if self.given_way is None or unit.messages[0].seq > self.given_way[0]:
            return unit
        capped = Unit(unit.is_step)
        for message in unit.messages:
            capped.add(_with_notices(message, self.given_way), is_query=unit.is_anchor)
        return capped

    def _with(self, seq: int, attachments: Sequence[Media]) -> "MediaCap":
        shown = [*self.shown, *(_measured((seq, number), media) for number, media in enumerate(attachments, 1))]
        if _is_within(shown, 1):
            return MediaCap(tuple(shown), self.given_way)
        start = max(1, len(shown) - MOST_ATTACHMENTS)
        # Those of the newest message, which the model has yet to see, give way only if they must.
        while not _is_within(shown[start:], 0.5 if start < len(self.shown) else 1):
            start += 1
        return MediaCap(tuple(shown[start:]), shown[start - 1].place)


def _measured(place: Place, media: Media) -> _Attachment:
    size = image_size(media.url) if media.kind == "image" else None
    return _Attachment(place, len(media.url) or len(encode(media.source)), max(size or (0,)) > _LARGE_SIDE)


def _is_within(shown: Sequence[_Attachment], share: float) -> bool:
    most = _MOST_BESIDE_A_LARGE if any(attachment.is_large for attachment in shown) else MOST_ATTACHMENTS
    return len(shown) <= most * share and sum(attachment.bytes for attachment in shown) <= MOST_BYTES * share


def _with_notices(message: Message, given_way: Place) -> Message:
    attachments = attachments_of(message.parts)
    notices = {
        id(media): f"[… {media.kind} left out; read_history has it as attachment {number} of message {message.id} …]"
        for number, media in enumerate(attachments, 1)
        if (message.seq, number) <= given_way
    }
    if not notices:
        return message
    parts = tuple(_replaced(message.parts, notices))
    return replace(message, tokens=message_tokens(parts), shortened=True).with_parts(parts)


def _replaced(parts: Iterable[Part], notices: dict[int, str]) -> Iterator[Part]:
    """`notices` are by the identity of the Media that they replace."""
    for part in parts:
        if id(part) in notices:
            yield Text(notices[id(part)])
        elif type(part) is Result and any(id(inner) in notices for inner in part.attachments):
            lines = [part.text, *(notices.get(id(inner)) for inner in part.attachments)]
            kept: tuple[Media | Opaque, ...] = tuple(inner for inner in part.attachments if id(inner) not in notices)
            yield replace(part, text="\n".join(filter(None, lines)), slots=(), attachments=kept)
        else:
            yield part
