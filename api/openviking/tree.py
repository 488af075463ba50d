"""One user's memories and sessions, as the folders and files that OpenViking's clients walk. No URI becomes a path.

Plugins have the model read and grep these, in all of the user's sessions. So credentials are masked, as in a search.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import unquote

from turnkeep.core import requests
from turnkeep.core.errors import InvalidArgument, NotFound
from turnkeep.core.keys import SessionKey, UserKey, archive_id, archive_number
from turnkeep.core.messages.message import Message, computed_once, iso_time
from turnkeep.core.messages.views import native_view
from turnkeep.core.operations.stored_messages import FindMessage, ReadOutline, ReadStoredArchive
from turnkeep.core.results import Archive, Hit
from turnkeep.core.search import passages, uris
from turnkeep.core.summary.masking import MASK, is_secret_name, mask
from turnkeep.core.values import clean
from turnkeep.engine import Engine
from turnkeep.openviking.names import LOG, OVERVIEW

ROOT = "viking://"

_MAX_DEPTH = 32
_MAX_LISTED = 100  # in the overview of a folder
_ABSTRACT_CHARS = 256
_AMPLE_BUDGET = 1_000_000


@dataclass(frozen=True)
class Node:
    """A file if it has `text`. `find` reaches a child without listing them all, or one that is not listed."""

    uri: str
    changed_at: str = ""
    text: Callable[[], str] | None = None
    abstract: str = ""
    children: Callable[[], Iterable["Node"]] = tuple
    find: Callable[[str], "Node"] | None = None
    overview: Callable[[], str] = str
    summary: Callable[[], str] = str  # in place of an `abstract` that is too dear for a listing

    def overview_text(self) -> str:
        """Its own overview, or else what it holds."""
        overview = self.overview()
        if overview:
            return overview
        if self.text:
            return self.text()
        children = list(islice(self.children(), _MAX_LISTED + 1))
        lines = [" ".join(f"- {child.uri} {child.abstract[:_ABSTRACT_CHARS]}".split()) for child in children]
        if len(lines) > _MAX_LISTED:
            lines[-1] = "- and more, which ls gives"
        return "\n".join(lines)

    def abstract_text(self) -> str:
        abstract = self.abstract or self.summary()
        if abstract:
            return abstract
        if self.text:
            return self.text()[:_ABSTRACT_CHARS]
        names = [child.uri.rpartition("/")[2] for child in islice(self.children(), _MAX_LISTED)]
        return f"Holds {', '.join(names) or 'nothing'}"[:_ABSTRACT_CHARS]

    def walk(self, depth: int = _MAX_DEPTH) -> Iterator["Node"]:
        """What lies below it, but for what is deleted meanwhile."""
        for child in self.children():
            yield child
            if depth > 1:
                with suppress(NotFound):
                    yield from child.walk(depth - 1)


class Tree:
    def __init__(self, engine: Engine, owner: UserKey) -> None:
        self._engine = engine
        self.owner = owner
        self.home = f"{ROOT}user/{owner.user}"

    def spelled_out(self, uri: str) -> str:
        if within(uri, f"{ROOT}~"):
            uri = self.home + uri.removeprefix(f"{ROOT}~")
        elif within(uri, f"{ROOT}user/memories") and not within(uri, self.home):  # older clients leave out the user
            uri = self.home + uri.removeprefix(f"{ROOT}user")
        return ROOT + uri.removeprefix(ROOT).strip("/")

    def at(self, uri: str, type: str) -> Node:
        """Another user's URI is as missing as any other."""
        wanted = self.spelled_out(uri)
        home = Node(self.home, children=lambda: (self._memories(), self._sessions()))
        tops = (Node(f"{ROOT}user", children=lambda: [home]), Node(f"{ROOT}resources"))
        node = Node(ROOT, children=lambda: tops)
        try:
            while node.uri != wanted:
                if node.find:
                    node = node.find(wanted[len(node.uri) + 1 :])
                else:
                    node = next(child for child in node.children() if within(wanted, child.uri))
        except (StopIteration, NotFound, InvalidArgument):
            raise NotFound(f"there is nothing at {uri!r:.300}", resource=uri, type=type) from None
        return node

    def session_in(self, path: str) -> SessionKey:
        """An id may hold slashes, so the longest that names a session wins."""
        names = path.split("/")[:_MAX_DEPTH]
        for count in range(len(names), 0, -1):
            with suppress(NotFound, InvalidArgument):
                key = self.owner.session("/".join(names[:count])).checked()
                self._engine.ask(key, requests.Describe())
                return key
        raise NotFound("there is no such session")

    def _memories(self) -> Node:
        def folders() -> Iterator[Node]:
            for name in uris.CATEGORIES.values():
                uri = f"{self.home}/memories/{name}"
                hits = [hit for hit in self._remembered if within(hit.uri, uri)]
                if hits:
                    yield Node(uri, _time(hits[0]), children=partial(map, _memory, hits))

        def find(path: str) -> Node:
            name = path.partition("/")[2]
            nodes = map(_memory, self._recall(uris.session_of_memory(name))) if name else folders()
            return next(node for node in nodes if node.uri == f"{self.home}/memories/{path}")

        return Node(f"{self.home}/memories", children=folders, find=find)

    @computed_once
    def _remembered(self) -> list[Hit]:
        return self._recall(None)

    def _recall(self, session_id: str | None) -> list[Hit]:
        if session_id is not None:
            self.owner.session(session_id).checked()
        return self._engine.searcher.memories(self.owner, session_id)

    def _sessions(self) -> Node:
        def children() -> Iterator[Node]:
            for entry in self._engine.ask_user(self.owner, requests.ListSessions()):
                yield self._session(self.owner.session(entry.session_id), entry.mod_time, entry.title or "")

        return Node(f"{self.home}/sessions", children=children, find=lambda path: self._session(self.session_in(path)))

    def _session(self, key: SessionKey, changed_at: str = "", title: str = "") -> Node:
        def overview() -> str:
            return self._engine.ask(key, requests.ReadContext(token_budget=_AMPLE_BUDGET)).latest_archive_overview

        def summary() -> str:
            info = self._engine.ask(key, requests.Describe())
            return info.title or f"A session. Messages: {info.total_message_count}. Last changed: {info.updated_at}."

        def live() -> str:
            return _lines(key, self._engine.ask(key, ReadOutline()).live)

        def archives() -> Iterator[Node]:
            count = self._engine.ask(key, ReadOutline()).archives
            return (self._archive(key, number) for number in range(1, count + 1))

        def archive(path: str) -> Node:
            return self._archive(key, archive_number(path.partition("/")[0]) or 0)

        def message(id: str) -> Node:
            found = self._engine.ask(key, FindMessage(unquote(id)))
            return Node(f"{key.uri}/messages/{id}", found.timestamp, partial(passages.text_of, found))

        def outputs() -> Iterator[Node]:
            for result in self._engine.ask(key, requests.ListToolResults(limit=2**40))[::-1]:
                yield Node(result.storage_uri, result.created_at, partial(output, result.tool_result_id))

        def output(id: str) -> str:
            return mask(self._engine.ask(key, requests.ReadToolResult(tool_result_id=id, limit=-1)).content)

        listed = [
            Node(f"{key.uri}/history", changed_at, children=archives, find=archive),
            Node(f"{key.uri}/{LOG}", changed_at, live),
            Node(f"{key.uri}/tool-results", changed_at, children=outputs),
        ]

        def find(path: str) -> Node:
            if path.startswith("messages/"):
                return message(path.removeprefix("messages/"))
            return next(node for node in listed if within(f"{key.uri}/{path}", node.uri))

        return Node(
            key.uri, changed_at, abstract=title, children=lambda: listed, find=find, overview=overview, summary=summary
        )

    def _archive(self, key: SessionKey, number: int) -> Node:
        def messages() -> str:
            return _lines(key, self._engine.ask(key, ReadStoredArchive(number, with_messages=True)).messages)

        def summarised() -> Archive:
            return self._engine.ask(key, requests.ReadArchive(archive_id=archive_id(number)))

        archive = self._engine.ask(key, ReadStoredArchive(number))
        uri = f"{key.uri}/history/{archive_id(number)}"
        sealed_at = iso_time(archive.meta.at)
        children = [Node(f"{uri}/{LOG}", sealed_at, messages)]
        if archive.overview:
            children.insert(0, Node(f"{uri}/{OVERVIEW}", sealed_at, partial(str, archive.overview)))
        return Node(
            uri,
            sealed_at,
            children=lambda: children,
            overview=lambda: summarised().overview,
            summary=lambda: summarised().abstract,
        )


def within(uri: str, folder: str) -> bool:
    return folder in (uri, ROOT) or uri.startswith(f"{folder}/")


def _memory(hit: Hit) -> Node:
    return Node(hit.uri, _time(hit), lambda: hit.snippet, hit.snippet)


def _time(memory: Hit) -> str:
    return f"{memory.created_at}T00:00:00.000Z" if len(memory.created_at) == len("2025-01-31") else ""


def _lines(key: SessionKey, messages: list[Message]) -> str:
    views = (native_view(message.without_reasoning(), key.uri) for message in messages)
    return clean("".join(json.dumps(_masked(view), ensure_ascii=False) + "\n" for view in views))


def _masked(value: Any, name: str = "") -> Any:
    """Each value is masked apart, so that a line stays JSON. Its `name` may be all that shows it to be a secret."""
    if isinstance(value, dict):
        return {mask(key): _masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name) for item in value]
    if is_secret_name(name) and MASK in mask(json.dumps({name: value}, ensure_ascii=False)):
        return MASK
    if isinstance(value, str):
        return mask(value)
    return value
