"""An operation that only tests have: it runs a function inside a session's actor, to hold it or to break it."""

from collections.abc import Callable
from dataclasses import dataclass

from turnkeep.core.operations import dispatch
from turnkeep.core.requests import Ask


@dataclass(frozen=True)
class Probe(Ask):
    function: Callable


dispatch._FUNCTIONS[Probe] = lambda session, probe: probe.function(session)
