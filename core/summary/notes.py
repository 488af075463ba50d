"""Reads messages without a model: what was asked, what was done, what failed and what is open, all as quotations."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from turnkeep.core.excerpts import clip, head, tail
from turnkeep.core.messages import Message
from turnkeep.core.parts import Call, Media, Result
from turnkeep.core.summary.mentions import as_json, field_weight, fields, sample
from turnkeep.core.summary.overview import Sections, joined
from turnkeep.core.tokens import exceeds

_REQUEST_TOKENS = 240
_REPLY_TOKENS = 70
_QUOTED_CHARS = 4000
_ASKED = "Assistant asked: "
_UNANSWERED = "No result yet: "

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？；])|\n")
_RULE = re.compile(
    r"\b(?:always|never|must|from now on|going forward|make sure|be sure to|remember|keep in mind|at all times"
    r"|under no circumstances|prefer|allergic|important:|(?:do not|don['’]?t) want|(?:should|may) not|shouldn['’]?t)\b"
    r"|(?:^|[,:;] |please |but |and )(?:do not|don['’]?t|avoid|only use|use only|stop \w+ing|no more)\b"
    r"|不要|不得|不能|不准|不许|禁止|请勿|必须|务必|始终|永远|总是|一律|记住|以后|今后|只能|只用|一定要|千万|过敏",
    re.IGNORECASE,
)
_TO_DO = re.compile(
    r"^(?:[-*] \[ \]|todo\b|next steps?:|still (?:need|to do)|remaining:|待办|下一步|还需|尚未)", re.IGNORECASE
)
_FAILS_AT_ONCE = re.compile(
    r"\W{0,3}(?:tool_use_)?(?:error|fatal|failed|failure|exception|denied|invalid|cannot|could not|unable to)\b"
    r"|\W{0,3}(?:错误|失败|异常|无法)|[^\n]{0,40}(?:失败|超时)",
    re.IGNORECASE,
)
_FAILURE_LINE = re.compile(
    r"^(?:E +)?[\w.]*(?:Error|Exception): .*|^(?:FAILED|FAIL|ERROR|fatal:|panic:|npm ERR!|error(?:\[\w+\])?:) .*"
    r"|^\S{1,200}(?: -)? error(?: \w+)?: .*|^[^\n]{0,80}: (?:command not found|No such file or directory|Permission denied)$"
    r"|^[\s=#]{0,80}(?:Tests?:? +)?[1-9]\d* (?:failed|failing)\b.*|^(?:\w+ ){0,2}[Ee]xit(?:ed with)? (?:code|status):? [1-9].*",
    re.MULTILINE,
)
_DECORATION = re.compile(r"\*\*|^#+ |\x1b\[[0-9;]*[A-Za-z]|[=_*#─━-]{4,}", re.MULTILINE)


class _Called(NamedTuple):
    id: str
    name: str
    text: str


class _Returned(NamedTuple):
    id: str
    failed: bool
    gist: str


class _Digest(NamedTuple):
    words: str
    marked: tuple[str, ...]  # the user's rules, or what the assistant leaves open
    calls: tuple[_Called, ...]
    results: tuple[_Returned, ...]


@dataclass
class Notes:
    sections: dict[str, list[str]] = field(
        default_factory=lambda: {key: [] for key in ("goals", "instructions", "done", "failed", "open")}
    )
    steps: list[str] = field(default_factory=list)  # the last Turn's work, in order
    outcomes: list[str] = field(default_factory=list)  # of every call

    def after(self, earlier: Sections) -> dict[str, list[str]]:
        """What was quoted as open has been overtaken by these messages. What a model noted as open stays."""
        still_open = [item for item in earlier.get("open", ()) if not item.startswith((_ASKED, _UNANSWERED))]
        return joined({**earlier, "open": still_open}, self.sections)


def notes_on(messages: Sequence[Message]) -> Notes:
    notes = Notes()
    goals, instructions, done, failed, still_open = notes.sections.values()
    waiting: dict[str, list[_Called]] = {}
    unmended: dict[str, int] = {}  # where each tool's last failure stands in `failed`
    for message in messages:
        digest = _digest(message)
        for call in digest.calls:
            waiting.setdefault(call.id, []).append(call)
        if message.role == "assistant" and digest.words:
            notes.steps.append(said := f"Assistant: {digest.words}")
            still_open[:] = digest.marked
            if not digest.calls:
                done.append(said)
        for result in digest.results:
            call = waiting[result.id].pop(0) if waiting.get(result.id) else _Called("", "", "An earlier call")
            line = f"{call.text} {'failed:' if result.failed else '→'} {result.gist}"
            for lines in (notes.steps, notes.outcomes, failed if result.failed else done):
                lines.append(line)
            if result.failed:
                unmended[call.text] = len(failed) - 1
            elif call.text in unmended:
                failed[unmended.pop(call.text)] += " (worked later)"
        if message.kind == "user_query":
            notes.steps.clear()
            still_open.clear()
            goals += [f"User: {digest.words}"] if digest.words else []
            instructions += digest.marked
        elif message.role == "system" and not message.pinned and digest.words:
            instructions.append(f"System: {digest.words}")
    unanswered = [_UNANSWERED + call.text for calls in waiting.values() for call in calls]
    still_open += unanswered[-3:]
    notes.steps += unanswered[-3:]
    return notes


def _digest(message: Message) -> _Digest:
    digest: _Digest | None = message.__dict__.get("notes")
    if digest is None:
        media = [f"[{part.kind} {part.name}".strip() + "]" for part in message.parts if type(part) is Media]
        text = sample(" ".join([message.text, *media]), 4 * _QUOTED_CHARS)
        is_reply = message.role == "assistant"
        digest = message.__dict__["notes"] = _Digest(
            _quoted(text, _REPLY_TOKENS if is_reply else _REQUEST_TOKENS),
            tuple(_left_open(text) if is_reply else _rules(text))[:8],
            tuple(map(_called, message.calls)),
            tuple(map(_returned, message.results)),
        )
    return digest


def one_line(text: str) -> str:
    return " ".join(text.split())


def _quoted(text: str, max_tokens: int) -> str:
    """People put the point first or last."""
    text = one_line(text if max_tokens == _REQUEST_TOKENS else _DECORATION.sub("", text))
    if not exceeds(text, max_tokens):
        return text
    return f"{head(text, max_tokens * 3 // 4)} … {tail(text, max_tokens // 4)}"


def _sentences(text: str) -> Iterator[str]:
    prose = "\n".join(text.split("```")[::2])
    return (sentence for piece in _SENTENCE_END.split(prose) if 3 < len(sentence := one_line(piece)) < 400)


def _rules(text: str) -> Iterator[str]:
    return (s.lstrip("-* ") for s in _sentences(text) if _RULE.search(s) and not s.endswith(("?", "？")))


def _left_open(text: str) -> Iterator[str]:
    sentences = list(_sentences(_DECORATION.sub("", text)))
    yield from (sentence.lstrip("-* ") for sentence in sentences if _TO_DO.match(sentence))
    yield from (_ASKED + sentence for sentence in sentences[-2:] if sentence.endswith(("?", "？")))


def _called(call: Call) -> _Called:
    data = as_json(call.arguments)
    name = one_line(sample(call.name, 200))
    if data is None:
        return _Called(call.id, name, f"{name}({clip(one_line(sample(call.arguments, 400)), 30)})")
    values = list(dict.fromkeys(text for _, text in fields(data)))
    short = [one_line(text) for text in values if len(text) <= 200 and "\n" not in text]
    shown = ", ".join(short or [one_line(text[:400]) for text in values[:1]])
    return _Called(call.id, name, f"{name}({clip(shown, 40)})")


def _returned(result: Result) -> _Returned:
    data = as_json(result.text)
    if data is not None:
        return _Returned(result.id, result.is_error or _reports_error(data), _gist_of_json(data))
    text = _DECORATION.sub("", sample(result.text, _QUOTED_CHARS)).strip()
    failure = _FAILURE_LINE.search(text)
    if failure or result.is_error or _FAILS_AT_ONCE.match(text):
        return _Returned(result.id, True, clip(one_line(failure[0] if failure else text), 45) or "(no output)")
    return _Returned(result.id, False, _quoted(text, 32) or "(no output)")


def _reports_error(data: Any) -> bool:
    if not isinstance(data, dict):
        return False
    return bool(
        any(data.get(key) for key in ("error", "errors", "is_error", "isError", "exit_code", "returncode"))
        or any(data.get(key) is False for key in ("ok", "success"))
        or data.get("status") in ("error", "failed")
    )


def _gist_of_json(data: Any) -> str:
    """The fields that say how it went, then those that say what it was."""
    pairs: dict[str, str] = {}
    for key, text in fields(data):
        pairs.setdefault(key, text)
        if len(pairs) == 40:
            break

    def worth(key: str) -> float:
        return 2 if key in ("error", "status", "message", "result") else field_weight(pairs[key][:200], key)

    chosen = pairs if len(pairs) <= 6 else sorted(pairs, key=worth, reverse=True)[:4]
    shown = ", ".join(one_line(f"{sample(key, 200)} {pairs[key][:400]}") for key in chosen)
    size = f"{len(data)} items, first: " if isinstance(data, list) and len(data) > 1 else ""
    return clip(size + shown, 40) or "(empty)"
