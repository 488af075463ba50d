"""Removing one message. It is an edit like any other, so the conversation as it was is kept on a branch."""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.archive.coverage import ArchiveMeta
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.operations.append import after_writing
from turnkeep.core.operations.branches import Replacement
from turnkeep.core.operations.commit import commit
from turnkeep.core.operations.history import message_at, message_named
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Removal


def remove(session: OpenSession, request: requests.Remove) -> Removal:
    store, state = session.store, session.state
    seq = message_named(store, request.message_id).seq
    count = state.coverage.count
    undone = [store.archives.meta(number) for number in range(store.archives.holding(seq, count), count + 1)]

    change = Replacement(session, seq - 1)
    leaving = _with_its_results(change.old)
    staying = [message for message in change.old if message.id not in leaving]
    first = change.old[0]
    before = message_at(store, seq - 1) if seq > 1 else None
    before_id = before.id if before else ""
    if staying:
        staying[0] = replace(staying[0], meets=(*staying[0].meets, before_id))
        if not first.pin_continues:
            staying[0] = replace(staying[0], pin_continues=False)  # it is now the first under its name
    for message in staying:
        change.keep(message)
    branch_id = change.store(removal=(seq - 1, before_id))
    _hide_again(session, undone, staying)
    after_writing(session)
    return Removal(message_ids=leaving, branch_id=branch_id)


def _with_its_results(messages: Sequence[Message]) -> list[str]:
    """The ids of the first message, and of those that do nothing but answer its calls."""
    first, *rest = Timeline(messages).units[0].messages
    call_ids = {call.id for call in first.calls}
    ids = [first.id]
    for message in rest:
        answers = {result.id for result in message.results}
        if message.kind == "tool_transport" and answers and answers <= call_ids:
            ids.append(message.id)
    return ids


def _hide_again(session: OpenSession, undone: Sequence[ArchiveMeta], staying: Sequence[Message]) -> None:
    """The archives that came after the message are live again. What a reset among them had hidden must not show."""
    last_hidden = max((position for position, meta in enumerate(undone) if meta.hidden), default=-1)
    for meta in undone[: last_hidden + 1]:
        if not meta.ends_commit:
            continue
        later = len([message for message in staying if message.seq > meta.last_seq])
        live = session.state.live
        boundary = live.unit_of(len(live.messages) - later) if later else len(live.units)
        request = requests.Commit(reset_context=meta.reset, enable_working_memory=meta.working_memory)
        commit(session, request, boundary=boundary)
