"""The simulated disk without its faults, for a session that must never reach a real one."""

from turnkeep.actors.services import Options
from turnkeep.chaos.disk import Platter, SimulatedDisk
from turnkeep.chaos.index import SimulatedStore
from turnkeep.core.clock import Clock
from turnkeep.core.store.files.disk import Machine
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.engine import Engine


def engine_in_memory() -> Engine:
    """For one thread at a time. It does no work in the background, and all that it holds goes with it."""
    clock = Clock()
    disk = SimulatedDisk(Platter(), lambda call: None, clock.now)
    options = Options(summarise=False, adopt=False, watch=False, sweep_seconds=None)
    return Engine(SimulatedStore("/in-memory", Machine(disk, clock)), BuiltinSummariser(), options, reads_ahead=False)
