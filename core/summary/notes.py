"""Takes notes without a model, all of them quotations: what the assistant reported and planned, and what calls gave.

A note claims no more than its message shows. A call is listed with what it returned, never as "done", and a report is
listed as the assistant's, in order, since a later one may retract it. What an agent could not act on is left out:
courtesies, announcements of the next call, and the contents of files and listings, whose values are in the ledger.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from turnkeep.core.context.shorten.text import shorten_line
from turnkeep.core.formats.pairing import Waiting, paired
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call, Result
from turnkeep.core.summary.handovers import handover_in
from turnkeep.core.summary.mentions import as_json, fields, has_value, one_line, sample
from turnkeep.core.summary.outcomes import Returned, called, returned, undecorated
from turnkeep.core.summary.quotes import ending_of, is_question, name_of, sentences_of
from turnkeep.core.summary.sections import Sections, items_in, joined

ASKED = "Assistant asked: "
HANDOVER = "From a summary that the client or the provider made:"

_UNANSWERED = "No result yet: "
_REPLY_TOKENS = 90
_QUOTED_CHARS = 16_000
_PLAN_ITEMS = 40

# These two only drop noise. In another language the sentence stays, which costs room but says nothing false.
_COURTESY = re.compile(
    r"(?:thanks?|you['’]re welcome|if you (?:have|need)|feel free|please let me|have a|i apologi[sz]e|i understand)\b"
    r"|(?:perfect|great|good|excellent|nice|ok(?:ay)?|alright|sure|got it|i see)\W*$"
    r"|(?:[a-z'’]+ ){0,2}[a-z]+!$|[a-z\u00c0-\u052f]+ ?!$|请稍|好的[。！]|谢谢|感谢|不客气",
    re.IGNORECASE,
)
_ANNOUNCEMENT = re.compile(
    r"(?:(?:now|first|next|ok(?:ay)?|so|finally),? )?(?:let['’]s|let me|i['’]ll|i will|i need to)\b"
    r"|让我|我来|现在我|我先",
    re.IGNORECASE,
)
_HAS_WORDS = re.compile(r"\w")
_CHECKBOX = re.compile(r"^[ \t]*(?:[-*]|\d+\.) \[([ xX])\] +(.+)", re.MULTILINE)
_OUTCOME = re.compile(" → | failed: ")
_STATE_KEYS = ("status", "state", "done", "completed")
# The three signs of a to-do list: what it is called, the states of its items, and the field that has their words.
_PLAN_NAME = re.compile(r"to_?do|plan(?![a-z])|task|step|checklist", re.IGNORECASE)
_TASK_STATE = re.compile(
    r"pending|in.?progress|not.?started|to.?do|doing|done|completed?|blocked|cancell?ed|true|false", re.IGNORECASE
)
_TASK_KEYS = ("content", "text", "step", "task", "title", "subject", "description")
_PLAN_KEYS = ("todos", "todo_list", "todoList", "plan", "checklist")  # an empty list under one of these clears it
_EMPTIED = "(empty)"


class _Digest(NamedTuple):
    """What one message gives to the notes."""

    report: str
    plan: tuple[str, ...]
    calls: tuple[str, ...]
    results: tuple[Returned, ...]


class _Task(NamedTuple):
    """What may be an item of a to-do list, with the fields that its state and its words came from."""

    state_key: str
    state: str
    words_key: str
    words: str

    @property
    def line(self) -> str:
        state = one_line(self.state)
        if state in ("true", "false"):
            state = f"{self.state_key}: {state}"
        return f"[{state[:24]}] {shorten_line(one_line(self.words), 40)}"


class Notes:
    """The notes on a run of messages, oldest first, by section."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._steps: dict[str, str] = {}  # the last Turn's work, by call or by report
        self._handovers: list[str] = []
        self._reports: list[str] = []
        self._plan: Sequence[str] = ()
        self._calls: dict[str, str] = {}  # by call, so that a repeat replaces it
        self._answered: set[str] = set()  # every call that has had a result here
        self._waiting: Waiting = {}
        self._called: dict[int, str] = {}  # by the identity of the call
        self._planning: set[int] = set()  # the identities of the calls that wrote a plan
        for message in messages:
            self._add(message)
        self._open = [_UNANSWERED + self._called[id(call)] for calls in self._waiting.values() for call in calls][-3:]
        self.steps = [*self._steps.values(), *self._open]  # for a checkpoint
        if messages and messages[-1].role == "assistant" and _asks(ending_of(messages[-1])):
            self._open.append(ASKED + ending_of(messages[-1]))

    def after(self, earlier: Sections, reports: bool = True) -> Sections:
        """The `earlier` sections, less what these messages have overtaken, and then these notes."""
        kept = dict(earlier)
        kept["open"] = [item for item in earlier.get("open", ()) if not item.startswith((ASKED, _UNANSWERED))]
        kept["calls"] = [item for item in earlier.get("calls", ()) if _OUTCOME.split(item)[0] not in self._answered]
        if self._plan:
            kept["plan"] = []
        later: Sections = {
            "earlier": self._handovers,
            "plan": self._plan,
            "reports": self._reports if reports else (),
            "calls": list(self._calls.values()),
            "open": self._open,
        }
        return joined(kept, later)

    def _add(self, message: Message) -> None:
        digest = _digest(message)
        handover = handover_in(message)
        if handover:
            self._handovers += [HANDOVER, *(item.lstrip("# ") for item in items_in(sample(handover)))]
        elif digest.report:
            self._reports.append(digest.report)
            self._steps.pop(digest.report, None)
            self._steps[digest.report] = f"Assistant: {digest.report}"
        if digest.plan:
            self._plan = digest.plan
            self._planning.update(id(call) for call in message.calls if _plan_in(call))
        self._called.update(zip(map(id, message.calls), digest.calls, strict=True))
        pairs = paired(self._waiting, message.role, message.parts)
        answered = [call for _, part, call in pairs if type(part) is Result]
        for result, call in zip(digest.results, answered, strict=True):
            if result.failed or id(call) not in self._planning:
                self._add_result(result, call)
        if message.kind == "user_query":
            self._steps.clear()
            self._waiting.clear()

    def _add_result(self, result: Returned, answered: Call | None) -> None:
        call = self._called[id(answered)] if answered else f"Call {one_line(sample(result.id, 60))}"
        line = result.after(call)
        self._answered.add(call)
        self._steps.pop(call, None)
        self._steps[call] = line
        self._calls.pop(call, None)
        if not result.is_content:
            self._calls[call] = line


