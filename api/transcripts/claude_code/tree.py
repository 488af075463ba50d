"""Which lines of a Claude Code log the user last saw.

Each line names its parent, so the log is a tree: a rewind goes on from an earlier line, and leaves the rest in place.
The conversation is the path to the newest line, with three corrections.

- Parallel calls fork the tree too, since each result names its own call. A reply's other lines, the results of its
  calls and what the user typed meanwhile all belong to the path.
- A compaction starts a new root, which names its `logicalParentUuid`.
- A parent is often a line that was never written. The line before takes its place.
"""

from collections import defaultdict

from turnkeep.core.errors import TooLarge
from turnkeep.transcripts.claude_code.records import Record
from turnkeep.transcripts.entries import text_or_none

MAX_BRANCHES = 1000
_LATE_LINES = 500  # after the end of a branch, in which its results are looked for


class Tree:
    def __init__(self, records: list[Record]) -> None:
        self._parents: dict[Record, Record | None] = {}  # in the log's order, but with each parent before its children
        self._by_uuid: dict[str, Record] = {}
        self._last: Record | None = None
        unplaced = {record.uuid for record in records if record.uuid}
        early: dict[str | None, list[Record]] = defaultdict(list)  # lines that were written before their parent
        for record in records:
            parent = text_or_none(record.fields.get("parentUuid"))
            if parent in unplaced:
                early[parent].append(record)
                continue
            ready = [record]
            for child in ready:
                self._place(child)
                unplaced.discard(child.uuid or "")
                ready += early.pop(child.uuid, [])
        circular = {record for children in early.values() for record in children}
        for record in records:
            if record in circular:
                self._place(record)
        self._order = list(self._parents)
        self._positions = {record: position for position, record in enumerate(self._order)}

    def _place(self, record: Record) -> None:
        if record.uuid in self._by_uuid or not (record.uuid or record.role):  # a resumed session repeats lines
            return
        fields = record.fields
        named = text_or_none(fields.get("parentUuid") or fields.get("logicalParentUuid"))
        self._parents[record] = self._by_uuid.get(named or "", self._last)
        if self._starts_again(record):
            self._parents[record] = None
        if record.uuid:
            self._by_uuid[record.uuid] = record
        if record.uuid or not record.is_queued:
            self._last = record

    def _starts_again(self, record: Record) -> bool:
        """Whether the user went back to before the first query. Another session's first line follows on instead."""
        if record.role != "user" or record.fields.get("parentUuid", "") is not None or self._last is None:
            return False
        is_query = bool(record.command or record.body) and not record.results and not record.is_queued
        return is_query and record.fields.get("sessionId") == self._last.fields.get("sessionId")

    def conversation(self) -> list[Record]:
        """The lines that the user last saw, in order."""
        if not self._order:
            return []
        newest = next(filter(_shows_the_way, reversed(self._order)), self._order[-1])
        return self._around(self._path(newest, set()), self._order)

    def others(self, seen: list[Record]) -> list[list[Record]]:
        """The conversation as it was before each rewind, oldest first. Each opens with its last query in `seen`."""
        queries = {record for record in seen if record.role == "user" and _shows_the_way(record) and record.body}
        covered = set(seen)
        found = []
        for leaf in reversed(self._order):
            if leaf in covered or not _shows_the_way(leaf):
                continue
            path = self._path(leaf, queries)
            lines = self._order[self._positions[path[-1]] : self._positions[leaf] + _LATE_LINES]
            found.append(self._around(path, lines))
            covered.update(found[-1])
            if len(found) > MAX_BRANCHES:
                raise TooLarge(f"it has over {MAX_BRANCHES:,} branches, which is the limit")
        return found[::-1]

    def _path(self, leaf: Record, stops: set[Record]) -> list[Record]:
        """From `leaf` up to the root, or to the first of `stops`."""
        path = [leaf]
        parent = self._parents[leaf]
        while parent is not None and path[-1] not in stops:
            path.append(parent)
            parent = self._parents[parent]
        return path

    def _around(self, path: list[Record], lines: list[Record]) -> list[Record]:
        """Those of `lines` that are on the path, or belong to it."""
        on_path = set(path)
        replies = {record.reply_id for record in path if record.reply_id}
        calls: set[str] = set()
        kept: dict[Record, None] = {}
        for record in lines:
            parent = self._parents[record]
            is_beside = (parent is None or parent in kept) and not record.results and not _shows_the_way(record)
            if record in on_path or record.reply_id in replies or calls.intersection(record.results) or is_beside:
                kept[record] = None
                calls.update(record.calls)
                calls.difference_update(record.results)
        return list(kept)


def _shows_the_way(record: Record) -> bool:
    """Whether it is written where the conversation stands. A result or a notice may come late, under an old parent."""
    if not record.role or record.results or record.is_queued or record.is_generated:
        return False
    return record.body is not None or bool(record.command)
