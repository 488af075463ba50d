"""Prometheus metrics. No label holds an id, so their number does not grow with the store."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from threading import Lock
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from turnkeep.actors.supervisor import Supervisor
from turnkeep.core.archive.coverage import survey
from turnkeep.core.errors import StorageError
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.interface import Store
from turnkeep.server.limits import Intake

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_LATENCY_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_SURVEY_SECONDS = 0.25
_UNCOVERED_STATES = ("pending", "failed", "invalid")


class _Uncovered(NamedTuple):
    states: tuple[str, ...] = ()
    oldest_at: float | None = None


class Backlog:
    """The uncovered archives of the whole store. Only sessions with a hint are opened.

    After a long outage there may be too many for one scrape. Each then goes on where the last one stopped.
    """

    def __init__(self, store: Store, seconds: float = _SURVEY_SECONDS) -> None:
        self._store, self._seconds = store, seconds
        self._due: deque[SessionKey] = deque()
        self._found: dict[SessionKey, _Uncovered] = {}

    def look(self) -> tuple[int, Counter[str], float]:
        """How many sessions have work, their archives by state, and the age in seconds of the oldest."""
        hints = {hint.key for hint in self._store.hints() if hint.kind == "work"}
        self._found = {key: found for key, found in self._found.items() if key in hints}
        self._due = self._due or deque(hints)
        deadline = time.monotonic() + self._seconds
        while self._due:
            key = self._due.popleft()
            if key in hints:
                with suppress(StorageError):
                    self._found[key] = self._survey(key)
                if time.monotonic() >= deadline:
                    break
        now = self._store.clock.now()
        oldest_at = min((found.oldest_at for found in self._found.values() if found.oldest_at), default=now)
        states = Counter(state for found in self._found.values() for state in found.states)
        return len(hints), states, max(0.0, now - oldest_at)

    def _survey(self, key: SessionKey) -> _Uncovered:
        reader = self._store.reader(key)
        meta = reader.meta()
        if meta is None:
            return _Uncovered()
        unsettled = survey(reader.archives, reader.archive_count(meta)).unsettled
        uncovered = [archive for archive in unsettled if archive.state != "completed"]
        return _Uncovered(tuple(archive.state for archive in uncovered), uncovered[0].meta.at if uncovered else None)


class Metrics:
    def __init__(self, supervisor: Supervisor, intake: Intake) -> None:
        self._supervisor, self._intake, self._backlog = supervisor, intake, Backlog(supervisor.store)
        self._registry, self._scraping = CollectorRegistry(), Lock()
        latency = Histogram(
            "turnkeep_request_seconds",
            "Time to answer a request.",
            ("route", "status"),
            buckets=_LATENCY_SECONDS,
            registry=self._registry,
        )
        self.latency = cache(latency.labels)
        self._events: Counter[str] = Counter()
        supervisor.listeners.append(lambda event: self._events.update({event.kind: len(event.archive_ids)}))
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def scrape(self) -> bytes:
        """Reads the disk, so it runs on a worker."""
        with self._scraping:
            return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        actors, tally = self._supervisor.actors(), self._supervisor.tally
        kinds = Counter(type(actor).__name__.removesuffix("Actor").lower() for actor in actors)
        depths = [actor.mailbox.pending for actor in actors]
        sessions, states, age_seconds = self._backlog.look()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield gauge(
            "turnkeep_requests_in_progress", "Requests let in and not yet answered.", self._intake.requests.held
        )
        yield gauge("turnkeep_mailbox_depth", "Messages in all mailboxes.", sum(depths))
        yield gauge("turnkeep_mailbox_depth_max", "Messages in the fullest mailbox.", max(depths, default=0))
        resident = {kind: kinds[kind] for kind in ("session", "archive", "recovery")}
        yield _by(gauge, "turnkeep_resident_actors", "Actors in memory.", "kind", resident)
        yield gauge("turnkeep_unsettled_sessions", "Sessions with archive work to do.", sessions)
        uncovered = {state: states[state] for state in _UNCOVERED_STATES}
        yield _by(gauge, "turnkeep_archives", "Uncovered archives in the store.", "state", uncovered)
        yield gauge("turnkeep_oldest_uncovered_archive_age_seconds", "0 if all are covered.", age_seconds)
        yield counter("turnkeep_archives_sealed", "Archives made by commits.", self._events["committed"])
        yield counter("turnkeep_archives_completed", "Archives covered.", self._events["summarised"])
        yield counter("turnkeep_degraded", "Times that the built-in summariser stood in.", tally.degraded)
        calls = {"ok": tally.calls - tally.failures, "failed": tally.failures}
        yield _by(counter, "turnkeep_model_calls", "Calls to the summariser.", "outcome", calls)
        tokens = {"prompt": tally.prompt_tokens, "completion": tally.completion_tokens}
        yield _by(counter, "turnkeep_model_tokens", "Tokens of the calls that succeeded.", "kind", tokens)


def _by(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, help: str, label: str, values: dict[str, int]
) -> Metric:
    family = kind(name, help, labels=[label])
    for value, count in values.items():
        family.add_metric([value], count)
    return family
