"""The backend that sends each request to a daemon, on the route that the table of operations gives for it."""

import os
import re
from functools import cache
from typing import Any, TypeVar, cast
from urllib.parse import quote

from pydantic import BaseModel, TypeAdapter

from turnkeep.client.caller import Caller
from turnkeep.core import requests, results
from turnkeep.core.errors import InvalidArgument, NotFound, Unavailable
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.operations.table import BY_REQUEST, Operation
from turnkeep.core.values import Json, own, to_text
from turnkeep.runtime import DEFAULT

R = TypeVar("R")

_PARAMETER = re.compile(r"\{(\w+)\}")


class HttpBackend:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def ask(self, key: SessionKey, request: requests.Ask[R]) -> R:
        if isinstance(request, requests.Append):
            return cast(R, self._append(key, request))
        fields = _fields_of(request)
        if isinstance(request, requests.Sync):
            fields["create"] = False  # the session's handle does that, with its settings
        return cast(R, self._send(request, fields, key.owner, {"session_id": key.id}))

    def ask_user(self, owner: UserKey, request: requests.UserAsk[R]) -> R:
        asker = owner
        if "{user}" in _operation_of(request).path:
            asker = UserKey(DEFAULT, DEFAULT)  # the path names the user, and the one who asks is the key's holder
        return cast(R, self._send(request, _fields_of(request), asker, owner._asdict()))

    def read(self, owner: UserKey, method: str, path: str, fields: Json) -> Any:
        """The `result` of a route that the table does not have, and that stores nothing."""
        return self._caller.call(*owner, method, path, fields, repeatable=True)

    def close(self) -> None:
        self._caller.close()

    def _send(self, request: object, fields: Json, asker: UserKey, subject: dict[str, str]) -> Any:
        """`subject` names the session or the user. The path's other parameters are taken out of `fields`."""
        operation = _operation_of(request)

        def fill(parameter: re.Match[str]) -> str:
            name = parameter[1]
            value = subject[name] if name in subject else fields.pop(name)
            return _segment(value, name.removesuffix("_id"))

        path = _PARAMETER.sub(fill, operation.path)
        repeatable = operation.is_repeatable(request)
        result = self._caller.call(asker.account, asker.user, operation.method, path, fields, repeatable=repeatable)
        if operation.result is None:
            return None
        if operation.result_field is not None:
            result = result[operation.result_field]
        return _parser(operation.result).validate_python(result)

    def _append(self, key: SessionKey, request: requests.Append) -> results.Appended:
        """Every message goes with an id, so the daemon stores it once however often it arrives."""
        drafts = request.drafts
        format = drafts[0].format if drafts else "native"
        ids = [draft.id or f"msg_{os.urandom(10).hex()}" for draft in drafts]
        fields: Json = {"format": format, "ids": ids, "create": request.create}
        if request.expect_last is not None:
            fields["expect_last"] = request.expect_last
        if format == "native":
            fields["messages"] = [draft.body | draft.fields for draft in drafts]
            for message in fields["messages"]:
                message.pop("pin_continues", None)
        else:
            fields["messages"] = [draft.body for draft in drafts]
            if any(draft.fields for draft in drafts):
                fields["pinned"] = all(draft.fields.get("pinned") is True for draft in drafts)
                fields["created_at"] = [draft.fields.get("created_at") for draft in drafts]
        if any(draft.usage for draft in drafts):
            fields["usage"] = [draft.usage for draft in drafts]
        if request.receipt:
            fields["receipt"] = request.receipt
        if drafts and (len(drafts) == 1 or "pin_continues" in drafts[-1].fields):
            fields["pinned"] = drafts[-1].fields.get("pinned", False)
        try:
            appended: results.Appended = self._send(request, fields, key.owner, {"session_id": key.id})
        except Unavailable as error:
            error.details["ids"] = ids  # with these, the caller can go on trying just as safely
            raise
        # If a reply was lost, the next one counts nothing as new. An id made here was new all the same.
        appended.added = max(appended.added, len([draft for draft in drafts if draft.id is None]))
        return appended


def _operation_of(request: object) -> Operation:
    if type(request) not in BY_REQUEST:
        raise InvalidArgument(f"{type(request).__name__} needs the store itself; use Runtime, not connect")
    return BY_REQUEST[type(request)]


def _fields_of(request: Any) -> Json:
    fields: Json = {}
    for name in _operation_of(request).request.model_fields:
        value = getattr(request, name)
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)  # a setting that is left out differs from one that is null
        elif isinstance(value, list):
            value = own(value, (name,))  # it may hold a provider's objects
        elif isinstance(value, dict) and _operation_of(request).method == "GET":
            value = to_text(value)
        fields[name] = value
    return fields


@cache
def _parser(result: Any) -> TypeAdapter[Any]:
    return TypeAdapter(result)


def _segment(id: str, kind: str) -> str:
    """Dots are escaped too, or a proxy would take `..` for a step up the path."""
    if not isinstance(id, str) or not id:
        raise NotFound(f"there is no {kind.replace('_', ' ')} {id!r:.100}", resource="", type=kind)
    return quote(id, safe="", errors="replace").replace(".", "%2E")
