"""Damage to what is stored.

A flipped bit in a derived file costs nothing. Any other costs at most its own line, and is reported. A log that is cut
at a line, one whose tail is zeroed, and a deleted `history/` cost more, and every message that they cost is in a gap.
"""

from turnkeep.chaos import checks
from turnkeep.chaos.client import SETTLE_SECONDS, Client
from turnkeep.chaos.report import Broken
from turnkeep.chaos.world import World
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files import ids
from turnkeep.core.store.files.layout import DONE, FAILED, HISTORY, LOG, META, OVERVIEW, session_dir
from turnkeep.session import Session


def flip_in_derived(client: Client, name: str) -> None:
    _flip(client, name, (OVERVIEW, DONE, FAILED, ids.FILE))


def flip_anywhere(client: Client, name: str) -> None:
    """The last act of a run, on a store at rest."""
    world = client.world
    world.lose_power()
    process = world.start("A")
    before = client.read_history(process, name)
    world.lose_power()
    flipped = _flip(client, name, (LOG, META, "output.txt", "metadata.json"))
    if before is None or not flipped:
        return
    session = client.session(world.start("A"), name)
    after = session.page(limit=10_000, reasoning=False)
    kept = dict(zip(after.message_ids, after.messages, strict=True))
    harmed = [id for id, message in zip(before.message_ids, before.messages, strict=True) if kept.get(id) != message]
    if len(harmed) > 1 or after.message_ids != [id for id in before.message_ids if id in kept]:
        raise Broken("Lossless", f"one flipped bit cost [{' '.join(harmed)}]")
    if harmed and not after.gaps:
        raise Broken("Lossless", f"{harmed[0]} is damaged, and no gap is reported")
    id = _go_on(client, session, "a flipped bit")
    world.lose_power()
    page = client.session(world.start("A"), name).page(limit=10_000)
    if page.message_ids != [*after.message_ids, id] or (harmed and not page.gaps):
        raise Broken("Lossless", f"after the damage and a commit, the history is [{' '.join(page.message_ids)}]")


def lose_messages(client: Client, name: str) -> None:
    """The last act of a run. The runtime that acknowledged the messages looks first, and then new ones do."""
    world = client.world
    world.lose_power()
    process = world.start("A")
    if client.read_history(process, name) is None:
        return
    session = client.session(process, name)
    ids = [client.compose(checks.QUERY) for _ in range(3)]
    world.note(f"A: {name}: append {' '.join(ids)}")
    for batch in (ids[:1], ids[1:]):
        session.append([client.sent[id] for id in batch], ids=batch)
    world.run(1)
    before = session.page(limit=10_000).message_ids
    world.rng.choice((_cut_log, _zero_tail, _delete_history))(world, _folder(world, name))
    client.damaged.add(name)
    _check_reported(session, before)
    world.note("A is killed, and starts again")
    process.kill()
    session = client.session(world.start("A"), name)
    _check_reported(session, before)

    id = _go_on(client, session, "losing messages")
    world.lose_power()
    _check_reported(client.session(world.start("A"), name), [*before, id])


def _go_on(client: Client, session: Session, harm: str) -> str:
    """A damaged session must still take a query, commit it and be summarised. Returns the query's id."""
    name = session.key.id
    id = client.compose(checks.QUERY)
    client.world.note(f"A: {name}: append {id}, and commit")
    session.append(client.sent[id], ids=[id])
    session.commit()
    if not client.world.run(SETTLE_SECONDS, until=lambda: not session.info().uncovered_archives):
        raise Broken("Self-healing", f"{harm} keeps {name} from being summarised")
    return id


def _check_reported(session: Session, acknowledged: list[str]) -> None:
    page = session.page(limit=10_000)
    spans = [range(gap.first_seq, gap.last_seq + 1) for gap in page.gaps if gap.first_seq and gap.last_seq]
    for seq, id in enumerate(acknowledged, 1):
        if id not in page.message_ids and not any(seq in span for span in spans):
            raise Broken("Lossless", f"{id} is lost, and no gap reports it")
    if session.info().total_message_count != len(acknowledged):
        raise Broken("Lossless", "the seqs of lost messages are given to new ones")


def _cut_log(world: World, folder: str) -> None:
    log = world.platter.blob(f"{folder}/{LOG}")
    lines = log.data.splitlines(keepends=True)
    kept = world.rng.randrange(max(1, len(lines)))
    log.durable = log.data = b"".join(lines[:kept])
    world.injected("cut_log", f" after line {kept}")


def _zero_tail(world: World, folder: str) -> None:
    log = world.platter.blob(f"{folder}/{LOG}")
    kept = world.rng.randrange(max(1, len(log.data.rstrip())))
    log.durable = log.data = log.data[:kept].ljust(len(log.data), b"\0")
    world.injected("zeroed_tail", f" from byte {kept}")


def _delete_history(world: World, folder: str) -> None:
    holder = world.platter.folder(folder)
    world.platter.change(((holder, HISTORY, None),), holder.changed_at + 1)
    world.platter.sync(holder)
    world.injected("deleted_history")


def _folder(world: World, name: str) -> str:
    return session_dir(world.root, SessionKey("default", "default", name))


def _flip(client: Client, name: str, file_names: tuple[str, ...]) -> bool:
    world = client.world
    files = world.platter.files(_folder(world, name))
    choices = [(path, blob) for path, blob in files if path.endswith(file_names) and blob.data and not blob.dirty]
    if not choices:
        return False
    path, blob = world.rng.choice(choices)
    ends = [at for at, byte in enumerate(blob.data) if byte in b"\n "]
    offset = world.rng.choice(ends) if ends and world.rng.random() < 0.3 else world.rng.randrange(len(blob.data))
    byte = blob.data[offset] ^ 1 << world.rng.randrange(8)
    blob.durable = blob.data = blob.data[:offset] + bytes([byte]) + blob.data[offset + 1 :]
    client.damaged.add(name)
    world.injected("bit_flip", f" at byte {offset} of {path.removeprefix(world.root)}")
    return True
