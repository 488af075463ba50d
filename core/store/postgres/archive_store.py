"""Changing the rows of a session's archives.

An event of Phase 2 is a transaction of its own. The events of a SessionStore's frame are only collected here, and the
frame's one transaction stores them with all else that it changes. So nobody ever sees half a commit or half a rewind,
and a crash leaves nothing to repair.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from turnkeep.core import forks
from turnkeep.core.archive.states import Event, Failed, Sealed, Started, State, Summarised, Tidied
from turnkeep.core.errors import Stale
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.interface import Busy
from turnkeep.core.store.postgres.leases import Lease, LeaseKeeper
from turnkeep.core.store.postgres.reader import Archives, PostgresReader
from turnkeep.core.store.postgres.rows import HERE, SessionRows, new_nonce
from turnkeep.core.store.postgres.writing import json_or_null, put_archive, put_summary, remove_reasoning

Changes = list[tuple[Event, State]]

_CLAIMED_SECONDS = 1  # how soon to look again while another worker is making a call
_THIS_ONE = f"{HERE} AND number = %(number)s"


class Frames:
    """The frames that are open in this process, each with the events that its body has sent so far."""

    def __init__(self) -> None:
        self.open: dict[SessionKey, Changes] = {}
        forks.in_child(self, Frames._reset)

    def _reset(self) -> None:
        self.open = {}

    @contextmanager
    def collecting(self, key: SessionKey) -> Iterator[Changes]:
        changes: Changes = []
        if self.open.setdefault(key, changes) is not changes:
            raise Stale("the session's archives are being changed; try again")
        try:
            yield changes
        finally:
            del self.open[key]


class PostgresArchiveStore:
    """An ArchiveStore. Its claim is a lease."""

    def __init__(self, rows: SessionRows, frames: Frames, keeper: LeaseKeeper) -> None:
        self._rows = rows
        self._frames = frames
        self._claim = Lease(rows, "summarising", keeper)
        self._is_in_phase_2 = False

    def reader(self) -> PostgresReader:
        return PostgresReader(self._rows)

    def claim(self) -> bool:
        if self._claim.holder and self._claim.is_still_held():
            return False
        self._claim.release()
        if not self._claim.take():
            raise Busy(_CLAIMED_SECONDS)
        return True

    def release(self) -> None:
        self._claim.release()

    @contextmanager
    def steady(self) -> Iterator[None]:
        """No frame is ever seen half done, so this keeps nothing out. It tells Phase 2's events from a frame's."""
        self._is_in_phase_2 = True
        try:
            yield
        finally:
            self._is_in_phase_2 = False

    def apply(self, incarnation: str, event: Event, state: State) -> None:
        frame = self._frames.open.get(self._rows.key)
        if frame is not None and not self._is_in_phase_2:
            frame.append((event, state))
            return
        rows = self._rows
        if isinstance(event, Tidied):
            is_untidy = f"SELECT has_reasoning OR failure IS NOT NULL FROM turnkeep.archives WHERE {_THIS_ONE}"
            if not rows.value(is_untidy, number=event.number):
                return
        with rows.database.transaction(rows.owner):
            locking = f"UPDATE turnkeep.sessions SET progress = %(nonce)s WHERE {HERE} RETURNING incarnation"
            if rows.value(locking, nonce=new_nonce(rows.clock)) != incarnation:
                raise Stale("the session was rewound or deleted meanwhile; try again")
            if isinstance(event, Sealed):
                raise Stale("the commit that this archive belongs to has been given up")
            if self._has_lost_claim():
                raise Stale("another worker has taken over this session's summaries")
            change_archive(rows, incarnation, event, state)

    def _has_lost_claim(self) -> bool:
        return bool(self._claim.holder) and not self._claim.is_still_held()


def change_archive(rows: SessionRows, incarnation: str, event: Event, state: State) -> None:
    """Puts the event's archive into `state`, inside a transaction that has locked the session."""
    number = event.number

    def update(columns: str, **values: object) -> None:
        rows.run(f"UPDATE turnkeep.archives SET {columns} WHERE {_THIS_ONE}", number=number, **values)

    def drop_reasoning() -> None:
        archives = Archives(rows)
        remove_reasoning(rows, archives.meta(number), archives.meta(number - 1))

    match state:
        case _ if isinstance(event, Started):
            update("started = %(incarnation)s", incarnation=incarnation)
        case "absent":
            rows.run(f"DELETE FROM turnkeep.archives WHERE {_THIS_ONE}", number=number)
        case "pending" if isinstance(event, Sealed):
            put_archive(rows, number, event.meta, event.messages, has_reasoning=event.meta.has_reasoning)
            if event.meta.hidden:
                drop_reasoning()
        case "pending":
            update("started = NULL, failure = NULL, done = NULL, overview = NULL, memories = NULL")
        case "failed" | "invalid":
            failure = event.failure if isinstance(event, Failed) else None
            update("started = NULL, failure = %(failure)b", failure=json_or_null(failure))
        case "completed":
            if isinstance(event, Summarised) and event.summary:
                put_summary(rows, number, event.summary)
            update("started = NULL, failure = NULL, has_reasoning = false")
            drop_reasoning()
