"""The promise Flat: an append and a context cost the same in a long session as in a short one.

The cost is counted in disk operations, and not in bytes or time.
"""

from collections import Counter

from turnkeep.chaos.checks import QUERY, REPLY
from turnkeep.chaos.client import OPTIONS, Client
from turnkeep.chaos.report import Failure, Report
from turnkeep.chaos.world import World

_SHORT, _LONG = 2, 20  # commits


def run_flatness(report: Report) -> None:
    short, long = _costs(_SHORT, report), _costs(_LONG, report)
    report.runs += 1
    if short != long:
        detail = f"the disk operations were {dict(short)} after {_SHORT} commits, and {dict(long)} after {_LONG}"
        report.failures.append(Failure("Flat", detail, "turnkeep chaos --exhaustive", []))


def _costs(commits: int, report: Report) -> Counter[str]:
    world, costs = World(0, report), Counter[str]()
    client, process = Client(world), world.start("A", OPTIONS)
    for _ in range(commits):
        client.append(process, "s1", [client.compose(QUERY), client.compose(REPLY)])
        client.commit(process, "s1")
        world.run(0)
    process.close()
    session = world.start("A", OPTIONS).runtime.session("s1")
    for phase in ("reopening", "in use"):
        world.on_disk_call = lambda call, phase=phase: costs.update([f"{call.verb} {phase}"])  # type: ignore[misc]
        session.append({"role": "user", "content": "And now?"})
        session.context()
    return costs
