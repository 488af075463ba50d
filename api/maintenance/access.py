"""Maintenance works on a store itself, which a connection to a daemon does not reach."""

from turnkeep.core.errors import InvalidArgument
from turnkeep.engine import Engine
from turnkeep.runtime import Sessions


def engine_of(runtime: Sessions) -> Engine:
    if not isinstance(runtime.backend, Engine):
        raise InvalidArgument("this works on the store's own files: open them with Runtime or --data, on its machine")
    return runtime.backend
