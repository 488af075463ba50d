"""For a hand-written loop around litellm, or around any client that speaks OpenAI chat. It imports neither."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any

from turnkeep.adapters.mirror import Dialect, Mirror
from turnkeep.adapters.session_access import SessionAccess, budget_of
from turnkeep.aio import AsyncSession
from turnkeep.core.commit.auto_commit import FIRE_SHARE, KEEP_SHARE, trigger_of
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FORMATS
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.policies import AutoCommitPolicy, Retention, SessionConfig
from turnkeep.core.values import Json
from turnkeep.session import Commit, Session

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

    Calls to `internal_tools` and their results are shown to the model, but never stored.
    """

    def __init__(
        self,
        session: Session | AsyncSession,
        *,
        token_budget: int | None = None,
        commit_keep_recent_count: int | None = None,
        internal_tools: Collection[str] = ("auto_memory_search",),
        recall_tools: bool = True,
    ) -> None:
        self._access = SessionAccess(session, token_budget)
        self.session = self._access.session
        self._chat = _Chat({internal_tools} if isinstance(internal_tools, str) else set(internal_tools))
        self._mirror = Mirror(self._access, self._chat)
        self._recall = self.session.tools("openai") if recall_tools else []
        self._token_budget, self._count = token_budget, commit_keep_recent_count
        Retention.of({"keep_recent_count": commit_keep_recent_count or 0})
        self._retention: Json | None = None

    def request(self, messages: Sequence[Any], tools: Sequence[Any] | None = None, *, model: str | None = None) -> Json:
        """Records `messages`, and returns the arguments for `completion`. Send them as they are: they already fit."""
        self.record(messages)
        system = [_body(message) for message in takewhile(_is_system, messages)]
        names = {_field(_field(tool, "function"), "name") for tool in tools or ()}
        tools = [*(tools or ()), *(tool for tool in self._recall if tool["function"]["name"] not in names)]
        internal, newest = self._chat.internal_step(messages[-_INTERNAL_STEP_MESSAGES:])
        budget = self._token_budget or (budget_of(model) if model else None)
        shown = self.session.context(budget, tools=[*tools, *system, *internal], format="openai").messages
        if internal:
            at = (
                len(shown) if newest else 1 + max((at for at, m in enumerate(shown) if m["role"] == "user"), default=-1)
            )
            joined = at and FORMATS["openai"].join(shown[at - 1], internal[0])
            shown[at - bool(joined) : at] = [joined or internal[0], *internal[1:]]
        return {"messages": system + shown} | ({"tools": tools} if tools else {}) | ({"model": model} if model else {})

    def record(self, messages: Sequence[Any]) -> None:
        """Stores those of `messages` that are new. Call it once more when the loop ends, for the last reply."""
        if not isinstance(messages, list | tuple):
            raise InvalidArgument(f"messages: expected a list of messages, got {type(messages).__name__}")
        self._prepare()
        self._mirror.record(messages, sum(1 for _ in takewhile(_is_system, messages)))

    def run_tool(self, call: Any) -> Json | None:
        """The tool message that answers a call to a recall tool. None if it is a call to another."""
        return self.session.run_tool(call, format="openai") if self._recall else None

    def commit(self) -> Commit:
        """Archives now, keeping what an automatic commit would keep."""
        return self.session.commit(**self._prepare())

    async def arequest(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, *, model: str | None = None
    ) -> Json:
        return await self._access.in_thread(lambda: self.request(messages, tools, model=model))

    async def arecord(self, messages: Sequence[Any]) -> None:
        await self._access.in_thread(lambda: self.record(messages))

    async def arun_tool(self, call: Any) -> Json | None:
        return await self._access.in_thread(lambda: self.run_tool(call))

    def _prepare(self) -> Json:
        if self._retention is None:
            session = self.session
            info = session.configure(token_budget=self._token_budget) if self._token_budget else session.info()
            self._token_budget = info.token_budget
            current, wanted = info.auto_commit_policy, self._policy(info.auto_commit_policy)
            if wanted != current and not info.auto_commit_off:
                session.configure(auto_commit_policy=wanted.model_dump())
            self._retention = wanted.retention().model_dump()
        return self._retention

    def _policy(self, current: AutoCommitPolicy | None) -> AutoCommitPolicy:
        """A policy that the host chose stays, but for its retention if a count is given."""
        budget = self._token_budget
        trigger = trigger_of(SessionConfig(token_budget=budget))
        usual = trigger.policy if trigger else _TURNS
        chosen = current if current and current.model_dump() not in (usual.model_dump(), _TURNS.model_dump()) else None
        if self._count is None and current and current.model_dump() != _TURNS.model_dump():
            return current
        fields = (chosen or usual).model_dump()
        if budget and not chosen:
            fields["pending_token_threshold"] = int(budget * (FIRE_SHARE - KEEP_SHARE))
        if self._count is not None:
            fields |= Retention.of({"keep_recent_count": self._count}).model_dump()
        return AutoCommitPolicy.of(fields)


class _Chat(Dialect[Any]):
    def __init__(self, internal_tools: set[str]) -> None:
        self._internal_tools = internal_tools

    def is_reply(self, message: Any) -> bool:
        return bool(_field(message, "role") == "assistant")

    def bodies(self, message: Any, reply: Any | None) -> list[Json]:
        body, internal = _body(message), self._internal_ids(reply)
        if body["role"] == "tool":
            return [] if body["tool_call_id"] in internal else [body]
        if message is reply and internal:
            if calls := [call for call in body.pop("tool_calls") if call.get("id") not in internal]:
                body["tool_calls"] = calls
            elif not body.get("content"):
                return []
        return [body]

    def messages(self, bodies: list[Json], earlier: list[Any]) -> list[Any]:
        return bodies

    def internal_step(self, messages: Sequence[Any]) -> tuple[list[Json], bool]:
        """The newest Turn's last internal calls with their results, and whether they are in its newest Step."""
        newest = True
        for at in reversed(range(len(messages))):
            if (role := _field(messages[at], "role")) == "user":
                break
            if role == "assistant" and (internal := self._internal_ids(messages[at])):
                following = takewhile(lambda message: _field(message, "role") == "tool", messages[at + 1 :])
                results = {r["tool_call_id"]: r for r in map(_body, following) if r["tool_call_id"] in internal}
                calls = [call for call in _body(messages[at])["tool_calls"] if call.get("id") in results]
                step = [{"role": "assistant", "content": None, "tool_calls": calls}, *results.values()]
                return step if calls else [], newest
            newest = newest and role != "assistant"
        return [], False

    def _internal_ids(self, reply: Any) -> set[str]:
        calls = _field(reply, "tool_calls") or ()
        return {
            _field(call, "id") for call in calls if _field(_field(call, "function"), "name") in self._internal_tools
        }


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def _is_system(message: Any) -> bool:
    return _field(message, "role") in ("system", "developer")


def _body(message: Any) -> Json:
    return drafts_of([message], "openai")[0].body
