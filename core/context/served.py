"""Which context a reply answers, so that its signed reasoning is sent back only where it is valid.

The context may be read in one process and the reply appended in another. So a read notes its prefix in the session's
meta, where any process finds it. A prefix seldom changes (see formats/earlier.py), so few reads write anything.

Most providers sign nothing, and their sessions are spared even that. Outside Anthropic's format, nothing is written
until the session shows signed reasoning. Until then, and when the store refuses the write, the reader remembers.
"""

from typing import NamedTuple

from msgspec.structs import replace

from turnkeep.core.formats.base import Format
from turnkeep.core.store.interface import SessionStore


class _Read(NamedTuple):
    """A context that was read, and how far the session had come."""

    format: str
    incarnation: str
    head: int
    prefix: str


class Served:
    """The prefix of the last context that one session gave, in each format."""

    def __init__(self, store: SessionStore) -> None:
        self._store = store
        self._state = store.state
        self._unsaved: _Read | None = None

    def note(self, format: Format, prefix: str) -> None:
        """Notes a context that is about to be given. It raises what the store does, but remembers all the same."""
        state = self._state
        saved = state.meta.served.get(format.name)
        if saved == prefix:
            self._unsaved = None
            return
        self._unsaved = _Read(format.name, state.meta.incarnation, state.head, prefix)
        if (saved or format.signs_reasoning or self._is_signing()) and not state.needs_repair:
            self._store.note_read(state.version, replace(state.meta, served=state.meta.served | {format.name: prefix}))
            self._unsaved = None

    def prefix(self, format: str) -> str | None:
        """That of the context which a reply in `format`, appended now, answers. None if no context has been read."""
        state, read = self._state, self._unsaved
        if read and (read.format, read.incarnation, read.head) == (format, state.meta.incarnation, state.head):
            return read.prefix
        return state.meta.served.get(format)

    def _is_signing(self) -> bool:
        live = self._state.live
        return bool(live.steps) and live.units[live.steps[-1]].signed
