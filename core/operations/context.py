"""Reading a context: the overview, the uncovered archives and the live log, fitted to a budget."""

from collections.abc import Hashable

from turnkeep.core.context import Shown, Window, tools_tokens
from turnkeep.core.coverage import Visible
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.fitting import Fit
from turnkeep.core.formats import format_named
from turnkeep.core.formats.anthropic import with_cache_breakpoints
from turnkeep.core.messages import Message
from turnkeep.core.requests import DEFAULT_TOKEN_BUDGET, ContextRequest
from turnkeep.core.results import Context, Stats
from turnkeep.core.store.archives import Contents
from turnkeep.core.store.session import SessionFiles
from turnkeep.core.turns import Timeline
from turnkeep.core.values import encode, own

_MAX_WINDOWS = 4


class ContextReader:
    """Keeps what one session's last reads worked out."""

    def __init__(self, files: SessionFiles) -> None:
        self._files = files
        self._changes = -1
        self._taken = 0  # live messages in the timeline
        self._live: Timeline | None = None
        self._raw: dict[tuple[str, int, str], Contents] = {}
        self._windows: dict[Hashable, Window] = {}
        self._last_read: tuple[str, int, str] | None = None

    @property
    def prefix(self) -> str | None:
        """Names the context that a reply appended now was made in, if this process served it."""
        read = self._last_read
        return read[2] if read and read[1] == self._files.head and read[0] == self._files.meta.incarnation else None

    def read(self, request: ContextRequest, *, shared: bool = False) -> Context:
        """`shared` skips the copies, for a caller that only serialises the messages."""
        files = self._files
        format = format_named(request.format)
        if request.cache_breakpoints and format.name != "anthropic":
            raise InvalidArgument('cache_breakpoints: only format="anthropic" has them')
        self._refresh()
        budget = request.token_budget
        budget = files.config.token_budget or DEFAULT_TOKEN_BUDGET if budget is None else budget
        tools = encode(own(request.tools, ("tools",))) if request.tools else b""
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
        if window is None or window.regroupings != self._timeline.regroupings:
            identity = f"{files.meta.incarnation} {self._holes}"
            window = Window(self._timeline, self._visible, identity, files.key.uri, format_named(format), budget, tools)
        self._windows[key] = window
        if len(self._windows) > _MAX_WINDOWS:
            del self._windows[next(iter(self._windows))]
        return window

    def _refresh(self) -> None:
        files = self._files
        if self._changes != files.changes or self._live is not files.live:
            visible = files.coverage.visible()
            self._failed = sum(archive.state in ("failed", "invalid") for archive in visible.raw)
            if self._live is not files.live or _shape(visible) != _shape(self._visible):
                self._live = None
                self._rebuild(visible)
            self._changes, self._live = files.changes, files.live
        elif self._timeline is files.live:
            return
        if self._timeline is not files.live:
            for message in files.live.messages[self._taken :]:
                self._timeline.add(message)
            self._taken = len(files.live.messages)

    def _rebuild(self, visible: Visible) -> None:
        files, known = self._files, self._raw
        self._visible: Visible = visible
        self._windows.clear()
        keys = [(files.meta.incarnation, archive.number, archive.meta.commit) for archive in visible.raw]
        self._raw = {key: known.get(key) or files.archives.contents(key[1], reasoning=True) for key in keys}
        merged: dict[int, Message] = {}
        for contents in self._raw.values():
            files.report(*contents.gaps)
            merged.update((message.seq, message) for message in (*contents.carried, *contents.messages))
        if merged:
            merged.update((message.seq, message) for message in files.live.messages)
        self._timeline: Timeline = Timeline(merged[seq] for seq in sorted(merged)) if merged else files.live
        self._taken = len(files.live.messages)
        # Damage changes a prefix too. Appends add as much to both sides of this difference.
        self._holes = files.head - len(self._timeline.messages)


def _shape(visible: Visible) -> Hashable:
    return visible.base, visible.hidden, tuple(archive.number for archive in visible.raw)
