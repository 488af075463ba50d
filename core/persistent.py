"""The base of every type that a store holds, and its JSON form.

A later release may add a field to one of these without a new format version. This release must then read the record,
and must not drop the field when it writes the record again, as it does when it moves a message into an archive.

Nearly every record has no such field, so the quick way comes first: msgspec decodes strictly, and only a record that
it refuses is taken apart by hand. What is not known then waits in `unknown_fields`, and is spread out again on writing.
"""

from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct, structs

from turnkeep.core.values import Json, decode, encode

_UNKNOWN = "unknown_fields"
_UNKNOWN_KEY = b'"unknown_fields":{'


class Persistent(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A stored record. It keeps the fields that it does not know, in records nested in a tuple too."""

    unknown_fields: Json | None = None


P = TypeVar("P", bound=Persistent)


def to_json(record: Persistent) -> bytes:
    data = encode(record)
    if data.rfind(_UNKNOWN_KEY) >= 0:  # several times quicker than `in`
        return encode(_spread(record))
    return data


def from_json(data: bytes, kind: type[P]) -> P:
    """Raises ValueError or a msgspec error if `data` is not such a record."""
    try:
        return decode(data, kind)  # type: ignore[no-any-return]
    except msgspec.ValidationError:
        return from_fields(decode(data), kind)


def from_fields(fields: Any, kind: type[P]) -> P:
    """The same, for JSON that is parsed already."""
    return msgspec.convert(_gathered(fields, kind), kind)


def _spread(record: Persistent) -> Json:
    fields: Json = msgspec.to_builtins(record)
    for field in structs.fields(record):
        if field.name in fields and _nested_type(field):
            fields[field.name] = [_spread(nested) for nested in getattr(record, field.name)]
    unknown = fields.pop(_UNKNOWN, {})
    return {**fields, **unknown}


def _gathered(fields: Any, kind: type[Persistent]) -> Any:
    """What has the wrong shape is passed on as it is, for msgspec to refuse."""
    if not isinstance(fields, dict):
        return fields
    unknown = dict(fields)
    known = {}
    for field in structs.fields(kind):
        if field.name == _UNKNOWN or field.name not in fields:
            continue
        value = unknown.pop(field.name)
        nested = _nested_type(field)
        if nested and isinstance(value, list):
            value = [_gathered(item, nested) for item in value]
        known[field.name] = value
    return {**known, _UNKNOWN: unknown or None}


def _nested_type(field: structs.FieldInfo) -> type[Persistent] | None:
    """`X`, if the field is a `tuple[X, ...]` of records."""
    match get_args(field.type):
        case (type() as item, rest) if rest is ... and issubclass(item, Persistent):
            return item
    return None
