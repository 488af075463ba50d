"""One call to a model, as the store sees it: sync the request, decide what to send, and store the reply.

All of it blocks, and none of it is remembered between calls but in the session.

Unchanged, or fitted
--------------------
A request is sent as it came while its size is within the limit that the session has learned for the model. The session
may have committed long before, so that its overview is ready. A model with no known window has no limit until its
provider refuses a request. Thinking that was signed after a fitted context is void after the whole history, so a
conversation that holds some stays fitted, whatever its budget becomes.

So does one that has had a text redacted, since the client still has that text and the session has the mask. A side
request, or a new start, that brings such messages along is masked here, and then fitted in a session of its own.

A context has the tool Steps that a client has left out of its history. Those may be another conversation's, if the two
have no names and have said the same so far. So a session with such a twin is cut down to the request before it is read,
and `twins` sees to its reasoning.

A client that rewrites its history
----------------------------------
Each rewrite undoes the summaries after it, and the session would make them again at once. So a label counts *churn*,
and automatic commits wait while that is high. Contexts are then cut with no summary.
"""

import logging
import secrets
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.commit.auto_commit import trigger_of
from turnkeep.core.context.notices import missing_tools
from turnkeep.core.context.recipe import Recipe
from turnkeep.core.counting.budget import Budget, budget_for
from turnkeep.core.counting.models import input_room
from turnkeep.core.counting.overflow import overflow_of
from turnkeep.core.counting.receipt import Receipt
from turnkeep.core.counting.scale import Scale
from turnkeep.core.counting.usage import is_usage
from turnkeep.core.errors import BudgetTooSmall, Conflict, InvalidArgument, Overloaded, TooLarge, TurnkeepError
from turnkeep.core.formats.earlier import ELSEWHERE
from turnkeep.core.keys import UserKey
from turnkeep.core.labels import title_from
from turnkeep.core.policies import SessionConfig
from turnkeep.core.results import Synced
from turnkeep.core.store.records import Redaction
from turnkeep.core.values import Json
from turnkeep.engine import Engine
from turnkeep.gateway import matching
from turnkeep.gateway.label import UNANSWERED, Label
from turnkeep.gateway.masks import Masks
from turnkeep.gateway.matching import Match, Matcher
from turnkeep.gateway.names import Name
from turnkeep.gateway.origins import Origins
from turnkeep.gateway.prompt import Prompt, is_reply, words_of
from turnkeep.gateway.replies import Reply
from turnkeep.gateway.sizes import Sizes, tokens_of
from turnkeep.gateway.twins import with_own_reasoning
from turnkeep.server.logs import log

UNLIMITED = 2**30  # stands for the budget where none is known

_TRIES = 5  # to read a context before another request has changed the session
_REWRITE_MESSAGES = 4  # if more than these leave, it is no mere retry or side request
_CHURN_OF_A_REWRITE = 4  # commits wait above this, so a lone edit does not delay them
_MOST_CHURN = 12
_NOTE_STEP_TOKENS = 256  # room for a passing note comes in these steps, so that the cut stays put
_BUDGET_STEPS = 16
_MOST_INLINE_CHARS = 400_000


class StoreDown(TurnkeepError):
    """A request needs fitting, and its session cannot be reached."""

    code = "UNAVAILABLE"
    status = 503
    retryable = True


class Shared(NamedTuple):
    """What all calls use."""

    engine: Engine
    matcher: Matcher
    origins: Origins
    sizes: Sizes
    masks: Masks

    @classmethod
    def of(cls, engine: Engine) -> "Shared":
        matcher = Matcher(engine)
        origins = Origins(engine.store, matcher)
        return cls(engine, matcher, origins, Sizes(), Masks(origins))


