"""An estimate of the memory that a session's messages take."""

from turnkeep.core.messages.turns import Timeline

_COPIES = 2  # the body, and what a part or a rendering has cut from it, such as an image's data
_OBJECT_BYTES = 2000  # of the objects around one message


class Weigher:
    """Weighs a timeline as it grows, and so looks at each message once."""

    def __init__(self) -> None:
        self._timeline: Timeline | None = None
        self._count = 0
        self._bytes = 0

    def weigh(self, timeline: Timeline) -> int:
        if timeline is not self._timeline:
            self._timeline, self._count, self._bytes = timeline, 0, 0
        messages = timeline.messages
        while self._count < len(messages):
            self._bytes += _COPIES * messages[self._count].size + _OBJECT_BYTES
            self._count += 1
        return self._bytes
