"""What is known of one session in memory. A store fills it in and keeps it current; the rules only read it."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from turnkeep.core.archive.coverage import ArchiveMeta, Coverage, GapFields, Unsettled
from turnkeep.core.archive.states import Sealed
from turnkeep.core.commit.auto_commit import Trigger, trigger_of
from turnkeep.core.commit.tool_outputs import Limits
from turnkeep.core.counting.budget import for_commits
from turnkeep.core.counting.usage import Figures, total
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.policies import Retention, SessionConfig
from turnkeep.core.results import Gap
from turnkeep.core.store.records import SessionMeta
from turnkeep.core.store.settings import parse_stored


class SessionState:
    """A session is one sequence of messages, numbered from 1 by their *seq*. Those through `archived` are in archives.

    `live` holds the rest, and the few archived ones that are carried: pinned messages, and the anchor of a cut Turn.
    """

    meta: SessionMeta
    coverage: Coverage
    newest_archive: ArchiveMeta
    live: Timeline
    archived: int  # the last seq in an archive
    head: int  # the last seq of all
    had_query: bool  # since the last reset: a system message that comes before any is pinned
    id_prefix: str  # of the ids that turnkeep gives to messages

    # These follow from `meta`.
    config: SessionConfig
    retention: Retention
    trigger: Trigger | None
    limits: Limits

    def __init__(self, key: SessionKey) -> None:
        self.key = key
        self.live = Timeline()
        self.version = 0  # moves with every change, and is what a write names
        self.changes = 0  # moves with every change but an append, so that what was derived can be kept across appends
        self.needs_repair = False  # a crash has left something that the next write must put right
        self.idle_hinted = False  # the idle hint is known to be there, or known not to be needed
        self.unsaved_gaps: list[GapFields] = []  # found in the live log, and not yet in `meta`
        self.seen_gaps: dict[GapFields, None] = {}  # found in archives and stored outputs, in order

    def adopt(self, meta: SessionMeta) -> None:
        self.meta = meta
        self.config = parse_stored(SessionConfig, meta.config)
        scaled = for_commits(self.config, meta.scales)
        self.trigger = trigger_of(scaled)
        self.limits = Limits.of(scaled)
        if self.trigger and not meta.retention:
            self.retention = self.trigger.policy
        else:
            self.retention = parse_stored(Retention, meta.retention)

    def load_live(self, messages: Sequence[Message]) -> None:
        """Takes these as all the live messages. `archived` and `newest_archive` must be current."""
        self.live = self.live.succeeded_by(messages)
        self.head = self.last_stored
        self.had_query = self.newest_archive.had_query or any(message.kind == "user_query" for message in messages)

    def extend(self, messages: Iterable[Message]) -> None:
        live = self.live
        for message in messages:
            live.add(message)
            self.head = message.seq
        if live.anchors:
            self.had_query = True

    def live_after_sealing(self, newest: ArchiveMeta) -> list[Message]:
        return still_live(self.live.messages, newest.last_seq, newest.carry)

    def take_sealed(self, chunks: Sequence[Sealed]) -> None:
        """Counts a commit's new archives. The store then replaces `live`."""
        newest = chunks[-1]
        unsettled = (*self.coverage.unsettled, *(Unsettled(chunk.number, chunk.meta) for chunk in chunks))
        self.coverage = replace(self.coverage, count=newest.number, unsettled=unsettled)
        self.newest_archive = newest.meta
        self.archived = newest.meta.last_seq

    @property
    def gaps(self) -> list[Gap]:
        found = dict.fromkeys((*self.coverage.gaps, *self.seen_gaps, *self.meta.gaps, *self.unsaved_gaps))
        return [Gap(where=where, cause=cause, first_seq=first, last_seq=last) for where, cause, first, last in found]

    @property
    def usage(self) -> Figures:
        """The sum of what providers reported for the session's messages."""
        unarchived = self.live.messages[self.live.position_after(self.archived) :]
        return total([self.newest_archive.usage, *(message.usage for message in unarchived)])

    @property
    def last_stored(self) -> int:
        """The head, unless the newest messages have been lost: then the seq before them."""
        if self.live.messages:
            return max(self.archived, self.live.messages[-1].seq)
        return self.archived

    @property
    def last_message_at(self) -> float:
        """When the newest message was appended, or if that is archived, when it was. 0 for an empty session."""
        if self.head > self.archived and self.live.messages:
            return self.live.messages[-1].at
        return self.newest_archive.at

    @property
    def updated_at(self) -> float:
        return max(self.meta.created_at, self.meta.updated_at, self.last_message_at)

    @property
    def idle_timeout(self) -> float:
        """The seconds of quiet after which the session commits, or 0 if it never does."""
        return self.trigger.policy.idle_timeout_seconds if self.trigger else 0

    @property
    def commits_when_idle(self) -> bool:
        """Whether a commit would be due if nothing more were appended."""
        if self.trigger is None or not self.idle_timeout:
            return False
        return self.trigger.is_due(self.live, self.head - self.archived, self.idle_timeout)


def still_live(messages: Iterable[Message], archived: int, carry: Iterable[int]) -> list[Message]:
    carried = set(carry)
    return [message for message in messages if message.seq > archived or message.seq in carried]
