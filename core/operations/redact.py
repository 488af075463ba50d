"""Redacting a text: the session is copied with the text masked, and the store swaps the copy in, whole or not at all.

The snapshot is gone through twice. The first pass writes nothing: it finds where the text is, so that the copy's meta
can have the record by which an old message is known again (see `core.redaction.fingerprints`). The second is the copy.

What was made from a message is made again rather than masked, since it may have the text cut short or in other words:
an output's preview and a title that ends within the text at once, and every summary from the first changed archive on
by Phase 2. The copy has a new incarnation, so a summary that is under way is dropped, and every process forgets the
contexts that it had.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from zlib import crc32

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.archive.states import Summary
from turnkeep.core.commit.tool_outputs import recounted, set_aside
from turnkeep.core.errors import InvalidArgument, SessionNotFound
from turnkeep.core.formats import FORMATS
from turnkeep.core.keys import UserKey
from turnkeep.core.labels import opens_with, title_from
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.answered import without_checksums
from turnkeep.core.operations.history import restore
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.snapshots import TakeSnapshot, take_snapshot
from turnkeep.core.operations.users import Sessions
from turnkeep.core.redaction.caches import forget_cached_texts
from turnkeep.core.redaction.fingerprints import REDACTED, Fingerprinter, signed_texts
from turnkeep.core.redaction.masker import Masker
from turnkeep.core.results import Redacted
from turnkeep.core.store.records import SessionMeta
from turnkeep.core.store.snapshot import ArchiveCopy, Output, Snapshot
from turnkeep.core.values import Json


def redact(session: OpenSession, request: requests.Redact) -> Redacted:
    store, state = session.store, session.state
    store.repair()
    redactor = _Redactor(session, request.text)
    redactor.survey(take_snapshot(session, TakeSnapshot()))
    # Unfinished work and damage may have left bytes that no snapshot shows. The swap removes those too.
    if redactor.found or state.gaps or store.has_hint("work"):
        store.replace(state.version, redactor.copy(take_snapshot(session, TakeSnapshot())))
        session.effects.look_at(session.key)
    store.drop_leftovers()
    store.search_index().remove()
    session.forget_texts()
    forget_cached_texts()
    return Redacted(session_ids=[session.key.id] if redactor.found else [], messages=len(redactor.changed_ids))


def redact_for_user(sessions: Sessions, owner: UserKey, request: requests.RedactForUser) -> Redacted:
    """It lists again until nothing is new, since a session may be forked before its turn has come."""
    result = Redacted(session_ids=[], messages=0)
    done: set[str] = set()
    while True:
        waiting = [id for id, _ in sessions.store.sessions(owner) if id not in done]
        if not waiting:
            break
        for id in waiting:
            with suppress(SessionNotFound):
                one = sessions.ask(owner.session(id), requests.Redact(text=request.text))
                result.session_ids += one.session_ids
                result.messages += one.messages
        done.update(waiting)
    sessions.store.sweep()  # a crash may have left a deleted session's files, or its entries in the index
    sessions.store.search_index(owner).remove()
    return result


class _Redactor:
    """Masks one text in each kind of thing that a snapshot holds, and notes where it was."""

    def __init__(self, session: OpenSession, text: str) -> None:
        self._session = session
        self._masker = Masker(text)
        self._fingerprinter = Fingerprinter(self._masker, session.clock.nonce())
        self._old_outputs: set[str] = set()
        self._new_outputs: dict[str, Output] = {}  # in their place
        self._first_changed_archive: int | None = None
        self._first_changed_seq = 0
        self._remade_labels: Json = {}
        self.changed_ids: set[str] = set()
        self.found = False

    def survey(self, snapshot: Snapshot) -> None:
        for number, archive in enumerate(snapshot.archives, 1):
            changed = [self._changes(message) for message in archive.messages]
            if any(changed) and self._first_changed_archive is None:
                self._first_changed_archive = number
            self.found |= archive.summary != self._summary(archive.summary)
            self.found |= any(data != self._masker.raw(data) for data in archive.unreadable)
        for message in (*snapshot.live, *snapshot.shelf):
            self._changes(message)
        self.found |= bool(self.changed_ids)
        self.found |= any(output != self._output(output) for output in snapshot.outputs)
        self.found |= any(data != self._masker.raw(data) for data in snapshot.set_aside)
        if self._config(snapshot.meta) != snapshot.meta.config:
            self.found = True
            self._fingerprinter.note([snapshot.meta.config.get("title"), snapshot.meta.config.get("metadata")])

    def copy(self, snapshot: Snapshot) -> Snapshot:
        meta = replace(
            snapshot.meta,
            incarnation=self._session.clock.nonce(),
            departure=None,
            config=self._config(snapshot.meta),
            redactions=snapshot.meta.redactions + self._fingerprinter.records(self._session.clock.now()),
        )
        return replace(
            snapshot,
            meta=meta,
            live=[self._message(message) for message in snapshot.live],
            shelf=[self._message(message) for message in snapshot.shelf],
            archives=(self._archive(number, archive) for number, archive in enumerate(snapshot.archives, 1)),
            outputs=self._outputs(snapshot.outputs),
            set_aside=map(self._masker.raw, snapshot.set_aside),
        )

    def _changes(self, message: Message) -> bool:
        whole = restore(self._session.store, message)
        masked = self._masked(whole)
        if masked is whole:
            return False
        self._with_previews(masked, message)  # so that anything wrong is found before the copy begins
        self._fingerprinter.note(whole.body)
        self._remake_title(whole, masked)
        self.changed_ids.add(message.id)
        self._first_changed_seq = min(self._first_changed_seq or message.seq, message.seq)
        return True

    def _remake_title(self, whole: Message, masked: Message) -> None:
        """A title that was cut from this message may have only part of the text, which no mask would find."""
        title = self._session.state.meta.config.get("title")
        if title and opens_with(whole.text, title) and not opens_with(masked.text, self._masker.text(title)):
            self._remade_labels = {"title": title_from(masked.text)}

    def _message(self, message: Message) -> Message:
        if message.id in self.changed_ids:
            whole = restore(self._session.store, message)
            masked = self._masked(whole)
            if masked is not whole:
                message = self._with_previews(masked, message)
        if message.answered and self._first_changed_seq and message.seq >= self._first_changed_seq:
            message = replace(message, answered=without_checksums(message.answered))
        # Such reasoning is good only after the messages that it was made after, and may hold the text encrypted.
        if self._first_changed_seq and message.seq >= self._first_changed_seq and signed_texts(message.parts):
            return recounted(message.without_reasoning())
        return message

    def _masked(self, whole: Message) -> Message:
        """The same object, if it does not hold the text."""
        masker = self._masker
        masked = replace(
            whole,
            body=masker.body(whole.body),
            peer_id=whole.peer_id and masker.text(whole.peer_id),
            # Any that are left here could not be read.
            stored=tuple(replace(one, values=tuple(map(masker.text, one.values))) for one in whole.stored),
        )
        if masked == whole or not whole.body:
            return whole
        try:
            FORMATS[masked.format].parse(masked.body)
        except InvalidArgument:
            raise InvalidArgument(
                f"text: message {whole.id!r} would be malformed without it; give more of it"
            ) from None
        return replace(masked, digest=REDACTED)

    def _with_previews(self, masked: Message, before: Message) -> Message:
        """Stores aside again what was stored aside, unless it has become too short for that."""
        unreadable = {stored.id for stored in masked.stored}
        for stored in before.stored:
            if stored.id not in unreadable:
                self._old_outputs.add(stored.id)
                moved = set_aside(masked, stored.result, (), self._session.state.limits, stored.at_commit)
                if moved:
                    masked, aside = moved
                    self._new_outputs[aside.id] = Output.of(aside)
        return recounted(masked)

    def _archive(self, number: int, archive: ArchiveCopy) -> ArchiveCopy:
        messages = [self._message(message) for message in archive.messages]
        tokens = sum(message.tokens for message in messages if message.seq >= archive.meta.first_seq)
        summary = None
        if self._first_changed_archive is None or number < self._first_changed_archive:
            summary = self._summary(archive.summary)
        unreadable = [self._masker.raw(data) for data in archive.unreadable]
        return ArchiveCopy(replace(archive.meta, tokens=tokens), messages, summary, unreadable)

    def _summary(self, summary: Summary | None) -> Summary | None:
        """For one that none of its messages gave the text to. A model may have written it."""
        if summary is None:
            return None
        mask = self._masker.text
        done = replace(summary.done, checkpoint=mask(summary.done.checkpoint))
        overview = mask(summary.overview)
        if overview != summary.overview:
            done = replace(done, overview_crc=crc32(overview.encode()))
        return Summary(done, overview, tuple(replace(memory, text=mask(memory.text)) for memory in summary.memories))

    def _outputs(self, outputs: Iterable[Output]) -> Iterator[Output]:
        yield from self._new_outputs.values()
        for output in outputs:
            if output.id not in self._old_outputs and output.id not in self._new_outputs:
                yield self._output(output)

    def _output(self, output: Output) -> Output:
        """This finds the text only in one that is damaged, or that no message names."""
        data, meta = output.data and self._masker.raw(output.data), output.meta
        if data != output.data and data and meta:
            was_whole = meta.sha256 == hashlib.sha256(output.data or b"").hexdigest()
            meta = replace(meta, sha256=hashlib.sha256(data).hexdigest() if was_whole else REDACTED)
        return Output(output.id, meta, data)

    def _config(self, meta: SessionMeta) -> Json:
        labels = {name: self._masker.data(meta.config[name]) for name in ("title", "metadata") if name in meta.config}
        return meta.config | labels | self._remade_labels
