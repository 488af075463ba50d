"""Makes a snapshot of one OpenViking session, as turnkeep would have stored it."""

import os
import sys
from collections.abc import Sequence
from itertools import chain
from zlib import crc32

from msgspec.structs import replace

from turnkeep.core.archive.coverage import ArchiveMeta, Done, GapFields
from turnkeep.core.archive.states import Summary
from turnkeep.core.clock import Clock
from turnkeep.core.commit.chunking import Chunk, chunks_of
from turnkeep.core.commit.retention import Plan
from turnkeep.core.commit.tool_outputs import Limits, recounted, set_aside
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.drafts import Draft
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Result, Text
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.policies import SessionConfig
from turnkeep.core.store.records import HintKind, SessionMeta
from turnkeep.core.store.snapshot import ArchiveCopy, Output, Snapshot
from turnkeep.core.values import replaced
from turnkeep.openviking import session_files as openviking
from turnkeep.openviking.folders import Folder, LeftBehind
from turnkeep.openviking.names import LOG, META, OVERVIEW
from turnkeep.openviking.session_files import Archive, field, seconds

_LIMITS = Limits.of(SessionConfig())
_SUMMARISER = "OpenViking"


class SnapshotBuilder:
    """It goes through the source's archives in order, then its live log. What it cannot take is listed in `source`."""

    def __init__(self, clock: Clock, source: Folder, chunk_tokens: int) -> None:
        self._clock = clock
        self._source = source
        self._chunk_tokens = chunk_tokens
        self.archives: list[ArchiveCopy] = []
        self.outputs: list[Output] = []
        self._outputs = source.folder("tool-results")
        self._meta = source.object(META) or {}
        self._at = seconds(self._meta.get("created_at")) or clock.now()  # of the newest message
        self._created_at = self._at
        self._seen: dict[str, int] = {}  # a hash of what each id says
        self._gaps: list[GapFields] = []
        self._carried: list[Message] = []
        self._had_query = False
        self._base, self._checkpoint = 0, ("", "")  # the newest overview that was kept, and its anchor's id and text
        self._uncovered: list[Archive] = []  # since the last reset
        self.head = 0
        self.unsettled: list[int] = []

    @property
    def count(self) -> int:
        return len(self.archives)

    def build(self, key: SessionKey) -> Snapshot:
        source = self._source
        live = list(openviking.drafts_in(source))  # first, since a commit under way moves messages out of it
        archives = openviking.archives_of(source)
        files = chain((list(openviking.drafts_in(archive.folder)) for archive in archives), [live])
        drafts = next(files)
        for archive, following in zip(archives, files, strict=True):
            again = {draft.id: draft.body for draft in following}
            # A commit that crashed before it trimmed the log took nothing: its messages were still live after it.
            void = not archive.done and all(draft.id and again.get(draft.id) == draft.body for draft in drafts)
            self._add_archive(archive, [] if void else drafts, set(again))
            drafts = following
        archived = self.head
        messages = [*self._carried, *self._take(live)]
        self._list_what_is_left(archives)
        meta = SessionMeta(
            session_id=key.id,
            owner=key[:2],
            incarnation=self._clock.nonce(),
            created_at=self._created_at,
            updated_at=max(self._at, seconds(self._meta.get("updated_at"))),
            config=openviking.config_of(source, self._meta),
            retention=openviking.retention_of(self._meta),
            archives=self.count,
            archived=archived,
            commit_count=len(archives),
            last_commit_at=seconds(self._meta.get("last_commit_at")),
            last_auto_commit_at=seconds(self._meta.get("last_auto_commit_at")),
            gaps=tuple(self._gaps),
        )
        has_work = self.unsettled or meta.config.get("auto_commit_policy")
        hints: tuple[tuple[HintKind, float], ...] = (("work", 0),) if has_work else ()
        return Snapshot(meta, messages, self.archives, self.outputs, hints=hints, changed_at=meta.updated_at)

    def _add_archive(self, archive: Archive, drafts: list[Draft], following_ids: set[str | None]) -> None:
        archived, own = self.head, self._take(drafts)
        hidden = archive.reset or not archive.working_memory or not (own or archive.overview)
        kept = bool(archive.overview) and not hidden and all(map(archive.covers, self._uncovered))
        timeline = Timeline([*self._carried, *own])
        plan = Plan(len(timeline.units), None if archive.reset else _anchor(timeline, archive, following_ids))
        chunks = chunks_of(timeline, plan, archived, sys.maxsize if hidden or kept else self._chunk_tokens)
        if own or archive.reset:
            self._carried = [] if plan.anchor is None else timeline.units[plan.anchor].messages
        anchor = self._carried[-1] if self._carried else None
        chunks = chunks or [Chunk(carry=tuple(m.seq for m in self._carried), anchor=anchor.seq if anchor else None)]
        first = self.count + 1
        self._seal(archive, chunks, archived, hidden)
        if archive.reset:
            self._base, self._uncovered = 0, []
        if kept:
            self._publish(archive, anchor.id if anchor else "")
        elif hidden and not self.unsettled:
            self._summarise_newest(Summary(Done(overview_in=self._base, at=archive.at or self._at)))
        else:
            self.unsettled += range(first, self.count + 1)
            self._uncovered += [] if hidden else [archive]
            if archive.overview and not hidden:
                skipped = self._uncovered[0].folder.where.rpartition("/")[2]
                archive.folder.leave(OVERVIEW, f"it skips {skipped}, so it is written again")

    def _seal(self, archive: Archive, chunks: list[Chunk], archived: int, hidden: bool) -> None:
        commit = self._clock.nonce()[:12]
        for chunk in chunks:
            own = chunk.messages
            self._had_query = not archive.reset and (self._had_query or any(m.kind == "user_query" for m in own))
            meta = ArchiveMeta(
                first_seq=archived + 1,
                last_seq=archived + len(own),
                last_id=own[-1].id if own else None,
                tokens=sum(message.tokens for message in own),
                at=archive.at or self._at,
                commit=commit,
                ends_commit=chunk is chunks[-1],
                carried=tuple(message.seq for message in chunk.carried),
                carry=chunk.carry,
                anchor=chunk.anchor,
                had_query=self._had_query,
                working_memory=not hidden,
                reset=archive.reset,
            )
            self.archives.append(ArchiveCopy(meta, (*chunk.carried, *own)))
            archived = meta.last_seq

    def _summarise_newest(self, summary: Summary) -> None:
        self.archives[-1] = replace(self.archives[-1], summary=summary)

    def _publish(self, archive: Archive, anchor_id: str) -> None:
        earlier = self._checkpoint[1] if self._checkpoint[0] == anchor_id else ""
        self._checkpoint = (anchor_id, anchor_id and (archive.checkpoints.get(anchor_id) or earlier))
        if anchor_id and not archive.anchor_id:
            archive.folder.leave(META, "it has no checkpoint for the Turn that this archive cuts")
        elif not anchor_id and archive.checkpoints.get(archive.anchor_id):
            archive.folder.leave(META, "its checkpoint, since the archive has lost that Turn's anchor")
        overview = archive.overview.encode()
        done = Done(
            coverage=(self.unsettled[0] if self._uncovered else self.count, self.count),
            overview_crc=crc32(overview),
            checkpoint=self._checkpoint[1],
            summariser=_SUMMARISER,
            at=archive.at or self._at,
        )
        self._summarise_newest(Summary(done, archive.overview))
        self._base, self._uncovered, self.unsettled = self.count, [], []

    def _take(self, drafts: list[Draft]) -> list[Message]:
        """Those that no earlier file had. One id with two contents is two messages."""
        messages: list[Message] = []
        for draft in drafts:
            seq, at = self.head + 1, seconds(draft.fields.get("created_at")) or self._at
            id = draft.id or f"imported_{seq}"
            message, former_ids = self._whole(Message(seq, id, draft.role, "native", draft.body, 0, at, **draft.fields))
            said = hash(tuple(part.text for part in message.parts if isinstance(part, Text | Result)))
            if self._seen.get(id, said) != said:
                message = replace(message, id=f"{id:.200}_{seq}")
                self._source.leave(LOG, f"the id {id!r} of a second message, which is now {message.id!r}")
            elif id in self._seen:
                continue
            self._seen[message.id], self.head, self._at = said, seq, max(at, self._at)
            self._created_at = min(at, self._created_at)
            messages.append(recounted(self._thinned(message, former_ids, messages)))
        return messages

    def _whole(self, message: Message) -> tuple[Message, dict[int, str]]:
        """With its stored outputs put back, and the ids that those had."""
        body, former_ids = message.body, {}
        for index, result in enumerate(message.results):
            block = result.source or {}
            former_id = openviking.stored_id(block)
            if not result.slots or not former_id:
                continue
            bare = {name: value for name, value in block.items() if not name.startswith("tool_output_")}
            output = openviking.stored_output(self._outputs, block)
            if output is not None:
                bare["tool_output"] = output
                former_ids[index] = former_id
            elif message.id not in self._seen:
                self._lose(f"tool-results/{former_id:.200}", "it is missing or damaged, so only its preview is kept")
            body = replaced(body, result.slots[0][:-1], bare)
        return replace(message, body=body), former_ids

    def _thinned(self, message: Message, former_ids: dict[int, str], earlier: Sequence[Message]) -> Message:
        for index, result in enumerate(message.results):
            if index not in former_ids and not _LIMITS.exceeded_by(result.text):
                continue
            moved = set_aside(message, index, reversed(earlier), _LIMITS, False, former_ids.get(index))
            if moved:
                message = moved[0]
                self.outputs.append(Output.of(moved[1]))
        return message

    def _list_what_is_left(self, archives: list[Archive]) -> None:
        for archive in archives:
            archive.folder.leave_rest(openviking.UNKNOWN, openviking.DERIVED)
            lost = set(archive.message_ids) - self._seen.keys()
            if lost:
                self._lose(os.path.relpath(archive.folder.where, self._source.where), _missing(len(lost)))
        lost_count = field(self._meta, int, "total_message_count") - self.head
        if lost_count > 0 and not self._gaps:
            self._lose(LOG, _missing(lost_count))
        if not self._meta:
            self._source.leave(META, "it is missing or damaged, so the session has the default policies")
        if self._outputs:
            self._outputs.leave_rest("no message refers to it", openviking.DERIVED)
        self._source.leave_rest(openviking.UNKNOWN, openviking.DERIVED)

    def _lose(self, where: str, cause: str) -> None:
        self._source.left.append(LeftBehind(path=self._source.path(where), reason=cause))
        self._gaps.append((where, f"before the import: {cause}", None, None))


def _missing(count: int) -> str:
    return f"{count:,} of its messages {'is' if count == 1 else 'are'} in no file"


def _anchor(timeline: Timeline, archive: Archive, following_ids: set[str | None]) -> int | None:
    """The unit of the query whose Turn the archive cuts. If its meta is lost, the next file's copy of it tells."""
    if not timeline.anchors:
        return None
    query = timeline.units[timeline.anchors[-1]].messages[-1]
    copied = query.id in following_ids and timeline.messages[-1].id not in following_ids
    return timeline.anchors[-1] if copied or query.id == archive.anchor_id else None
