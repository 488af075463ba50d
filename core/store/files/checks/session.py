"""Checking one session. Its lock is held only while the live log is read."""

from collections.abc import Iterator

from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.store import troubles
from turnkeep.core.store.checking import RESTORE, CommonCheck
from turnkeep.core.store.files import ids
from turnkeep.core.store.files.branches import BranchFiles
from turnkeep.core.store.files.checks.unreadable import or_unreadable
from turnkeep.core.store.files.disk import Machine, read_optional
from turnkeep.core.store.files.layout import DONE, HISTORY, LOG, META, REASONING, session_dir
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.read_only import LookingDisk
from turnkeep.core.store.files.recovery import Scan, scan
from turnkeep.core.store.files.root import Root
from turnkeep.core.store.files.session_store import FileSessionStore
from turnkeep.core.store.interface import AskSession
from turnkeep.core.store.records import HintKind
from turnkeep.core.store.troubles import Trouble, note
from turnkeep.core.sync.branches import named_by


class SessionCheck(CommonCheck):
    done_name = DONE

    def __init__(self, root: Root, key: SessionKey, ask: AskSession) -> None:
        super().__init__(session_dir(root.path, key), key, ask)
        self._root = root if root.machine.read_only else Root(root.path, Machine(LookingDisk()))

    def troubles(self) -> list[Trouble]:
        return or_unreadable(self.where, self._look)

    def _look_once(self) -> list[Trouble] | None:
        self._session = self._files = files = FileSessionStore(self._root, self._key)
        if not any(files.disk.stamp(f"{files.folder}/{name}") for name in (META, LOG, HISTORY)):
            return []  # it is being made, or was just deleted
        try:
            files.begin()
            found = [*self._log(), *self._unsettled(), *self._hints(), *self._leftovers(), *self._branch_files()]
            outputs = files.outputs.ids()
            before = read_meta(files.disk, files.folder)
        finally:
            files.forget()
        found += self._history(outputs)
        after = read_meta(files.disk, files.folder)
        if (before and before.incarnation) == (after and after.incarnation):
            return found
        return None

    def _place_of_archive(self, number: int | None) -> str:
        archives = self._files.archives
        return archives.folder if number is None else archives.path(number)

    def _place_of_output(self, id: str) -> str:
        return f"{self._files.outputs.folder}/{id}"

    def _holds_reasoning(self, number: int) -> bool:
        return self._files.disk.stamp(f"{self._place_of_archive(number)}/{REASONING}") is not None

    def _has_hint(self, kind: HintKind) -> bool:
        hints = self._root.hints
        return hints.read(hints.name(self._key, kind)) is not None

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
        yield from self._carried(log)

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

    def _branch_files(self) -> Iterator[Trouble]:
        files = BranchFiles(self._root.machine, self.where)
        if not files.is_settled():
            tidy = self._repair(troubles.DropDerived())
            yield Trouble(files.folder, "A crash has cut a sync or a switch short.", "Clear up after it.", tidy)
        files.shelved(named_by(files.branches()))  # to find the damaged lines
        for name in files.unreadable:
            yield Trouble(f"{files.folder}/{name}", "It has lines that cannot be read.", RESTORE)
        yield from self._branches(files.folder)
