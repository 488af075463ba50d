"""Which session a request belongs to.

A wrong answer here never misleads the model, because the session is then synced to the request. It would put one
conversation on another's branch, or store one twice. No request ever reaches another user's session.

With a name
-----------
`X-Turnkeep-Session` is a session's id, and so is a client's own id, behind a prefix. But clients send side requests,
such as for a title, under the same name. So a request takes the named session only if `takes` says so. One that does
not is treated as if it had no name, unless it is a *chore*: a single question, without the conversation's tools. That
is left unstored.

Without one
-----------
Such sessions have ids that begin with a digest of their first query, and then sort from the newest. So those that open
as a request does are one range of ids, in any store and for any replica. `_rank` says how well it continues each.
If it continues none, the user's latest sessions are tried too, for a client that rewrites even its opening.
"""

import re
import secrets
import time
from collections.abc import Iterator
from enum import IntEnum
from itertools import islice, takewhile
from typing import NamedTuple

from turnkeep.core.errors import SessionNotFound
from turnkeep.core.formats.base import text_at
from turnkeep.core.keys import UserKey
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.results import Compared
from turnkeep.core.store.records import Redaction, SessionMeta
from turnkeep.core.sync.normal_form import Form, form_of
from turnkeep.core.values import Json
from turnkeep.engine import Engine
from turnkeep.gateway.label import UNANSWERED, Label, digest
from turnkeep.gateway.names import Name
from turnkeep.gateway.prompt import Prompt, is_reply, words_of
from turnkeep.runtime import Sessions
from turnkeep.session import Session

REPLY_ID = "reply_"  # how the ids of replies that the gateway relayed begin

_UNNAMED = "chat-"

_MOST_ALIKE = 2000  # sessions that open alike, among which a request is looked for
_MOST_COMPARED = 64  # of those, once their first replies have ruled out the rest
_LATEST = 8
_LAST_MESSAGES = 32  # of a request, in which a session's newest reply is looked for
_SYSTEM_CHARS = 100
_NOTE_CHARS = 20
_MOST_REMEMBERED = 10_000


class Match(NamedTuple):
    """A session, and how a request stands to it."""

    session: Session
    meta: SessionMeta | None  # None: it does not exist yet
    label: Label
    prompt: Prompt  # with its passing note set apart, if the session's client sends one
    compared: Compared
    has_alike: bool = False  # it is new, and other sessions open as it does
    brings_other_history: bool = False  # the request has no name, and what it opens with is not in the session

    @property
    def redactions(self) -> tuple[Redaction, ...]:
        return self.meta.redactions if self.meta else ()

    @property
    def shares_a_reply(self) -> bool:
        """Whether the request agrees with the session as far as a reply that was made there."""
        return any(id.startswith(REPLY_ID) for id in self.compared.message_ids)

    @property
    def has_later_reply(self) -> bool:
        """Whether the request has a reply that the session lacks."""
        newest = self.prompt.newest_reply
        return newest is not None and newest >= self.compared.matched


class _Rank(IntEnum):
    """How well a request continues a session that it does not name."""

    NOT = 0
    REWRITES = 1  # it has the session's newest exchange, after a history that differs
    EXTENDS = 2  # it has all of the session, which lacks its newest reply
    DEPARTS = 3  # its newest reply was made in the session, which has gone on since
    FOLLOWS = 4  # its newest reply was made in the session, and it has all that the session has


