"""Which call each result answers. Grouping, rendering and summarising all go by this."""

from collections.abc import Container, Iterator, Sequence
from typing import cast

from turnkeep.core.formats.base import NAMELESS
from turnkeep.core.messages.parts import Call, Part, Result, Role

Waiting = dict[str, list[Call]]  # calls without a result, by id, oldest first


def paired(waiting: Waiting, role: Role, parts: Sequence[Part]) -> Iterator[tuple[int, Part, Call | None]]:
    """Each part with its index and, for a result, its call. Keeps `waiting` up to date.

    A call that only repeats one of an earlier message, beside the result, is skipped.
    """
    fresh: set[int] = set()
    for index, part in enumerate(parts):
        if type(part) is Call:
            if not _has_result(parts, index):
                waiting.setdefault(part.id, []).append(part)
                fresh.add(id(part))
            elif _repeated(waiting, role, part, fresh) is not None:
                continue
            yield index, part, None
        elif type(part) is not Result:
            yield index, part, None
        elif part.inline and index > 0 and type(parts[index - 1]) is Call:
            own = cast(Call, parts[index - 1])
            position = _repeated(waiting, role, own, fresh)
            yield index, part, own if position is None else _take(waiting, part.id, position)
        elif part.id in waiting:
            yield index, part, _take(waiting, part.id, _answered(waiting[part.id], part))
        else:
            yield index, part, None


def answers(waiting: Waiting, parts: Sequence[Part]) -> bool:
    """Whether an assistant's message holds the result of a waiting call."""
    calls = (part for index, part in enumerate(parts) if type(part) is Call and _has_result(parts, index))
    return any(_repeated(waiting, "assistant", call) is not None for call in calls)


def _has_result(parts: Sequence[Part], index: int) -> bool:
    """Whether the call at `index` came with its result inline, as the native format allows."""
    if index + 1 >= len(parts):
        return False
    following = parts[index + 1]
    return type(following) is Result and following.inline


def _answered(calls: list[Call], result: Result) -> int:
    """Which of the waiting calls with its id a result answers: the oldest of the same tool, or else the oldest."""
    if result.name and len(calls) > 1:
        for position, call in enumerate(calls):
            if call.name == result.name:
                return position
    return 0


def _repeated(waiting: Waiting, role: Role, call: Call, fresh: Container[int] = ()) -> int | None:
    """The position of the waiting call that `call` only repeats, or None if it is a new call.

    Ids are reused, so another tool makes it a new call, and so do other arguments from the assistant.
    """
    if call.id not in waiting:
        return None
    arguments = call.whole_arguments or call.arguments
    before = ((n, earlier) for n, earlier in enumerate(waiting[call.id]) if id(earlier) not in fresh)
    alike = [(n, earlier) for n, earlier in before if call.name in (earlier.name, NAMELESS)]
    for position, earlier in alike:
        if arguments in ("{}", earlier.whole_arguments or earlier.arguments):
            return position
    return alike[0][0] if alike and role != "assistant" else None


def _take(waiting: Waiting, id: str, position: int) -> Call:
    """Removes a call from `waiting`, and returns it."""
    call = waiting[id].pop(position)
    if not waiting[id]:
        del waiting[id]
    return call
