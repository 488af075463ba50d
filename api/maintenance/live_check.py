"""`doctor --live`: one summary call and one compacted context, sent to the user's own model.

The conversation is made up, and lives in a temporary store. Nothing of the user's is sent or changed.
"""

import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory

from turnkeep.actors.services import Options
from turnkeep.core.store.troubles import Trouble, note
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.core.summary.contract import Job, Outcome, SummaryFailed
from turnkeep.core.summary.fallback import WithFallback
from turnkeep.core.summary.llm import ModelSummariser
from turnkeep.core.summary.summariser import MAX_INPUT_TOKENS, Summariser
from turnkeep.core.values import Json
from turnkeep.engine import Engine
from turnkeep.runtime import Sessions

_ORDER = "A20931"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "track", "arguments": '{"parcel": "latest"}'}}
_TOOL = {
    "type": "function",
    "function": {
        "name": "track",
        "description": "Says where a parcel is.",
        "parameters": {"type": "object", "properties": {"parcel": {"type": "string"}}},
    },
}
_ARCHIVED: list[Json] = [
    {"role": "system", "content": "You help the customers of a shop. Answer in one sentence."},
    {"role": "user", "content": f"Please send order {_ORDER} to my office, not to my home."},
    {"role": "assistant", "content": "It will go to your office."},
]
_LIVE: list[Json] = [
    {"role": "user", "content": "Where is it now, and what was its order number?"},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "It has left the warehouse."},
]
_BUDGET = 2000


class _OneCall(Summariser):
    """Keeps what came of a call. If it failed the built-in summariser stands in, so that none is made again."""

    extracts_memories = True

    def __init__(self, model: Summariser) -> None:
        self.name = model.name
        self._model = model
        self.finding = Trouble(self.name, "The summary call was not made.")

    def input_tokens(self) -> int:
        return MAX_INPUT_TOKENS

    def summarise(self, job: Job) -> Outcome:
        started = time.monotonic()
        try:
            outcome = self._model.summarise(job)
        except SummaryFailed as failure:
            self.finding = Trouble(self.name, f"The summary call failed: {failure.cause}.")
            return BuiltinSummariser().summarise(job)
        cost = f"{outcome.prompt_tokens:,} tokens in and {outcome.completion_tokens:,} out"
        self.finding = note(self.name, f"The summary call worked, in {time.monotonic() - started:.1f} s, with {cost}.")
        return outcome


def live_troubles(chosen: Summariser) -> Iterator[Trouble]:
    """A fallback model is tried too."""
    if isinstance(chosen, WithFallback):
        yield from live_troubles(chosen.first)
        yield from live_troubles(chosen.second)
        return
    if not chosen.extracts_memories:
        yield Trouble("settings", "There is no model to call.", "Set TURNKEEP_MODEL, or pass --model.")
        return
    call = _OneCall(chosen)
    with TemporaryDirectory() as folder, Sessions(Engine(folder, call, Options(watch=False))) as runtime:
        session = runtime.session()
        session.append(_ARCHIVED)
        session.commit().wait(None)  # the call has a time limit of its own
        session.append(_LIVE)
        context = session.context(_BUDGET, tools=[_TOOL])
    yield call.finding
    if not isinstance(chosen, ModelSummariser):
        return
    try:
        reply = chosen.chat(context.messages, [_TOOL])
    except SummaryFailed as failure:
        yield Trouble(chosen.name, f"A compacted context, with a tool call, failed: {failure.cause}.")
        return
    counts = f"It counted {reply.prompt_tokens:,} tokens, and turnkeep {context.estimated_tokens:,}."
    recalled = "has" if _ORDER in reply.answer else "lacks"
    answer = f"Its answer {recalled} the order number that only the summary held."
    yield note(chosen.name, f"The model took a compacted context, with a tool call. {counts} {answer}")