class ModelCall:
    def __init__(
        self,
        shared: Shared,
        owner: UserKey,
        name: Name | None,
        prompt: Prompt,
        budget: int | None,
        abandoned: threading.Event,
    ) -> None:
        """`budget` is the one that the request or the daemon gives. `abandoned` is set once nobody waits for it."""
        self._abandoned = abandoned
        self._shared = shared
        self._owner = owner
        self._name = name
        self._prompt = prompt
        self._given = budget or _room_of_model(prompt)
        self._match: Match | None = None  # None while the request is not stored
        self._last_id: str | None = None
        self._sent: Receipt | None = None  # for the client's own body, its head is not known yet
        self._failure: TurnkeepError | None = None  # of the store
        self._has_overflowed = False
        self._is_redacted = False  # the client's own body may hold a text that was redacted
        self._is_masked_here = False  # it did, and belongs to another session than the redacted one
        self.is_unread = False  # it has a message that no session takes

    @property
    def session_id(self) -> str | None:
        return self._match.session.id if self._match else None

    def prepare(self) -> bytes | None:
        """Stores the request. Returns the body to send, or None for the client's own."""
        try:
            match = self._match or self._find()
            if match is None or self._abandoned.is_set():  # a late sync would undo the requests that came since
                return None
            return self._prepare(match)
        except (TooLarge, BudgetTooSmall):
            raise
        except InvalidArgument as error:  # the provider may know a kind of message that turnkeep does not
            self._match = None
            if self._is_redacted:
                raise
            self.is_unread = True
            log(logging.WARNING, "a request is relayed unread", cause=error.message.partition(", got")[0])
            return None
        except TurnkeepError as error:
            self._match = None
            self.go_without_store(error)
            return None

    def go_without_store(self, cause: TurnkeepError) -> None:
        """Raises StoreDown unless the request can be sent as it is."""
        self._masked(self._prompt, self._shared.masks.remembered(self._owner, self._name, self._prompt))
        if self._has_overflowed or self._is_redacted or not self._fits_unaided():
            raise _store_down(cause)
        self._failure = cause
        log(logging.WARNING, "a request is relayed unstored", error=type(cause).__name__)

    def learn_from(self, status: int, refusal: bytes) -> bool:
        """Returns whether a shorter request is worth sending."""
        overflow = overflow_of(refusal, status)
        if overflow and self._failure:
            raise _store_down(self._failure)
        match = self._match
        if overflow is None or match is None:
            return False
        if not match.session.tighten(overflow, receipt=self._receipt(match)):
            return False
        self._has_overflowed = True
        self._match = self._reread(match)
        return True

    def store(self, reply: Reply | None) -> None:
        """Ends the call. A reply that cannot be stored now is stored when the client sends it back."""
        match = self._match
        if match is None:
            return
        try:
            if reply and reply.messages:
                self._append(match, reply)
                if match.has_alike:
                    self._relabel(match, matching.first_reply_of(match.prompt, reply.messages))
            elif self._name is None and not match.shares_a_reply:
                self._relabel(match, UNANSWERED)
        except Conflict:
            log(logging.DEBUG, "a reply came after its session had moved on")
        except TurnkeepError as error:
            log(logging.WARNING, "a reply is relayed unstored", error=type(error).__name__)

    def _find(self) -> Match | None:
        """None for a chore that needs no session."""
        prompt = self._prompt.with_pinned_opening(self._given or UNLIMITED)
        if self._name:
            match = self._named(self._name, prompt)
            if matching.takes(match, self._name):
                return match
            prompt = self._masked(prompt, match.redactions)
            if matching.is_chore(match) and not self._is_redacted and self._fits_unaided():
                return None
        origins = self._shared.origins
        match = origins.unnamed(self._owner, prompt)
        masked = self._masked(prompt, origins.inherited_redactions(self._owner, match))
        if masked is prompt:
            return match
        own = origins.unnamed(self._owner, masked)
        return own._replace(label=replace(own.label, masks_from=own.label.masks_from or match.label.masks_from))

    def _masked(self, prompt: Prompt, redactions: Sequence[Redaction]) -> Prompt:
        """With another session's masks. It is `prompt` itself if that has none of their texts."""
        self._shared.masks.remember(self._owner, self._name, self._prompt, redactions)
        masked = prompt.masked(redactions) if redactions else prompt
        if masked.messages == prompt.messages:
            return prompt
        self._is_redacted = self._is_masked_here = True
        return masked

    def _named(self, name: Name, prompt: Prompt) -> Match:
        try:
            return self._shared.origins.named(self._owner, name, prompt)
        except TurnkeepError:  # the request may now be relayed as it is, unless that would undo a redaction
            meta = self._shared.engine.store.reader(self._owner.session(name.session_id)).meta()
            self._is_redacted = bool(meta and meta.redactions)
            raise

    def _fits_unaided(self) -> bool:
        limit = self._budget(()).limit
        return self._shared.sizes.of(self._owner, self._prompt, limit) <= limit

    def _prepare(self, match: Match) -> bytes | None:
        if match.redactions:
            self._is_redacted = True
            self._shared.masks.remember(self._owner, self._name, self._prompt, match.redactions)
        budget = self._budget(match.meta.scales if match.meta else ())
        if self._match is None:
            match = _with_note_noticed(match)
        match = self._match = self._configured(match, budget, is_new_request=self._match is None)
        session, prompt = match.session, match.prompt
        for _ in range(_TRIES):
            synced = session.sync(prompt.messages, made_elsewhere=self._is_masked_here)
            self._last_id = synced.last_message_id
            size = self._shared.sizes.of(self._owner, prompt, budget.limit, partial(_stored_from, match, synced))
            if size <= budget.limit and not (self._has_overflowed or self._is_redacted or _stays_fitted(match)):
                self._sent = Receipt(0, size, budget.tokens, prompt.model or "", ELSEWHERE)
                return None
            has_twin = self._shared.matcher.has_twin(self._owner, session.id)
            if has_twin:
                self._last_id = session.sync(prompt.messages, keep_steps=False).last_message_id
            body = self._fitted(match, budget, has_twin=has_twin)
            if session.page(last=1, reasoning=False).message_ids[-1:] == [self._last_id]:
                if prompt.protocol.format == "anthropic" and not match.label.fitted_from:
                    self._save(match, replace(match.label, fitted_from=len(prompt.messages)))
                return body
        raise Overloaded("other requests keep changing this session; give each conversation a name of its own")

    def _budget(self, scales: tuple[Scale, ...]) -> Budget:
        budget = budget_for(SessionConfig(), scales, self._given or UNLIMITED, None, self._prompt.model)
        scale = budget.scale
        if self._given or not (scale.window or scale.ceiling):
            return budget
        learned = scale.window or scale.theirs(scale.ceiling or 0)
        return budget_for(SessionConfig(), scales, learned, None, self._prompt.model)

    def _fitted(self, match: Match, budget: Budget, *, has_twin: bool) -> bytes:
        prompt = match.prompt
        tokens = budget.tokens
        if prompt.note:
            needed = tokens_of(prompt.note[0], prompt.protocol.format) * budget.scale.rate
            tokens = max(1, budget.scale.room(tokens) - int(needed // _NOTE_STEP_TOKENS + 1) * _NOTE_STEP_TOKENS)
        fields = {"token_budget": tokens, "format": prompt.protocol.format, "model": prompt.model}
        read = requests.ReadSharedContext.of(fields | {"tools": prompt.standing or None})
        try:
            context = self._shared.engine.ask(match.session.key, read)
        except BudgetTooSmall as error:
            raise BudgetTooSmall(
                f"a budget of {tokens:,} tokens is too small for this request, whose system prompt, tools and rules "
                f"take {prompt.standing_tokens:,}; give it at least {error.minimum:,}",
                **error.details,
            ) from None
        receipt = Receipt.parse(context.receipt)
        recipe = Recipe.parse(receipt.recipe)
        assert recipe
        self._sent = receipt._replace(recipe=str(recipe._replace(missing_tools=missing_tools(prompt.tool_names))))
        if has_twin:
            return prompt.body_with(with_own_reasoning(context.messages, prompt))
        return prompt.body_with(context.messages)

    def _configured(self, match: Match, budget: Budget, *, is_new_request: bool) -> Match:
        """Makes the session, or saves its settings and its label if they have changed."""
        prompt, meta = match.prompt, match.meta
        system, tools = matching.agent_of(prompt)
        label = replace(match.label, system=system, tools=tools, budget=_room_for_messages(prompt, budget))
        if is_new_request:
            label = replace(label, churn=_churn(match))
            if match.compared.leaving and match.compared.matched < label.fitted_from:
                label = replace(label, fitted_from=0)
        is_retry = label.first_reply == UNANSWERED
        if is_retry:
            label = replace(label, first_reply="")
        metadata = label.written_into(matching.metadata_of(meta))
        if meta and (metadata, prompt.model) == (meta.config.get("metadata"), meta.config.get("model")):
            return match

        config: Json = {"metadata": metadata, "model": prompt.model, "model_budget": label.budget}
        # Without a tool to read it, a preview serves the model worse than an output that is shortened to fit.
        config["tool_output_limit_chars"] = min(2 * label.budget, _MOST_INLINE_CHARS)
        config["turn_output_limit_chars"] = 8 * label.budget
        if (
            meta is None
            or not meta.config.get("title")
            or (tools and not match.label.tools and not match.compared.matched)
        ):
            config["title"] = _title(prompt.masked(match.redactions) if match.redactions else prompt)
        if label.churn > _CHURN_OF_A_REWRITE:
            config["auto_commit_policy"] = None
        elif match.label.churn > _CHURN_OF_A_REWRITE:
            trigger = trigger_of(SessionConfig(token_budget=max(1, budget.scale.ours(label.budget))))
            config["auto_commit_policy"] = trigger and trigger.policy
        self._shared.engine.ask(match.session.key, requests.Open(config=SessionConfig.of(config)))
        return match._replace(label=label, has_alike=match.has_alike or is_retry)

    def _reread(self, match: Match) -> Match:
        return match._replace(meta=self._shared.engine.store.reader(match.session.key).meta())

    def _receipt(self, match: Match) -> str | None:
        if self._sent and not self._sent.head:
            self._sent = self._sent._replace(head=match.session.info().total_message_count)
        return str(self._sent) if self._sent else None

    def _append(self, match: Match, reply: Reply) -> None:
        name = matching.REPLY_ID + secrets.token_hex(8)
        ids = [f"{name}.{number}" for number in range(len(reply.messages))]
        usage = reply.usage if is_usage(reply.usage) else None
        receipt = self._receipt(match)
        match.session.append(reply.messages, ids=ids, expect_last=self._last_id, usage=usage, receipt=receipt)

    def _relabel(self, match: Match, first_reply: str) -> None:
        self._save(match, replace(match.label, first_reply=first_reply))

    def _save(self, match: Match, label: Label) -> None:
        match.session.configure(metadata=label.written_into(matching.metadata_of(self._reread(match).meta)))
        self._match = match._replace(label=label)


def _store_down(cause: TurnkeepError) -> StoreDown:
    return StoreDown(f"this request needs fitting, and the store failed: {cause.message}")


def _room_of_model(prompt: Prompt) -> int | None:
    """None if the model is not known."""
    usual = input_room(prompt.model) if prompt.model else None
    if usual is None or prompt.model is None or prompt.reply_tokens is None:
        return usual
    return max(input_room(prompt.model, prompt.reply_tokens) or 0, usual // 2)


def _room_for_messages(prompt: Prompt, budget: Budget) -> int:
    """What the standing parts leave of the budget, in steps so coarse that it seldom changes."""
    room = budget.scale.room(budget.tokens)
    step = max(1, room // _BUDGET_STEPS)
    taken = round(prompt.standing_tokens * budget.scale.rate / step)
    return max(room - taken * step, 2 * step)


def _stays_fitted(match: Match) -> bool:
    """Whether the request holds thinking that was signed after a fitted context."""
    start = match.label.fitted_from
    contents = [message.get("content") for message in match.prompt.messages[start:]] if start else []
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    return any(block.get("type") in ("thinking", "redacted_thinking") for block in blocks)


def _churn(match: Match) -> int:
    leaving = match.compared.leaving
    if leaving > _REWRITE_MESSAGES or (leaving and leaving > match.session.info().message_count):  # it undoes a commit
        return min(match.label.churn + _CHURN_OF_A_REWRITE, _MOST_CHURN)
    return max(match.label.churn - 1, 0)


def _with_note_noticed(match: Match) -> Match:
    """Sets a passing note apart, once the last request's is seen to be gone and this one ends with its like."""
    compared, prompt = match.compared, match.prompt
    if not compared.leaving or not 0 < compared.matched < len(prompt.messages) or prompt.note:
        return match
    note = matching.possible_note(prompt)
    if not note or not is_reply(prompt.messages[compared.matched]):
        return match
    gone = match.session.page(after=compared.message_ids[-1], limit=1).messages
    if not gone or matching.note_of(gone[0]) != note:
        return match
    return match._replace(prompt=prompt.with_note(), label=replace(match.label, note=note))


def _stored_from(match: Match, synced: Synced, position: int) -> Iterator[Json]:
    """A reasoning item is stored just before the message that stands for it, so this starts after the last query."""
    messages = match.prompt.messages
    while position and is_reply(messages[position - 1]):
        position -= 1
    return match.session.history(after=synced.message_ids[position - 1] if position else None)


def _title(prompt: Prompt) -> str | None:
    queries = [message for message in prompt.messages[: prompt.first_reply] if message.get("role") == "user"]
    return title_from(words_of(queries[-1])) if queries else None
