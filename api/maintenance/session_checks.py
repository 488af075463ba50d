"""Checking one session. Its lock is held only while the live log is read."""

from collections.abc import Callable, Iterator
from functools import partial

from turnkeep.actors import messages as m
from turnkeep.core import requests
from turnkeep.core.archive.coverage import DAMAGED_DONE, GapFields
from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.append import hint_idle
from turnkeep.core.store.files import ids
from turnkeep.core.store.files.disk import Machine, read_optional
from turnkeep.core.store.files.layout import LOG, META, REASONING
from turnkeep.core.store.files.lines import Scan, scan
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.outputs import ToolResults
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.store.files.store import Store
from turnkeep.engine import Engine
from turnkeep.maintenance import mending
from turnkeep.maintenance.findings import RESTORE, Trouble, note
from turnkeep.maintenance.read_only import LookingDisk

_ATTEMPTS = 3


class SessionCheck:
    def __init__(self, engine: Engine, key: SessionKey) -> None:
        self._engine, self._key = engine, key
        self.messages = self.archives = 0

    def troubles(self) -> list[Trouble]:
        """Raises SessionNotFound."""
        for _ in range(_ATTEMPTS):
            store = Store(self._engine.store.root, Machine(LookingDisk()))
            self._files = files = SessionFiles(store, self._key)
            if not any(store.disk.stamp(f"{files.folder}/{name}") for name in (META, LOG, "history")):
                return []  # it is being made, or was just deleted
            self._named: set[str] = set()
            self._lost = False
            try:
                files.lock()
                found = [*self._log(), *self._unsettled(), *self._hints(), *self._leftovers()]
                results, meta = files.results.ids(), read_meta(files.disk, files.folder)
            finally:
                files.forget()
            self.messages, self.archives = files.head, files.coverage.count
            found += [*self._archives(), *self._markers(), *self._references(files.live.messages)]
            found += self._orphans(results)
            after = read_meta(files.disk, files.folder)
            if (meta and meta.incarnation) == (after and after.incarnation):
                return found
        return [note(files.folder, "The session was rewound or deleted again and again, so it was not checked.")]

    def _mend(self, repair: Callable[[SessionFiles], object]) -> Callable[[], object]:
        return partial(self._engine.ask, self._key, m.Inspect(repair))

    def _gap(self, where: str, gap: GapFields) -> Trouble:
        _, cause, first, last = gap
        self._lost = True
        if first is None:
            return Trouble(where, f"{cause[0].upper()}{cause[1:]}.", RESTORE)
        which = f"Message {first} is" if first == last else f"Messages {first} to {last} are"
        return Trouble(where, f"{which} missing, or changed since the checksum was written.", RESTORE)

    def _log(self) -> Iterator[Trouble]:
        files, repair = self._files, self._mend(mending.repair_log)
        log, meta = f"{files.folder}/{LOG}", read_meta(files.disk, files.folder)
        if not meta:
            yield Trouble(
                f"{files.folder}/{META}",
                "The session's policies are missing or unreadable.",
                "Write the default ones. Set the session's token budget and policies again.",
                repair,
            )
        for gap in files.gaps:
            fields = (gap.where, gap.cause, gap.first_seq, gap.last_seq)
            if gap.where == LOG and "missing" in gap.cause:
                yield self._gap(log, fields)
            elif gap.where == LOG and fields in files.meta.gaps:
                self._lost = True
                yield note(log, "Unreadable bytes were once set aside, in damaged/. They may have been a message.")
            elif meta and fields in meta.gaps:
                yield note(f"{files.folder}/{gap.where}", f"Earlier damage is on record: {gap.cause}.")
        if not files.disk.stamp(log):
            return
        found = scan(read_optional(files.disk, log) or b"", may_be_torn=True) if files.needs_repair else Scan()
        if found.damage:
            self._lost = True
            yield Trouble(log, "The live log has lines that cannot be read.", "Set them aside in damaged/.", repair)
        elif found.torn:
            yield Trouble(
                log,
                "The live log ends in an unfinished write, as a crash leaves it.",
                "Set that aside in damaged/.",
                repair,
            )
        elif files.needs_repair and meta:
            yield Trouble(log, "A commit or a write was cut short.", "Write the live log afresh.", repair)
        for seq in sorted(set(files.newest_archive.carry) - {message.seq for message in files.live.messages}):
            yield Trouble(
                log,
                f"Message {seq}, which is pinned or the anchor of a cut Turn, is not in the live log.",
                "Copy it back from its archive.",
                self._mend(mending.restore_carried),
            )

    def _unsettled(self) -> Iterator[Trouble]:
        archives, unsettled = self._files.archives, self._files.coverage.unsettled
        for archive in unsettled:
            if archive.invalid:
                again = partial(self._engine.ask, self._key, requests.Retry(from_archive=archive_id(archive.number)))
                yield Trouble(
                    archives.path(archive.number),
                    "Its overview or its .done is missing or damaged.",
                    "Have it summarised again. Until then its messages are in context, raw.",
                    again,
                )
        if unsettled and (failure := unsettled[0].failure):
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
        files, store, trigger = self._files, self._files.store, self._files.trigger
        if files.coverage.unsettled and not store.read_hint(store.hint_name(self._key, "work")):
            yield Trouble(
                files.folder,
                "It has archives to summarise, but no hint in unsettled/ says so.",
                "Leave the hint.",
                self._mend(mending.leave_work_hint),
            )
        timeout = trigger.policy.idle_timeout_seconds if trigger else 0
        due = trigger and timeout and trigger.is_due(files.live, files.head - files.archived, timeout)
        if due and not store.read_hint(store.hint_name(self._key, "idle")):
            yield Trouble(
                files.folder,
                "It has an idle commit coming, but no hint in unsettled/ says so.",
                "Leave the hint.",
                self._mend(hint_idle),
            )

    def _leftovers(self) -> Iterator[Trouble]:
        files = self._files
        if files.archives.has_staging:
            yield Trouble(
                files.archives.folder,
                "A crash has left half an archive, which was never in use.",
                "Remove it.",
                self._mend(mending.discard_staging),
            )
        if (listed := files.archives.count_by_listing()) > files.coverage.count:
            self._lost = True
            yield Trouble(
                files.archives.path(listed),
                f"It is not read: {archive_id(files.coverage.count + 1)} is missing before it.",
                RESTORE,
            )
        unindexed: list[int] = []

        def read(number: int) -> tuple[()]:
            unindexed.append(number)
            return ()

        ids.IdIndex(files.disk, files.folder, files.coverage.count, read)
        if 1 in unindexed and files.disk.stamp(path := f"{files.folder}/{ids.FILE}"):
            yield Trouble(
                path,
                "The index of message ids is damaged.",
                "Remove it. It is made again when needed.",
                self._mend(mending.remove_id_index),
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
        unsettled = {archive.number for archive in files.coverage.unsettled}
        covered_from, found = self.archives + 1, []
        for number in (number for number in range(self.archives, 0, -1) if number not in unsettled):
            path, mend = archives.path(number), self._mend(partial(mending.rewrite_old_overview, number))
            if files.disk.stamp(f"{path}/{REASONING}") and not files.store.has_hint(self._key, "work"):
                found.append(
                    Trouble(
                        path,
                        "It is covered, but still holds private reasoning.",
                        "Remove that.",
                        self._mend(partial(mending.remove_reasoning, number)),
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
                        mend,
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
                        mend,
                    )
                )
            if missing := max(0, done.memories - len(archives.memories(number))):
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
                results = ToolResults(self._files.disk, self._files.folder)  # a new one remembers no equal output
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
            path = f"{self._files.results.folder}/{id}"
            if id not in self._named and self._lost:
                yield note(path, "No message names this stored result. It is kept, as it may be a lost message's.")
            elif id not in self._named:
                yield Trouble(
                    path,
                    "No message names this stored result: a crash came between the two.",
                    "Remove it.",
                    self._mend(partial(mending.remove_orphan, seq, id)),
                )
