"""Reading a context: the overview, the uncovered archives and the live log, fitted to a budget.

A read takes three steps, and the reader keeps what each has worked out for the next read:

1. The *timeline*: every message that the overview does not cover, in order. With all archives covered, that is the live
   log itself. Otherwise the messages of the uncovered archives come before it.
2. A `Window` on that timeline, for the format, budget and tools asked for. It chooses and renders: see `window`.
3. Copies of what the window shows, and the figures that go with them.
"""

from collections.abc import Hashable

from turnkeep.core.archive.coverage import Unsettled, Visible
from turnkeep.core.context.pinned import PinnedView
from turnkeep.core.context.recall import Recalls, Room, waiting_query
from turnkeep.core.context.recipe import Recipe
from turnkeep.core.context.served import Served
from turnkeep.core.context.window import Shown, Window
from turnkeep.core.counting.budget import Budget, budget_for
from turnkeep.core.counting.receipt import Receipt
from turnkeep.core.counting.tools import schemas_of, tools_tokens
from turnkeep.core.errors import BudgetTooSmall
from turnkeep.core.formats import format_named
from turnkeep.core.formats.base import Format
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.turns import Timeline
from turnkeep.core.requests import ReadContext
from turnkeep.core.results import Context, Stats
from turnkeep.core.store.interface import SessionStore
from turnkeep.core.store.records import Contents
from turnkeep.core.store.state import SessionState
from turnkeep.core.values import copies, own

_MAX_WINDOWS = 4


