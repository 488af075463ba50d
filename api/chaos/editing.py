"""Edits of a resent list, and the check that every branch is the conversation that it once was."""

from collections import Counter
from collections.abc import Callable, Sequence
from random import Random

from turnkeep.chaos.checks import QUERY, REPLY
from turnkeep.chaos.reference import State
from turnkeep.chaos.report import Broken
from turnkeep.core.operations.snapshots import TakeSnapshot
from turnkeep.core.operations.stored_messages import ReadMessages
from turnkeep.core.sync.branches import serials_of
from turnkeep.core.values import Json
from turnkeep.session import Session

Lines = list[list[tuple[str, Json]]]  # for each branch, the id and body of every message that a switch would leave


def edited(ids: Sequence[str], rng: Random, compose: Callable[[str], str]) -> list[str]:
    """The list as a host resends it: regenerated, edited with or without the rest, short of a stretch, or longer."""
    at = rng.randint(0, len(ids))
    new = [compose(rng.choice((QUERY, REPLY))) for _ in range(rng.choice((0, 1, 1)))]
    rest = ids[at + rng.choice((0, 1, 2)) :] if rng.random() < 0.6 else ()
    return [*ids[:at], *new, *rest]


def read_branches(session: Session) -> Lines:
    """Without switching to them. Nothing may write meanwhile."""
    snapshot = session.backend.ask(session.key, TakeSnapshot())
    if not snapshot.branches:
        return []
    line = session.backend.ask(session.key, ReadMessages(0, 10_000, whole=True))
    by_serial = {message.serial: message.without_reasoning() for message in (*snapshot.shelf, *line)}
    lines = []
    for branch in snapshot.branches:
        own = [by_serial[serial] for serial in serials_of(branch) if serial in by_serial]
        lines.append([(message.id, message.body) for message in (*line[: branch.seq], *own)])
    return lines


def wrong_branches(state: State, lines: Lines, sent: dict[str, Json]) -> Broken | None:
    found = Counter(tuple(id for id, _ in line) for line in lines)
    for ids in Counter(aside.ids for aside in state.branches if aside.is_certain) - found:
        return Broken("Faithful", f"[{' '.join(ids)}] was set aside, and no branch has it")
    for ids in found - Counter(aside.ids for aside in state.branches):
        return Broken("Faithful", f"a branch has [{' '.join(ids)}], which was never set aside")
    for id, body in (message for line in lines for message in line):
        if body != {key: value for key, value in sent[id].items() if key != "reasoning_content"}:
            return Broken("Faithful", f"{id} has changed on its branch")
    return None
