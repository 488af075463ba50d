"""Writing to a store and reading it back through its interface alone, as the actors do."""

import hashlib
from contextlib import closing, contextmanager
from zlib import crc32

from msgspec.structs import replace

from turnkeep.core.archive.coverage import ArchiveMeta, Done, Failure
from turnkeep.core.archive.states import Removed, Sealed, Summary
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message, StoredOutput
from turnkeep.core.policies import SessionConfig
from turnkeep.core.store.records import OutputMeta
from turnkeep.core.store.snapshot import Output
from turnkeep.core.summary.contract import Memory

KEY = SessionKey("acme", "ada", "s")
FAILURE = Failure("the model is down", attempts=2, next_retry_at=5)


class Interrupted(Exception):
    """What a test raises in the middle of a change."""


def message(seq, **fields):
    body = {"role": "user", "content": f"Message {seq}."}
    return replace(Message(seq, f"m{seq}", "user", "openai", body, 5, 1000.0 + seq), **fields)


def messages(first, last):
    return [message(seq) for seq in range(first, last + 1)]


def reasoned(seq):
    blocks = [{"type": "thinking", "thinking": "Hmm.", "signature": "abc"}, {"type": "text", "text": "Yes."}]
    return message(seq, role="assistant", format="anthropic", body={"role": "assistant", "content": blocks})


def with_output(seq, text="A long output."):
    """A message, and the output that it names."""
    id = f"tr_{seq}_0123abcd"
    data = text.encode(errors="surrogatepass")
    meta = OutputMeta(id, f"m{seq}", "c1", "read", "2026-01-01T00:00:00Z", len(text), hashlib.sha256(data).hexdigest())
    body = {"role": "tool", "tool_call_id": "c1", "content": "A preview."}
    return message(seq, role="tool", body=body, stored=(StoredOutput(id, 0, (len(text),)),)), Output(id, meta, data)


def summary(overview="An overview."):
    memory = Memory("fact", f"From: {overview}", "2026-01-01", ("m1",))
    return Summary(Done(overview_crc=crc32(overview.encode()), memories=1, at=7), overview, (memory,))


def chunk(number, own, carried=(), **fields):
    meta = ArchiveMeta(own[0].seq, own[-1].seq, own[-1].id, carried=tuple(one.seq for one in carried), **fields)
    return Sealed(number, meta, (*carried, *own))


def unbatched(found):
    """A store may note in a message which batch it came in."""
    return [replace(one, batch=None) for one in found]


@contextmanager
def begun(session, create=None):
    try:
        session.begin(create)
        yield session
    finally:
        session.end()


@contextmanager
def visit(store, key=KEY, create=None):
    """A SessionStore that remembers nothing."""
    with closing(store.session(key)) as session, begun(session, create):
        yield session


def make(store, live=(), outputs=(), key=KEY):
    with visit(store, key, SessionConfig()) as session:
        if live:
            session.append(session.state.version, live, outputs)


def apply(store, event, state, key=KEY):
    store.archives(key).apply(store.reader(key).meta().incarnation, event, state)


def commit(store, session, *chunks):
    with session.committing(session.state.version, chunks, session.state.meta):
        for event in chunks:
            apply(store, event, "pending", session.state.key)


def rewind(store, session, archives, live, seq):
    count = session.state.coverage.count
    with session.rewinding(session.state.version, archives, live, seq):
        for number in range(count, archives, -1):
            apply(store, Removed(number), "absent", session.state.key)


def make_archived(store, key=KEY):
    """Messages 1 to 4 in two pending archives, and 5 and 6 live."""
    make(store, messages(1, 6), key=key)
    with visit(store, key) as session:
        commit(store, session, chunk(1, messages(1, 2)), chunk(2, messages(3, 4)))


def history(session):
    state = session.state
    found = []
    for number in range(1, state.coverage.count + 1):
        found += session.contents(number, reasoning=True).messages
    return unbatched(found + [one for one in state.live.messages if one.seq > state.archived])


def stored_history(store, key=KEY):
    with visit(store, key) as session:
        found = history(session)
        assert session.state.gaps == []
        return found


def archive_records(store, number, key=KEY):
    """All that is stored of one archive, or None."""
    archives = store.reader(key).archives
    if archives.count(0) < number:
        return None
    done = archives.done(number)
    return {
        "meta": archives.meta(number),
        "messages": unbatched(archives.contents(number, reasoning=True).messages),
        "failure": archives.failure(number),
        "done": done,
        "overview": done and archives.overview(number, done),
        "memories": archives.memories(number),
    }


def everything(store, key=KEY):
    """All that is stored of a session, to compare before and after."""
    with visit(store, key) as session:
        state = session.state
        return {
            "meta": state.meta,
            "live": unbatched(state.live.messages),
            "archives": [archive_records(store, number + 1, key) for number in range(state.coverage.count)],
            "outputs": [session.outputs.as_stored(id) for _, id in session.outputs.ids()],
            "hints": {hint for hint in store.hints() if hint.key == key},
        }
