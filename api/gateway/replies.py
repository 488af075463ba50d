"""Reads the model's reply out of an answer, streamed or whole, in the form in which clients send it back."""

import json
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple

from turnkeep.core.formats import FormatName
from turnkeep.core.values import Json, decode

MAX_ANSWER_BYTES = 128 * 2**20  # a longer one is relayed, and not read

_LINE_END = re.compile(rb"\r\n?|\n")
# What reading an answer of another shape than the API's may raise. Such an answer is relayed all the same.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Reply(NamedTuple):
    messages: list[Json]
    usage: Json | None


def whole_reply(format: FormatName, data: bytes) -> Reply | None:
    """None if an answer that was not streamed holds no finished reply."""
    try:
        return _BUILDERS[format].of_whole(decode(data))
    except _MALFORMED:
        return None


class StreamReader:
    """Follows a stream of server-sent events, which may be divided into chunks anywhere."""

    def __init__(self, format: FormatName) -> None:
        self._builder = _BUILDERS[format]()
        self._line: list[bytes] = []  # the pieces of one that has not ended
        self._bytes = 0
        self._is_sound = True
        self._has_ended = False

    def feed(self, chunk: bytes) -> int | None:
        """If the stream's last event is completed by `chunk`, returns where in it that event's data begins."""
        self._bytes += len(chunk)
        self._is_sound = self._is_sound and self._bytes <= MAX_ANSWER_BYTES
        if self._has_ended or not self._is_sound:
            return None
        start = 0
        for end in _LINE_END.finditer(chunk):
            line = b"".join([*self._line, chunk[start : end.start()]])
            self._line.clear()
            if line.startswith(b"data:") and self._take(line[5:].strip()):
                self._has_ended = True
                return start
            start = end.end()
        self._line.append(chunk[start:])
        return None

    def reply(self) -> Reply | None:
        """None unless the model finished."""
        try:
            return self._builder.reply() if self._is_sound else None
        except _MALFORMED:
            return None

    def _take(self, data: bytes) -> bool:
        if data in (b"", b"[DONE]"):
            return bool(data)
        try:
            return self._builder.take(decode(data))
        except _MALFORMED:
            self._is_sound = False
            return False


class _Builder(ABC):
    """Puts one API's events together."""

    @abstractmethod
    def take(self, event: Json) -> bool:
        """Returns whether it is the last."""

    @abstractmethod
    def reply(self) -> Reply | None: ...

    @staticmethod
    @abstractmethod
    def of_whole(answer: Json) -> Reply | None: ...


class _Pieces(list[str]):
    """A string that is still arriving."""


_SAID_ONCE = frozenset({"role", "id", "type", "name", "format"})  # some servers repeat these in every delta


def _merge(into: Json, delta: Json) -> None:
    """Chat's rule for deltas: strings go on, objects merge, and the entries of a list are told apart by `index`."""
    for key, value in delta.items():
        if isinstance(value, str) and key in _SAID_ONCE:
            into[key] = into.get(key) or value
        elif isinstance(value, str):
            into.setdefault(key, _Pieces()).append(value)
        elif isinstance(value, dict):
            _merge(into.setdefault(key, {}), value)
        elif isinstance(value, list):
            for entry in value:
                _merge_entry(into.setdefault(key, []), entry)
        elif value is not None:
            into[key] = value


def _merge_entry(entries: list[Any], entry: Any) -> None:
    if not isinstance(entry, dict):
        entries.append(entry)
        return
    for known in reversed(entries):
        is_another = any(entry.get(key) and known.get(key) not in (None, "", entry[key]) for key in ("id", "type"))
        if "index" in entry and known.get("index") == entry["index"] and not is_another:
            _merge(known, entry)
            return
    entries.append({})
    _merge(entries[-1], entry)


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {key: _joined(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_joined(item) for item in value]
    return value


class _Chat(_Builder):
    """Of several choices, the first is the reply."""

    def __init__(self) -> None:
        self._message: Json = {"role": "assistant"}
        self._usage: Json | None = None
        self._finish_reason: str | None = None
        self._has_failed = False

    def take(self, event: Json) -> bool:
        self._has_failed = self._has_failed or bool(event.get("error"))
        self._usage = event.get("usage") or self._usage
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                _merge(self._message, choice.get("delta") or {})
                self._finish_reason = choice.get("finish_reason") or self._finish_reason
        return False

    def reply(self) -> Reply | None:
        if self._has_failed or self._finish_reason in (None, "error"):
            return None
        message = _joined(self._message)
        message.setdefault("content", None)
        for call in message.get("tool_calls", ()):
            call.pop("index", None)
            call.setdefault("type", "function")
        return Reply([message], self._usage)

    @staticmethod
    def of_whole(answer: Json) -> Reply | None:
        choice = answer["choices"][0]
        if answer.get("error") or choice.get("finish_reason") == "error":
            return None
        return Reply([choice["message"]], answer.get("usage"))


class _Responses(_Builder):
    def __init__(self) -> None:
        self._items: list[Json] = []
        self._response: Json | None = None

    def take(self, event: Json) -> bool:
        kind = event.get("type")
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            self._response = event["response"]
            return True
        return False

    def reply(self) -> Reply | None:
        if self._response is None:
            return None
        # Clients keep the items that were streamed, and some servers leave them out of the last event.
        return Reply(self._items or self._response["output"], self._response.get("usage"))

    @staticmethod
    def of_whole(answer: Json) -> Reply | None:
        if answer.get("status", "completed") not in ("completed", "incomplete"):
            return None
        return Reply(answer["output"], answer.get("usage"))


class _Messages(_Builder):
    def __init__(self) -> None:
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)  # of each block's fields
        self._usage: Json = {}
        self._has_stopped = False
        self._has_failed = False

    def take(self, event: Json) -> bool:
        match event.get("type"):
            case "message_start":
                self._blocks.update(enumerate(event["message"].get("content") or ()))
                self._add_usage(event["message"].get("usage"))
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                self._add_delta(event["index"], event["delta"])
            case "message_delta":
                self._add_usage(event.get("usage"))
            case "message_stop":
                self._has_stopped = True
            case "error":
                self._has_failed = True
        return self._has_stopped

    def reply(self) -> Reply | None:
        if self._has_failed or not self._has_stopped:
            return None
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, name), pieces in self._pieces.items():
            text = "".join(pieces)
            if name != "partial_json":
                blocks[index][name] = (blocks[index].get(name) or "") + text
            elif text:
                blocks[index]["input"] = json.loads(text)
        return self.of_whole({"content": list(blocks.values()), "usage": self._usage})

    @staticmethod
    def of_whole(answer: Json) -> Reply | None:
        return Reply([{"role": "assistant", "content": answer["content"]}], answer.get("usage"))

    def _add_delta(self, index: int, delta: Json) -> None:
        if "citation" in delta:
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        for name, value in delta.items():
            if name != "type" and isinstance(value, str):
                self._pieces[index, name].append(value)

    def _add_usage(self, usage: Json | None) -> None:
        self._usage |= {name: value for name, value in (usage or {}).items() if value}


_BUILDERS: dict[FormatName, type[_Builder]] = {"openai": _Chat, "responses": _Responses, "anthropic": _Messages}
