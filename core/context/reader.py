"""Reading a context: the overview, the uncovered archives and the live log, fitted to a budget."""

from collections.abc import Hashable
from typing import Any

from turnkeep.core.archive.coverage import Unsettled, Visible
from turnkeep.core.context.fit import Fit
from turnkeep.core.context.window import Shown, Window, tools_tokens
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import format_named
from turnkeep.core.formats.anthropic import with_cache_breakpoints
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.policies import DEFAULT_TOKEN_BUDGET
from turnkeep.core.requests import ReadContext
from turnkeep.core.results import Context, Stats
from turnkeep.core.store.files.archives import Contents
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.values import encode, own

_MAX_WINDOWS = 4


def _schemas(tools: list[Any]) -> bytes:
    try:
        return encode(tools)
    except (TypeError, RecursionError):  # an SDK's objects, or something that `own` will name
        return encode(own(tools, ("tools",)))


class ContextReader:
    """Keeps what one session's last reads worked out."""

    def __init__(self, files: SessionFiles) -> None:
        self._files = files
        self._changes = -1
        self._taken = 0  # live messages in the timeline
        self._timeline, self._visible = Timeline(), Visible(None, (), 0)
        self._incarnation, self._archived, self._holes = "", 0, 0
        self._live: Timeline | None = None
        self._raw: dict[Hashable, Contents] = {}
        self._windows: dict[Hashable, Window] = {}
        self._last_read: tuple[str, int, str] | None = None

    @property
    def prefix(self) -> str | None:
        """Names the context that a reply appended now was made in, if this process served it."""
        read = self._last_read
        return read[2] if read and read[1] == self._files.head and read[0] == self._files.meta.incarnation else None

    def read(self, request: ReadContext, *, shared: bool = False) -> Context:
        """`shared` skips the copies, for a caller that only serialises the messages."""
        files = self._files
        format = format_named(request.format)
        if request.cache_breakpoints and format.name != "anthropic":
            raise InvalidArgument('cache_breakpoints: only format="anthropic" has them')
        self._refresh()
        budget = request.token_budget
        budget = files.config.token_budget or DEFAULT_TOKEN_BUDGET if budget is None else budget
        tools = _schemas(request.tools) if request.tools else b""
        if budget:
            shown = self._window(format.name, budget, tools).read()
            if format.name != "native":
                self._last_read = (files.meta.incarnation, files.head, shown.prefix)
        else:
            shown = Shown([], [], "", 0, 0, len(self._timeline.messages), 0, "", "")
        system, messages = format.finish(shown.bodies.copy() if shared else [copy() for copy in shown.copiers])
        if request.cache_breakpoints:
            system, messages = with_cache_breakpoints(system, messages)
        base, total = self._visible.base, files.coverage.count
        return Context(
            messages=messages,
            system=system,
            latest_archive_overview=shown.overview,
            estimated_tokens=shown.message_tokens + shown.overview_tokens + (tools_tokens(tools) if budget else 0),
            stats=Stats(
                total_archives=total,
                included_archives=len(self._visible.raw) + bool(base and shown.overview),
                dropped_archives=total - len(self._visible.raw) - bool(base and shown.overview),
                failed_archives=self._failed,
                active_tokens=shown.message_tokens if budget else self._timeline.costs[-1],
                archive_tokens=shown.overview_tokens,
                omitted_messages=shown.omitted,
                shortened_messages=shown.shortened,
            ),
            epoch=shown.epoch,
            covered_through=base.meta.last_id if base else None,
            gaps=files.gaps,
        )

    def selection(self, format: str, budget: int) -> tuple[list[Message], Fit]:
        self._refresh()
        return self._window(format, budget, b"").selection()

    def _window(self, format: str, budget: int, tools: bytes) -> Window:
        files, key = self._files, (format, budget, tools)
        window = self._windows.pop(key, None)
        if window is None or window.revisions != self._timeline.revisions:
            identity = f"{files.meta.incarnation} {self._holes}"
            window = Window(self._timeline, self._visible, identity, files.key.uri, format_named(format), budget, tools)
        self._windows[key] = window
        if len(self._windows) > _MAX_WINDOWS:
            del self._windows[next(iter(self._windows))]
        return window

    def _refresh(self) -> None:
        files = self._files
        if self._changes != files.changes or self._live is not files.live:
            known, self._live = self._live, None  # so that an error on the way leaves nothing half trusted
            visible = files.coverage.visible()
            self._failed = sum(archive.state in ("failed", "invalid") for archive in visible.raw)
            if known is None or not self._follow(visible):
                self._rebuild(visible)
            for contents in self._raw.values():
                files.report(*contents.gaps)
            self._visible = visible
            self._incarnation, self._archived = files.meta.incarnation, files.archived
            self._changes, self._live = files.changes, files.live
        elif self._timeline is not files.live:
            for message in files.live.messages[self._taken :]:
                self._timeline.add(message)
        self._taken = len(files.live.messages)

    def _follow(self, visible: Visible) -> bool:
        """A commit only moves messages, so the timeline usually holds. During an outage it is far too long to redo."""
        files, before, timeline = self._files, self._visible, self._timeline
        seen = len(before.raw)
        if (
            files.meta.incarnation != self._incarnation
            or (visible.base, visible.hidden) != (before.base, before.hidden)
            or [archive.number for archive in visible.raw[:seen]] != [archive.number for archive in before.raw]
        ):
            return False
        live = files.live.messages[files.live.position_after(files.archived) :]
        now = [*(m for archive in visible.raw[seen:] for m in self._contents(archive).messages), *live]
        then = timeline.messages[timeline.position_after(self._archived) :]
        if [(m.seq, m.stored) for m in then] != [(m.seq, m.stored) for m in now[: len(then)]]:
            return False
        for message in now[len(then) :]:
            timeline.add(message)
        return files.head - len(timeline.messages) == self._holes

    def _rebuild(self, visible: Visible) -> None:
        files = self._files
        self._windows.clear()
        keys = set(map(self._key, visible.raw))
        self._raw = {key: contents for key, contents in self._raw.items() if key in keys}
        merged: dict[int, Message] = {}
        for contents in map(self._contents, visible.raw):
            merged.update((message.seq, message) for message in (*contents.carried, *contents.messages))
        if merged:
            merged.update((message.seq, message) for message in files.live.messages)
        self._timeline = Timeline(merged[seq] for seq in sorted(merged)) if merged else files.live
        # Damage changes a prefix too. Appends add as much to both sides of this difference.
        self._holes = files.head - len(self._timeline.messages)

    def _key(self, archive: Unsettled) -> Hashable:
        return self._files.meta.incarnation, archive.number, archive.meta.commit

    def _contents(self, archive: Unsettled) -> Contents:
        if (key := self._key(archive)) not in self._raw:
            self._raw[key] = self._files.archives.contents(archive.number, reasoning=True)
        return self._raw[key]