class ContextReader:
    """The contexts of one session."""

    def __init__(self, store: SessionStore, state: SessionState | None = None) -> None:
        """`state` is for a look at something other than the store's own, such as the session as it once was."""
        self._store = store
        self._state = state or store.state
        self._windows: dict[Hashable, Window] = {}  # least recently used first
        self.served = Served(store)
        self._recalls = Recalls()
        self.receipt: Receipt | None = None  # of the last context that this process served
        self._budget: tuple[object, Hashable, Budget] | None = (
            None  # the last one, under the meta and read that gave it
        )

        self._timeline = Timeline()
        self._pinned_view = PinnedView()
        self._view = self._timeline  # what the windows are on: the timeline, less its retired pins
        self._raw: dict[Hashable, Contents] = {}  # of the uncovered archives
        self._absent = 0  # how many of the session's messages are not in the timeline
        self._failed_archives = 0

        # What the session was when the timeline was last brought up to date.
        self._changes = -1
        self._live: Timeline | None = None  # None: nothing here can be trusted
        self._live_count = 0
        self._visible = Visible(None, (), 0)
        self._incarnation = ""
        self._archived = 0

    @property
    def timeline(self) -> Timeline:
        """The messages that it holds in memory, as of the last read."""
        return self._timeline

    def read(self, request: ReadContext, *, shared: bool = False) -> Context:
        """`shared` skips the copies, for a caller that only serialises the messages."""
        state = self._state
        format = format_named(request.format)
        self._refresh()
        tools = schemas_of(request.tools, self._timeline.messages) if request.tools else b""

        receipt = None
        if request.token_budget != 0:
            budget = self.budget(request)
            window = self._fitting_window(format, budget, tools)
            shown = window.read()
            ours = shown.message_tokens + shown.overview_tokens + tools_tokens(tools)
            estimated_tokens = budget.estimate(ours)
            recipe = str(self._recipe(window, shown))
            receipt = Receipt(state.head, ours, budget.tokens, budget.scale.model, shown.prefix, recipe)
            active_tokens = shown.message_tokens
            if format.for_provider:
                self.receipt = receipt
        else:  # only the figures are wanted
            shown = Shown([], "", 0, 0, len(self._view.messages), 0, "", "")
            estimated_tokens = 0
            active_tokens = self._view.costs[-1]

        bodies = shown.bodies.copy() if shared else copies(shown.bodies)
        system, messages = format.finish(bodies, request.tools or ())
        if request.cache_breakpoints:
            system, messages = format.with_cache_breakpoints(system, messages, own(request.tools or ()))
        base = self._visible.base
        return Context(
            messages=messages,
            system=system,
            latest_archive_overview=shown.overview,
            pre_archive_abstracts=[],  # pydantic would deep-copy the default
            estimated_tokens=estimated_tokens,
            stats=self._stats(shown, active_tokens),
            epoch=shown.epoch,
            covered_through=base.meta.last_id if base else None,
            gaps=state.gaps,
            recalled=list(shown.recalled),
            receipt=str(receipt) if receipt else "",
        )

    def recalls(self) -> Recalls:
        """What the session has recalled, as of now."""
        self._refresh()
        return self._recalls

    def undecided_query(self) -> Message | None:
        """The query that recall could still be chosen for. Call `recalls` first."""
        query = waiting_query(self._view)
        return None if query is None or self._recalls.is_decided(query.seq) else query

    def room_for_recall(self, request: ReadContext) -> Room:
        """For the newest query. Call `recalls` first."""
        tools = schemas_of(request.tools, self._timeline.messages) if request.tools else b""
        budget = self.budget(request)
        return self._window(format_named(request.format), budget.given, tools, budget.limit).room_for_recall()

    def budget(self, request: ReadContext) -> Budget:
        """The budget that applies to a read."""
        meta = self._state.meta
        asked = (request.token_budget, request.budget_margin, request.model)
        if self._budget is None or self._budget[0] is not meta or self._budget[1] != asked:
            self._budget = (meta, asked, budget_for(self._state.config, meta.scales, *asked))
        return self._budget[2]

    def window(self, request: ReadContext) -> Window:
        """The one that a read without tools would use."""
        self._refresh()
        return self._fitting_window(format_named(request.format), self.budget(request), b"")

    def window_like(self, recipe: Recipe) -> Window:
        """One with the format, the budget and the tools of an earlier read."""
        self._refresh()
        format = format_named(recipe.format)
        recalls = self._recalls if format.for_provider else None
        uri = self._state.key.uri
        return Window(self._view, self._visible, "", uri, format, recipe.budget, b"", recipe.limit, recalls, recipe)

    def _recipe(self, window: Window, shown: Shown) -> Recipe:
        coverage = self._state.coverage
        return Recipe(
            window.format.name,
            window.given,
            window.limit,
            window.tool_tokens,
            window.origin,
            coverage.count,
            coverage.settled,
            min(self._recalls.lines) if shown.recalled else 0,
            shown.checksum,
        )

    def _stats(self, shown: Shown, active_tokens: int) -> Stats:
        total = self._state.coverage.count
        included = len(self._visible.raw)
        if self._visible.base and shown.overview:
            included += 1
        return Stats(
            total_archives=total,
            included_archives=included,
            dropped_archives=total - included,
            failed_archives=self._failed_archives,
            active_tokens=active_tokens,
            archive_tokens=shown.overview_tokens,
            omitted_messages=shown.omitted,
            shortened_messages=shown.shortened,
        )

    def _fitting_window(self, format: Format, budget: Budget, tools: bytes) -> Window:
        """A window that can be read. What was only estimated never refuses a context: the shortest one is given."""
        window = self._window(format, budget.given, tools, budget.limit)
        try:
            window.read()
        except BudgetTooSmall as error:
            if budget.limit == budget.given:
                raise
            return self._window(format, budget.given, tools, min(error.minimum, budget.given))
        return window

    def _window(self, format: Format, budget: int, tools: bytes, limit: int) -> Window:
        recalls = self._recalls if format.for_provider else None
        recalled = recalls.identity if recalls else ""
        key = (format.name, budget, tools, limit, recalled, self._recalls.scope)
        window = self._windows.pop(key, None)
        if window is None or window.revisions != self._view.revisions or not window.blocks.catch_up():
            # Damage changes how a context opens too, and shows as more absent messages.
            identity = f"{self._state.meta.incarnation} {self._absent}{recalled}"
            window = Window(
                self._view, self._visible, identity, self._state.key.uri, format, budget, tools, limit, recalls
            )
        self._windows[key] = window
        if len(self._windows) > _MAX_WINDOWS:
            del self._windows[next(iter(self._windows))]
        return window

    def _refresh(self) -> None:
        """Brings the timeline up to date."""
        state = self._state
        if self._changes != state.changes or self._live is not state.live:
            self._follow_change()
        elif self._timeline is not state.live:
            for message in state.live.messages[self._live_count :]:
                self._timeline.add(message)
        self._live_count = len(state.live.messages)
        view = self._pinned_view.of(self._timeline, state)
        if view is not self._view:
            self._view = view
            self._windows.clear()
        base = self._visible.base
        self._recalls.follow(state.meta, state.config, base.meta.last_seq if base else 0)

    def _follow_change(self) -> None:
        """Something other than an append has happened."""
        state = self._state
        was_sound = self._live is not None
        self._live = None  # so that an error on the way leaves nothing half trusted
        visible = state.coverage.visible()
        self._failed_archives = len([archive for archive in visible.raw if archive.state != "pending"])
        if not (was_sound and self._extend(visible)):
            self._rebuild(visible)
        for contents in self._raw.values():
            self._store.report(*contents.gaps)
        self._visible = visible
        self._incarnation = state.meta.incarnation
        self._archived = state.archived
        self._changes = state.changes
        self._live = state.live

    def _extend(self, visible: Visible) -> bool:
        """Returns whether adding to the timeline was enough.

        A commit only moves messages, so it usually is. During an outage the timeline is far too long to build again.
        """
        state, before, timeline = self._state, self._visible, self._timeline
        seen = len(before.raw)
        if (
            state.meta.incarnation != self._incarnation
            or timeline.named  # a commit may have dropped one that was carried
            or (visible.base, visible.hidden) != (before.base, before.hidden)
            or [archive.number for archive in visible.raw[:seen]] != [archive.number for archive in before.raw]
        ):
            return False
        were_live = timeline.messages[timeline.position_after(self._archived) :]
        current = [message for archive in visible.raw[seen:] for message in self._contents(archive).messages]
        current += state.live.messages[state.live.position_after(state.archived) :]
        if _forms(were_live) != _forms(current[: len(were_live)]):
            return False
        for message in current[len(were_live) :]:
            timeline.add(message)
        return state.head - len(timeline.messages) == self._absent

    def _rebuild(self, visible: Visible) -> None:
        state = self._state
        self._windows.clear()
        wanted = set(map(self._key, visible.raw))
        self._raw = {key: contents for key, contents in self._raw.items() if key in wanted}
        by_seq: dict[int, Message] = {}  # a carried message is in several places
        for contents in map(self._contents, visible.raw):
            by_seq.update((message.seq, message) for message in (*contents.carried, *contents.messages))
        if by_seq:
            by_seq.update((message.seq, message) for message in state.live.messages)
            self._timeline = Timeline(self._store.clock.paced([by_seq[seq] for seq in sorted(by_seq)]))
        else:
            self._timeline = state.live
        self._absent = state.head - len(self._timeline.messages)

    def _key(self, archive: Unsettled) -> Hashable:
        return self._state.meta.incarnation, archive.number, archive.meta.commit

    def _contents(self, archive: Unsettled) -> Contents:
        key = self._key(archive)
        if key not in self._raw:
            self._raw[key] = self._store.archives.contents(archive.number, reasoning=True)
        return self._raw[key]


def _forms(messages: list[Message]) -> list[object]:
    """A message changes only by having an output stored aside."""
    return [(message.seq, message.stored) for message in messages]
