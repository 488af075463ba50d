"""The RecoveryActor: it finds the sessions that need attention, and says when. It changes none of them itself.

It learns of them in three ways, from the quickest to the surest:

- Reminders from this process's other actors: a retry is due in so many seconds, or an idle commit.
- Watches, by which watchdog reports what another process or an operator has changed. Any event may be lost.
- The sweep, at the start and then every half minute, of the store's hints and the resident sessions. It alone would do.

Each becomes a timer, and a timer that is due wakes the session's actor, which sees for itself what there is to do.
"""

import heapq
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from turnkeep.actors import messages as m
from turnkeep.actors.actor import Actor
from turnkeep.actors.mailbox import Letter
from turnkeep.actors.services import RETRY_SECONDS, Services
from turnkeep.core import forks
from turnkeep.core.keys import SessionKey
from turnkeep.core.redaction.caches import forget_cached_texts
from turnkeep.core.store.records import Hint

if TYPE_CHECKING:
    from turnkeep.actors.watcher import Watcher

_Timer = tuple[SessionKey, str]  # a session, and the reason to look at it

_MAILBOX_LIMIT = 10_000
# A restart may find thousands of sessions due at once, and appends should not wait behind them.
_BURST = 8
_BURST_PAUSE_SECONDS = 0.02
_RETIRE_EVERY_SECONDS = 5
_SAME_TIME_SECONDS = 0.001

_importing = forks.guard()


class RecoveryActor(Actor):
    def __init__(self, services: Services, on_made: Callable[[Self], None]) -> None:
        super().__init__(_MAILBOX_LIMIT)
        self._services = services
        self._store = services.store
        self._options = services.options
        self._clock = services.store.clock
        self._due: dict[_Timer, float] = {}
        self._heap: list[tuple[float, _Timer]] = []  # the same, soonest first, among entries that have been overtaken
        self._watcher: Watcher | None = None
        self._sweeps = self._options.summarise and self._options.adopt
        now = self._clock.monotonic()
        self._next_sweep = now if self._sweeps else math.inf
        self._next_retirement = now + _RETIRE_EVERY_SECONDS
        self._next_forgetting = now + self._options.retire_after_seconds
        self._paused_until = now
        on_made(self)

    def seconds_to_wait(self) -> float:
        """Until it has something to do without being told."""
        timer = max(self._heap[0][0], self._paused_until) if self._heap else math.inf
        return max(0.0, min(timer, self._next_sweep, self._next_retirement) - self._clock.monotonic())

    def on_start(self) -> None:
        self._sleep()

    def on_receive(self, message: Letter) -> None:
        self.serve(message)
        self._sleep()

    def _sleep(self) -> None:
        """pykka has no timers. So between letters, the actor's thread waits here for the next, or sends itself one."""
        if not self.mailbox.closed and not self.mailbox.wait_for_letter(self.seconds_to_wait()):
            self._services.tell(self, m.Tick())

    def handle(self, message: Any) -> None:
        match message:
            case m.Remind():
                self._set((message.key, message.reason), message.seconds)
            case m.Changed():
                self._set((message.key, "changed"), 0)
            case m.HintSeen():
                self._take_hint(self._store.hint_changed(message.name))
            case m.Watch() if self._watcher:
                if self._watcher.watch(message.key, message.places):
                    self._services.tell_session(message.key, m.Reconcile(), wake=False)
            case m.Sweep():
                self._next_sweep = 0
        now = self._clock.monotonic()
        if now >= self._next_sweep:
            self._next_sweep = now + (self._options.sweep_seconds or math.inf)
            self._sweep()
        if now >= self._next_retirement:
            self._next_retirement = now + _RETIRE_EVERY_SECONDS
            self._services.retire_idle()
            if now >= self._next_forgetting:  # another process may have removed what the caches hold
                self._next_forgetting = now + self._options.retire_after_seconds
                forget_cached_texts()
        if now >= self._paused_until:
            self._fire(now)

    def recover(self) -> None:
        if self._sweeps:
            self._next_sweep = min(self._next_sweep, self._clock.monotonic() + RETRY_SECONDS)

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def _sweep(self) -> None:
        self._start_watching()
        if self._services.hand_over:  # the other process sweeps the store, but does not know what is resident here
            self._reconcile_resident()
            return
        for hint in self._store.take_hints(self._options.sweep_seconds):
            self._take_hint(hint)
        self._reconcile_resident()
        self._store.sweep()
        for listener in self._services.on_sweep:
            listener()

    def _reconcile_resident(self) -> None:
        for key in self._services.resident():
            self._services.tell_session(key, m.Reconcile(), wake=False)

    def _start_watching(self) -> None:
        hints = self._store.watch_of_hints()
        if hints and self._options.watch and not self._watcher:
            with _importing:  # watchdog is slow to import, so that is done on this thread
                from turnkeep.actors.watcher import Watcher

            self._watcher = Watcher(None if self._services.hand_over else hints, self._services.tell_recovery)

    def _take_hint(self, hint: Hint | None) -> None:
        """Each sweep works the wait out again, in case the clock has been put right."""
        if hint is None:
            return
        timer = (hint.key, hint.kind)
        wait = hint.due - self._clock.now()
        if wait > 0 or timer not in self._due:  # an overdue hint must not cut a retry's backoff short
            self._set(timer, max(0.0, wait))

    def _set(self, timer: _Timer, seconds: float) -> None:
        """The earlier time wins: looking too soon costs only a look."""
        due = self._clock.monotonic() + seconds
        if self._options.summarise and due < self._due.get(timer, math.inf) - _SAME_TIME_SECONDS:
            self._due[timer] = due
            heapq.heappush(self._heap, (due, timer))
        if len(self._heap) > 2 * len(self._due) + 64:
            self._heap = sorted((due, timer) for timer, due in self._due.items())

    def _fire(self, now: float) -> None:
        for _ in range(_BURST):
            if not self._heap or self._heap[0][0] > now:
                return
            due, timer = heapq.heappop(self._heap)
            if self._due.get(timer) != due:
                continue
            del self._due[timer]
            if not self._services.wake(timer[0]):  # there is no room for it yet
                self._set(timer, _BURST_PAUSE_SECONDS)
                break
        self._paused_until = now + _BURST_PAUSE_SECONDS
