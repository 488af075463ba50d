"""For a hand-written loop around litellm, or around any client that speaks OpenAI chat. It imports neither."""

import threading
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from turnkeep.adapters.session_access import SessionAccess
from turnkeep.adapters.transcript import Dialect, Transcript
from turnkeep.aio import AsyncSession
from turnkeep.core.commit.auto_commit import FIRE_SHARE, KEEP_SHARE, trigger_of
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FORMATS
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.policies import DEFAULT_TOKEN_BUDGET, AutoCommitPolicy, Retention, SessionConfig
from turnkeep.core.values import Json
from turnkeep.session import Commit, Session

R = TypeVar("R")

_TURNS = AutoCommitPolicy(
    retention_mode="turn_budget",
    keep_recent_turn_count=3,
    retained_message_token_budget=6000,
    min_raw_tail_steps=1,
    pending_token_threshold=6000,
    message_count_threshold=0,
    idle_timeout_seconds=0,
)
_INTERNAL_STEP_MESSAGES = 64  # how long an internal Step stays in view


class Recorder:
    """Records the list of messages that the loop keeps, and gives it requests that fit.

    With `whole_history`, each list is the whole conversation. Calls to `internal_tools` and their results are shown to
    the model, but never stored.
    """

    def __init__(
        self,
        session: Session | AsyncSession,
        *,
        whole_history: bool = False,
        token_budget: int | None = None,
        commit_keep_recent_count: int | None = None,
        internal_tools: Collection[str] = ("auto_memory_search",),
        recall_tools: bool = True,
    ) -> None:
        self._access = SessionAccess(session, token_budget)
        self.session = self._access.session
        self._chat = _Chat({internal_tools} if isinstance(internal_tools, str) else set(internal_tools))
        self._transcript = Transcript(self._access, self._chat)
        self._whole_history = whole_history
        self._recall = self.session.tools("openai") if recall_tools else []
        self._token_budget, self._count = token_budget, commit_keep_recent_count
        Retention.of({"keep_recent_count": commit_keep_recent_count or 0})
        self._retention: Json | None = None
        self._model: str | None = None
        self._last_list: Sequence[Any] | None = None
        self._usage: Any = None  # of a reply that `complete` got, and that the host has yet to record
        self._lock = threading.RLock()

    def complete(
        self,
        completion: Callable[..., R],
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        model: str | None = None,
        **options: Any,
    ) -> R:
        """Calls `completion` with a request that fits, and with `options`. The reply's usage is kept for `record`.

        If the provider says that the request is too long, it is fitted tighter and sent once more.
        """
        request = self.request(messages, tools, model=model)
        try:
            response = completion(**request, **options)
        except Exception as error:
            if not self._tighten(error):
                raise
            response = completion(**self.request(messages, tools, model=model), **options)
        self._usage = _field(response, "usage")
        return response

    def request(self, messages: Sequence[Any], tools: Sequence[Any] | None = None, *, model: str | None = None) -> Json:
        """Records `messages`, and returns the arguments for `completion`. Send them as they are: they already fit."""
        self._prepare(model)
        self.record(messages)
        system = [_body(message) for message in takewhile(_is_system, messages)]
        names = {_field(_field(tool, "function"), "name") for tool in tools or ()}
        tools = [*(tools or ()), *(tool for tool in self._recall if tool["function"]["name"] not in names)]
        internal, newest = self._chat.internal_step(messages[-_INTERNAL_STEP_MESSAGES:])
        context = self._access.context("openai", [*tools, *system, *internal])
        self._transcript.writer.receipt = context.receipt
        shown = context.messages
        if internal:
            _put_in(shown, internal, at_end=newest)
        return {"messages": system + shown} | ({"tools": tools} if tools else {}) | ({"model": model} if model else {})

    def record(self, messages: Sequence[Any], *, usage: Any = None, new: bool = False) -> None:
        """Makes the session agree with `messages`. Call it once more when the loop ends, for the last reply.

        `usage` is that of the last reply. `new` says that none of them is stored yet, whatever they say.
        """
        if not isinstance(messages, list | tuple):
            raise InvalidArgument(f"messages: expected a list of messages, got {type(messages).__name__}")
        with self._lock:
            self._prepare(None)
            system = sum(1 for _ in takewhile(_is_system, messages))
            said = messages[system:] if isinstance(messages, list) else list(messages[system:])
            if new:
                self._transcript.open([], None)
            if new or self._is_same_turn(messages, said):
                known = len(self._transcript.converted.messages)
                self._transcript.extend(said, usage or self._usage)
                if len(said) > known:
                    self._usage = None
            else:
                self._open(messages, said, usage or self._usage)
            self._last_list = messages

    def run_tool(self, call: Any) -> Json | None:
        """The tool message that answers a call to a recall tool. None if it is a call to another."""
        return self.session.run_tool(call, format="openai") if self._recall else None

    def commit(self) -> Commit:
        """Archives now, keeping what an automatic commit would keep."""
        return self.session.commit(**self._prepare(None))

    async def acomplete(
        self,
        completion: Callable[..., Awaitable[R]],
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        model: str | None = None,
        **options: Any,
    ) -> R:
        request = await self.arequest(messages, tools, model=model)
        try:
            response = await completion(**request, **options)
        except Exception as error:
            if not await self._access.in_thread(partial(self._tighten, error)):
                raise
            response = await completion(**await self.arequest(messages, tools, model=model), **options)
        self._usage = _field(response, "usage")
        return response

    async def arequest(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, *, model: str | None = None
    ) -> Json:
        return await self._access.in_thread(lambda: self.request(messages, tools, model=model))

    async def arecord(self, messages: Sequence[Any], *, usage: Any = None, new: bool = False) -> None:
        await self._access.in_thread(lambda: self.record(messages, usage=usage, new=new))

    async def arun_tool(self, call: Any) -> Json | None:
        return await self._access.in_thread(lambda: self.run_tool(call))

    def _tighten(self, error: Exception) -> bool:
        return self.session.tighten(error, receipt=self._transcript.writer.receipt)

    def _is_same_turn(self, messages: Sequence[Any], said: list[Any]) -> bool:
        """Whether this is the last list, or a copy of it, with nothing more than replies and results."""
        converted = self._transcript.converted
        known = len(converted.messages)
        if self._last_list is None or len(said) < known or any(map(_is_query, said[known:])):
            return False
        if len(said) == known:
            is_resent = bool(said) and _is_query(said[-1]) and (known > 1 or self._whole_history)
            return messages is self._last_list and not is_resent and said[:1] == converted.messages[:1]
        if known and said[0] is converted.messages[0] and said[known - 1] is converted.messages[-1]:
            return True
        return converted.unchanged(said) == known

    def _open(self, messages: Sequence[Any], said: list[Any], usage: Any) -> None:
        transcript = self._transcript
        last = transcript.converted.messages
        # A lone query in a list of its own is said again, even if it is the same object.
        opens_as_before = bool(said and last) and said[0] is last[0] and (len(said) > 1 or messages is self._last_list)
        start = None
        if said and self._whole_history:
            start = ""
        elif opens_as_before:
            start = transcript.start
        self._usage = None
        self._last_list = None
        has_usage = usage is not None and len(said) > 1 and self._chat.is_reply(said[-1])
        if has_usage and self.session.compare(said[-2:], mode="auto", format="openai").matched < 2:
            transcript.open(said[:-1], start)
            transcript.extend(said, usage)  # the reply is new, and only an append takes usage
        else:
            transcript.open(said, start)

    def _prepare(self, model: str | None) -> Json:
        """Saves the budget and the policy with the session, and returns the retention."""
        if self._retention is not None and model in (None, self._model):
            return self._retention
        info = self.session.info()
        current = info.auto_commit_policy
        is_ours = current is not None and current.model_dump() in self._own_policies(info.effective_token_budget)
        if model or self._token_budget:
            self._access.follow(model)
            info = self.session.info()
            current = info.auto_commit_policy
        budget = info.effective_token_budget
        if current is None or is_ours or (self._count is not None and _is_from_budget(current)):
            wanted = _counted(_policy_for(budget), self._count)
        else:  # the host's choice, or the budget's own
            wanted = _counted(current, self._count)
        if not info.auto_commit_off and (current is None or wanted.model_dump() != current.model_dump()):
            self.session.configure(auto_commit_policy=wanted.model_dump())
        self._model = model
        self._retention = wanted.retention().model_dump()
        return self._retention

    def _own_policies(self, budget: int | None) -> list[Json]:
        """Those that a Recorder may have saved, and that therefore follow the budget."""
        policies = (_TURNS, _policy_for(budget))
        return [_counted(policy, count).model_dump() for policy in policies for count in (None, self._count)]


