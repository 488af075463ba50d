"""Flipped bits. One in a derived file costs nothing. Any other costs at most its own line, and is reported."""

from turnkeep.chaos import checks
from turnkeep.chaos.client import Client
from turnkeep.chaos.report import Broken
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files import ids
from turnkeep.core.store.files.layout import DONE, FAILED, LOG, META, OVERVIEW, session_dir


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
    id = client.compose(checks.QUERY)
    world.note(f"A: {name}: append {id}, and commit")
    session.append(client.sent[id], ids=[id])
    session.commit()
    if not world.run(200, until=lambda: not session.info().uncovered_archives):
        raise Broken("Self-healing", f"a flipped bit keeps {name} from being summarised")
    world.lose_power()
    page = client.session(world.start("A"), name).page(limit=10_000)
    if page.message_ids != [*after.message_ids, id] or (harmed and not page.gaps):
        raise Broken("Lossless", f"after the damage and a commit, the history is [{' '.join(page.message_ids)}]")


def _flip(client: Client, name: str, file_names: tuple[str, ...]) -> bool:
    world = client.world
    files = world.platter.files(session_dir(world.root, SessionKey("default", "default", name)))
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
