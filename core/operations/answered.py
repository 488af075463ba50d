"""The context that a reply answered: what is kept with the reply, and the session as it stood then.

`core.context.recipe` has the theory. Only a receipt that came with the reply is believed. That of the last context to
be read would be a guess, since anybody may have read it.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import chain

from msgspec import convert
from msgspec.structs import astuple, replace

from turnkeep.core.archive.coverage import ArchiveMeta, ArchiveRecords, Done, Failure, survey
from turnkeep.core.commit.tool_outputs import recounted
from turnkeep.core.context.recipe import Recipe
from turnkeep.core.counting.receipt import Receipt
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.operations.history import messages_after, restore
from turnkeep.core.operations.rewind import live_after
from turnkeep.core.redaction.fingerprints import REDACTED
from turnkeep.core.store.interface import SessionStore
from turnkeep.core.store.records import Excerpt, Recall
from turnkeep.core.store.state import SessionState
from turnkeep.core.values import Json

_MOST_BETWEEN = 100  # messages between a context and its reply


def fields_of_reply(state: SessionState, unwritten: Sequence[Message], receipt: str) -> Json:
    """The fields of Message for a reply after `unwritten`. It has none unless it is the first since that read."""
    try:
        head = Receipt.parse(receipt).head
    except InvalidArgument:
        return {}
    if not state.head + len(unwritten) - _MOST_BETWEEN <= head <= state.head:
        return {}
    recall = state.meta.recalls[-1] if state.meta.recalls else None
    last_reply = _last_reply(state, unwritten)
    if last_reply > head:
        return {}
    # The meta drops a recall once its query is covered, so the query's first reply keeps it.
    if recall and recall.incarnation == state.meta.incarnation and last_reply < recall.query <= head:
        return {"answered": receipt, "recalled": tuple(map(astuple, recall.excerpts))}
    return {"answered": receipt}


def without_checksums(answered: str) -> str:
    """A reply's receipt with only where the session stood. The rest would confirm a guess at the text."""
    receipt = Receipt.parse(answered)
    recipe = Recipe.parse(receipt.recipe)
    bare = str(recipe._replace(origin="", checksum=0)) if recipe else ""
    return str(receipt._replace(ours=0, model="", prefix=REDACTED, recipe=bare))


def _last_reply(state: SessionState, unwritten: Sequence[Message]) -> int:
    """Its seq. If no reply is live, the newest archived message is taken to be one."""
    for message in chain(reversed(unwritten), reversed(state.live.messages)):
        if message.role == "assistant" or message.seq <= state.archived:
            return max(message.seq, state.archived)
    return state.archived


def states_at(store: SessionStore, reply: Message, head: int, recipe: Recipe) -> Iterator[SessionState]:
    """What the session may have been when the context was read. The checksum decides which, if any, it was."""
    if not 0 <= recipe.settled <= recipe.archives <= store.state.coverage.count or head >= reply.seq:
        return
    past = copy(store.state)
    past.head = head
    past.archived = store.archives.meta(recipe.archives).last_seq
    past.coverage = survey(_SettledThrough(store.archives, recipe.settled), recipe.archives)
    past.meta = replace(past.meta, recalls=_recalls(store, reply, recipe.first_recall))
    past.config = past.config.model_copy(update={"recall": "session"})
    live = live_after(store, recipe.archives, head)
    past.live = Timeline(live)
    yield past

    # A commit may since have stored outputs aside, which the context had whole.
    if any(stored.at_commit for message in live for stored in message.stored):
        past = copy(past)
        past.live = Timeline(_before_commits(store, message) for message in live)
        yield past


def _before_commits(store: SessionStore, message: Message) -> Message:
    later = tuple(stored for stored in message.stored if stored.at_commit)
    if not later:
        return message
    whole = restore(store, replace(message, stored=later))
    return recounted(replace(whole, stored=tuple(stored for stored in message.stored if not stored.at_commit)))


def _recalls(store: SessionStore, reply: Message, first: int) -> tuple[Recall, ...]:
    """Those for the queries from `first` to the reply, all as if chosen now and in this session's own scope."""
    if not first:
        return ()
    meta = store.state.meta
    chosen = {recall.query: recall.excerpts for recall in meta.recalls if recall.incarnation == meta.incarnation}
    query = 0
    for message in messages_after(store, first - 1, max(0, reply.seq - first + 1)):
        if message.kind == "user_query":
            query = message.seq
        if message.recalled:
            chosen[query] = convert(message.recalled, tuple[Excerpt, ...])
    queries = sorted(seq for seq in chosen if first <= seq < reply.seq)
    return tuple(Recall(seq, meta.incarnation, "session", chosen[seq]) for seq in queries)


class _SettledThrough:
    """The archives' records as they were when Phase 2 had finished with only the first `settled`."""

    def __init__(self, archives: ArchiveRecords, settled: int) -> None:
        self._archives = archives
        self._settled = settled

    def meta(self, number: int) -> ArchiveMeta:
        return self._archives.meta(number)

    def failure(self, number: int) -> Failure | None:
        return None

    def done(self, number: int) -> Done | None:
        return self._archives.done(number) if number <= self._settled else None

    def overview(self, number: int, done: Done) -> str | None:
        return self._archives.overview(number, done)
