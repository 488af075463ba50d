"""Making a session hold a transcript. The aligner says how much of it is there already, and `sync` stores the rest.

A session may hold more than this one conversation: other files, or what a host went on to append. Imported ids name
the *family* that they came from, so the import finds its own part by them, and passes over the rest. Then:

    The file                        The session
    is that part, or its start      stays as it is
    goes on from it                 gains the rest, at its end
    departs from it                 follows the file from there, and what it had becomes a branch
    is another conversation         gains all of it, at its end

What the log itself abandoned is stored in the order in which it happened: the line up to the fork, the branch, then the
line again, which sets the branch aside. So nothing that stays is written twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

from turnkeep.core.errors import Conflict
from turnkeep.core.formats import FormatName
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.messages.parts import Text
from turnkeep.core.results import Appended, BranchInfo, Synced
from turnkeep.core.sync.branches import preview_of
from turnkeep.core.values import Json, encode
from turnkeep.session import Session
from turnkeep.transcripts.entries import LOG_IDS, Transcript, family_of

_BATCH_MESSAGES = 1000
_BATCH_BYTES = 8 * 2**20


class Imported(Appended):
    """What an import did. `message_ids` and `added` are of the conversation, without its branches."""

    branch_ids: list[str]  # those that it made
    later_messages: int  # of the same conversation, which an earlier import stored and this file ends before


def import_transcript(
    session: Session, transcript: Transcript, progress: Callable[[int, int], object] | None = None
) -> Imported:
    """Stores what the session lacks. `progress` is told how many messages are done, of how many."""
    work = _Import(session, transcript, progress)
    work.find_start()
    work.follow()
    work.store_passed_branches()
    work.store_rest()
    info = session.info()
    if transcript.title and not info.title:
        session.configure(title=transcript.title)
    return Imported(
        session_id=session.id,
        message_ids=work.ids,
        added=work.added,
        message_count=info.message_count,
        pending_tokens=info.pending_tokens,
        branch_ids=work.branch_ids,
        later_messages=work.later_messages,
    )


class _Import:
    """One import, and how far it has come."""

    def __init__(self, session: Session, transcript: Transcript, progress: Callable[[int, int], object] | None) -> None:
        self.ids: list[str] = []  # in the session, of the transcript's messages so far
        self.added = 0
        self.branch_ids: list[str] = []
        self.later_messages = 0
        self._session = session
        self._transcript = transcript
        self._format = cast(FormatName, transcript.format)
        self._progress = progress
        self._family = family_of(transcript.ids[0])

        self._stored: list[str] = []  # the session's ids, when the import began
        self._replies: set[str] = set()
        self._rules: set[str] = set()  # the system messages
        for page in session.pages(format="native"):
            self._stored += page.message_ids
            self._replies.update(message["id"] for message in page.messages if message["role"] == "assistant")
            self._rules.update(message["id"] for message in page.messages if message["role"] == "system")
        self._positions = {id: position for position, id in enumerate(self._stored)}
        self._after: str | None = None  # the message that the rest of the transcript follows
        self._last = self._stored[-1] if self._stored else ""
        # Signed thinking holds only under the system prompt and after the messages that it was made with. Agents do not
        # log their prompt, and a session that has other messages puts those first.
        self._is_log = self._family.startswith(LOG_IDS)
        is_alone = set(self._stored) <= set(transcript.ids)
        self._made_elsewhere = self._is_log or not is_alone

    def find_start(self) -> None:
        """Finds where the conversation begins in the session: by its first id, by its words, or by any of its ids."""
        start = self._positions.get(self._transcript.ids[0])
        if start is None and self._stored:
            # Two logs that name themselves differently are two conversations, however alike they begin.
            families = {family_of(id) for id in self._stored} - {self._family}
            has_other_log = self._is_log and any(family.startswith(LOG_IDS) for family in families)
            if not has_other_log and self._start_by_words():
                return
            own = (at for at, id in enumerate(self._stored) if self._family and family_of(id) == self._family)
            start = next(own, len(self._stored))
        self._go_to(start or 0)

    def _start_by_words(self) -> bool:
        messages = self._transcript.messages
        opening = messages[: next(_stops(messages, 0, len(messages)))]
        found = self._session.compare(opening, mode="auto", keep_steps=False, format=self._format)
        is_only_rules = all(message.get("role") in ("system", "developer") for message in opening[: found.matched])
        if is_only_rules and not found.leaving and found.matched < len(self._stored):
            return False
        departure = max(0, len(self._stored) - found.leaving)
        opening_position = self._opening_before(departure, found.message_ids)
        if opening_position is None:
            self.ids += found.message_ids
            self._go_to(departure)
        else:
            self._go_to(opening_position)
        return True

    def _opening_before(self, departure: int, matched: list[str]) -> int | None:
        """Where an earlier import of this log begins, if that took the program's opening notices for the user's words.

        The aligner takes those for an earlier Turn, and would leave them. But no reply follows them.
        """
        said = [self._positions[id] for id in matched if id not in self._rules]
        position = min(said, default=departure)
        if not self._is_log or position == len(self._stored) or not family_of(self._stored[position]):
            return None
        family = family_of(self._stored[position])
        start = next(at for at, id in enumerate(self._stored) if family_of(id) == family)
        if self._replies.isdisjoint(self._stored[start:position]):
            return start
        return None

    def _go_to(self, position: int) -> None:
        self._after = self._stored[position - 1] if position else None

    def _next_position(self) -> int:
        return self._positions.get(self._after, len(self._stored) - 1) + 1 if self._after else 0

    def follow(self) -> None:
        """Moves on through all that the session has of the transcript."""
        messages = self._transcript.messages
        while self._next_position() < len(self._stored):
            start = len(self.ids)
            if start < len(messages):
                batch = messages[start : next(_stops(messages, start, len(messages)))]
                found = self._session.compare(batch, self._after, keep_steps=False, format=self._format)
                if found.matched:
                    self.ids += found.message_ids
                    self._after = self.ids[-1]
                    continue
            if not self._pass_over_others():
                return

    def _pass_over_others(self) -> bool:
        """Returns whether another conversation stood next. One never starts with a reply."""
        position = self._next_position()
        if not self.ids or self._stored[position] in self._replies:
            return False
        families = {self._family, *map(family_of, self.ids)}
        end = position
        while end < len(self._stored) and family_of(self._stored[end]) not in families:
            end += 1
        self._go_to(end)
        return end > position

    def store_passed_branches(self) -> None:
        """Stores those that the log has gained before the place that an earlier import reached, and comes back."""
        passed = [(fork, branch) for fork, branch in self._transcript.branches if fork < len(self.ids)]
        known = self._session.branches() if passed else []
        for fork, branch in passed:
            after = self._id_before(fork)
            if _is_among(branch, [info for info in known if info.after == after]):
                continue
            synced = self._session.sync(**self._fields(branch, 0, len(branch.ids)), after=after)
            if synced.branch_id:
                synced = self._session.switch(synced.branch_id)
            self._note(synced)

    def _id_before(self, position: int) -> str | None:
        """Of the stored message that the transcript's message at this position follows."""
        if position:
            return self.ids[position - 1]
        first = self._positions[self.ids[0]]
        return self._stored[first - 1] if first else None

    def store_rest(self) -> None:
        transcript, start = self._transcript, len(self.ids)
        end = len(transcript.messages)
        branches = [(fork, branch) for fork, branch in transcript.branches if fork >= start]
        is_leaving = self._next_position() < len(self._stored)
        if branches and branches[0][0] == start:
            places = (self._after, self.ids[-1] if self.ids else None)
            known = [info for info in self._session.branches() if info.after in places]
            branches = [(fork, branch) for fork, branch in branches if fork > start or not _is_among(branch, known)]
        if is_leaving and not (branches and branches[0][0] == start):
            if start < end:
                self._store_edited(branches)
            else:  # an older copy, or one whose end was deleted: their bytes are the same
                families = {self._family, *map(family_of, self.ids)}
                self.later_messages = sum(family_of(id) in families for id in self._stored[self._next_position() :])
            return
        if not is_leaving:
            self._refuse_taken_ids()
        for fork, branch in branches:
            self._store_line(fork)
            self._sync(branch, 0, len(branch.ids), self._after)
        if branches and len(self.ids) == end:
            self._sync(transcript, end, end, self._after)  # nothing follows the last branch, to set it aside
        self._store_line(end)

    def _store_edited(self, branches: list[tuple[int, Transcript]]) -> None:
        """Sends the rest at once, so that the aligner finds again all that comes after the edit."""
        transcript, start = self._transcript, len(self.ids)
        # Other conversations that follow are sent too, or they would leave with the edit.
        families = {self._family, *map(family_of, [*self.ids, self._stored[self._next_position()]])}
        last_own = next(id for id in reversed(self._stored) if family_of(id) in families)
        others = list(self._session.history(after=last_own, format=self._format))
        blanks = [None] * len(others)
        whole = replace(
            transcript,
            messages=transcript.messages + others,
            ids=transcript.ids + cast(list[str], blanks),
            created_at=transcript.created_at + blanks,
            usage=transcript.usage and transcript.usage + blanks,
        )
        end = len(whole.messages)
        synced = self._sync(whole, start, end, self._after)
        self.ids += synced.message_ids[: len(transcript.ids) - start]
        self.added += synced.added
        for fork, branch in branches:
            before = self.ids[fork - 1]
            if before not in self._positions or before == self._stored[-1]:  # no earlier import went past it
                self._sync(branch, 0, len(branch.ids), before)
                self._sync(whole, fork, end, before)

    def _refuse_taken_ids(self) -> None:
        """Only a file's own ids can be taken. They are checked first, so that a clash stores nothing."""
        for id in self._transcript.ids[len(self.ids) :]:
            if id in self._positions:
                problem = f"the id {id!r} is taken by another message"
                raise Conflict(f"in the session {self._session.id!r}, {problem}; import into another session")

    def _store_line(self, end: int) -> None:
        for stop in _stops(self._transcript.messages, len(self.ids), end):
            synced = self._sync(self._transcript, len(self.ids), stop, self._after)
            self.ids += synced.message_ids
            self.added += synced.added
            self._after = self.ids[-1]
            if self._progress:
                self._progress(len(self.ids), len(self._transcript.ids))

    def _sync(self, source: Transcript, start: int, stop: int, after: str | None) -> Synced:
        synced = self._session.sync(**self._fields(source, start, stop), after=after)
        self._note(synced)
        return synced

    def _fields(self, source: Transcript, start: int, stop: int) -> Json:
        """Of a sync of these messages."""
        return {
            "messages": source.messages[start:stop],
            "keep_steps": False,
            "ids": source.ids[start:stop],
            "created_at": source.created_at[start:stop],
            "usage": source.usage[start:stop] or None,
            "made_elsewhere": self._made_elsewhere,
            "expect_last": self._last,
            "format": self._format,
        }

    def _note(self, synced: Synced) -> None:
        self._last = synced.last_message_id or ""
        if synced.branch_id:
            self.branch_ids.append(synced.branch_id)


def _is_among(branch: Transcript, known: list[BranchInfo]) -> bool:
    """Whether one of them is as long, and has its words in its preview."""
    previews = {info.preview for info in known if info.message_count == len(branch.ids)}
    if not previews:
        return False
    for message in branch.messages:
        [draft] = drafts_of([message], branch.format)
        if preview_of("\n".join(part.text for part in draft.parts if type(part) is Text)) in previews:
            return True
    return False


def _stops(messages: list[Json], start: int, end: int) -> Iterator[int]:
    """Where each batch of these messages ends."""
    size = 0
    for index in range(start, end):
        more = len(encode(messages[index]))
        if index > start and (index - start == _BATCH_MESSAGES or size + more > _BATCH_BYTES):
            yield index
            start, size = index, 0
        size += more
    if start < end:
        yield end
