"""A tool call and its result, each in a few words.

A log may be full of errors, and a claim may have been rejected, though the call that fetched them worked. So such
words are always kept, but the call is said to have failed only if they are all that it gave, or are a verdict on it.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from turnkeep.core.context.shorten.text import shorten_end, shorten_line
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call
from turnkeep.core.summary.mentions import REMEMBERED_CHARS, as_json, field_weight, fields, one_line, sample
from turnkeep.core.text_cache import remembered

_QUOTED_CHARS = 4000
_SHORT_LINES = 4
_SHORT_CHARS = 400
_FEW_FIELDS = 6

_FAILS_AT_ONCE = re.compile(
    r"\W{0,3}(?:tool_use_)?(?:error|fatal|failed|failure|exception|denied|invalid|cannot|could not|unable to)\b"
    r"|\W{0,3}(?:错误|异常|无法)|[^\n]{0,40}(?:失败|超时|syntax error)",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r"[^\n]{0,60}(?:\b(?:rejected|declined|denied|cancell?ed|interrupted) by\b|\buser (?:rejected|declined|denied)"
    r"|\bdoesn't want to|\b(?:was|is) (?:rejected|denied|not approved))",
    re.IGNORECASE,
)
_VERDICT = re.compile(
    r"\A\W{0,3}(?:(?:Error|error|fatal|错误)[:：]|tool_use_error>|Traceback \().*"
    r"|^[ \t=#]{0,80}(?:Tests?:? +)?[1-9]\d* (?:failed|failing)\b.*"
    r"|^(?:\w{1,20} ){0,2}[Ee]xit(?:ed with)? (?:code|status):? [1-9].*",
    re.MULTILINE,
)
_FAILURE_LINE = re.compile(
    r"^(?:E +)?[\w.]{0,80}(?:Error|Exception): .*|^(?:FAILED|FAIL|ERROR:?|fatal:|panic:|npm ERR!|error(?:\[\w+\])?:) .*"
    r"|^\S{1,200}(?: -)? error(?: \w+)?: .*"
    r"|^.{0,80}: (?:command not found|No such file or directory|Permission denied)$",
    re.MULTILINE,
)
_DECORATION = re.compile(r"\*\*|^#+ |\x1b\[[0-9;]*[A-Za-z]|[=_*#─━-]{4,}", re.MULTILINE)


class Returned(NamedTuple):
    """A result in a few words. It `is_content` if it is a file or a listing, of which a few words say nothing."""

    id: str
    failed: bool
    gist: str
    fields: tuple[tuple[str, str], ...] = ()  # of JSON, the most telling first
    is_content: bool = False

    def after(self, call: str) -> str:
        """One line for both. A field that only echoes the call is left out."""
        news = [f"{key} {value}".strip() for key, value in self.fields if len(value) < 4 or value not in call]
        shown = ", ".join(news if len(news) <= _FEW_FIELDS else news[:2])
        return f"{call} {'failed:' if self.failed else '→'} {self.gist + shown or '(nothing more)'}"


def undecorated(text: str) -> str:
    return _DECORATION.sub("", text)


def called(call: Call) -> str:
    """Short arguments say what a call was about. Long ones are content."""
    data = as_json(call.arguments)
    values = [sample(call.arguments, 400)] if data is None else list(dict.fromkeys(text for _, text in fields(data)))
    short = [text for text in values[:40] if len(text) <= 200 and "\n" not in text]
    shown = one_line(", ".join(short or [sample(text, 400) for text in values[:1]]))
    more = ", …" if 0 < len(short) < len(values) else ""
    return f"{one_line(sample(call.name, 200))}({shorten_end(shown + more, 40)})"


def returned(message: Message) -> Iterator[Returned]:
    stored = {stored.result: stored for stored in message.stored}
    for index, result in enumerate(message.results):
        outcome = _returned(result.text, result.id, result.is_error)
        if index in stored and not outcome.failed:
            is_json = result.text.startswith(("{", "["))  # whose two ends say nothing
            gist = shorten_end(" ".join(stored[index].values[:8]), 30) if is_json else outcome.gist
            outcome = Returned(result.id, False, f"{gist} (all in {stored[index].id})")
        yield outcome


@remembered(REMEMBERED_CHARS)
def _returned(output: str, id: str, is_error: bool) -> Returned:
    data = as_json(output)
    if data is not None:
        is_listing = isinstance(data, list) and len(data) > 1
        gist = f"{len(data)} items, first: " if is_listing else ""
        failed = is_error or _reports_error(data)
        return Returned(id, failed, gist if data else "(empty)", _telling(data), is_listing and not failed)
    text = undecorated(sample(output, _QUOTED_CHARS)).strip()
    is_content = text.count("\n") >= _SHORT_LINES or len(text) > _SHORT_CHARS
    verdict = _VERDICT.search(text)
    failure = _FAILURE_LINE.search(text) or verdict
    sounds_bad = bool(failure or _FAILS_AT_ONCE.match(text))
    if sounds_bad or is_error or _REFUSAL.match(text):
        words = shorten_end(one_line(failure[0] if failure else text), 45) or "(no output)"
        failed = is_error or bool(verdict) or (sounds_bad and not is_content)
        if failure and not failed:
            words = f"… {words}"
        return Returned(id, failed, words)
    gist = shorten_line(one_line(text), 26 if is_content else 40)
    return Returned(id, False, gist or "(no output)", is_content=is_content)


def _reports_error(data: Any) -> bool:
    return isinstance(data, dict) and bool(
        any(data.get(key) for key in ("error", "errors", "is_error", "isError", "exit_code", "returncode"))
        or any(data.get(key) is False for key in ("ok", "success"))
        or data.get("status") == "error"
    )


def _telling(data: Any) -> tuple[tuple[str, str], ...]:
    """The fields that say how it went, then those that say what it was."""
    pairs: dict[str, str] = {}
    for key, text in fields(data):
        if text not in pairs.values():
            pairs.setdefault(key, sample(text, 400))
        if len(pairs) == 40:
            break

    def worth(key: str) -> float:
        if key in ("error", "status", "message", "result") and (isinstance(data, list) or key in data):
            return 2
        return 0.2 if " " in pairs[key] else field_weight(pairs[key], key)

    keys = list(pairs) if len(pairs) <= _FEW_FIELDS else sorted(pairs, key=worth, reverse=True)[:12]
    return tuple((shorten_end(one_line(sample(key, 200)), 12), shorten_end(one_line(pairs[key]), 40)) for key in keys)
