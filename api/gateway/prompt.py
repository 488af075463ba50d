"""Divides a request into what belongs to the request and what is the conversation, and puts the two together again.

    system prompt, tools, project rules    the request's own. They are sent as they came, and are never stored.
    the conversation                       synced with a session, and fitted
    a passing note                         a last message that the client adds to every request, and then takes away

Clients rewrite the first and the last of these as they please, with the date for example. Keeping them out of the
session makes that free.

Project rules are known by how agents wrap them. Whatever else comes before the first reply, and is more than one plain
query, may be rules too. It is stored, since it may also be the user's words, and pinned.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from turnkeep.core.context.notices import missing_tools, without_tools
from turnkeep.core.counting.tools import schemas_of, tools_tokens
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats.base import text_at
from turnkeep.core.formats.cache_marks import with_cache_breakpoints
from turnkeep.core.redaction.fingerprints import Recogniser
from turnkeep.core.store.records import Redaction
from turnkeep.core.values import Json, encode
from turnkeep.gateway.protocols import Protocol

_SYSTEM_ROLES = ("system", "developer")
_WRAPPED_RULES = re.compile(
    r"\s*(<(system-reminder|environment_context|user_instructions|INSTRUCTIONS)>|# AGENTS\.md instructions)"
)
_NAMES_RULES = re.compile(r"\b(AGENTS|CLAUDE|GEMINI|CONVENTIONS)\.md\b|\b(rules|instructions)\b", re.IGNORECASE)
_HEADING_CHARS = 200
_BILLING_NOTE = "x-anthropic-billing-header:"  # a block of Claude Code's system prompt that no model reads
_MOST_MODEL_CHARS = 256
_PINNED_BYTES_PER_TOKEN = 1.5  # of the budget, which makes about a third of it


@dataclass(frozen=True)
class Prompt:
    """One request to a model."""

    protocol: Protocol
    body: Json
    messages: list[Json]  # the conversation
    rules: list[Json] = field(default_factory=list)  # the request's own messages, which come before it
    rule_blocks: list[Json] = field(default_factory=list)  # its own blocks, which open the first query
    note: list[Json] = field(default_factory=list)  # the passing note, if there is one

    @classmethod
    def of(cls, protocol: Protocol, body: Json) -> "Prompt":
        """Raises InvalidArgument if `body` has no list of messages."""
        given = body.get(protocol.messages_field)
        if isinstance(given, str) and protocol.format == "responses":
            given = [{"role": "user", "content": given}]
        if not isinstance(given, list) or set(map(type, given)) != {dict}:
            raise InvalidArgument(f"{protocol.messages_field}: expected a list of one or more objects")
        if not isinstance(body.get("tools") or [], list):
            raise InvalidArgument("tools: expected a list")
        query = _first_query(given)
        if query is None:
            return cls(protocol, body, given)
        rules = [message for message in given[:query] if _is_standing(message)]
        words = [message for message in given[:query] if not _is_standing(message)]
        first = given[query]
        rule_blocks = [] if words else _leading_rules(first)
        if rule_blocks:
            first = first | {"content": first["content"][len(rule_blocks) :]}
        return cls(protocol, body, [*words, first, *given[query + 1 :]], rules, rule_blocks)

    @property
    def model(self) -> str | None:
        return text_at(self.body, "model")[:_MOST_MODEL_CHARS] or None

    @property
    def reply_tokens(self) -> int | None:
        """The longest reply that it allows, if it says."""
        for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
            limit = self.body.get(name)
            if type(limit) is int and limit > 0:
                return limit
        return None

    @cached_property
    def tool_names(self) -> list[str]:
        """Responses takes tools among the messages as well."""
        lists = [holder.get("tools") for holder in (self.body, *self.rules)]
        return [name for tools in lists for name in _names_in(tools)]

    @cached_property
    def system_text(self) -> str:
        contents = [self._system, *(rule.get("content") for rule in self.rules if rule.get("role") in _SYSTEM_ROLES)]
        return "\n".join(text for content in contents for text in _texts(content))

    @cached_property
    def standing(self) -> list[Any]:
        """All that precedes the conversation, less what changes while the model reads the same.

        A context is given it as its `tools`. So it comes out of the budget, and signed reasoning is bound to it.
        """
        tools = [_unmarked(tool) for tool in self.body.get("tools") or ()]
        rules = [_texts(rule["content"]) if "content" in rule else rule for rule in self.rules]
        schemas = [self.body.get("response_format"), self.body.get("functions")]
        return [part for part in (*tools, *schemas, _texts(self._system), *rules, _texts(self.rule_blocks)) if part]

    @cached_property
    def standing_tokens(self) -> int:
        return tools_tokens(schemas_of(self.standing, ())) if self.standing else 0

    @cached_property
    def first_reply(self) -> int | None:
        """Where the first reply to the user begins."""
        has_spoken = False
        for position, message in enumerate(self.messages):
            if has_spoken and is_reply(message):
                return position
            has_spoken = has_spoken or message.get("role") == "user"
        return None

    @cached_property
    def newest_reply(self) -> int | None:
        """Where the last reply to the user ends."""
        if self.first_reply is None:
            return None
        return next(at for at in reversed(range(len(self.messages))) if is_reply(self.messages[at]))

    def with_note(self) -> "Prompt":
        """The same, with its last message taken for a passing note."""
        return replace(self, messages=self.messages[:-1], note=self.messages[-1:])

    def masked(self, redactions: Sequence[Redaction]) -> "Prompt":
        """The same, with the masks that these have put in its messages."""
        recogniser = Recogniser(redactions)
        return replace(self, messages=[recogniser.body(message) for message in self.messages])

    def with_pinned_opening(self, budget: int) -> "Prompt":
        """The same, with a pin on what may be rules, as far as a share of `budget` goes."""
        opening = self.messages[: self.first_reply]
        last_query = max((at for at, message in enumerate(opening) if message.get("role") == "user"), default=-1)
        room = budget * _PINNED_BYTES_PER_TOKEN
        messages = self.messages.copy()
        for position, message in enumerate(opening):
            if is_reply(message) or not _may_hold_rules(message, is_query=position == last_query):
                continue
            size = len(encode(message))
            if size <= room:
                room -= size
                messages[position] = message | {"pinned": True}
        return replace(self, messages=messages)

    def body_with(self, context: list[Json]) -> bytes:
        """The request, with `context` in place of the conversation."""
        messages = without_tools(context, missing_tools(self.tool_names))
        messages = [*self.rules, *self._with_rule_blocks(messages), *self.note]
        if self.protocol.format == "anthropic" and _has_marks(self.body["messages"]):
            system = self.body.get("system")
            fixed = [*(self.body.get("tools") or ()), *(system if isinstance(system, list) else ()), self.body]
            _, messages = with_cache_breakpoints(None, messages, fixed)
        return encode(self.body | {self.protocol.messages_field: messages})

    @property
    def _system(self) -> Any:
        name = self.protocol.system_field
        return self.body.get(name) if name else None

    def _with_rule_blocks(self, messages: list[Json]) -> list[Json]:
        if not self.rule_blocks:
            return messages
        if not messages or messages[0].get("role") != "user":
            return [{"role": "user", "content": self.rule_blocks}, *messages]
        content = messages[0]["content"]
        if isinstance(content, str):
            content = [{"type": self.protocol.text_type, "text": content}]
        return [messages[0] | {"content": [*self.rule_blocks, *content]}, *messages[1:]]


def is_reply(message: Json) -> bool:
    """Whether the model made it. In Responses that includes items with no role."""
    if "role" in message:
        return bool(message["role"] == "assistant")
    kind = text_at(message, "type") or "item_reference"
    return kind in ("reasoning", "item_reference") or kind.endswith("_call")


def words_of(message: Json) -> str:
    return "\n".join(_texts(message.get("content"))).strip()


def _first_query(messages: list[Json]) -> int | None:
    """The position of the last message of the user's before any reply or, if a reply is first, of that."""
    query = None
    for position, message in enumerate(messages):
        if is_reply(message):
            return position if query is None else query
        if message.get("role") == "user":
            query = position
    return query