def _asks(ending: str) -> bool:
    """Whether a reply that ends so waits for an answer: it has a question, or options to choose from."""
    return is_question(ending) or ending.startswith(("(1) ", "(A) "))


def _digest(message: Message) -> _Digest:
    digest: _Digest | None = message.__dict__.get("notes")
    if digest is None:
        report = ""
        plan: tuple[str, ...] = ()
        if message.role == "assistant":
            text = undecorated(sample(message.text, _QUOTED_CHARS))
            report = _report(_CHECKBOX.sub("", text), before_calls=bool(message.calls))
            name = name_of(message)
            if report and name and not report.startswith(f"{name}:"):  # several agents may share the role
                report = f"{name}: {report}"
            plan = _checklist(text)
            for call in message.calls:
                plan = _plan_in(call) or plan
        digest = _Digest(report, plan, tuple(map(called, message.calls)), tuple(returned(message)))
        message.__dict__["notes"] = digest
    return digest


def _report(text: str, before_calls: bool) -> str:
    """What a reply says, without its blocks of code."""
    prose = "\n".join(text.split("```")[::2])
    sentences = [one_line(sentence) for sentence in sentences_of(prose) if _HAS_WORDS.search(sentence)]
    if before_calls:
        if sentences and sentences[-1].endswith((":", "：")):
            sentences.pop()
        sentences = [sentence for sentence in sentences if not _ANNOUNCEMENT.match(sentence)]
    said = [s for s in sentences if not (_COURTESY.match(s) or is_question(s)) or has_value(s)]
    return shorten_line(" ".join(said), _REPLY_TOKENS)


def _checklist(text: str) -> tuple[str, ...]:
    boxes = _CHECKBOX.findall(text)[:_PLAN_ITEMS] if "] " in text else []
    return tuple(f"[{mark}] {shorten_line(one_line(words), 40)}" for mark, words in boxes)


def _plan_in(call: Call) -> tuple[str, ...]:
    """The to-do list that a call writes: items that each have a state, or a checklist."""
    if "[" not in call.arguments:
        return ()
    data = as_json(call.arguments)
    if not isinstance(data, dict):
        return ()
    for key, value in data.items():
        if value == [] and key in _PLAN_KEYS:
            return (_EMPTIED,)
        if isinstance(value, list):
            tasks = [task for item in value[:_PLAN_ITEMS] for task in _task(item)]
            if tasks and len(tasks) == len(value[:_PLAN_ITEMS]) and _is_plan(f"{call.name} {key}", tasks):
                return tuple(task.line for task in tasks)
        elif isinstance(value, str) and 2 * len(_CHECKBOX.findall(value)) > value.count("\n"):
            return _checklist(sample(value, _QUOTED_CHARS))
    return ()


def _is_plan(name: str, tasks: Sequence[_Task]) -> bool:
    """Orders and addresses have states too, so it takes two of the three signs."""
    signs = (
        _PLAN_NAME.search(name) is not None,
        all(_TASK_STATE.fullmatch(task.state) for task in tasks),
        all(task.words_key in _TASK_KEYS for task in tasks),
    )
    return signs.count(True) >= 2


def _task(item: Any) -> Iterator[_Task]:
    if not isinstance(item, dict):
        return
    values = dict(fields(item))
    state_key = next((key for key in _STATE_KEYS if key in values), None)
    if state_key is None:
        return
    state = values.pop(state_key)
    keys = [key for key in _TASK_KEYS if key in values]
    keys += [key for key, text in values.items() if " " in text or not text.isascii()]
    if keys:
        yield _Task(state_key, state, keys[0], values[keys[0]])
