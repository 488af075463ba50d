"""What the doctor expects of a session in any store. Each store's check adds what can go wrong in its own medium."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from turnkeep.core import requests
from turnkeep.core.archive.coverage import DAMAGED_DONE, GapFields
from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.store import troubles
from turnkeep.core.store.interface import AskSession, SessionStore
from turnkeep.core.store.records import HintKind
from turnkeep.core.store.troubles import Trouble, note
from turnkeep.core.sync.branches import named_by, serials_of

_ATTEMPTS = 3

RESTORE = (
    "The rest of the session works. If you have a backup, export what is newer, delete the session, and run "
    "`turnkeep copy BACKUP STORE --user USER --session ID`."
)


class CommonCheck(ABC):
    """Most of a Check. It reads the store for itself, since an actor would trust what it remembers."""

    done_name: str  # what an operator knows an archive's Done as
    _session: SessionStore

    def __init__(self, where: str, key: SessionKey, ask: AskSession) -> None:
        self._key = key
        self._ask = ask
        self.where = where
        self.sessions = 1
        self.messages = 0
        self.archives = 0

    @abstractmethod
    def _look_once(self) -> list[Trouble] | None:
        """None if the session was rewound or deleted meanwhile."""

    @abstractmethod
    def _place_of_archive(self, number: int | None) -> str:
        """None stands for all of them."""

    @abstractmethod
    def _place_of_output(self, id: str) -> str: ...

    @abstractmethod
    def _has_hint(self, kind: HintKind) -> bool: ...

    @abstractmethod
    def _holds_reasoning(self, number: int) -> bool: ...

    def _look(self) -> list[Trouble]:
        for _ in range(_ATTEMPTS):
            self._named: set[str] = set()  # the stored outputs that messages name
            self._lost = False  # whether messages may have been
            found = self._look_once()
            if found is not None:
                return found
        return [note(self.where, "The session was rewound or deleted again and again, so it was not checked.")]

    def _history(self, outputs: list[tuple[int, str]]) -> list[Trouble]:
        """The long part, which needs no lock. `outputs` were listed when the live messages were read."""
        state = self._session.state
        self.messages = state.head
        self.archives = state.coverage.count
        return [*self._archives(), *self._markers(), *self._references(state.live.messages), *self._orphans(outputs)]

    def _branches(self, where: str) -> Iterator[Trouble]:
        session = self._session
        branches = session.branches()
        missing = named_by(branches)
        missing -= {message.serial for message in (*session.shelved(missing), *session.state.live.messages)}
        for number in range(session.state.coverage.count, 0, -1):
            if missing:
                missing -= {message.serial for message in session.contents(number).messages}
        for branch in branches:
            lost = len(missing.intersection(serials_of(branch))) if missing else 0
            if lost:
                yield Trouble(where, f"Messages of the branch {branch.id} that are missing: {lost}.", RESTORE)

    def _repair(self, message: requests.Ask[Any]) -> Callable[[], object]:
        return partial(self._ask, self._key, message)

    def _gap(self, where: str, gap: GapFields) -> Trouble:
        _, cause, first, last = gap
        self._lost = True
        if first is None:
            return Trouble(where, f"{cause[0].upper()}{cause[1:]}.", RESTORE)
        which = f"Message {first} is" if first == last else f"Messages {first} to {last} are"
        return Trouble(where, f"{which} missing, or changed since the checksum was written.", RESTORE)

    def _carried(self, log: str) -> Iterator[Trouble]:
        state = self._session.state
        for seq in sorted(set(state.newest_archive.carry) - {message.seq for message in state.live.messages}):
            yield Trouble(
                log,
                f"Message {seq}, which is pinned or the anchor of a cut Turn, is not in the live log.",
                "Copy it back from its archive.",
                self._repair(troubles.RestoreCarried()),
            )

    def _unsettled(self) -> Iterator[Trouble]:
        unsettled = self._session.state.coverage.unsettled
        for archive in unsettled:
            if archive.invalid:
                again = self._repair(requests.Retry(from_archive=archive_id(archive.number)))
                yield Trouble(
                    self._place_of_archive(archive.number),
                    f"Its overview or its {self.done_name} is missing or damaged.",
                    "Have it summarised again. Until then its messages are in context, raw.",
                    again,
                )
        failure = unsettled[0].failure if unsettled else None
        if failure:
            yield Trouble(
                self._place_of_archive(unsettled[0].number),
                f"Summarising it has failed: {failure.cause}.",
                "Check the model's name, URL and key. turnkeep keeps trying, and no message is lost.",
            )
        elif unsettled:
            yield note(
                self._place_of_archive(None),
                f"Archives waiting to be summarised: {len(unsettled):,}.",
                "The daemon, or any Runtime on this store, does that by itself.",
            )

    def _hints(self) -> Iterator[Trouble]:
        if self._session.state.coverage.unsettled and not self._has_hint("work"):
            yield Trouble(
                self.where,
                "It has archives to summarise, but no hint says so.",
                "Leave the hint.",
                self._repair(troubles.LeaveHint("work")),
            )
        if self._session.state.commits_when_idle and not self._has_hint("idle"):
            yield Trouble(
                self.where,
                "It has an idle commit coming, but no hint says so.",
                "Leave the hint.",
                self._repair(troubles.LeaveHint("idle")),
            )

    def _archives(self) -> Iterator[Trouble]:
        archives = self._session.archives
        for number in range(1, self.archives + 1):
            path = self._place_of_archive(number)
            first, expected = archives.meta(number).first_seq, archives.meta(number - 1)
            if first != expected.last_seq + 1:
                self._lost = True
                yield Trouble(
                    path,
                    f"It starts at message {first}, but the archive before it ends at {expected.last_seq}.",
                    RESTORE,
                )
            contents = archives.contents(number, reasoning=False)
            yield from (self._gap(path, gap) for gap in contents.gaps)
            yield from self._references(contents.messages)

    def _markers(self) -> Iterator[Trouble]:
        """Every settled archive lies in the coverage of a good Done."""
        archives = self._session.archives
        unsettled = {archive.number for archive in self._session.state.coverage.unsettled}
        covered_from, found = self.archives + 1, []
        for number in (number for number in range(self.archives, 0, -1) if number not in unsettled):
            path, repair = self._place_of_archive(number), self._repair(troubles.RewriteOverview(number))
            if self._holds_reasoning(number) and not self._session.has_hint("work"):
                found.append(
                    Trouble(
                        path,
                        "It is covered, but still holds private reasoning.",
                        "Remove that.",
                        self._repair(troubles.TidyArchive(number)),
                    )
                )
            if number >= covered_from:
                continue
            done = archives.done(number)
            if done is None or done == DAMAGED_DONE:
                found.append(
                    Trouble(
                        path,
                        f"Its {self.done_name} is missing or damaged, and no later one covers it.",
                        "Write it again, with a built-in overview if its own is gone.",
                        repair,
                    )
                )
                continue
            covered_from = done.coverage[0] if done.coverage else number
            if not archives.meta(number).hidden and archives.overview(number, done) is None:
                found.append(
                    Trouble(
                        path,
                        "Its overview is missing or damaged. Contexts use a later one.",
                        "Write a new one with the built-in summariser.",
                        repair,
                    )
                )
            missing = done.memories - len(archives.memories(number))
            if missing > 0:
                found.append(
                    Trouble(
                        path,
                        f"Memories missing or damaged: {missing}.",
                        f'Summarise again with session.retry("{archive_id(number)}").',
                    )
                )
        yield from reversed(found)  # each overview is built on the one before it

    def _references(self, messages: list[Message]) -> Iterator[Trouble]:
        for message in messages:
            for id in [stored.id for stored in message.stored if stored.id not in self._named]:
                self._named.add(id)
                results = self._session.reader().outputs  # a new one remembers no equal output
                try:
                    results.read(results.meta(id))
                except (Damaged, NotFound):
                    yield Trouble(
                        self._place_of_output(id),
                        f"The stored output of message {message.seq} is missing "
                        "or fails its checksum. Only its preview is left.",
                        RESTORE,
                    )

    def _orphans(self, results: list[tuple[int, str]]) -> Iterator[Trouble]:
        for seq, id in results:
            path = self._place_of_output(id)
            if id not in self._named and self._lost:
                yield note(path, "No message names this stored result. It is kept, as it may be a lost message's.")
            elif id not in self._named:
                yield Trouble(
                    path,
                    "No message names this stored result: a crash came between the two.",
                    "Remove it.",
                    self._repair(troubles.RemoveOrphan(seq, id)),
                )
