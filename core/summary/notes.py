"""Reads messages without a model: what was asked, found, done, failed and left open, all as quotations."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turnkeep.core.context.shorten.text import shorten_line
from turnkeep.core.formats.pairing import Waiting, paired
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call, Media, Result
from turnkeep.core.summary.mentions import has_value, one_line, sample
from turnkeep.core.summary.outcomes import Returned, called, returned, undecorated
from turnkeep.core.summary.overview import ITEM_TOKENS, Sections, joined

_REPLY_TOKENS = 90
_QUOTED_CHARS = 16_000
_ASKED = "Assistant asked: "
_TO_DO = "Assistant noted: "
_UNANSWERED = "No result yet: "
_MENDED = " (worked later)"

_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s+|(?<=[。！？；])|\n")
_RULE = re.compile(
    r"\b(?:always|never|must|from now on|going forward|make sure|be sure to|remember (?:to|that)|keep in mind"
    r"|at all times|under no circumstances|prefer|allergic"
    r"|(?:do not|don['’]?t) want|(?:should|may) not|shouldn['’]?t)\b"
    r"|(?:^|[,:;!] |please |but |and )(?:do not|don['’]?t|avoid|only use|use only|stop \w+ing|no more)\b"
    r"(?! (?:have|know|remember|recall|think|see|understand)\b)|^(?:important|rule|remember):"
    r"|不要|不得|不准|不许|禁止|请勿|必须|务必|始终|永远|一律|记住|以后|今后|只能|只用|一定要|千万|过敏|我(?:更|不)?喜欢",
    re.IGNORECASE,
)
_PENDING = re.compile(r"[-*] \[ \]|todo\b|next steps?: .|still (?:need|to do)|待办|下一步|还需|尚未", re.IGNORECASE)
_COURTESY = re.compile(
    r"(?:thanks?|you['’]re welcome|if you (?:have|need)|feel free|please let me|have a|i apologi[sz]e|i understand)\b"
    r"|(?:[a-z'’]+ ){0,2}[a-z]+!$|请稍|好的[。！]|谢谢|感谢|不客气",
    re.IGNORECASE,
)
_ANNOUNCEMENT = re.compile(
    r"(?:(?:now|first|next|ok(?:ay)?|so|finally),? )?(?:let['’]s|let me|i['’]ll|i will|i need to)\b"
    r"|让我|我来|现在我|我先",
    re.IGNORECASE,
)
_FINDING = re.compile(
    r"\b(?:issue|problem|bug|cause|reason|fix) (?:is|was)\b|\b(?:because|found|turns out|decided|confirmed)\b"
    r"|原因|问题(?:是|在|出)|发现|决定|因为|已确认",
    re.IGNORECASE,
)
_MERE_NUDGE = re.compile(
    r"\W*(?:ok(?:ay)?|yes|sure|thanks|thank you|continue|go on|好的?|继续|谢谢|嗯)?\W*", re.IGNORECASE
)


class _Digest(NamedTuple):
    words: str
    is_finding: bool
    marked: tuple[str, ...]  # the user's rules, or what the assistant leaves open
    calls: tuple[str, ...]
    results: tuple[Returned, ...]


class Notes:
    """What the built-in summariser takes from a run of messages, oldest first: quotations, sorted into sections."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.sections: dict[str, list[str]] = {key: [] for key in ("goals", "instructions", "facts", "open")}
        self.steps: list[str] = []  # the last Turn's work
        self.outcomes: list[str] = []  # of every call
        self._overtaken: tuple[str, ...] = (_ASKED, _UNANSWERED)
        self._done: dict[str, str] = {}  # by call, so that a repeat replaces it
        self._failed: dict[str, str] = {}
        self._waiting: Waiting = {}
        self._called: dict[int, str] = {}  # by the identity of the call
        for message in messages:
            self._add(message)
        unanswered = [_UNANSWERED + self._called[id(call)] for calls in self._waiting.values() for call in calls][-3:]
        self.steps += unanswered
        self.sections["open"] += unanswered
        self.sections |= {"done": list(self._done.values()), "failed": list(self._failed.values())}

    def after(self, earlier: Sections) -> Sections:
        """What was quoted as open has been overtaken by these messages. What a model noted as open stays."""
        still_open = [item for item in earlier.get("open", ()) if not item.startswith(self._overtaken)]
        done = [item for item in earlier.get("done", ()) if item.partition(" → ")[0] not in self._done]
        failed = [
            item.removesuffix(_MENDED) + _MENDED if item.partition(" failed: ")[0] in self._done else item
            for item in earlier.get("failed", ())
            if item.partition(" failed: ")[0] not in self._failed
        ]
        return joined({**earlier, "open": still_open, "done": done, "failed": failed}, self.sections)

    def _add(self, message: Message) -> None:
        digest, sections = _digest(message), self.sections
        self._called.update(zip(map(id, message.calls), digest.calls, strict=True))
        answered = [
            call for _, part, call in paired(self._waiting, message.role, message.parts) if type(part) is Result
        ]
        if message.role == "assistant":
            if digest.words:
                self.steps.append(said := f"Assistant: {digest.words}")
                if digest.is_finding:
                    sections["facts"].append(said)
            if digest.marked or not digest.calls:
                sections["open"] = list(digest.marked)
                self._overtaken = (_ASKED, _UNANSWERED, _TO_DO)
        for result, call in zip(digest.results, answered, strict=True):
            self._add_result(result, call)
        if message.kind == "user_query":
            self.steps.clear()
            self._waiting.clear()
            sections["open"] = [item for item in sections["open"] if not item.startswith(_ASKED)]
            sections["goals"] += [request_in(message)] if digest.words else []
            sections["instructions"] += digest.marked
        elif message.role == "system" and not message.pinned and digest.words:
            sections["instructions"].append(f"System: {digest.words}")

    def _add_result(self, result: Returned, answered: Call | None) -> None:
        call = self._called[id(answered)] if answered else f"Call {one_line(sample(result.id, 60))}"
        line = result.after(call)
        self.steps.append(line)
        self.outcomes.append(line)
        lines = self._failed if result.failed else self._done
        lines.pop(call, None)
        lines[call] = line
        if not result.failed and call in self._failed:
            self._failed[call] = self._failed[call].removesuffix(_MENDED) + _MENDED


