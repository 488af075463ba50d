"""Writing the rows of messages, archives and outputs, inside a transaction that has locked their session."""

from collections.abc import Iterable, Iterator, Sequence

from turnkeep.core.archive.coverage import ArchiveMeta
from turnkeep.core.archive.states import Summary
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Reasoning
from turnkeep.core.persistent import Persistent, to_json
from turnkeep.core.store.ids import packed_entries
from turnkeep.core.store.postgres.rows import HERE, SessionRows, records
from turnkeep.core.store.records import Branch
from turnkeep.core.store.snapshot import Output

_BATCH_BYTES = 16 * 2**20  # of one statement's values

_PUT_MESSAGES = """
INSERT INTO turnkeep.messages
SELECT %(owner)s, %(session)s, seq, %(version)s, seq = ANY(%(with_reasoning)s::bigint[]), data
FROM unnest(%(seqs)s::bigint[], %(data)b::bytea[]) AS given (seq, data)
ON CONFLICT (owner, session, seq) DO UPDATE SET has_reasoning = excluded.has_reasoning, data = excluded.data
"""
_PUT_SHELVED = """
INSERT INTO turnkeep.shelf SELECT %(owner)s, %(session)s, * FROM unnest(%(serials)s::bigint[], %(data)b::bytea[])
ON CONFLICT (owner, session, serial) DO UPDATE SET data = excluded.data
"""
_PUT_OUTPUT = """
INSERT INTO turnkeep.outputs VALUES (%(owner)s, %(session)s, %(id)s, %(meta)b, %(data)b)
ON CONFLICT (owner, session, id) DO UPDATE SET meta = excluded.meta, data = excluded.data
"""
_PUT_ARCHIVE = """
INSERT INTO turnkeep.archives (owner, session, number, first_seq, last_seq, carried, has_reasoning, meta, id_hashes)
VALUES (
    %(owner)s, %(session)s, %(number)s, %(first)s, %(last)s, %(carried)s::bigint[], %(has_reasoning)s, %(meta)b, %(ids)b
)
"""


def seqs_with_reasoning(messages: Iterable[Message]) -> list[int]:
    return [message.seq for message in messages if Reasoning in map(type, message.parts)]


def json_or_null(record: Persistent | None) -> bytes | None:
    return None if record is None else to_json(record)


def put_messages(rows: SessionRows, version: int, messages: Sequence[Message]) -> None:
    """Each takes the place of any that has its seq. That row keeps its `version`, by which an append knows its own."""
    for some, data in _batches(rows, messages):
        seqs = [message.seq for message in some]
        rows.run(_PUT_MESSAGES, version=version, seqs=seqs, data=data, with_reasoning=seqs_with_reasoning(some))


def put_outputs(rows: SessionRows, outputs: Iterable[Output]) -> list[str]:
    """Returns their ids."""
    ids = []
    for output in outputs:
        rows.run(_PUT_OUTPUT, id=output.id, meta=json_or_null(output.meta), data=output.data)
        ids.append(output.id)
    return ids


def put_branches(rows: SessionRows, branches: Sequence[Branch], shelve: Sequence[Message]) -> None:
    update = f"UPDATE turnkeep.sessions SET branches = %(branches)s::bytea[] WHERE {HERE}"
    rows.run(update, branches=[to_json(branch) for branch in branches])
    for some, data in _batches(rows, list({message.serial: message for message in shelve}.values())):
        rows.run(_PUT_SHELVED, serials=[message.serial for message in some], data=data)


def put_archive(
    rows: SessionRows, number: int, meta: ArchiveMeta, messages: Sequence[Message], *, has_reasoning: bool
) -> None:
    """A pending one. Its messages have their rows already."""
    rows.run(
        _PUT_ARCHIVE,
        number=number,
        first=meta.first_seq,
        last=meta.last_seq,
        carried=list(meta.carried),
        has_reasoning=has_reasoning,
        meta=to_json(meta),
        ids=packed_entries(number, (message for message in messages if message.seq >= meta.first_seq)),
    )


def put_summary(rows: SessionRows, number: int, summary: Summary) -> None:
    rows.run(
        f"""
        UPDATE turnkeep.archives SET done = %(done)b, overview = %(overview)b, memories = %(memories)b
        WHERE {HERE} AND number = %(number)s
        """,
        number=number,
        done=to_json(summary.done),
        overview=summary.overview.encode(),
        memories=b"\n".join(map(to_json, summary.memories)),
    )


def remove_reasoning(rows: SessionRows, meta: ArchiveMeta, before: ArchiveMeta) -> None:
    """From the messages that stopped being live with this archive. `before` is the one before it."""
    found = rows.run(
        f"""
        SELECT data FROM turnkeep.messages WHERE {HERE} AND seq = ANY(%(seqs)s::bigint[]) AND has_reasoning
        """,
        seqs=sorted({*before.carry, *range(meta.first_seq, meta.last_seq + 1)}.difference(meta.carry)),
    )
    put_messages(rows, 0, [message.without_reasoning() for message in records((data for (data,) in found), Message)])


def _batches(rows: SessionRows, messages: Sequence[Message]) -> Iterator[tuple[list[Message], list[bytes]]]:
    some: list[Message] = []
    data: list[bytes] = []
    size = 0
    for message in rows.clock.paced(messages):
        some.append(message)
        data.append(to_json(message))
        size += len(data[-1])
        if size >= _BATCH_BYTES:
            yield some, data
            some, data, size = [], [], 0
    if some:
        yield some, data