class Matcher:
    """Threads may share it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._found: dict[tuple[UserKey, str, str], str] = {}  # by opening and first reply; only ever tried first

    def has_twin(self, owner: UserKey, id: str) -> bool:
        """Whether the session has no name, and another opens as it does. Their conversations may have traded them."""
        if not id.startswith(_UNNAMED):
            return False
        opening = id.rpartition("-")[0] + "-"
        return len(list(self.alike(owner, opening, 2))) > 1

    def unnamed(self, owner: UserKey, prompt: Prompt) -> Match:
        """The session that the request continues, or a new one."""
        opening = opening_of(prompt)
        first_reply = first_reply_of(prompt, [])
        key = (owner, opening, first_reply)

        best, best_rank = None, (_Rank.NOT, 0)
        tried: set[str] = set()
        for id in self._candidates(owner, opening, first_reply, prompt):
            if id in tried:
                continue
            if best and not id.startswith(opening) and id != self._found.get(key):
                break
            tried.add(id)
            match = self.look(owner, id, prompt)
            rank = (_rank(match), match.compared.matched)
            if rank[0] and rank > best_rank:
                best, best_rank = match, rank
            if rank[0] == _Rank.FOLLOWS or len(tried) == _MOST_COMPARED:
                break
        if best is None:
            has_alike = any(self.alike(owner, opening, 1))
            newest_first = f"{2**44 - time.time_ns() // 10**6:011x}{secrets.token_hex(4)}"
            new = _empty(self._handle(owner, opening + newest_first, prompt), prompt)
            return new._replace(has_alike=has_alike, brings_other_history=True)
        if len(self._found) >= _MOST_REMEMBERED:
            self._found = {}
        if prompt.first_reply is not None:
            self._found[key] = best.session.id
        return best._replace(brings_other_history=best_rank[0] == _Rank.REWRITES)

    def _candidates(self, owner: UserKey, opening: str, first_reply: str, prompt: Prompt) -> Iterator[str]:
        store = self._engine.store
        remembered = self._found.get((owner, opening, first_reply))
        if remembered:
            yield remembered
        is_first = prompt.first_reply is None
        unlabelled, similar = [], []
        for id in self.alike(owner, opening, _LATEST if is_first else _MOST_ALIKE):
            listed = store.listed(owner.session(id))
            known = Label.of(listed.metadata).first_reply if listed else ""
            if known == UNANSWERED or (known and known.split()[-1:] == first_reply.split()[-1:]):
                yield id
            elif not known:
                unlabelled.append(id)
            elif known.split()[:1] == first_reply.split()[:1]:
                similar.append(id)
        if not is_first:
            yield from unlabelled + similar
            latest = islice(store.recent(owner), _LATEST)
            yield from [listed.id for listed in latest if listed.id.startswith(_UNNAMED)]

    def alike(self, owner: UserKey, opening: str, most: int) -> Iterator[str]:
        """The ids that begin with `opening`. There are seldom many, so it asks for a few first."""
        after = opening
        for limit in (min(most, _LATEST), most - _LATEST):
            ids = [id for id, _ in self._engine.store.sessions(owner, after, limit)] if limit > 0 else []
            alike = list(takewhile(lambda id: id.startswith(opening), ids))
            yield from alike
            if len(alike) < limit or not alike:
                return
            after = alike[-1]

    def _handle(self, owner: UserKey, id: str, prompt: Prompt) -> Session:
        sessions = Sessions(self._engine, user=owner.user, account=owner.account)
        return sessions.session(id, format=prompt.protocol.format, create=False)

    def look(self, owner: UserKey, id: str, prompt: Prompt) -> Match:
        """How the request stands to one session. If it names that, `takes` says whether it belongs there."""
        session = self._handle(owner, id, prompt)
        try:
            meta = self._engine.store.reader(session.key).meta()
            label = Label.of(metadata_of(meta))
            if label.note and label.note == possible_note(prompt):
                prompt = prompt.with_note()
            return Match(session, meta, label, prompt, session.compare(prompt.messages))
        except SessionNotFound:
            return _empty(session, prompt)


def metadata_of(meta: SessionMeta | None) -> Json:
    metadata = meta.config.get("metadata") if meta else None
    return metadata or {}


def agent_of(prompt: Prompt) -> tuple[str, str]:
    """A label's `system` and `tools`."""
    tools = digest(sorted(prompt.tool_names)) if prompt.tool_names else ""
    without_dates = re.sub(r"\d+", "", prompt.system_text[: 2 * _SYSTEM_CHARS])
    return digest(without_dates[:_SYSTEM_CHARS]), tools


def first_reply_of(prompt: Prompt, reply: list[Json]) -> str:
    """A label's `first_reply`, once `reply` has come: its words and its item's id. Clients may resend only one."""
    messages = reply if prompt.first_reply is None else prompt.messages[prompt.first_reply :]
    for message in takewhile(is_reply, messages):
        form = _form(message, prompt.protocol.format)
        if form.marks:
            return f"{digest(form.marks[0])} {digest(form.item_id) if form.item_id else ''}".strip()
    return ""


def possible_note(prompt: Prompt) -> str:
    """A label's `note`, if the last message could be one: it is plain words, and not all that follows the reply."""
    messages = prompt.messages
    if len(messages) < 2 or is_reply(messages[-2]) or messages[-1].get("role") not in ("user", "system", "developer"):
        return ""
    if _form(messages[-1], prompt.protocol.format).uses_tools:
        return ""
    return note_of(messages[-1])