def request_in(message: Message) -> str:
    """The item that quotes a user's query."""
    return f"User: {_digest(message).words}"


def _digest(message: Message) -> _Digest:
    digest: _Digest | None = message.__dict__.get("notes")
    if digest is None:
        media = [f"[{part.kind} {part.name}".strip() + "]" for part in message.parts if type(part) is Media]
        text = sample(" ".join([message.text, *media]), _QUOTED_CHARS)
        calls, results = tuple(map(called, message.calls)), tuple(returned(message))
        if message.role == "assistant":
            sentences = list(_sentences(undecorated(text)))
            words = shorten_line(" ".join(s for s in sentences if _says_something(s, bool(calls))), _REPLY_TOKENS)
            is_report = not calls and (not any(map(_is_question, sentences)) or has_value(words))
            is_finding = is_report or bool(_FINDING.search(words))
            digest = _Digest(words, is_finding, tuple(_left_open(sentences))[-8:], calls, results)
        else:
            words = "" if _MERE_NUDGE.fullmatch(text[:40]) and len(text) < 40 else one_line(text)
            digest = _Digest(shorten_line(words, ITEM_TOKENS - 5), False, tuple(_rules(text))[:8], calls, results)
        message.__dict__["notes"] = digest
    return digest


def _sentences(text: str) -> Iterator[str]:
    """Of the prose, without blocks of code."""
    return filter(None, map(one_line, _SENTENCE_END.split("\n".join(text.split("```")[::2]))))


def _says_something(sentence: str, before_calls: bool) -> bool:
    """The calls themselves show what was announced."""
    is_chatter = _COURTESY.match(sentence) or _is_question(sentence) or (before_calls and _ANNOUNCEMENT.match(sentence))
    return not is_chatter or bool(_FINDING.search(sentence)) or has_value(sentence)


def _is_question(sentence: str) -> bool:
    return sentence.endswith(("?", "？"))


def _rules(text: str) -> Iterator[str]:
    for sentence in _sentences(text):
        if len(sentence) < 400 and _RULE.search(sentence) and not _is_question(sentence) and sentence[0] != "#":
            yield sentence.lstrip("-* ")


def _left_open(sentences: list[str]) -> Iterator[str]:
    yield from (_TO_DO + shorten_line(sentence.lstrip("-* "), 60) for sentence in sentences if _PENDING.match(sentence))
    yield from (_ASKED + shorten_line(sentence, 60) for sentence in sentences[-2:] if _is_question(sentence))
