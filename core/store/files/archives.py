"""A session's `history/`: reading archives, and each write that changes the state of one."""

from bisect import bisect_left
from collections.abc import Sequence
from zlib import crc32

from msgspec import Struct

from turnkeep.core.archive.coverage import DAMAGED_DONE, ArchiveMeta, Done, Failure, GapFields
from turnkeep.core.keys import archive_id, archive_number
from turnkeep.core.messages.message import Message
from turnkeep.core.store.files.disk import Disk, names_in, read_optional, replace_file, write_file
from turnkeep.core.store.files.layout import DONE, FAILED, LOG, MEMORIES, META, OVERVIEW, REASONING
from turnkeep.core.store.files.lines import document, documents, gaps_in, read_document, scan, unsealed
from turnkeep.core.summary.contract import Memory

_STAGING = ".staging"
_MAX_CACHED_METAS = 4096


class Contents(Struct, frozen=True):
    messages: list[Message]  # its own range
    carried: list[Message]
    gaps: list[GapFields]


class Archives:
    """Remembers what never changes, so make a new one when the incarnation does."""

    def __init__(self, disk: Disk, session_folder: str) -> None:
        self._disk = disk
        self.folder = f"{session_folder}/history"
        self._metas: dict[int, ArchiveMeta] = {}

    def path(self, number: int) -> str:
        return f"{self.folder}/{archive_id(number)}"

    def count(self, at_least: int) -> int:
        """Probes upward, since a listing would cost as much as the history is long."""
        while self._disk.stamp(self.path(at_least + 1)):
            at_least += 1
        return at_least

    def count_by_listing(self) -> int:
        return max((archive_number(name) or 0 for name in names_in(self._disk, self.folder)), default=0)

    def meta(self, number: int) -> ArchiveMeta:
        if number == 0:
            return ArchiveMeta(1, 0)
        if number not in self._metas:
            if len(self._metas) >= _MAX_CACHED_METAS:
                self._metas.clear()
            self._metas[number] = self._written_meta(number) or self._rebuilt_meta(number)
        return self._metas[number]

    def done(self, number: int) -> Done | None:
        data = self._read(number, DONE)
        return None if data is None else read_document(data, Done, checked=False) or DAMAGED_DONE

    def failure(self, number: int) -> Failure | None:
        data = self._read(number, FAILED)
        return None if data is None else read_document(data, Failure, checked=False) or Failure()

    def overview(self, number: int, done: Done) -> str | None:
        data = self._read(number, OVERVIEW)
        if not data or data.isspace() or done.overview_crc not in (None, crc32(data)):
            return None
        return data.decode("utf-8-sig", "replace")

    def memories(self, number: int) -> list[Memory]:
        lines = (self._read(number, MEMORIES) or b"").splitlines()
        return [memory for line in lines if (memory := unsealed(line, Memory))]

    def contents(self, number: int, *, reasoning: bool) -> Contents:
        meta = self.meta(number)
        found = scan(self._read(number, LOG) or b"", may_be_torn=False)
        gaps = gaps_in(found, archive_id(number), meta.first_seq, meta.last_seq)
        if meta.rebuilt:
            gaps.append((archive_id(number), f"{META} is missing or unreadable", None, None))
        messages = found.messages
        if reasoning and meta.has_reasoning and (side := self._read(number, REASONING)):
            whole = {message.seq: message for message in scan(side, may_be_torn=False).messages}
            messages = [whole.get(message.seq, message) for message in messages]
        own = bisect_left(messages, meta.first_seq, key=lambda message: message.seq)
        return Contents(messages[own:], messages[:own], gaps)

    def holding(self, seq: int, count: int) -> int:
        """The number of the archive whose range has `seq`; past `count` if none does."""
        return bisect_left(range(count + 1), seq, lo=1, key=lambda number: self.meta(number).last_seq)

    def seal(self, number: int, meta: ArchiveMeta, messages: Sequence[Message]) -> None:
        """Phase 1 of one chunk. The rename is the commit point."""
        disk, staging = self._disk, f"{self.folder}/{_STAGING}"
        self.discard_staging()
        disk.make_dir(staging)
        bare = [message.without_reasoning() for message in messages]
        write_file(disk, f"{staging}/{LOG}", documents(bare))
        if meta.has_reasoning:
            thoughtful = (whole for whole, part in zip(messages, bare, strict=True) if whole is not part)
            write_file(disk, f"{staging}/{REASONING}", documents(thoughtful))
        write_file(disk, f"{staging}/{META}", document(meta))
        disk.sync_dir(staging)
        disk.rename(staging, self.path(number))
        disk.sync_dir(self.folder)

    def unseal(self, number: int) -> None:
        self.discard_staging()
        if self._disk.stamp(self.path(number)):
            self._disk.rename(self.path(number), f"{self.folder}/{_STAGING}")
        self._disk.sync_dir(self.folder)
        self.discard_staging()

    @property
    def has_staging(self) -> bool:
        return self._disk.stamp(f"{self.folder}/{_STAGING}") is not None

    def discard_staging(self) -> None:
        self._disk.remove(f"{self.folder}/{_STAGING}")

    def publish(self, number: int, done: Done, overview: bytes, memories: Sequence[Memory]) -> None:
        """Phase 2. `.done` comes last, and makes the rest count."""
        folder = self._existing(number)
        if memories:
            write_file(self._disk, f"{folder}/{MEMORIES}", documents(memories))
        else:
            self._disk.remove(f"{folder}/{MEMORIES}")
        if overview:
            replace_file(self._disk, f"{folder}/{OVERVIEW}", overview)
        else:
            self._disk.sync_dir(folder)
        replace_file(self._disk, f"{folder}/{DONE}", document(done))

    def mark_failed(self, number: int, failure: Failure) -> None:
        replace_file(self._disk, f"{self._existing(number)}/{FAILED}", document(failure))

    def remove(self, number: int, *names: str) -> None:
        present = [path for name in names if self._disk.stamp(path := f"{self.path(number)}/{name}")]
        for path in present:
            self._disk.remove(path)
        if present:
            self._disk.sync_dir(self.path(number))

    def _existing(self, number: int) -> str:
        """An archive that has vanished still needs its markers, or it would block all after it."""
        if not self._disk.stamp(self.path(number)):
            self._disk.make_dir(self.path(number))
            self._disk.sync_dir(self.folder)
        return self.path(number)

    def _read(self, number: int, name: str) -> bytes | None:
        return read_optional(self._disk, f"{self.path(number)}/{name}")

    def _written_meta(self, number: int) -> ArchiveMeta | None:
        return read_document(self._read(number, META) or b"", ArchiveMeta)

    def _rebuilt_meta(self, number: int) -> ArchiveMeta:
        """The neighbours know its range, or else its own lines do."""
        earlier = number - 1
        while earlier and earlier not in self._metas and not self._written_meta(earlier):
            earlier -= 1
        for between in range(earlier, number):
            before = self.meta(between)
        messages = scan(self._read(number, LOG) or b"", may_be_torn=False).messages
        own = [message for message in messages if message.seq > before.last_seq]
        after = self._written_meta(number + 1)
        return ArchiveMeta(
            first_seq=before.last_seq + 1,
            last_seq=after.first_seq - 1 if after else own[-1].seq if own else before.last_seq,
            last_id=own[-1].id if own else None,
            tokens=sum(message.tokens for message in own),
            had_query=True,
            has_reasoning=True,
            rebuilt=True,
        )
