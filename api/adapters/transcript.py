"""Keeps a session level with a host's own list of messages, through one Turn or many.

`open` begins a Turn. It trusts nothing that it remembers of the session, and gives the whole list to the aligner, by
`Session.sync`. `extend` goes on with the Turn: it sends only what follows the part of the list that is unchanged, so
the store's work for a Step is the same however long the conversation is, and through a daemon too.

A host may change any message in place, and only a look at each can show that. So the whole list is compared with a
private copy before every model call. That is the one cost that grows with the list.
"""

import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from itertools import takewhile
from typing import Any, Generic, TypeVar

from turnkeep.adapters.session_access import SessionAccess
from turnkeep.adapters.writer import Writer
from turnkeep.core.errors import Conflict, NotFound
from turnkeep.core.results import Synced
from turnkeep.core.values import Json

M = TypeVar("M")

_OPENING_MESSAGES = 32  # that are looked through for the session's own system messages
_WATCHED_BY_A_TOOL = 16  # the newest messages, which are checked for changes in place before a tool runs


class Dialect(ABC, Generic[M]):
    """How one host's messages become OpenAI chat messages."""

    is_shared = False  # other adapters may be recording the same list

    @abstractmethod
    def is_reply(self, message: M) -> bool: ...

    @abstractmethod
    def bodies(self, message: M, reply: M | None) -> list[Json]:
        """`reply` is the newest one so far."""

    @abstractmethod
    def fields(self, message: M) -> Any:
        """The message's own dicts and lists, not copies, in which a change made in place shows."""

    def usage(self, reply: M) -> Any:
        return None


class Converted(Generic[M]):
    """A host's list as chat messages. Only what has changed since the last list is converted."""

    def __init__(self, dialect: Dialect[M]) -> None:
        self._dialect = dialect
        self.messages: list[M] = []
        self.bodies: list[Json] = []
        self._ends: list[int] = []  # for each message, how many bodies there are through it
        self._fields: list[Any] = []
        self._copies: list[Any] = []  # of those, as they were

    def update(self, messages: list[M], watched: int | None = None) -> int:
        """Returns how many bodies are as they were. Only the newest `watched` are checked for changes in place."""
        same = self.unchanged(messages, watched)
        dialect = self._dialect
        reply = next((messages[at] for at in reversed(range(same)) if dialect.is_reply(messages[at])), None)
        made = []
        for message in messages[same:]:
            if dialect.is_reply(message):
                reply = message
            made.append(dialect.bodies(message, reply))

        if same and messages[same - 1] is not self.messages[same - 1]:  # equal copies: these are now the ones to watch
            self.messages[:same] = messages[:same]
            self._fields[:same] = map(dialect.fields, messages[:same])
        kept = self._ends[same - 1] if same else 0
        old = self.bodies[kept:]
        del self.bodies[kept:], self._ends[same:]
        for bodies in made:
            self.bodies += bodies
            self._ends.append(len(self.bodies))
        self.messages[same:] = messages[same:]
        self._fields[same:] = map(dialect.fields, messages[same:])
        self._copies[same:] = map(_copied, self._fields[same:])
        return kept + shared_length(old, self.bodies[kept:])

    def usages(self) -> list[Any]:
        """For each body, the usage of the reply that ends with it, or None."""
        usages: list[Any] = [None] * len(self.bodies)
        for message, end in zip(self.messages, self._ends, strict=True):
            if self._dialect.is_reply(message):
                usages[end - 1] = self._dialect.usage(message)
        return usages

    def unchanged(self, messages: list[M], watched: int | None = None) -> int:
        """How many messages at the start of the list are as they were. Whole lists compare far quicker than a loop."""
        count = len(self.messages)
        try:
            self.messages += messages[count:]
            same = min(count, shared_length(self.messages, messages))
        finally:
            del self.messages[count:]
        if watched and same == count and _equal(self._fields[-watched:], self._copies[-watched:]):
            return same
        return min(same, shared_length(self._fields, self._copies))


def shared_length(first: list[Any], second: list[Any]) -> int:
    """How many items at the start of two lists are equal."""
    if _equal(first, second):
        return len(first)
    for at, (one, other) in enumerate(zip(first, second, strict=False)):
        if one is not other and not _equal(one, other):
            return at
    return min(len(first), len(second))


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except ValueError:  # a tool's artifact, such as an array, need not have a yes or a no for this
        return False


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return value


