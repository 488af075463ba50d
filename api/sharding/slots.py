"""Which slot a user is in, and how sets of slots are written."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from zlib import crc32

from turnkeep.core.errors import InvalidArgument

SLOTS = 4096  # haproxy.cfg has this number too, and neither may ever change

SHARD_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")

_SPAN = re.compile(r"([0-9]{1,9})(?:[:-]([0-9]{1,9}))?")


def slot_of(account: str, user: str) -> int:
    return crc32(f"{account}/{user}".encode()) % SLOTS


def shard_name(name: str) -> str:
    if not SHARD_NAME.fullmatch(name):
        raise InvalidArgument(f"a shard's name is up to 63 small letters, digits and dashes; got {name!r:.80}")
    return name


def parse_slots(text: str) -> list[int]:
    """Such as "7,100:199"."""
    slots: set[int] = set()
    for span in text.split(","):
        match = _SPAN.fullmatch(span.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) < SLOTS:
            raise InvalidArgument(f"expected slots from 0 to {SLOTS - 1}, such as 7 or 100:199; got {span!r:.60}")
        slots.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(slots)


def spell_slots(slots: Iterable[int]) -> str:
    return ",".join(span for span, _ in _spans(dict.fromkeys(slots, "")))


def read_map(path: Path) -> dict[int, str]:
    """HAProxy's map: on each line a slot or FIRST:LAST, and a shard's name. Every slot has to be there once."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path}: expected text in UTF-8") from None
    owners: dict[int, str] = {}
    for number, line in enumerate(lines, 1):
        try:
            _add_line(owners, line.split())
        except InvalidArgument as error:
            raise InvalidArgument(f"{path}:{number}: {error.message}") from None
    if missing := set(range(SLOTS)) - owners.keys():
        raise InvalidArgument(f"{path}: no shard is named for slots {spell_slots(missing):.200}")
    return owners


def map_lines(owners: Mapping[int, str]) -> list[str]:
    return [f"{span} {name}" for span, name in _spans(owners)]


def _add_line(owners: dict[int, str], words: list[str]) -> None:
    if not words or words[0].startswith("#"):
        return
    if len(words) != 2 or "," in words[0] or "-" in words[0]:
        raise InvalidArgument("expected slots and a shard's name, such as: 0:1023 turnkeep-0")
    slots = parse_slots(words[0])
    if twice := owners.keys() & slots:
        raise InvalidArgument(f"an earlier line has slots {spell_slots(twice):.200} too")
    owners.update(dict.fromkeys(slots, shard_name(words[1])))


def _spans(owners: Mapping[int, str]) -> Iterable[tuple[str, str]]:
    for (_, name), run in groupby(enumerate(sorted(owners)), lambda at: (at[1] - at[0], owners[at[1]])):
        slots = [slot for _, slot in run]
        yield f"{slots[0]}:{slots[-1]}" if len(slots) > 1 else str(slots[0]), name