def note_of(message: Json) -> str:
    words = words_of(message)
    return digest(message.get("role"), words[:_NOTE_CHARS]) if words else ""


def opening_of(prompt: Prompt) -> str:
    """How the ids begin of the unnamed sessions that open as this does."""
    query = next((message for message in prompt.messages if message.get("role") == "user"), prompt.messages[0])
    return f"{_UNNAMED}{digest(_form(query, prompt.protocol.format).marks)}-"


def _empty(session: Session, prompt: Prompt) -> Match:
    return Match(session, None, Label(), prompt, Compared(matched=0, message_ids=[], leaving=0, last_message_id=None))


def is_chore(match: Match) -> bool:
    """For a request that does not take the session which it names."""
    return bool(match.label.tools) and not match.prompt.tool_names and not match.has_later_reply


def takes(match: Match, name: Name) -> bool:
    """Whether a request is part of the conversation that it names."""
    label, prompt = match.label, match.prompt
    system, tools = agent_of(prompt)
    is_same_agent = (system, tools) == (label.system, label.tools)
    has_reply = prompt.first_reply is not None
    if label.tools and not tools and system != label.system:
        # A chore may bring the history along. But if its reply comes back too, the conversation was handed over.
        return match.has_later_reply and not match.compared.leaving
    if not match.compared.leaving or (name.is_chosen and not label.system):
        return True
    if match.compared.matched and (has_reply or is_same_agent):
        return True
    if tools and (is_same_agent or not label.tools):  # it has compacted, or a chore came first
        return True
    holds_one_answer = not label.tools and match.compared.leaving <= 2  # which may have been a chore's
    if name.is_chosen and (is_same_agent or (has_reply and holds_one_answer)):
        return True
    return has_reply and _has_newest_exchange(match)


def _rank(match: Match) -> _Rank:
    compared, prompt = match.compared, match.prompt
    if compared.last_message_id is None:
        return _Rank.NOT
    newest = prompt.newest_reply
    if newest is not None and not match.has_later_reply and compared.message_ids[newest].startswith(REPLY_ID):
        return _Rank.DEPARTS if compared.leaving else _Rank.FOLLOWS
    if compared.matched and not compared.leaving:
        # An unanswered session that equals the request is another conversation's, unless its call has failed.
        if match.has_later_reply or match.shares_a_reply or match.label.first_reply == UNANSWERED:
            return _Rank.EXTENDS
    elif newest is not None and _has_newest_exchange(match):
        return _Rank.REWRITES
    return _Rank.NOT


def _has_newest_exchange(match: Match) -> bool:
    """Whether the end of the request has the session's newest reply, after what that reply answered.

    Clients add to a query and trim a reply, so words agree if one side's hold the other's.
    """
    format = match.prompt.protocol.format
    page = match.session.page(last=_LAST_MESSAGES, reasoning=False)
    if not any(id.startswith(REPLY_ID) for id in page.message_ids):
        return False
    stored = page.messages
    end = max((at for at, message in enumerate(stored) if is_reply(message)), default=None)
    if end is None:
        return False
    reply = _form(stored[end], format)
    sent = match.prompt.messages
    first = max(0, len(sent) - _LAST_MESSAGES)
    if not match.shares_a_reply:  # then what both open with is only examples, however like the exchange they are
        first = max(first, match.compared.matched)
    for position in reversed(range(first, len(sent))):
        if not is_reply(sent[position]):
            continue
        form = _form(sent[position], format)
        if form.is_reference and form.item_id == text_at(stored[end], "id"):
            return True
        if reply.uses_tools and form.marks[-1:] == reply.marks[-1:]:  # a call's id is proof enough
            return True
        if _agree(form.words, reply.words):
            asked = _said_before(sent, position)[:1]
            if any(_agree(ours, theirs) for ours in _said_before(stored, end)[:2] for theirs in asked):
                return True
    return False


def _said_before(messages: list[Json], reply: int) -> list[str]:
    """The words of the messages that a reply answers, from the last."""
    earlier = messages[:reply]
    while earlier and is_reply(earlier[-1]):
        earlier.pop()
    return [words_of(message) for message in takewhile(lambda message: not is_reply(message), reversed(earlier))]


def _agree(one: str, other: str) -> bool:
    return bool(one and other) and (one in other or other in one)


def _form(message: Json, format: str) -> Form:
    [draft] = drafts_of([message], format)
    return form_of(draft.role, draft.parts, draft.body)
