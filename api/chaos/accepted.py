"""The promise Accepted: a context in OpenAI's format is a request that even the strictest compatible provider takes.

The rules are written here afresh, so that they do not share a mistake with the code that renders a context. That calls
and results pair up is checked under Whole, and the size under Bounded.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import pairwise

from turnkeep.chaos.report import Broken
from turnkeep.core.values import Json

_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "reasoning_content"}  # of those that the workload writes


def accepted(messages: Sequence[Json]) -> Broken | None:
    """The first reason for which a provider would refuse these messages, if there is one."""
    for reason in _refusals(messages):
        return Broken("Accepted", f"a provider would refuse a context: {reason}")
    return None


def _refusals(messages: Sequence[Json]) -> Iterator[str]:
    ids: set[str] = set()
    has_user_spoken = False
    for message in messages:
        has_user_spoken = has_user_spoken or message["role"] == "user"
        for field in sorted(message.keys() - _FIELDS):
            yield f"a message has the field {field}"
        if not message.get("content") and not message.get("tool_calls"):
            yield "a message is empty"
        for call in message.get("tool_calls", ()):
            if not has_user_spoken:
                yield "a call comes before any user message"
            if call["id"] in ids:
                yield f"the id {call['id']} is used twice"
            if not _is_object(call["function"]["arguments"]):
                yield f"the arguments of {call['id']} are not a JSON object"
            ids.add(call["id"])
    for earlier, later in pairwise(messages):
        if earlier["role"] == "assistant" and later.get("tool_calls"):
            yield "a call follows a separate assistant message"
        if earlier["role"] == later["role"] == "user" and _meet_at_a_record(earlier, later):
            yield "generated text makes two user messages in a row"


def _meet_at_a_record(earlier: Json, later: Json) -> bool:
    ends_one = str(earlier["content"]).endswith("</generated-record>")
    return ends_one or str(later["content"]).startswith("<generated-record>")


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
