"""Prometheus metrics. No label holds an id, so their number does not grow with the store.

Each process keeps its own, and the main process adds them up for a scrape. prometheus_client's multiprocess mode would
need a folder, and cannot take a figure that is read only when it is asked for.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from operator import add
from threading import Lock
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, Sample
from prometheus_client.registry import Collector

from turnkeep.actors.supervisor import Supervisor
from turnkeep.core.archive.coverage import survey
from turnkeep.core.errors import StorageError
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.interface import Store
from turnkeep.server.shares import Allowance

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_LATENCY_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_SURVEY_SECONDS = 0.25
_UNCOVERED_STATES = ("pending", "failed", "invalid")
_NOT_SUMMED: dict[str, Callable[[float, float], float]] = {
    "turnkeep_mailbox_depth_max": max,
    "turnkeep_request_seconds_created": min,
    "process_start_time_seconds": min,
}


class ReadMetrics:
    """Asks a child for its own metrics."""


class Scrape:
    """Asks the main process for the text of all metrics."""


class _Uncovered(NamedTuple):
    states: tuple[str, ...] = ()
    oldest_at: float | None = None


class Backlog:
    """The uncovered archives of the whole store. Only sessions with a hint are opened.

    After a long outage there may be too many for one scrape. Each then goes on where the last one stopped.
    """

    def __init__(self, store: Store, seconds: float = _SURVEY_SECONDS) -> None:
        self._store, self._seconds = store, seconds
        self._sessions = 0
        self._due: deque[SessionKey] = deque()
        self._found: dict[SessionKey, _Uncovered] = {}

    def look(self) -> tuple[int, Counter[str], float]:
        """How many sessions have work, their archives by state, and the age in seconds of the oldest."""
        if self._store.is_usable():  # or the other figures are wanted more than ever, and these stay as they were
            with suppress(StorageError):
                self._refresh()
        now = self._store.clock.now()
        oldest_at = min((found.oldest_at for found in self._found.values() if found.oldest_at), default=now)
        states = Counter(state for found in self._found.values() for state in found.states)
        return self._sessions, states, max(0.0, now - oldest_at)

    def _refresh(self) -> None:
        hints = {hint.key for hint in self._store.hints("work")}
        self._sessions = len(hints)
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

    def _survey(self, key: SessionKey) -> _Uncovered:
        reader = self._store.reader(key)
        meta = reader.meta()
        if meta is None:
            return _Uncovered()
        unsettled = survey(reader.archives, reader.archive_count(meta)).unsettled
        uncovered = [archive for archive in unsettled if archive.state != "completed"]
        return _Uncovered(tuple(archive.state for archive in uncovered), uncovered[0].meta.at if uncovered else None)


class ProcessMetrics:
    """Those of this process. One that serves `requests` has their allowance."""

    def __init__(self, supervisor: Supervisor, requests: Allowance | None = None) -> None:
        self._supervisor = supervisor
        self._requests = requests
        self._registry = CollectorRegistry()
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

    def read(self) -> list[Metric]:
        return list(self._registry.collect())

    def collect(self) -> Iterator[Metric]:
        actors, tally = self._supervisor.actors(), self._supervisor.tally
        kinds = Counter(type(actor).__name__.removesuffix("Actor").lower() for actor in actors)
        depths = [actor.mailbox.pending for actor in actors]
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        if self._requests:
            yield gauge("turnkeep_requests_in_progress", "Requests let in and not yet answered.", self._requests.held)
        yield gauge("turnkeep_mailbox_depth", "Messages in all mailboxes.", sum(depths))
        yield gauge("turnkeep_mailbox_depth_max", "Messages in the fullest mailbox.", max(depths, default=0))
        resident = {kind: kinds[kind] for kind in ("session", "archive", "recovery")}
        yield labelled(gauge, "turnkeep_resident_actors", "Actors in memory.", "kind", resident)
        yield counter("turnkeep_archives_sealed", "Archives made by commits.", self._events["committed"])
        yield counter("turnkeep_archives_completed", "Archives covered.", self._events["summarised"])
        yield counter("turnkeep_degraded", "Times that the built-in summariser stood in.", tally.degraded)
        calls = {"ok": tally.calls - tally.failures, "failed": tally.failures}
        yield labelled(counter, "turnkeep_model_calls", "Calls to the summariser.", "outcome", calls)
        tokens = {"prompt": tally.prompt_tokens, "completion": tally.completion_tokens}
        yield labelled(counter, "turnkeep_model_tokens", "Tokens of the calls that succeeded.", "kind", tokens)


class Metrics:
    """Those of the whole daemon, in its main process."""

    def __init__(self, store: Store, own: ProcessMetrics) -> None:
        self._backlog = Backlog(store)
        self._own = own
        self._scraping = Lock()

    def scrape(self, of_children: Callable[[], Iterable[Metric]]) -> bytes:
        """Reads the store and waits for other processes, so it runs on a thread."""
        with self._scraping:
            families = summed([*self._own.read(), *of_children(), *self._of_store()])
        return generate_latest(cast(Collector, SimpleNamespace(collect=lambda: families)))

    def _of_store(self) -> Iterator[Metric]:
        sessions, states, age_seconds = self._backlog.look()
        gauge = GaugeMetricFamily
        yield gauge("turnkeep_unsettled_sessions", "Sessions with archive work to do.", sessions)
        uncovered = {state: states[state] for state in _UNCOVERED_STATES}
        yield labelled(gauge, "turnkeep_archives", "Uncovered archives in the store.", "state", uncovered)
        yield gauge("turnkeep_oldest_uncovered_archive_age_seconds", "0 if all are covered.", age_seconds)


def summed(families: Iterable[Metric]) -> list[Metric]:
    """One family of each name, with one sample for each set of labels."""
    totals: dict[str, Metric] = {}
    places: dict[tuple[str, frozenset[Any]], int] = {}  # of each sample, in its family's list
    for family in families:
        total = totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            place = places.setdefault((sample.name, frozenset(sample.labels.items())), len(total.samples))
            if place == len(total.samples):
                total.add_sample(sample.name, sample.labels, sample.value)
            else:
                value = _NOT_SUMMED.get(sample.name, add)(total.samples[place].value, sample.value)
                total.samples[place] = Sample(sample.name, sample.labels, value)
    return list(totals.values())


def cumulative(families: Iterable[Metric]) -> list[Metric]:
    """Those that only ever rise."""
    return [family for family in families if family.type in ("counter", "histogram")]


def labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, help: str, label: str, values: dict[str, int]
) -> Metric:
    family = kind(name, help, labels=[label])
    for value, count in values.items():
        family.add_metric([value], count)
    return family
