"""Each message to a session, as a route of the daemon. `Session` does the rest, just as it does in a Runtime."""

import os
from functools import partial
from typing import Any, TypeVar, cast
from urllib.parse import quote

from turnkeep.client.caller import Caller
from turnkeep.core import requests, results
from turnkeep.core.errors import InvalidArgument, NotFound, Unavailable
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.requests import ListTasks, Search
from turnkeep.core.values import Json, own
from turnkeep.runtime import DEFAULT

R = TypeVar("R")
Result = TypeVar("Result", bound=results.Reply)

API = "/api/v1"


class HttpBackend:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def ask(self, key: SessionKey, message: requests.Ask[R]) -> R:
        return cast(R, self._append(key, message) if type(message) is requests.Append else self._ask(key, message))

    def _ask(self, key: SessionKey, message: requests.Ask[Any]) -> Any:
        get = partial(self._call, key, "GET", repeatable=True)
        # Repeated, these could archive, cut or remove what somebody has appended in between, or pay for a model twice.
        once = partial(self._call, key, "POST", repeatable=False)
        request: Any
        match message:
            case requests.ReadContext() as request:
                fields = own(dict(request)) if request.tools else dict(request)
                return results.Context.model_validate(self._call(key, "POST", "/context", fields, repeatable=True))
            case requests.ReadHistory() as request:
                return results.Page.model_validate(get("/messages", dict(request)))
            case requests.Describe():
                return results.SessionInfo.model_validate(get(""))
            case requests.Open(config=config, create=create):
                fields = {"config": config.model_dump(exclude_unset=True), "create": create}
                opened = self._call(key, "POST", "/open", fields, repeatable=create != "must")
                return results.SessionInfo.model_validate(opened)
            case requests.Commit() as request:
                repeatable = request.up_to_message_id is not None
                committed = self._call(key, "POST", "/commit", dict(request), repeatable=repeatable)
                return results.Committed.model_validate(committed)
            case requests.ListArchives():
                return _each(results.ArchiveInfo, get("/archives"))
            case requests.ReadArchive(archive_id=id, format=format):
                return results.Archive.model_validate(get(f"/archives/{_segment(id, 'archive')}", {"format": format}))
            case requests.Retry(from_archive=from_archive):
                return once("/archives/retry", {"from_archive": from_archive})["archive_ids"]
            case requests.ListToolResults() as request:
                return _each(results.ToolResult, get("/tool-results", dict(request))["tool_results"])
            case requests.ReadToolResult(tool_result_id=id) as request:
                page = get(f"/tool-results/{_segment(id, 'tool_result')}", dict(request))
                return results.ToolResultPage.model_validate(page)
            case requests.SearchToolResult(tool_result_id=id) as request:
                found = get(f"/tool-results/{_segment(id, 'tool_result')}/search", dict(request))
                return _each(results.Match, found["matches"])
            case requests.Rewind(up_to_message_id=id):
                return results.SessionInfo.model_validate(once("/rewind", {"up_to_message_id": id}))
            case requests.Fork(session_id=session_id, up_to_message_id=id):
                once("/fork", {"session_id": session_id, "up_to_message_id": id})
                return None
            case requests.Delete():
                self._call(key, "DELETE", "", repeatable=False)
                return None
        raise InvalidArgument(f"{type(message).__name__} needs the store itself; use Runtime, not connect")

    def _append(self, key: SessionKey, message: requests.Append) -> results.Appended:
        """Every message goes with an id, so the daemon stores it once however often it arrives."""
        drafts = message.drafts
        format = drafts[0].format if drafts else "native"
        ids = [draft.id or f"msg_{os.urandom(10).hex()}" for draft in drafts]
        fields: Json = {"format": format, "ids": ids, "create": message.create}
        if format == "native":
            fields["messages"] = [draft.body | draft.fields for draft in drafts]
        else:
            fields["messages"] = [draft.body for draft in drafts]
            if any(draft.fields for draft in drafts):
                fields["pinned"] = all(draft.fields.get("pinned") for draft in drafts)
                fields["created_at"] = [draft.fields.get("created_at") for draft in drafts]
        try:
            result = self._call(key, "POST", "/messages/batch", fields, repeatable=True)
        except Unavailable as error:
            error.details["ids"] = ids  # with these, the caller can go on trying just as safely
            raise
        appended = results.Appended.model_validate(result)
        # If a reply was lost, the next one counts nothing as new. An id made here was new all the same.
        appended.added = max(appended.added, sum(draft.id is None for draft in drafts))
        return appended

    def ask_user(self, owner: UserKey, request: requests.UserAsk[R]) -> R:
        answer: Any = None
        match request:
            case requests.ListSessions():
                answer = self.sessions(*owner, request.after, request.limit)
            case requests.ReadTask():
                answer = self.task(*owner, request.task_id)
            case requests.ListTasks():
                answer = self.tasks(*owner, request)
            case requests.Search():
                answer = self.search(*owner, request)
            case _:
                self.erase_user(*owner)
        return answer  # type: ignore[no-any-return]

    def sessions(self, account: str, user: str, after: str | None, limit: int | None) -> list[results.SessionEntry]:
        return _each(results.SessionEntry, self._get(account, user, "/sessions", {"after": after, "limit": limit}))

    def task(self, account: str, user: str, task_id: str) -> results.Task:
        return results.Task.model_validate(self._get(account, user, f"/tasks/{_segment(task_id, 'task')}", {}))

    def tasks(self, account: str, user: str, filter: ListTasks) -> list[results.Task]:
        return _each(results.Task, self._get(account, user, "/tasks", dict(filter)))

    def search(self, account: str, user: str, request: Search) -> list[results.Hit]:
        found = self._caller.call(account, user, "POST", f"{API}/search", dict(request), repeatable=True)
        return _each(results.Hit, found["hits"])

    def erase_user(self, account: str, user: str) -> None:
        """The path names the user. The one who asks is the key's holder."""
        path = f"{API}/admin/accounts/{_segment(account, 'account')}/users/{_segment(user, 'user')}"
        self._caller.call(DEFAULT, DEFAULT, "DELETE", path, repeatable=False)

    def close(self) -> None:
        self._caller.close()

    def _get(self, account: str, user: str, path: str, fields: Json) -> Any:
        return self._caller.call(account, user, "GET", API + path, fields, repeatable=True)

    def _call(self, key: SessionKey, method: str, tail: str, fields: Json | None = None, *, repeatable: bool) -> Any:
        path = f"{API}/sessions/{_segment(key.id, 'session')}{tail}"
        return self._caller.call(key.account, key.user, method, path, fields, repeatable=repeatable)


def _segment(id: str, kind: str) -> str:
    """Dots are escaped too, or a proxy would take `..` for a step up the path."""
    if not isinstance(id, str) or not id:
        raise NotFound(f"there is no {kind.replace('_', ' ')} {id!r:.100}", resource="", type=kind)
    return quote(id, safe="", errors="replace").replace(".", "%2E")


def _each(model: type[Result], items: list[Any]) -> list[Result]:
    return [model.model_validate(item) for item in items]
