"""JSON values: taking them from a host, encoding them, and handing back copies.

Python strings may hold lone surrogates, which UTF-8 cannot. They are stored faithfully, as JSON escapes (`encode` and
`decode`), and replaced only in what is sent on (`clean` and `cleaned`).
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from turnkeep.core.errors import InvalidArgument

Json = dict[str, Any]
Path = tuple[str | int, ...]  # the keys and indexes that lead to a place in a JSON value

MAX_DEPTH = 100

_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN = frozenset({str, int, bool, type(None)})


def own(value: Any, where: Path = ()) -> Any:
    """A private, plain copy of `value`. Refuses whatever would not come back from JSON as it went in."""
    if isinstance(value, dict | Mapping | list | tuple):
        if len(where) >= MAX_DEPTH:
            raise InvalidArgument(f"{spell(where[:3])}: nested deeper than {MAX_DEPTH} levels")
        if isinstance(value, list | tuple):
            return [item if type(item) in _PLAIN else own(item, (*where, i)) for i, item in enumerate(value)]
        copy = {}
        for key, item in value.items():
            if not isinstance(key, str):
                raise InvalidArgument(f"{spell(where)}: keys must be strings, not {type(key).__name__}")
            copy[str.__str__(key)] = item if type(item) in _PLAIN else own(item, (*where, key))
        return copy
    if type(value) in _PLAIN:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidArgument(f"{spell(where)}: JSON cannot hold {value}")
        return float(value)
    if hasattr(value, "model_dump"):  # the reply objects of the providers' SDKs
        return own(value.model_dump(mode="json", exclude_none=True, by_alias=True), where)
    raise InvalidArgument(f"{spell(where)}: expected a JSON value, got {type(value).__name__}")


def spell(path: Path) -> str:
    """A path as an error names it, such as `content[0].text`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in path).lstrip(".") or "message"


def encode(value: Any, *, sort_keys: bool = False) -> bytes:
    """`value` as compact JSON in UTF-8."""
    try:
        return msgspec.json.encode(value, order="sorted" if sort_keys else None)
    except UnicodeEncodeError:  # a lone surrogate has no UTF-8 form, but it has a JSON escape
        return json.dumps(msgspec.to_builtins(value), separators=(",", ":"), sort_keys=sort_keys).encode()


def decode(data: bytes, kind: Any = Any) -> Any:
    """The value in the JSON `data`, checked and built as the type `kind`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:  # it refuses the escape of a lone surrogate
        return msgspec.convert(json.loads(data.decode("utf-8-sig")), kind)


def to_text(value: Any) -> str:
    """`value` as compact JSON text."""
    return encode(value).decode()


def clean(text: str) -> str:
    """`text` with each lone surrogate replaced, so that it encodes as strict UTF-8."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def cleaned(value: Json) -> Json:
    """`value` with `clean` applied to every string in it. It is the same object if nothing needed that."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        result: Json = json.loads(clean(json.dumps(value, ensure_ascii=False)))
        return result
    return value


def copies(values: list[Json]) -> list[Json]:
    """Deep copies, far faster than `copy.deepcopy`. Strings are shared, so long text costs nothing."""
    copied: list[Json] = msgspec.to_builtins(values)
    return copied


def value_at(value: Any, path: Path) -> Any:
    """What `value` holds at `path`."""
    for key in path:
        value = value[key]
    return value


def replaced(value: Any, path: Path, new: Any) -> Any:
    """`value` with `new` at `path`. Only the containers on the way are copied."""
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


def removed(value: Any, path: Path) -> Any:
    """`value` without what is at `path`. Only the containers on the way are copied."""
    parent = value_at(value, path[:-1]).copy()
    del parent[path[-1]]
    return replaced(value, path[:-1], parent)
