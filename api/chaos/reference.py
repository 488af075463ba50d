"""The reference model: what a session may hold, given all that was asked of it and all that was answered.

An operation that fails may or may not have happened, so the model is a set of states. Reads narrow it. What was never
acknowledged may still come or go at a power loss, until a later write is acknowledged.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Aside(NamedTuple):
    """A whole conversation that has been set aside as a branch."""

    name: int  # the client's own, since a write that fails gives none
    ids: tuple[str, ...]
    is_certain: bool = True  # or the branch may not exist


class State(NamedTuple):
    ids: tuple[str, ...] = ()
    resets: tuple[int, ...] = ()  # how many messages came before each
    may_hide: frozenset[str] = frozenset()  # a commit with working memory off may have taken these
    anchored: bool = False  # no commit may have taken the newest query out of the live log
    applied: frozenset[int] = frozenset()  # the operations under way that have taken effect
    branches: tuple[Aside, ...] = ()
    masked: frozenset[str] = frozenset()  # the messages whose secrets have been redacted

    @property
    def visible(self) -> tuple[str, ...]:
        """The messages since the last reset, which are all that a context may draw on."""
        return self.ids[max(self.resets, default=0) :]

    def appended(self, ids: Iterable[str], queries: Iterable[str]) -> "State":
        new = tuple(id for id in ids if id not in self.ids)
        return self._replace(ids=self.ids + new, anchored=self.anchored or not set(queries).isdisjoint(new))

    def committed(self, *, by_turns: bool, hides_all_but: int | None = None) -> "State":
        hidden = () if hides_all_but is None else self.ids[: max(0, len(self.ids) - hides_all_but)]
        return self._replace(may_hide=self.may_hide.union(hidden), anchored=self.anchored and by_turns)

    def reset(self) -> "State":
        return self._replace(resets=(*self.resets, len(self.ids)), anchored=False)

    def through(self, id: str | None) -> "State":
        """After a rewind, or in a fork. A reset that came after that message goes too."""
        size = self.ids.index(id) + 1 if id else 0
        if size == len(self.ids):
            return self
        return self._replace(ids=self.ids[:size], resets=tuple(at for at in self.resets if at < size), anchored=False)

    def rewound(self, id: str | None) -> "State":
        """Branches that go on from that message may go with it."""
        after = self.through(id)
        size = len(after.ids)
        branches = (one._replace(is_certain=False) if one.ids[:size] == after.ids else one for one in self.branches)
        return after._replace(branches=tuple(branches))

    def synced(self, ids: tuple[str, ...], name: int) -> "State":
        """A reset stands if all before it does. A branch that the list brings back whole may leave the branches."""
        branches = tuple(
            one._replace(is_certain=False) if ids[: len(one.ids)] == one.ids else one for one in self.branches
        )
        if ids[: len(self.ids)] == self.ids:
            return self._replace(ids=ids, branches=branches)
        resets = tuple(at for at in self.resets if ids[:at] == self.ids[:at])
        return self._replace(ids=ids, resets=resets, anchored=False, branches=(*branches, Aside(name, self.ids)))

    def switched(self, wanted: int, name: int) -> list["State"]:
        """A message that left and was appended again is another to the store, so lines may part early."""
        for aside in self.branches:
            if aside.name == wanted:
                replaced = Aside(name, self.ids, is_certain=aside.ids[: len(self.ids)] != self.ids)
                after = self.synced(aside.ids, name)
                others = (other for other in after.branches[: len(self.branches)] if other.name != wanted)
                return after._replace(branches=(*others, replaced)).unsealed()
        return []

    def unsealed(self) -> list["State"]:
        """With any number of its newest archives taken back, and so their resets."""
        return [self._replace(resets=self.resets[:kept], anchored=False) for kept in range(len(self.resets) + 1)]

    def emptied(self) -> "State":
        return State(applied=self.applied)


Effect = Callable[[State], Iterable[State]]  # nothing, if it cannot succeed from that state


@dataclass(frozen=True, eq=False)
class Write:
    number: int
    effect: Effect
    partly: Effect = lambda state: ()  # what else an interrupted one may leave
    flushes: bool = False  # once it is acknowledged, all that could be read is durable


@dataclass
class Reference:
    states: set[State] = field(default_factory=lambda: {State()})
    after_power_loss: set[State] = field(default_factory=lambda: {State()})
    under_way: list[Write] = field(default_factory=list)
    version: int = 0

    def interrupted(self) -> "Reference":
        twin = replace(self, under_way=list(self.under_way))
        for write in self.under_way:
            twin.doubt(write)
        return twin

    def begin(self, write: Write) -> None:
        self.under_way.append(write)
        self._spread()

    def acknowledge(self, write: Write) -> None:
        self._end(write, lambda state: write.number in state.applied)
        if write.flushes:
            self.after_power_loss = self.states

    def refuse(self, write: Write) -> None:
        self._end(write, lambda state: write.number not in state.applied)

    def doubt(self, write: Write) -> None:
        self._end(write, lambda state: True)
        self.states = self.states | {part for state in self.states for part in write.partly(state)}
        self.after_power_loss = self.after_power_loss | self.states

    def narrow(self, states: Iterable[State]) -> None:
        self.states = set(states)
        self._spread()

    def lose_power(self) -> None:
        self.states = self.states | self.after_power_loss
        self.version += 1

    def _end(self, write: Write, happened: Callable[[State], bool]) -> None:
        def ended(states: set[State]) -> set[State]:
            return {state._replace(applied=state.applied - {write.number}) for state in states if happened(state)}

        self.under_way.remove(write)
        self.states, self.after_power_loss = ended(self.states), ended(self.after_power_loss)
        self._spread()

    def _spread(self) -> None:
        """Any operation under way may take effect at any moment, and so in any order."""

        def spread(states: set[State]) -> set[State]:
            for _ in self.under_way:
                states = states | {
                    after._replace(applied=state.applied | {write.number})
                    for write in self.under_way
                    for state in states
                    if write.number not in state.applied
                    for after in write.effect(state)
                }
            return states

        self.states, self.after_power_loss = spread(self.states), spread(self.after_power_loss)
        self.version += 1
