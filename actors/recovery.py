"""The RecoveryActor: finds sessions that need attention and says when. It changes none of them itself."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING, Any

from turnkeep.actors import messages as m
from turnkeep.actors.actor import Actor
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files.store import Hint

if TYPE_CHECKING:
    from turnkeep.actors.supervisor import Supervisor
    from turnkeep.actors.watcher import Watcher

_Timer = tuple[SessionKey, str]

# A restart may find thousands of sessions due at once, and appends should not wait behind them.
_BURST = 8
_BURST_PAUSE_SECONDS = 0.02
_RETIRE_EVERY_SECONDS = 5
_RETRY_SECONDS = 1
_SAME_TIME_SECONDS = 0.001


class RecoveryActor(Actor):
    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self.supervisor, self._store, self._options = supervisor, supervisor.store, supervisor.options
        self._clock = supervisor.store.clock
        self.actor_inbox.limit = 10_000
        self.actor_inbox.patience = self.seconds_to_wait
        self._due: dict[_Timer, float] = {}
        self._heap: list[tuple[float, _Timer]] = []
        self._hints: dict[str, Hint] = {}
        self._watcher: Watcher | None = None
        self._sweeps = self._options.summarise and self._options.adopt
        now = self._clock.monotonic()
        self._next_sweep = now if self._sweeps else float("inf")
        self._next_retirement, self._paused_until = now + _RETIRE_EVERY_SECONDS, now

    def seconds_to_wait(self) -> float:
        timer = max(self._heap[0][0], self._paused_until) if self._heap else float("inf")
        return max(0.0, min(timer, self._next_sweep, self._next_retirement) - self._clock.monotonic())

    def recover(self) -> None:
        if self._sweeps:
            self._next_sweep = min(self._next_sweep, self._clock.monotonic() + _RETRY_SECONDS)

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def handle(self, message: Any) -> None:
        match message:
            case m.Remind():
                self._set((message.key, message.reason), message.seconds)
            case m.Changed():
                self._set((message.key, "changed"), 0)
            case m.HintSeen():
                self._hints.pop(message.name, None)
                self._take_hint(message.name)
            case m.Watch() if self._watcher:
                if self._watcher.watch(message.key, message.folders):
                    self.supervisor.tell_session(message.key, m.Reconcile(), wake=False)
            case m.Sweep():
                self._next_sweep = 0
        now = self._clock.monotonic()
        if now >= self._next_sweep:
            self._next_sweep = now + (self._options.sweep_seconds or float("inf"))
            self._sweep()
        if now >= self._next_retirement:
            self._next_retirement = now + _RETIRE_EVERY_SECONDS
            self.supervisor.retire_idle()
        if now >= self._paused_until:
            self._fire(now)

    def _sweep(self) -> None:
        if self._options.watch and not self._watcher:
            from turnkeep.actors.watcher import Watcher

            self._watcher = Watcher(self._store.hints_folder, self.supervisor.tell_recovery)
        names = self._store.hint_names()
        self._hints = {name: self._hints[name] for name in names if name in self._hints}
        for name in names:
            self._take_hint(name)
        for key in self.supervisor.resident():
            self.supervisor.tell_session(key, m.Reconcile(), wake=False)
        self._store.empty_trash()
        self.supervisor.swept()

    def _take_hint(self, name: str) -> None:
        if hint := self._hints.get(name) or self._store.read_hint(name):
            self._hints[name] = hint
            # Each sweep works the wait out again, in case the clock has been put right.
            if (wait := hint.due - self._clock.now()) > 0 or (hint.key, hint.kind) not in self._due:
                self._set((hint.key, hint.kind), max(0.0, wait))

    def _set(self, timer: _Timer, seconds: float) -> None:
        """The earlier time wins: looking too soon costs only a look."""
        due = self._clock.monotonic() + seconds
        if self._options.summarise and due < self._due.get(timer, float("inf")) - _SAME_TIME_SECONDS:
            self._due[timer] = due
            heapq.heappush(self._heap, (due, timer))
        if len(self._heap) > 2 * len(self._due) + 64:
            self._heap = sorted((due, timer) for timer, due in self._due.items())

    def _fire(self, now: float) -> None:
        for _ in range(_BURST):
            if not self._heap or self._heap[0][0] > now:
                return
            due, timer = heapq.heappop(self._heap)
            if self._due.get(timer) == due:
                del self._due[timer]
                if not self.supervisor.wake(timer[0]):
                    self._set(timer, _BURST_PAUSE_SECONDS)
                    break
        self._paused_until = now + _BURST_PAUSE_SECONDS