def _is_standing(message: Json) -> bool:
    if message.get("role") == "user":
        content = message.get("content")
        blocks = content if isinstance(content, list) else [{"text": content}]
        return all(_WRAPPED_RULES.match(text_at(block, "text")) for block in blocks)
    return message.get("role") in _SYSTEM_ROLES or message.get("type") == "additional_tools"


def _leading_rules(query: Json) -> list[Json]:
    """The blocks of rules with which a query opens. Its last block is always its own."""
    content = query.get("content")
    if query.get("role") != "user" or not isinstance(content, list):
        return []
    count = 0
    while count < len(content) - 1 and _WRAPPED_RULES.match(text_at(content[count], "text")):
        count += 1
    return content[:count]


def _may_hold_rules(message: Json, *, is_query: bool) -> bool:
    """A few words need no pin, since the overview quotes them."""
    texts = _texts(message.get("content"))
    if sum(map(len, texts)) <= _HEADING_CHARS:
        return False
    if not is_query or len(texts) > 1:
        return True
    return bool(_WRAPPED_RULES.match(texts[0]) or _NAMES_RULES.search(texts[0][:_HEADING_CHARS]))


def _texts(content: Any) -> list[str]:
    blocks = content if isinstance(content, list) else [{"text": content}]
    texts = (text_at(block, "text") for block in blocks)
    return [text for text in texts if text and not text.startswith(_BILLING_NOTE)]


def _names_in(tools: Any) -> list[str]:
    names = []
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict):
            names.append(text_at(tool, "name") or text_at(tool.get("function"), "name") or text_at(tool, "type"))
            names += _names_in(tool.get("tools"))  # a namespace
    return names


def _unmarked(tool: Any) -> Any:
    if isinstance(tool, dict) and "cache_control" in tool:
        return {key: value for key, value in tool.items() if key != "cache_control"}
    return tool


def _has_marks(messages: list[Json]) -> bool:
    contents = (message.get("content") for message in reversed(messages))
    return any(block.get("cache_control") for content in contents if isinstance(content, list) for block in content)
