"""The session's part in a context with recall. `core/search/recaller.py` has the other part, and the order of both."""

from collections.abc import Callable

from msgspec.structs import replace

from turnkeep.core.context.reader import ContextReader
from turnkeep.core.context.recall import Scope
from turnkeep.core.formats import format_named
from turnkeep.core.messages.message import Message
from turnkeep.core.operations.context import read_context
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.requests import ReadContext
from turnkeep.core.results import Context
from turnkeep.core.search import query as queries
from turnkeep.core.search.recaller import Needs, Question, ReadWithRecall, Supplied
from turnkeep.core.store.records import Recall, SessionMeta
from turnkeep.core.store.state import SessionState


def read_with_recall(session: OpenSession, request: ReadWithRecall) -> Context | Needs:
    """The context, or what must be had from the index before there can be one."""

    def save(meta: SessionMeta) -> None:
        session.store.repair()
        session.store.note_read(session.state.version, replace(session.state.meta, recalls=meta.recalls))

    needs = needs_of(session.contexts, session.state, request.read, request.supplied, request.is_last_try, save)
    return needs or read_context(session, request.read)


def needs_of(
    contexts: ContextReader,
    state: SessionState,
    read: ReadContext,
    supplied: Supplied | None,
    is_last_try: bool,
    save: Callable[[SessionMeta], None],
) -> Needs | None:
    """Takes in what was `supplied`. None once `contexts` can be read. `save` gives `state` a new choice."""
    recalls = contexts.recalls()
    if recalls.scope is None or read.token_budget == 0 or not format_named(read.format).for_provider:
        return None

    recalls.lacks_choice = False
    query = contexts.undecided_query()
    lines = dict(supplied.lines) if supplied else {}
    if supplied:
        if query and supplied.is_for(query.seq, state.meta.incarnation, recalls.scope):
            assert supplied.needs.question is not None
            owed = supplied.needs.question.room.owed
            new = Recall(query.seq, state.meta.incarnation, recalls.scope, supplied.chosen, owed=owed)
            save(replace(state.meta, recalls=recalls.with_new(new, supplied.chosen_lines)))
            lines[state.meta.recalls[-1]] = supplied.chosen_lines
            query = None
        contexts.recalls().take(lines)
    unread = [recall for recall in recalls.unread if recall not in lines]
    question = _question(contexts, read, query, recalls.scope) if query else None
    recalls.lacks_choice = is_last_try and question is not None
    if (question or unread) and not is_last_try:
        return Needs(state.meta.incarnation, state.head, state.coverage.count, question, tuple(recalls.unread))
    return None


def _question(contexts: ContextReader, read: ReadContext, query: Message, scope: Scope) -> Question | None:
    """None if there is nothing to decide, which every process sees alike, so that nothing has to be saved."""
    room = contexts.room_for_recall(read)
    if scope == "session" and not room.leaves_out:
        return None
    if queries.needs_nothing(query.text):
        return None
    return Question(query.seq, query.text, scope, room)
