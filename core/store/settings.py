"""A session's settings as they are stored: plain JSON, to which a later release may have added keys.

A host's unknown key is a mistake, and is refused. A stored one is not: it is passed over, and kept.
"""

from typing import TypeVar

from pydantic import BaseModel

from turnkeep.core.values import Json

M = TypeVar("M", bound=BaseModel)


def parse_stored(model: type[M], fields: Json) -> M:
    return model.model_validate(fields, extra="ignore")


def to_store(changed: BaseModel, stored: Json) -> Json:
    """The fields of `changed`, and the keys of `stored` that its model does not know."""
    known = parse_stored(type(changed), stored).model_dump(exclude_unset=True)
    return _with_unknown(changed.model_dump(exclude_unset=True), stored, known)


def _with_unknown(fields: Json, stored: Json, known: Json) -> Json:
    result = dict(fields)
    for name, value in stored.items():
        if name not in known:
            result[name] = value
        elif isinstance(value, dict) and isinstance(fields.get(name), dict):
            result[name] = _with_unknown(fields[name], value, known[name])
    return result
