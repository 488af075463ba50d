"""How branches are kept, so that each costs only what it alone has.

A session is one *line* of messages. A branch is another way in which that line once went on from some seq. Often most
of it is still on the line, as when an early message is edited and the rest resent. So a branch holds no messages, only
their *serials*, and each message is stored once: on the line or, if only branches have it, on the *shelf*.

A message gets its serial when it first falls after a point of departure, and keeps it wherever it goes. Neighbours get
consecutive ones, so a branch is a few runs, however long it is.

Every branch departs from the line as it is now. When the line changes before a branch's seq, the branch takes over the
stretch between. So no branch depends on another, and a branch of a branch is just a branch.
"""

import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise, takewhile

from msgspec.structs import replace

from turnkeep.core.messages.message import Message
from turnkeep.core.store.records import Branch
from turnkeep.core.values import clean

_PREVIEW_CHARS = 200

Runs = tuple[tuple[int, int], ...]


def runs_of(serials: Iterable[int]) -> Runs:
    runs: list[tuple[int, int]] = []
    for serial in serials:
        if runs and runs[-1][1] + 1 == serial:
            runs[-1] = (runs[-1][0], serial)
        else:
            runs.append((serial, serial))
    return tuple(runs)


def serials_of(branch: Branch) -> Iterator[int]:
    return chain.from_iterable(range(first, last + 1) for first, last in branch.runs)


def preview_of(words: str) -> str:
    return clean(words[:_PREVIEW_CHARS])


def shared_openings(branches: Iterable[Branch]) -> dict[str, int]:
    """For each one's id, how many of its first messages another branch has too, after the same point."""
    ordered = sorted(branches, key=lambda branch: (branch.seq, branch.runs))  # those that open alike are neighbours
    shared = dict.fromkeys((branch.id for branch in ordered), 0)
    for one, other in pairwise(ordered):
        if one.seq == other.seq:
            count = sum(takewhile(bool, map(operator.eq, serials_of(one), serials_of(other))))
            shared[one.id] = max(shared[one.id], count)
            shared[other.id] = count
    return shared


def named_by(branches: Iterable[Branch]) -> set[int]:
    """The serials that any of them has."""
    serials: set[int] = set()
    for first, last in {run for branch in branches for run in branch.runs}:
        serials.update(range(first, last + 1))
    return serials


def with_serials(messages: Sequence[Message], last_serial: int) -> tuple[list[Message], int]:
    """The messages, each with a serial, and the last that has now been given."""
    numbered = []
    for message in messages:
        if message.serial:
            numbered.append(message)
        else:
            last_serial += 1
            numbered.append(replace(message, serial=last_serial).with_parts(message.parts))
    return numbered, last_serial


def rebased(branch: Branch, seq: int, old: Sequence[Message], new: Sequence[Message]) -> Branch:
    """The same conversation, as a branch of a line on which `new` has taken the place of `old` after `seq`."""
    if branch.seq < seq:
        return branch
    taken_over = old[: bisect_right(old, branch.seq, key=lambda message: message.seq)]
    serials = [*(message.serial for message in taken_over), *serials_of(branch)]
    shared = 0
    while shared < min(len(serials), len(new)) and serials[shared] == new[shared].serial:
        shared += 1
    return replace(branch, seq=seq + shared, runs=runs_of(serials[shared:]))
