"""Which search hits a session's prompts were given lately, so that no process gives them again too soon."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.requests import Ask

_MOST_HITS = 1000  # the newest are kept


class GivenHits(NamedTuple):
    head: int
    names: frozenset[str]


@dataclass(frozen=True)
class ReadGivenHits(Ask[GivenHits]):
    """Those that were given `within` the last so many messages."""

    within: int


@dataclass(frozen=True)
class NoteGivenHits(Ask[None]):
    """Adds these, and forgets those that were not given `within` the last so many messages."""

    names: tuple[str, ...]
    within: int


def read_given_hits(session: OpenSession, request: ReadGivenHits) -> GivenHits:
    return GivenHits(session.state.head, frozenset(name for name, _ in _recent(session, request.within)))


def note_given_hits(session: OpenSession, request: NoteGivenHits) -> None:
    state = session.state
    given = [*_recent(session, request.within), *((name, state.head) for name in request.names)]
    session.store.note_read(state.version, replace(state.meta, given_hits=tuple(given[-_MOST_HITS:])))


def _recent(session: OpenSession, within: int) -> list[tuple[str, int]]:
    state = session.state
    return [(name, head) for name, head in state.meta.given_hits if head <= state.head < head + within]
