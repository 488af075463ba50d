"""Taking a session back to an earlier message."""

from collections.abc import Iterable

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.archive.states import Removed
from turnkeep.core.commit.tool_outputs import recounted
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.operations.describe import info
from turnkeep.core.operations.history import message_named, messages_after, restore
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.unpin import forget_later_unpins
from turnkeep.core.results import SessionInfo
from turnkeep.core.store.interface import SessionStore
from turnkeep.core.store.snapshot import Branching
from turnkeep.core.sync.branches import named_by


def rewind(session: OpenSession, request: requests.Rewind) -> SessionInfo:
    store, state = session.store, session.state
    seq = 0 if request.up_to_message_id is None else message_named(store, request.up_to_message_id).seq
    store.repair()
    branching = _without_later_branches(session, seq)
    if seq == state.head and branching is None:  # this may be the retry of one that was cut short
        store.remove_outputs(state.version, [id for at, id in store.outputs.ids() if at > seq])
        session.effects.messages_removed(all_of_them=False)
    else:
        take_back(session, archives_through(store, seq) if seq < state.head else state.coverage.count, seq, branching)
    forget_later_unpins(session)
    return info(state)


def take_back(session: OpenSession, kept: int, seq: int, branching: Branching | None) -> None:
    """Removes all but the first `kept` archives, and the messages after `seq`. `branching` happens in the same step."""
    store, state = session.store, session.state
    count = state.coverage.count
    messages = live_after(store, kept, state.head) if kept < count else state.live.messages
    with store.rewinding(state.version, kept, messages, seq, branching):
        if kept < count:
            session.effects.change_archives(count, [Removed(number) for number in range(count, kept, -1)])
    session.effects.messages_removed(all_of_them=False)


def for_the_shelf(store: SessionStore, messages: Iterable[Message]) -> list[Message]:
    """Each as it was appended, with its stored outputs put back."""
    return [recounted(restore(store, message)) if message.stored else message for message in messages]


def _without_later_branches(session: OpenSession, seq: int) -> Branching | None:
    """Branches that go on from `seq` or later go too. Earlier ones stay whole, so what they share is shelved."""
    store, state = session.store, session.state
    branches = store.branches()
    staying = [branch for branch in branches if branch.seq < seq]
    if not branches or (seq == state.head and staying == branches):
        return None
    needed = named_by(staying)
    shared = [message for message in messages_after(store, seq, state.head, reasoning=True) if message.serial in needed]
    return Branching(
        meta=replace(state.meta, incarnation=session.clock.nonce()),
        branches=staying,
        shelve=for_the_shelf(store, shared),
        unshelve=named_by(branches) - needed,
    )


def archives_through(store: SessionStore, seq: int) -> int:
    """How many archives lie wholly at or before `seq`. A reset that ends there came after it.

    One that ends there with an unanswered call does not count either, since the result may now follow.
    """
    if seq == 0:
        return 0
    count = store.state.coverage.count
    number = store.archives.holding(seq, count)
    if number > count:
        return count
    meta = store.archives.meta(number)
    if meta.last_seq != seq or meta.reset:
        return number - 1
    units = Timeline(store.contents(number).messages).units
    return number - 1 if units and units[-1].unfinished else number


def live_after(store: SessionStore, kept: int, seq: int) -> list[Message]:
    """The messages, through `seq`, that would be live if the session had only its first `kept` archives."""
    archives = store.archives
    count = store.state.coverage.count
    last = archives.meta(kept)
    found = {message.seq: message for message in store.state.live.messages}
    with_carried = {archives.holding(at, kept) for at in last.carry if at not in found}
    later = range(kept + 1, min(count, archives.holding(seq, count)) + 1)
    for number in sorted({*with_carried, *later}):
        for message in store.contents(number, reasoning=True).messages:
            found.setdefault(message.seq, message)
    carry = set(last.carry)
    return [found[at] for at in sorted(found) if at <= seq and (at > last.last_seq or at in carry)]
