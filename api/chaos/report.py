"""What a run did, and what it found."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Promise = Literal[
    "Durable",
    "Lossless",
    "Visible",
    "Bounded",
    "Whole",
    "Stable",
    "Self-healing",
    "Flat",
    "Private",
    "Faithful",
    "Accepted",
    "True",
    "Single",
]


class Broken(BaseException):
    """Not an Exception, so that the code under test cannot take it for one of its own."""

    def __init__(self, promise: Promise, detail: str) -> None:
        super().__init__(f"{promise}: {detail}")
        self.promise, self.detail = promise, detail


@dataclass(frozen=True)
class Failure:
    promise: Promise
    detail: str
    replay: str  # the command
    steps: list[str]

    def __str__(self) -> str:
        return "\n".join([*self.steps, f"{self.promise} is broken: {self.detail}", f"Run it again: {self.replay}"])


@dataclass
class Report:
    runs: int = 0  # seeds, crash points, kills, or faults on a database
    acknowledged: int = 0  # messages
    faults: Counter[str] = field(default_factory=Counter)
    operations: Counter[str] = field(default_factory=Counter)  # that were acknowledged
    failures: list[Failure] = field(default_factory=list)
    slowest_restart_seconds: dict[str, float] = field(default_factory=dict)  # to the first acknowledged append

    def counts(self) -> str:
        return (
            f"{self.faults.total():,} faults injected, {self.acknowledged:,} messages acknowledged, "
            f"{len(self.failures)} promises broken"
        )

    def lines(self, run: str) -> list[str]:
        """`run` is what `runs` counts."""
        lines = [str(failure) for failure in self.failures]
        for title, counter in (("Faults", self.faults), ("Operations", self.operations)):
            lines += [title, *(f"  {name:<22}{number:>10,}" for name, number in sorted(counter.items()))]
        for kind, seconds in sorted(self.slowest_restart_seconds.items()):
            lines.append(f"Slowest restart to first append, {kind}: {seconds} s")
        return [*lines, f"{self.runs:,} {run}{'' if self.runs == 1 else 's'}: {self.counts()}"]

    def wire(self) -> dict[str, Any]:
        return {
            "runs": self.runs,
            "faults_injected": self.faults.total(),
            "messages_acknowledged": self.acknowledged,
            "promises_broken": len(self.failures),
            "faults": dict(sorted(self.faults.items())),
            "operations": dict(sorted(self.operations.items())),
            "slowest_restart_seconds": self.slowest_restart_seconds,
            "failures": [asdict(failure) for failure in self.failures],
        }
