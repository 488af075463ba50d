"""Reading a session's `history/`, in which each archive is a folder."""

from bisect import bisect_left

from turnkeep.core.archive.coverage import DAMAGED_DONE, ArchiveMeta, Done, Failure, holding
from turnkeep.core.keys import archive_id, archive_number
from turnkeep.core.store.files.disk import Machine, names_in, read_optional
from turnkeep.core.store.files.errors import reports_disk_errors
from turnkeep.core.store.files.layout import DONE, FAILED, HISTORY, LOG, MEMORIES, META, OVERVIEW, REASONING, STARTED
from turnkeep.core.store.files.lines import from_line, has_checksum, read_document, read_marker
from turnkeep.core.store.files.recovery import Scan, gaps_in, scan
from turnkeep.core.store.records import Contents
from turnkeep.core.summary.contract import Memory

_MAX_CACHED_METAS = 4096


class Archives:
    """An ArchiveReader."""

    def __init__(self, machine: Machine, session_folder: str) -> None:
        self._disk = machine.disk
        self._clock = machine.clock
        self.folder = f"{session_folder}/{HISTORY}"
        self._metas: dict[int, ArchiveMeta] = {}

    def path(self, number: int) -> str:
        return f"{self.folder}/{archive_id(number)}"

    @reports_disk_errors
    def count(self, at_least: int) -> int:
        """Probes upward, since a listing would cost as much as the history is long."""
        count = at_least
        while self._disk.stamp(self.path(count + 1)):
            count += 1
        return count

    @reports_disk_errors
    def count_by_listing(self) -> int:
        """For when nothing says how many there are at least, and a probe would stop at one that is missing."""
        return max((archive_number(name) or 0 for name in names_in(self._disk, self.folder)), default=0)

    def meta(self, number: int) -> ArchiveMeta:
        if number == 0:
            return ArchiveMeta(first_seq=1, last_seq=0)
        if number not in self._metas:
            if len(self._metas) >= _MAX_CACHED_METAS:
                self._metas.clear()
            self._metas[number] = self._written_meta(number) or self._rebuilt_meta(number)
        return self._metas[number]

    def done(self, number: int) -> Done | None:
        data = self._read(number, DONE)
        if data is None:
            return None
        done = read_marker(data, Done)
        # An unknown key with no checksum is what a flipped bit makes of the checksum's own key.
        if done is None or (done.unknown_fields and not has_checksum(data)):
            return DAMAGED_DONE
        return done

    def failure(self, number: int) -> Failure | None:
        data = self._read(number, FAILED)
        if data is None:
            return None
        return read_marker(data, Failure) or Failure()

    def was_started(self, number: int, incarnation: str) -> bool:
        return self._read(number, STARTED) == incarnation.encode()

    def overview(self, number: int, done: Done) -> str | None:
        data = self._read(number, OVERVIEW)
        if not data or not done.vouches_for(data):
            return None
        return data.decode("utf-8-sig", "replace")

    def memories(self, number: int) -> list[Memory]:
        lines = (self._read(number, MEMORIES) or b"").splitlines()
        memories = (from_line(line, Memory) for line in lines)
        return [memory for memory in memories if memory]

    def contents(self, number: int, *, reasoning: bool) -> Contents:
        meta = self.meta(number)
        found = self._scan(number, LOG)
        gaps = gaps_in(found, archive_id(number), meta.first_seq, meta.last_seq)
        if meta.rebuilt:
            gaps.append((archive_id(number), f"{META} is missing or unreadable", None, None))
        messages = found.messages
        if reasoning and meta.has_reasoning:
            whole = {message.seq: message for message in self._scan(number, REASONING).messages}
            messages = [whole.get(message.seq, message) for message in messages]
        own = bisect_left(messages, meta.first_seq, key=lambda message: message.seq)
        return Contents(messages[own:], messages[:own], gaps, found.unreadable)

    def holding(self, seq: int, count: int) -> int:
        return holding(self, seq, count)

    @reports_disk_errors
    def _read(self, number: int, name: str) -> bytes | None:
        return read_optional(self._disk, f"{self.path(number)}/{name}")

    def _scan(self, number: int, name: str) -> Scan:
        return scan(self._read(number, name) or b"", may_be_torn=False, clock=self._clock)

    def _written_meta(self, number: int) -> ArchiveMeta | None:
        return read_document(self._read(number, META), ArchiveMeta)

    def _rebuilt_meta(self, number: int) -> ArchiveMeta:
        """For an archive whose own is lost. The neighbours know its range, or else its own lines do."""
        earlier = number - 1
        while earlier and earlier not in self._metas and not self._written_meta(earlier):
            earlier -= 1
        for between in range(earlier, number):  # oldest first, so that a long run of lost ones cannot recurse deeply
            before = self.meta(between)
        own = [message for message in self._scan(number, LOG).messages if message.seq > before.last_seq]
        after = self._written_meta(number + 1)
        if after:
            last_seq = after.first_seq - 1
        elif own:
            last_seq = own[-1].seq
        else:
            last_seq = before.last_seq
        return ArchiveMeta(
            first_seq=before.last_seq + 1,
            last_seq=last_seq,
            last_id=own[-1].id if own else None,
            tokens=sum(message.tokens for message in own),
            had_query=True,
            has_reasoning=True,
            rebuilt=True,
        )