def _policy_for(budget: int | None) -> AutoCommitPolicy:
    trigger = trigger_of(SessionConfig(token_budget=budget))
    if not trigger or not budget:
        return _TURNS
    threshold = int(budget * (FIRE_SHARE - KEEP_SHARE))
    return AutoCommitPolicy.of(trigger.policy.model_dump() | {"pending_token_threshold": threshold})


def _is_from_budget(policy: AutoCommitPolicy) -> bool:
    """Whether it is the one that a session takes from a budget, of any size."""
    sizes = {"pending_token_threshold", "retained_message_token_budget"}
    return policy.model_dump(exclude=sizes) == _policy_for(DEFAULT_TOKEN_BUDGET).model_dump(exclude=sizes)


def _counted(policy: AutoCommitPolicy, count: int | None) -> AutoCommitPolicy:
    """The same, but keeping the last `count` messages, if that is given."""
    if count is None:
        return policy
    return AutoCommitPolicy.of(policy.model_dump() | Retention.of({"keep_recent_count": count}).model_dump())


class _Chat(Dialect[Any]):
    is_shared = True

    def __init__(self, internal_tools: set[str]) -> None:
        self._internal_tools = internal_tools

    def is_reply(self, message: Any) -> bool:
        return bool(_field(message, "role") == "assistant")

    def bodies(self, message: Any, reply: Any | None) -> list[Json]:
        body, internal = _body(message), self._internal_ids(reply)
        if body["role"] == "tool":
            return [] if body["tool_call_id"] in internal else [body]
        if message is reply and internal:
            calls = [call for call in body.pop("tool_calls") if call.get("id") not in internal]
            if calls:
                body["tool_calls"] = calls
            elif not body.get("content"):
                return []
        return [body]

    def fields(self, message: Any) -> Any:
        if isinstance(message, dict):
            return message
        functions = [_field(call, "function") for call in _field(message, "tool_calls") or ()]
        return [getattr(value, "__dict__", value) for value in (message, *functions)]

    def internal_step(self, messages: Sequence[Any]) -> tuple[list[Json], bool]:
        """The newest Turn's last internal calls with their results, and whether they are in its newest Step."""
        newest = True
        for at in reversed(range(len(messages))):
            role = _field(messages[at], "role")
            if role == "user":
                break
            if role != "assistant":
                continue
            internal = self._internal_ids(messages[at])
            if internal:
                following = takewhile(lambda message: _field(message, "role") == "tool", messages[at + 1 :])
                results = {r["tool_call_id"]: r for r in map(_body, following) if r["tool_call_id"] in internal}
                calls = [call for call in _body(messages[at])["tool_calls"] if call.get("id") in results]
                step = [{"role": "assistant", "content": None, "tool_calls": calls}, *results.values()]
                return step if calls else [], newest
            newest = False
        return [], False

    def _internal_ids(self, reply: Any) -> set[str]:
        calls = _field(reply, "tool_calls") or ()
        return {
            _field(call, "id") for call in calls if _field(_field(call, "function"), "name") in self._internal_tools
        }


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def _is_query(message: Any) -> bool:
    return bool(_field(message, "role") == "user")


def _put_in(shown: list[Json], step: list[Json], *, at_end: bool) -> None:
    """Puts a Step at the end, or else after the last user message. Its call may join the reply that it follows."""
    at = len(shown)
    if not at_end:
        at = 1 + max((index for index, message in enumerate(shown) if message["role"] == "user"), default=-1)
    if at > 0:
        joined = FORMATS["openai"].join(shown[at - 1], step[0])
        if joined:
            shown[at - 1 : at] = [joined, *step[1:]]
            return
    shown[at:at] = step


def _is_system(message: Any) -> bool:
    return _field(message, "role") in ("system", "developer")


def _body(message: Any) -> Json:
    return drafts_of([message], "openai")[0].body
