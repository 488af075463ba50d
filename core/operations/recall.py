"""The session's part in a context with recall. `core/search/recaller.py` has the other part, and the order of both."""

from msgspec.structs import replace

from turnkeep.core.context.recall import Scope
from turnkeep.core.formats import format_named
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.context import read_context
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.requests import ReadContext
from turnkeep.core.results import Context
from turnkeep.core.search import query as queries
from turnkeep.core.search.recaller import Needs, Question, ReadWithRecall, Supplied
from turnkeep.core.store.records import Recall


def read_with_recall(session: OpenSession, request: ReadWithRecall) -> Context | Needs:
    """The context, or what must be had from the index before there can be one."""
    read, supplied, state = request.read, request.supplied, session.state
    contexts = session.contexts
    recalls = contexts.recalls()
    if recalls.scope is None or read.token_budget == 0 or not format_named(read.format).for_provider:
        return read_context(session, read)

    recalls.lacks_choice = False
    query = contexts.undecided_query()
    lines = dict(supplied.lines) if supplied else {}
    if supplied:
        if query and supplied.is_for(query.seq, state.meta.incarnation, recalls.scope):
            _save(session, supplied)
            lines[state.meta.recalls[-1]] = supplied.chosen_lines
            query = None
        contexts.recalls().take(lines)
    unread = [recall for recall in recalls.unread if recall not in lines]
    question = _question(session, read, query, recalls.scope) if query else None
    recalls.lacks_choice = request.is_last_try and question is not None
    if (question or unread) and not request.is_last_try:
        return Needs(state.meta.incarnation, state.head, state.coverage.count, question, tuple(recalls.unread))
    return read_context(session, read)


def _question(session: OpenSession, read: ReadContext, query: Message, scope: Scope) -> Question | None:
    """None if there is nothing to decide, which every process sees alike, so that nothing has to be saved."""
    room = session.contexts.room_for_recall(read)
    if scope == "session" and not room.leaves_out:
        return None
    if queries.needs_nothing(query.text):
        return None
    return Question(query.seq, query.text, scope, room)


def _save(session: OpenSession, supplied: Supplied) -> None:
    question = supplied.needs.question
    assert question is not None
    store, state = session.store, session.state
    store.repair()
    new = Recall(question.seq, state.meta.incarnation, question.scope, supplied.chosen, owed=question.room.owed)
    recalls = session.contexts.recalls().with_new(new, supplied.chosen_lines)
    store.save_meta(state.version, replace(state.meta, recalls=recalls))
