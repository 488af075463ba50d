"""Checking one session. Its lock is held only while the live log is read."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from turnkeep.core import requests
from turnkeep.core.archive.coverage import DAMAGED_DONE, GapFields
from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.store import troubles
from turnkeep.core.store.files import ids
from turnkeep.core.store.files.checks.branches import branch_troubles
from turnkeep.core.store.files.checks.unreadable import or_unreadable
from turnkeep.core.store.files.disk import Machine, read_optional
from turnkeep.core.store.files.layout import HISTORY, LOG, META, REASONING, session_dir
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.outputs import Outputs
from turnkeep.core.store.files.read_only import LookingDisk
from turnkeep.core.store.files.recovery import Scan, scan
from turnkeep.core.store.files.root import Root
from turnkeep.core.store.files.session_store import FileSessionStore
from turnkeep.core.store.interface import AskSession
from turnkeep.core.store.records import HintKind
from turnkeep.core.store.troubles import Trouble, note

RESTORE = "Restore the session's folder from a backup, if you have one. The rest of the session works."

_ATTEMPTS = 3


class SessionCheck:
    """A Check. It reads the folder for itself, since an actor would trust what it remembers."""

    def __init__(self, root: Root, key: SessionKey, ask: AskSession) -> None:
        self._root = root if root.machine.read_only else Root(root.path, Machine(LookingDisk()))
        self._key = key
        self._ask = ask
        self.where = session_dir(root.path, key)
        self.sessions = 1
        self.messages = 0
        self.archives = 0

    def troubles(self) -> list[Trouble]:
        return or_unreadable(self.where, self._look)

    def _look(self) -> list[Trouble]:
        for _ in range(_ATTEMPTS):
            self._files = files = FileSessionStore(self._root, self._key)
            if not any(files.disk.stamp(f"{files.folder}/{name}") for name in (META, LOG, HISTORY)):
                return []  # it is being made, or was just deleted
            self._named: set[str] = set()  # the stored outputs that messages name
            self._lost = False  # whether messages may have been
            try:
                files.begin()
                found = [*self._log(), *self._unsettled(), *self._hints(), *self._leftovers()]
                found += branch_troubles(files, self._repair(troubles.DropDerived()), RESTORE)
                outputs = files.outputs.ids()
                before = read_meta(files.disk, files.folder)
            finally:
                files.forget()
            self.messages = files.state.head
            self.archives = files.state.coverage.count
            found += [*self._archives(), *self._markers(), *self._references(files.state.live.messages)]
            found += self._orphans(outputs)
            after = read_meta(files.disk, files.folder)
            if (before and before.incarnation) == (after and after.incarnation):
                return found
        return [note(self.where, "The session was rewound or deleted again and again, so it was not checked.")]

    def _repair(self, message: requests.Ask[Any]) -> Callable[[], object]:
        return partial(self._ask, self._key, message)

    def _has_readable_hint(self, kind: HintKind) -> bool:
        hints = self._root.hints
        return hints.read(hints.name(self._key, kind)) is not None

    def _gap(self, where: str, gap: GapFields) -> Trouble:
        _, cause, first, last = gap
        self._lost = True
        if first is None:
            return Trouble(where, f"{cause[0].upper()}{cause[1:]}.", RESTORE)
        which = f"Message {first} is" if first == last else f"Messages {first} to {last} are"
        return Trouble(where, f"{which} missing, or changed since the checksum was written.", RESTORE)

    def _log(self) -> Iterator[Trouble]:
        files, repair = self._files, self._repair(troubles.RepairLog())
        log, meta = f"{files.folder}/{LOG}", read_meta(files.disk, files.folder)
        if not meta:
            yield Trouble(
                f"{files.folder}/{META}",
                "The session's policies are missing or unreadable.",
                "Write the default ones. Set the session's token budget and policies again.",
                repair,
            )
        for gap in files.state.gaps:
            fields = (gap.where, gap.cause, gap.first_seq, gap.last_seq)
            if gap.where == LOG and "missing" in gap.cause:
                yield self._gap(log, fields)
            elif gap.where == HISTORY:
                yield self._gap(files.archives.folder, fields)
            elif gap.where == LOG and fields in files.state.meta.gaps:
                self._lost = True
                yield note(log, "Unreadable bytes were once set aside, in damaged/. They may have been a message.")
            elif meta and fields in meta.gaps:
                yield note(f"{files.folder}/{gap.where}", f"Earlier damage is on record: {gap.cause}.")
        if not files.disk.stamp(log):
            return
        found = scan(read_optional(files.disk, log) or b"", may_be_torn=True) if files.state.needs_repair else Scan()
        has_lost_its_end = any(gap[0] == LOG and gap[3] == files.state.head for gap in files.state.unsaved_gaps)
        if found.damaged_places or (found.torn and has_lost_its_end):
            self._lost = True
            yield Trouble(log, "The live log has lines that cannot be read.", "Set them aside in damaged/.", repair)
        elif has_lost_its_end:
            yield Trouble(log, "The live log has been cut short.", "Put the loss on record.", repair)
        elif found.torn:
            yield Trouble(
                log,
                "The live log ends in an unfinished write, as a crash leaves it.",
                "Set that aside in damaged/.",
                repair,
            )
        elif files.state.needs_repair and meta:
            yield Trouble(log, "A commit or a write was cut short.", "Write the live log afresh.", repair)
        for seq in sorted(
            set(files.state.newest_archive.carry) - {message.seq for message in files.state.live.messages}
        ):
            yield Trouble(
                log,
                f"Message {seq}, which is pinned or the anchor of a cut Turn, is not in the live log.",
                "Copy it back from its archive.",
                self._repair(troubles.RestoreCarried()),
            )

    def _unsettled(self) -> Iterator[Trouble]:
        archives, unsettled = self._files.archives, self._files.state.coverage.unsettled
        for archive in unsettled:
            if archive.invalid:
                again = self._repair(requests.Retry(from_archive=archive_id(archive.number)))
                yield Trouble(
                    archives.path(archive.number),
                    "Its overview or its .done is missing or damaged.",
                    "Have it summarised again. Until then its messages are in context, raw.",
                    again,
                )
        failure = unsettled[0].failure if unsettled else None
        if failure:
            yield Trouble(
                archives.path(unsettled[0].number),
                f"Summarising it has failed: {failure.cause}.",
                "Check the model's name, URL and key. turnkeep keeps trying, and no message is lost.",
            )
        elif unsettled:
            yield note(
                archives.folder,
                f"Archives waiting to be summarised: {len(unsettled):,}.",
                "The daemon, or any Runtime on this store, does that by itself.",
            )

    def _hints(self) -> Iterator[Trouble]:
        files = self._files
        if files.state.coverage.unsettled and not self._has_readable_hint("work"):
            yield Trouble(
                files.folder,
                "It has archives to summarise, but no hint in unsettled/ says so.",
                "Leave the hint.",
                self._repair(troubles.LeaveHint("work")),
            )
        if files.state.commits_when_idle and not self._has_readable_hint("idle"):
            yield Trouble(
                files.folder,
                "It has an idle commit coming, but no hint in unsettled/ says so.",
                "Leave the hint.",
                self._repair(troubles.LeaveHint("idle")),
            )

    def _leftovers(self) -> Iterator[Trouble]:
        files = self._files
        if files.has_unfinished_archive():
            yield Trouble(
                files.archives.folder,
                "A crash has left half an archive, which was never in use.",
                "Remove it.",
                self._repair(troubles.RemoveUnfinishedArchive()),
            )
        listed = files.archives.count_by_listing()
        if listed > files.state.coverage.count:
            self._lost = True
            yield Trouble(
                files.archives.path(listed),
                f"It is not read: {archive_id(files.state.coverage.count + 1)} is missing before it.",
                RESTORE,
            )
        unindexed: list[int] = []

        def read(number: int) -> tuple[()]:
            unindexed.append(number)
            return ()

        ids.IdIndex(files.disk, files.folder, files.state.coverage.count, read)
        path = f"{files.folder}/{ids.FILE}"
        if 1 in unindexed and files.disk.stamp(path):
            yield Trouble(
                path,
                "The index of message ids is damaged.",
                "Remove it. It is made again when needed.",
                self._repair(troubles.DropDerived()),
            )

    def _archives(self) -> Iterator[Trouble]:
        archives = self._files.archives
        for number in range(1, self.archives + 1):
            path, first, expected = archives.path(number), archives.meta(number).first_seq, archives.meta(number - 1)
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
        """Every settled archive lies in the coverage of a good `.done`."""
        files, archives = self._files, self._files.archives
        unsettled = {archive.number for archive in files.state.coverage.unsettled}
        covered_from, found = self.archives + 1, []
        for number in (number for number in range(self.archives, 0, -1) if number not in unsettled):
            path, repair = archives.path(number), self._repair(troubles.RewriteOverview(number))
            if files.disk.stamp(f"{path}/{REASONING}") and not files.has_hint("work"):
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
                        "Its .done is missing or damaged, and no later one covers it.",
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
                results = Outputs(self._files.disk, self._files.folder)  # a new one remembers no equal output
                try:
                    results.read(results.meta(id))
                except (Damaged, NotFound):
                    yield Trouble(
                        f"{results.folder}/{id}",
                        f"The stored output of message {message.seq} is missing "
                        "or fails its checksum. Only its preview is left.",
                        RESTORE,
                    )

    def _orphans(self, results: list[tuple[int, str]]) -> Iterator[Trouble]:
        for seq, id in results:
            path = f"{self._files.outputs.folder}/{id}"
            if id not in self._named and self._lost:
                yield note(path, "No message names this stored result. It is kept, as it may be a lost message's.")
            elif id not in self._named:
                yield Trouble(
                    path,
                    "No message names this stored result: a crash came between the two.",
                    "Remove it.",
                    self._repair(troubles.RemoveOrphan(seq, id)),
                )
