"""Short stories for the exhaustive mode. Each sets a session up, and returns the act that is to be cut short."""

from collections.abc import Callable

from turnkeep.chaos.checks import CALL, PINNED, QUERY, REPLY, RESULT
from turnkeep.chaos.client import Client
from turnkeep.chaos.world import Process
from turnkeep.core.store.files.layout import FORMAT

NAME, COPY = "s1", "s2"

Act = Callable[[Client, Process], object]  # safe to repeat, as a host would after an error


def _turn(client: Client, process: Process, steps: int) -> list[str]:
    ids = [client.compose(QUERY)]
    for step in range(steps):
        call = client.compose(CALL, 30, thinks=not step)
        ids += [call, client.compose(RESULT, 60, answers=call)]
    client.append(process, NAME, ids)
    return ids


def _summarised(client: Client, process: Process) -> list[str]:
    ids = _turn(client, process, 1)
    client.commit(process, NAME)
    client.world.run(0)
    return ids


def _first_append(client: Client, process: Process) -> Act:
    ids = [client.compose(QUERY)]
    return lambda client, process: client.append(process, NAME, ids)


def _append(client: Client, process: Process) -> Act:
    client.append(process, NAME, [client.compose(QUERY)])
    call = client.compose(CALL, 90)
    batches = [call, client.compose(RESULT, 300, answers=call)], [client.compose(REPLY, 90), client.compose(QUERY, 90)]
    return lambda client, process: all(client.append(process, NAME, ids) for ids in batches)


def _chunked_commit(client: Client, process: Process) -> Act:
    client.append(process, NAME, [client.compose(PINNED)])
    _turn(client, process, 3)
    return lambda client, process: client.commit(
        process, NAME, retention_mode="turn_budget", retained_message_token_budget=0
    )


def _phase_2(client: Client, process: Process) -> Act:
    """A failed archive, which rolls forward with the next."""
    client.world.model_fault = lambda: "429"
    for _ in range(2):
        _summarised(client, process)
    return lambda client, process: client.world.run(2)


def _reset(client: Client, process: Process) -> Act:
    _summarised(client, process)
    client.append(process, NAME, [client.compose(QUERY)])
    return lambda client, process: client.commit(process, NAME, reset_context=True)


def _rewind(client: Client, process: Process) -> Act:
    query = _summarised(client, process)[0]
    _summarised(client, process)
    return lambda client, process: client.rewind(process, NAME, query)


def _sync(client: Client, process: Process) -> Act:
    """An edit inside the second archive, with the rest resent: its stored output has to move."""
    kept = _summarised(client, process)
    _summarised(client, process)
    call = client.compose(CALL)
    rest = [call, client.compose(RESULT, 300, answers=call)]
    client.append(process, NAME, rest)
    ids = [*kept, client.compose(QUERY), *rest]
    return lambda client, process: client.sync(process, NAME, ids)


def _switch(client: Client, process: Process) -> Act:
    """To a branch of a branch, which has a stored output."""
    query, call = client.compose(QUERY), client.compose(CALL)
    client.sync(process, NAME, [query, call, client.compose(RESULT, 300, answers=call)])
    client.sync(process, NAME, [query, client.compose(REPLY)])
    client.sync(process, NAME, [client.compose(QUERY)])
    oldest = min(client.branch_ids[NAME])
    return lambda client, process: client.switch(process, NAME, oldest)


def _redact(client: Client, process: Process) -> Act:
    """Of a secret in a stored output, whose archive is summarised. The host then sends the old message again."""
    client.tells_secrets = True
    call = client.compose(CALL)
    ids = [client.compose(QUERY), call, client.compose(RESULT, 300, answers=call)]
    client.append(process, NAME, ids)
    client.commit(process, NAME)
    client.world.run(0)
    return lambda client, process: client.redact(process, NAME, ids[-1]) and client.append(process, NAME, ids)


def _upgrade(client: Client, process: Process) -> Act:
    """The process that acts has to open a store of format version 1."""
    _summarised(client, process)
    world = client.world
    marker = dict(world.platter.files(world.root))[f"{world.root}/{FORMAT}"]
    marker.durable = marker.data = b'{"version":1}\n'
    return _first_append(client, process)


def _fork(client: Client, process: Process) -> Act:
    client.world.model_fault = lambda: "429"
    _turn(client, process, 0)
    client.commit(process, NAME)
    return lambda client, process: client.fork(process, NAME, COPY, None)


def _delete(client: Client, process: Process) -> Act:
    _summarised(client, process)
    _turn(client, process, 0)
    return lambda client, process: client.delete(process, NAME)


def _erase(client: Client, process: Process) -> Act:
    _delete(client, process)
    return lambda client, process: client.erase(process, NAME)


SCENARIOS: dict[str, Callable[[Client, Process], Act]] = {
    "first_append": _first_append,
    "append": _append,
    "chunked_commit": _chunked_commit,
    "phase_2": _phase_2,
    "reset": _reset,
    "rewind": _rewind,
    "sync": _sync,
    "switch": _switch,
    "redact": _redact,
    "upgrade": _upgrade,
    "fork": _fork,
    "delete": _delete,
    "erase": _erase,
}
