"""Making a session's rows, empty or from a snapshot."""

from msgspec.structs import replace

from turnkeep.core.errors import Stale, session_exists
from turnkeep.core.persistent import to_json
from turnkeep.core.store.postgres.database import CommitUnanswered, ConnectionLost
from turnkeep.core.store.postgres.rows import HERE, SessionRows, new_nonce
from turnkeep.core.store.postgres.writing import (
    put_archive,
    put_branches,
    put_messages,
    put_outputs,
    put_summary,
    seqs_with_reasoning,
)
from turnkeep.core.store.records import HintKind, SessionMeta
from turnkeep.core.store.snapshot import Snapshot, without_batches

# It may be a statement on its own, and then has to see to it that it is durable, whatever the server's default.
_INSERT_SESSION = """
WITH made AS (INSERT INTO turnkeep.users VALUES (%(owner)s, %(account)b, %(name)b) ON CONFLICT DO NOTHING)
INSERT INTO turnkeep.sessions (owner, session, version, edit, shape, changed_at, active_at, incarnation, id, meta)
VALUES (%(owner)s, %(session)s, %(nonce)s, %(nonce)s, %(nonce)s, %(at)s, %(at)s, %(incarnation)s, %(id)b, %(meta)b)
ON CONFLICT DO NOTHING
RETURNING CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
"""
_KEEP_USER = "SELECT true FROM turnkeep.users WHERE owner = %(owner)s FOR KEY SHARE"  # an erasure then waits
_LEAVE_HINT = f"""
INSERT INTO turnkeep.hints SELECT owner, session, %(kind)s, %(due)s FROM turnkeep.sessions WHERE {HERE} FOR KEY SHARE
ON CONFLICT DO NOTHING
"""


def insert_session(rows: SessionRows, meta: SessionMeta, nonce: int) -> bool:
    """With its user, if they are new. Returns False if there is one already."""
    account, name, id = (part.encode() for part in rows.key)
    values = {"account": account, "name": name, "id": id, "incarnation": meta.incarnation, "meta": to_json(meta)}
    return bool(rows.run(_INSERT_SESSION, nonce=nonce, at=meta.created_at, **values))


def leave_hint(rows: SessionRows, kind: HintKind, due: float = 0) -> None:
    rows.run(_LEAVE_HINT, kind=kind, due=float(due))


def load_snapshot(rows: SessionRows, snapshot: Snapshot, *, may_make_user: bool) -> None:
    """Makes the session, in a transaction of its own. A snapshot is read once, so a lost connection is Stale."""
    nonce = new_nonce(rows.clock)
    cut_short = Stale("the connection to the database was lost, and nothing was changed; try again")
    try:
        with rows.database.transaction(rows.owner):
            if not may_make_user and not rows.run(_KEEP_USER):
                raise rows.not_found()
            if not insert_session(rows, snapshot.meta, nonce):
                raise session_exists(rows.key.id)
            write_snapshot(rows, snapshot, nonce)
    except ConnectionLost:
        raise cut_short from None
    except CommitUnanswered:
        rows.run("SELECT true FROM turnkeep.users WHERE owner = %(owner)s FOR UPDATE")  # waits for that COMMIT
        if rows.value(f"SELECT incarnation FROM turnkeep.sessions WHERE {HERE}") != snapshot.meta.incarnation:
            raise cut_short from None


def write_snapshot(rows: SessionRows, snapshot: Snapshot, nonce: int) -> None:
    """In place of all that the session had.

    The snapshot may be reading from this very session as it goes. So each part is written over only once it has been
    read, and the session's own row, which says whether it is still the same one, comes last.
    """
    count = 0
    written_through = 0
    active_at = snapshot.meta.created_at
    unreadable = []
    for count, archive in enumerate(snapshot.archives, 1):
        meta = archive.meta
        messages = without_batches(message for message in archive.messages if message.seq > written_through)
        has_reasoning = meta.has_reasoning and bool(seqs_with_reasoning(archive.messages))
        _delete_messages(rows, written_through, meta.last_seq)
        put_messages(rows, nonce, messages)
        rows.run(f"DELETE FROM turnkeep.archives WHERE {HERE} AND number = %(number)s", number=count)
        put_archive(rows, count, meta, archive.messages, has_reasoning=has_reasoning)
        if archive.summary:
            put_summary(rows, count, archive.summary)
        if archive.unreadable:
            unreadable.append(b"\n".join(archive.unreadable))
        written_through = max(written_through, meta.last_seq)
        active_at = max([active_at, *(message.at for message in messages[-1:])])
    rows.run(f"DELETE FROM turnkeep.archives WHERE {HERE} AND number > %(count)s", count=count)

    archived = max(written_through, snapshot.meta.archived)
    carry = tuple(message.seq for message in snapshot.live if message.seq <= archived)
    _delete_messages(rows, written_through, 2**62)
    put_messages(rows, nonce, without_batches(snapshot.live))
    ids = put_outputs(rows, snapshot.outputs)
    rows.run(f"DELETE FROM turnkeep.outputs WHERE {HERE} AND id <> ALL(%(ids)s::text[])", ids=ids)
    unreadable += snapshot.set_aside
    for table in ("shelf", "set_aside"):
        rows.run(f"DELETE FROM turnkeep.{table} WHERE {HERE}")
    put_branches(rows, snapshot.branches, snapshot.shelf)
    for number, data in enumerate(unreadable):
        insert = "INSERT INTO turnkeep.set_aside VALUES (%(owner)s, %(session)s, %(number)s, %(data)b)"
        rows.run(insert, number=number, data=data)
    for kind, due in snapshot.hints:
        leave_hint(rows, kind, due)
    rows.run(
        f"""
        UPDATE turnkeep.sessions SET meta = %(meta)b, incarnation = %(incarnation)s, head = %(head)s,
            archives = %(count)s, archived = %(archived)s, carry = %(carry)s::bigint[], changed_at = %(changed_at)s,
            active_at = %(active_at)s
        WHERE {HERE}
        """,
        meta=to_json(replace(snapshot.meta, archives=count, archived=archived)),
        incarnation=snapshot.meta.incarnation,
        head=max(archived, snapshot.head),
        count=count,
        archived=archived,
        carry=list(carry),
        changed_at=rows.clock.now() if snapshot.changed_at is None else snapshot.changed_at,
        active_at=max([active_at, *(message.at for message in snapshot.live[-1:])]),
    )


def _delete_messages(rows: SessionRows, after: int, through: int) -> None:
    delete = f"DELETE FROM turnkeep.messages WHERE {HERE} AND seq > %(after)s AND seq <= %(through)s"
    rows.run(delete, after=after, through=through)
