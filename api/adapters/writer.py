"""The writes of one run. Each names the message that it follows, so that a late reply cannot land in the wrong place.

If that is no longer the session's newest message, one of two things has happened:

    It is still in the session    Somebody has only added to that, such as a tool or another run. The write goes last.
    It is gone                    The chat was deleted, rewound or edited. The write is a Conflict.

A tool's result is stored *early*, as soon as the tool ends, which is before the host has put it in its own list. When
the host does, the early copy stands for it.
"""

from typing import Any

from turnkeep.core.errors import Conflict, NotFound
from turnkeep.core.formats import FormatName
from turnkeep.core.values import Json
from turnkeep.session import Session


class Writer:
    """`shared` says that another adapter may be recording the same list, and may have stored a message first."""

    def __init__(self, session: Session, format: FormatName, *, shared: bool = False) -> None:
        self._session = session
        self._format: FormatName = format
        self._shared = shared
        self.last: str | None = None  # the id that the next write follows: "" for none, and None if it is not known
        self.receipt: str | None = None  # of the context that the next reply answers
        self.early: list[Json] = []
        self._early_ids: list[str] = []
        self._before_early: str | None = None
        self._had_company = False  # somebody else has written since `_before_early`

    def follow(self, last: str | None) -> None:
        """Goes on from this message, whatever was stored early."""
        self.last = last
        self.early = []
        self._early_ids = []

    def add_early(self, bodies: list[Json], usage: Any = None) -> None:
        if not self.early:
            self._before_early = self.last
            self._had_company = False
        self._early_ids += self._append(bodies, usage)
        self.early += bodies

    def add(self, bodies: list[Json], usage: Any = None) -> list[str]:
        """Stores the host's next messages, and returns their ids. `usage` is that of the last reply among them."""
        count = min(len(bodies), len(self.early))
        if bodies[:count] != self.early[:count]:
            return self._replace_early(bodies)
        ids = self._early_ids[:count] + self._append(bodies[count:], usage)
        if count:
            self._before_early = ids[count - 1]
            del self.early[:count], self._early_ids[:count]
        return ids

    def replace(
        self, after: str, bodies: list[Json], *, keep_steps: bool, usages: list[Any] | None = None
    ) -> list[str]:
        """Makes `bodies` all that follows the message `after`, and returns their ids. `usages` has one for each."""
        options: Json = {"keep_steps": keep_steps, "usage": usages, "format": self._format}
        while True:
            try:
                synced = self._session.sync(bodies, after or None, expect_last=self.last, **options)
            except Conflict as conflict:
                self._pass_others(conflict)
            else:
                self.follow(synced.last_message_id or "")
                return synced.message_ids

    def _append(self, bodies: list[Json], usage: Any) -> list[str]:
        if not bodies:
            return []
        if not any(_is_reply(body) for body in bodies):
            usage = None
        options: Json = {"usage": usage, "receipt": self.receipt, "format": self._format}
        while True:
            ours = self.last
            try:
                ids = self._session.append(bodies, expect_last=ours, **options).message_ids
            except Conflict as conflict:
                self._pass_others(conflict)
                if self._shared and self._session.compare(bodies, ours or None, format=self._format).matched:
                    return self.replace(ours or "", bodies, keep_steps=True)
            else:
                self.last = ids[-1]
                return ids

    def _pass_others(self, conflict: Conflict) -> None:
        """Moves past what others have added. Raises `conflict` if they did more than add."""
        newest = conflict.details.get("last_message_id")
        if not newest:
            raise conflict
        if self.last:
            try:
                self._session.page(1, through=self.last)
            except NotFound:
                raise conflict from None
        self.last = newest
        self._had_company = True

    def _replace_early(self, bodies: list[Json]) -> list[str]:
        """The host has the early messages in another order, or has changed one.

        A change may be a redaction, so the early copy is not kept on a branch, unless others' messages would go too.
        """
        after = self._before_early or ""
        if not self._had_company and any(body not in bodies for body in self.early):
            found = self._session.compare(bodies, after or None, keep_steps=False, format=self._format)
            if found.leaving and found.last_message_id == self.last:
                kept = found.message_ids[-1] if found.matched else after
                self._session.rewind(kept or None)
                self.last = kept
        return self.replace(after, bodies, keep_steps=False)


def _is_reply(body: Json) -> bool:
    return body.get("role") == "assistant" or body.get("type") in ("function_call", "custom_tool_call")