class Transcript(Generic[M]):
    def __init__(self, access: SessionAccess, dialect: Dialect[M]) -> None:
        self.access = access
        self.converted = Converted(dialect)
        self.writer = Writer(access.session, "openai", shared=dialect.is_shared)
        self.start: str | None = None  # the id of the message that the list follows, or "" if it follows none
        self.found = 0  # how many of its bodies the session had before the list was first opened
        self._dialect = dialect
        self._ids: list[str] = []  # of the bodies that are stored as the list has them
        self._is_edited = False  # some that were stored after those have left the list
        self._last_result = 0  # how many bodies there were through the newest tool result
        self._lock = threading.Lock()

    def open(
        self, messages: list[M], start: str | None, *, keep_steps: bool = True, first_id: str | None = None
    ) -> None:
        """The conversation after the message `start` is now this list. With None, the aligner works out the start.

        The first message is stored as `first_id`, if it is new and no other has that id.
        """
        with self._lock:
            self._update(messages, None)
            synced: Synced | None = None
            if start == "":
                start = self._own_opening()
            if start is not None:
                with suppress(NotFound):  # the session has lost that message since
                    synced = self._sync(first_id, after=start or None, keep_steps=keep_steps)
            if synced is None:
                synced, start = self._sync_unplaced(first_id, keep_steps)
            if self.start is None:
                self.found = len(synced.message_ids) - synced.added
            self.start = start
            self._ids = synced.message_ids
            self._is_edited = False
            self.writer.follow(synced.last_message_id or "")

    def extend(self, messages: list[M], usage: Any = None, *, is_request: bool = True) -> None:
        """Stores what the list has gained or changed since. `usage` is for a new reply that does not bring its own.

        Without `is_request` no model is about to be called, so an old message that was changed in place can wait.
        """
        with self._lock:
            known = len(self.converted.messages)
            had_steps = self._update(messages, None if is_request else _WATCHED_BY_A_TOOL)
            new = self.converted.bodies[len(self._ids) :]
            if self._is_edited:
                after = self._ids[-1] if self._ids else self.start or ""
                self._ids += self.writer.replace(after, new, keep_steps=not had_steps)
                self._is_edited = False
            elif new:
                replies = [message for message in messages[known:] if self._dialect.is_reply(message)]
                if usage is None and replies:
                    usage = self._dialect.usage(replies[-1])
                self._ids += self.writer.add(new, usage)

    def take_over(self, other: "Transcript[M]", messages: list[M]) -> None:
        """Takes what another list has added out of the session, and puts back what this one has.

        A list that is not open yet is stored only if it begins as the other does. Otherwise `open` finds its place.
        """
        if other.start is None:  # it has stored nothing
            return
        with self._lock:
            self._update(messages, None)
            self.writer.follow(other.writer.last)
            shared = other._ids[: shared_length(self.converted.bodies, other.converted.bodies)]
            if len(shared) > other.found and self.start in (None, other.start):
                self.start, self.found = other.start, other.found
                self._store_after(shared)
            elif self.start is None:
                before = [other.start, *other._ids[: other.found]]
                self.writer.replace(before[-1], [], keep_steps=False)
            else:
                try:
                    self._store_after(self._ids[: self.found])
                except NotFound:  # the other list lacks some of the earlier conversation
                    self._store_after([])

    def add_result(self, result: M, reply: M | None) -> None:
        """Stores a tool's result before the host has put it in the list."""
        with self._lock:
            self.writer.add_early(self._dialect.bodies(result, reply))

    def id_before(self, message_id: str) -> str:
        """The id of the message before this one, or "" if it is the first. Raises NotFound if it is not there."""
        return "".join(self.access.session.page(2, through=message_id).message_ids[:-1])

    def _store_after(self, kept: list[str]) -> None:
        """`kept` has the ids of the list's first bodies. The rest of the list replaces all that follows them."""
        after = kept[-1] if kept else self.start or ""
        bodies, usages = self.converted.bodies[len(kept) :], self.converted.usages()[len(kept) :]
        self._ids = kept + self.writer.replace(after, bodies, keep_steps=False, usages=usages)
        self._is_edited = False

    def _update(self, messages: list[M], watched: int | None) -> bool:
        """Returns whether the part that has changed had tool Steps, which the host then lacks on purpose."""
        last_result = self._last_result
        same = self.converted.update(messages, watched)
        for at in range(same, len(self.converted.bodies)):
            if self.converted.bodies[at]["role"] == "tool":
                self._last_result = at + 1
        if same >= len(self._ids):
            return False
        del self._ids[same:]
        self._is_edited = True
        return last_result > same

    def _sync_unplaced(self, first_id: str | None, keep_steps: bool) -> tuple[Synced, str]:
        """Syncs a list whose start is not known, and returns that too."""
        session, bodies = self.access.session, self.converted.bodies
        if not bodies:
            last = "".join(session.page(1).message_ids)
            return Synced(session_id=session.id, message_ids=[], last_message_id=last, added=0, branch_id=None), last
        synced = self._sync(first_id, mode="auto", keep_steps=keep_steps)
        return synced, self.id_before(synced.message_ids[0])

    def _sync(self, first_id: str | None, **options: Any) -> Synced:
        session, bodies = self.access.session, self.converted.bodies
        if first_id and bodies:
            with suppress(Conflict):
                return session.sync(bodies, ids=[first_id, *[None] * (len(bodies) - 1)], format="openai", **options)
        return session.sync(bodies, format="openai", **options)

    def _own_opening(self) -> str:
        """The id of the last system message that opens the session. Adapters store none, so it is no part of a list."""
        page = self.access.session.page(limit=_OPENING_MESSAGES, format="native", reasoning=False)
        opening = list(takewhile(lambda message: message["role"] == "system", page.messages))
        return opening[-1]["id"] if opening else ""
