"""Runs of one thread that LangGraph starts side by side: parallel nodes, or the workers of a `Send`.

Such *siblings* do not see each other's messages, but they share a session, which is one line of messages. So only one
of them *leads* at a time, and the session then holds its list. When another needs the session, it takes the lead, and
what the first had added goes on a branch until that one leads again.

The last to end adds what the others have said. If the graph's state comes by later, that sets their order.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from langchain_core.messages import AnyMessage

from turnkeep.adapters.transcript import Transcript, shared_length
from turnkeep.core.values import Json


class Task(NamedTuple):
    """One run of a graph's node."""

    checkpoint_id: str  # which the tasks of one step of that graph share
    name: str


Place = tuple[Task, ...]  # the tasks that a run is inside, from the outermost graph's on


def are_siblings(one: Place, other: Place) -> bool:
    for task, other_task in zip(one, other, strict=False):
        if task != other_task:
            return task.checkpoint_id == other_task.checkpoint_id
    return False


class Group:
    """The runs of one session within one step of the outermost graph."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._members: dict[Place, Transcript[AnyMessage]] = {}
        self._ended: set[Place] = set()
        self._leader: Place | None = None

    @contextmanager
    def led_by(self, place: Place, transcript: Transcript[AnyMessage], said: list[AnyMessage]) -> Iterator[None]:
        """Meanwhile the session holds this transcript's list. `said` is that list, if it has none yet."""
        with self._lock:
            if self._members.get(place, transcript) is not transcript:  # the step runs again, so these are out of date
                self._members.clear()
                self._ended.clear()
                self._leader = None
            if self._leader is not None and are_siblings(place, self._leader):
                transcript.take_over(self._members[self._leader], transcript.converted.messages or said)
            self._members[place] = transcript
            self._leader = place
            yield

    def has_siblings(self, place: Place) -> bool:
        return any(are_siblings(place, other) for other in list(self._members))

    def end(self, place: Place) -> None:
        """For the leader, once it has stored all its messages."""
        self._ended.add(place)
        others = [other for other in self._members if are_siblings(place, other)]
        if not others or not self._ended.issuperset(others):
            return
        leader = self._members[place]
        stored = [leader.converted.bodies]
        missing: list[Json] = []
        usages: list[Any] = []
        for other in others:
            member = self._members[other]
            theirs = member.converted
            shared = max(member.found, *(shared_length(theirs.bodies, known) for known in stored))
            missing += theirs.bodies[shared:]
            usages += theirs.usages()[shared:]
            stored.append(theirs.bodies)
        leader.writer.replace(leader.writer.last or "", missing, keep_steps=False, usages=usages)


_groups: WeakValueDictionary[Hashable, Group] = WeakValueDictionary()
_groups_lock = threading.Lock()


def group_of(session_key: Hashable, place: Place) -> Group:
    """Siblings may each have a middleware of their own, so the whole process shares the groups."""
    if not place:
        return Group()
    with _groups_lock:
        return _groups.setdefault((session_key, place[0].checkpoint_id), Group())
