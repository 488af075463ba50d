"""Whether one snapshot holds all that another does, without either being in memory.

Each part of a snapshot is hashed as it is read, under a name that a person can be told. A copy need not equal its
original, since background work may begin on it at once: it commits an idle session, and summarises what was pending.
So there are two kinds of part:

    lasting   messages, settings, branches, stored outputs, archives, summaries   the copy has each; it may have more
    passing   the live messages as such, and reasoning that awaits a summary      compared where both still have them
"""

import math
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import chain

from msgspec.structs import replace

from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.persistent import Persistent, to_json
from turnkeep.core.redaction.fingerprints import without_expired_sieves
from turnkeep.core.store.records import SessionMeta
from turnkeep.core.store.snapshot import ArchiveCopy, Output, Snapshot


class Checksums:
    """Of every part of one snapshot: `watch` it, let a store load what that gives, and `finish`."""

    def __init__(self) -> None:
        # The first that differs is the one reported, so the most telling have their places before the rest.
        self._lasting = dict.fromkeys(("the messages", "the branches", "the redactions", "the settings"), b"")
        self._passing: dict[str, bytes] = {}
        self._conversation = blake2b()
        self._last_seq = 0

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Checksums":
        checksums = cls()
        checksums.finish(checksums.watch(snapshot))
        return checksums

    def watch(self, snapshot: Snapshot) -> Snapshot:
        """The same snapshot, whose parts are hashed as they are read from it."""
        return replace(
            snapshot,
            archives=self._watch_archives(snapshot.archives),
            outputs=self._watch_outputs(snapshot.outputs),
            set_aside=self._watch_unreadable(snapshot.set_aside),
        )

    def finish(self, watched: Snapshot) -> None:
        """Reads whatever nobody has read of it."""
        for _ in chain(watched.archives, watched.outputs, watched.set_aside):
            pass
        self._extend_conversation(watched.live)
        self._passing[f"what is live after {watched.meta.archives} archives"] = _of_messages(watched.live)
        shelf = sorted(watched.shelf, key=lambda message: message.serial)
        self._lasting["the messages"] = self._conversation.digest()
        self._lasting["the branches"] = _of_records(watched.branches) + _of_messages(shelf)
        self._lasting["the redactions"] = _of_records(without_expired_sieves(watched.meta.redactions, math.inf))
        self._lasting["the settings"] = _of_records([_without_bookkeeping(watched.meta)])

    def difference_from(self, original: "Checksums") -> str | None:
        """The name of a part of `original` that this lacks, or has in another form."""
        for name, checksum in original._lasting.items():
            if self._lasting.get(name) != checksum:
                return name
        for name, checksum in original._passing.items():
            if self._passing.get(name, checksum) != checksum:
                return name
        return None

    def _watch_archives(self, archives: Iterable[ArchiveCopy]) -> Iterator[ArchiveCopy]:
        for number, archive in enumerate(archives, 1):
            self._add_archive(archive_id(number), archive)
            yield archive

    def _watch_outputs(self, outputs: Iterable[Output]) -> Iterator[Output]:
        for output in outputs:
            record = _of_records([output.meta] if output.meta else [])
            self._lasting[f"the stored output {output.id}"] = _of_bytes([record, output.data or b""])
            yield output

    def _watch_unreadable(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self._add_unreadable([piece])
            yield piece

    def _add_archive(self, name: str, archive: ArchiveCopy) -> None:
        self._extend_conversation(archive.messages)
        self._add_unreadable(archive.unreadable)
        self._lasting[name] = _of_records([archive.meta])
        summary = archive.summary
        if summary is None:
            self._passing[f"the reasoning in {name}"] = _of_messages(archive.messages)
            return
        self._passing.clear()  # it covers the archives before it, whose reasoning has gone too
        overview = summary.overview.encode(errors="surrogatepass")
        self._lasting[f"the summary of {name}"] = _of_bytes([overview, _of_records([summary.done, *summary.memories])])

    def _extend_conversation(self, messages: Iterable[Message]) -> None:
        """A message that is carried comes more than once, and counts the first time."""
        for message in messages:
            if message.seq > self._last_seq:
                self._last_seq = message.seq
                self._conversation.update(_of_messages([message.without_reasoning()]))

    def _add_unreadable(self, pieces: Iterable[bytes]) -> None:
        """By the line, since a store may keep them together or apart."""
        for piece in pieces:
            for line in piece.splitlines():
                checksum = _of_bytes([line])
                self._lasting[f"the unreadable line {checksum.hex()}"] = checksum


def _without_bookkeeping(meta: SessionMeta) -> SessionMeta:
    """Less what a commit, or the reading of a context, changes."""
    return replace(
        meta,
        incarnation="",
        updated_at=0,
        retention={},
        archives=0,
        archived=0,
        commit_count=0,
        last_commit_at=0,
        last_auto_commit_at=0,
        gaps=(),
        recalls=(),
        served={},
        redactions=(),  # they are compared apart, without their sieves
        owner=None,
    )


def _of_messages(messages: Iterable[Message]) -> bytes:
    """`batch` is a store's own note of how they were written."""
    return _of_records(replace(message, batch=None) for message in messages)


def _of_records(records: Iterable[Persistent]) -> bytes:
    return _of_bytes(map(to_json, records))


def _of_bytes(pieces: Iterable[bytes]) -> bytes:
    whole = blake2b(digest_size=16)
    for piece in pieces:
        whole.update(len(piece).to_bytes(8))
        whole.update(piece)
    return whole.digest()
