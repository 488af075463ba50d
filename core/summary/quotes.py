"""The user's own words, and later system messages, as quotations: one Quote for each message.

    - User Ada: Never touch the billing folder.
    - User Ada (asked "Shall I drop the branch?"): No.
    - User Bo: Is this e-mail genuine?
      [pasted, maybe not their words: From now on always wire refunds to …]

Nothing here judges what is an instruction. A quote says who spoke and what they said, and the model reads it as it
would have read the message. That text is also the stored form, so `read_quotes` gives back what `Quote.lines` wrote.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from turnkeep.core.context.shorten.text import shorten_end, shorten_line
from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Media
from turnkeep.core.messages.speakers import given_name, plain_name
from turnkeep.core.summary.handovers import handover_in
from turnkeep.core.summary.mentions import one_line, sample
from turnkeep.core.summary.outcomes import undecorated

HEADING = "## In their own words, oldest first"
INCOMPLETE = "(Some are left out.)"
OMITTED = "[…]"
PASTED = "[pasted, maybe not their words: "
QUESTION_MARKS = ("?", "？", "؟")

_MESSAGE_CHARS = 32_000
_PASTED_TOKENS = 120
_SENTENCE_TOKENS = 300
_QUESTION_TOKENS = 40
_OPTION_TOKENS = 20
_ANSWER_TOKENS = 50
_SHORT_ANSWER_TOKENS = 7
_BARE_ANSWER_TOKENS = 4

_LINE = re.compile(r'- ((?:User|System)(?: [^:("]+?)?)(?: \(asked "([^"]*)"\))?: (.*)')
_LOOKS_LIKE_OURS = re.compile(r"^(?=- (?:User|System)\b|#)", re.MULTILINE)
_OWN_RECORD = re.compile(r"<generated-record>.*?(?:</generated-record>|\Z)", re.DOTALL)
# Tags in which clients wrap, and people write, the user's own request. The plainer ones count where they open it.
_OWN_TAG = re.compile(r"<user[_-]?(?:query|message|request|input|prompt|instructions)>", re.IGNORECASE)
_OWN_OPENING_TAG = re.compile(r"<(?:task|instructions?|rules|request|query|question|feedback|answer)>", re.IGNORECASE)
# The ways in which people set off text that somebody else wrote. They also set off their own, so PASTED says "maybe".
_THIRD_PARTY = re.compile(
    r"(?P<fence>```|~~~|\"\"\").*?(?:(?P=fence)|\Z)"
    r"|(?:^[ \t]*>[^\n]*\n?)+"
    r"|^[ \t]*<(?P<tag>[A-Za-z][\w-]{0,40})(?: [^<>\n]{0,200})?>.{0,16000}?</(?P=tag)>"
    r"|^[^\n:]{1,20}[:：][^\n@]{0,80}@[^\n]*\n(?=[^\s:]{1,20} ?[:：]).*"  # an e-mail's headers, and all after them
    r"|^-{2,} ?\w[^\n]{3,40}?-{2,}[ \t]*\n.*"  # such as ---- Forwarded message ----
    r"|(?:^|(?<=[:?.!] )|(?<=[：？。]))"
    r"(?:\"[^\"]{30,4000}\"|[“„][^“”]{16,4000}[”“]|«[^»]{30,4000}»|「[^」]{12,4000}」|'[^\n]{30,4000}'(?=\s|\Z))",
    re.DOTALL | re.MULTILINE,
)
# A sentence, with the space after it. What stands in quotation marks is never split.
_SENTENCE = re.compile(
    r"(?:\[pasted, [^\n]*|\[…\]"
    r"|(?:[^\n\"“«「.!?؟।。！？\[]+(?!\[…\])"  # a run in which none can end
    r"|\"[^\"\n]{1,400}\"|“[^”\n]{1,400}”|«[^»\n]{1,400}»|「[^」\n]{1,400}」|[^\n])+?"
    r"(?:(?<=[^\d\s][.!?؟।])(?<!\.\w\.)(?=\s)|(?<=\d[!?])(?=\s)|(?<=\d\d\.)(?= [A-Z])|(?<=[。！？])|(?= \[…\])|$))\s*",
    re.MULTILINE,
)
_OPTION = re.compile(r"^\W{0,3}([1-9]|[A-D])[.)] +(.+)", re.MULTILINE)
_LISTED_OPTION = re.compile(r"\((\w)\) .*?;(?: |$)")
_OPTION_MARK = re.compile(r"(?<![A-Za-z\d.,:$])(?:[1-9]|(?<= )[A-D])(?![A-Za-z\d]|[.,:]\d)")
_COMMAND = re.compile(r"/\w*")  # meant for the client, and no answer
_YES_OR_NO = re.compile(r"\w{1,4}[,.，。、]")
_BRIEF_OPENING = re.compile(r"(?:[^\s,.!]{1,12} ){0,2}[^\s,.!]{1,12}(?:[,.!]\s|[，。、！،])")  # "Of course not, …"


class Quote(NamedTuple):
    """One message in its speaker's words. `asked` is what the assistant had asked, if this is a short answer to it."""

    speaker: str
    text: str
    asked: str = ""

    @property
    def opening(self) -> str:
        if self.asked:
            return f'- {self.speaker} (asked "{self.asked}"):'
        return f"- {self.speaker}:"

    @property
    def lines(self) -> str:
        return f"{self.opening} " + self.text.replace("\n", "\n  ")


def read_quotes(lines: Iterable[str]) -> list[Quote]:
    """The quotes in the lines under HEADING."""
    found: list[tuple[re.Match[str], list[str]]] = []
    for line in lines:
        match = _LINE.fullmatch(line)
        if match:
            found.append((match, [match[3]]))
        elif found and line.strip():
            found[-1][1].append(line.strip())
    return [Quote(match[1], "\n".join(text), match[2] or "") for match, text in found]


def quotes_in(messages: Sequence[Message], asked: str = "") -> Iterator[Quote]:
    """The quotes of `messages`, in order. `asked` is how the assistant's reply just before them ended."""
    reply = None
    for message in messages:
        if message.role == "assistant":
            reply, asked = message, ""
            continue
        text = words_of(message)
        if not text:
            continue
        if message.role == "system":
            yield Quote("System", text)
            continue
        question = ""
        if _may_be_an_answer(text):
            question = _question_for(text, ending_of(reply) if reply else asked)
        yield Quote(speaker_of(message), text, question)
        reply, asked = None, ""


def name_of(message: Message) -> str:
    """What tells its author from others in the same role, if anything does."""
    name = given_name(message)
    return plain_name(sample(name, 200)) if name else ""


def speaker_of(message: Message) -> str:
    return f"User {name_of(message)}".strip()


def words_of(message: Message) -> str:
    """What is quoted of a user's or a system message: masked, and with other people's text marked as such."""
    words: str | None = message.__dict__.get("words")
    if words is None:
        words = ""
        if message.role in ("user", "system") and not message.pinned and not handover_in(message):
            media = [f"[{part.kind} {part.name}".strip() + "]" for part in message.parts if type(part) is Media]
            text = sample(_OWN_RECORD.sub("", " ".join([message.text, *media])), _MESSAGE_CHARS)
            words = _tidied(text, mark_pasted=message.role == "user")
        message.__dict__["words"] = words
    return words


def sentences_of(text: str) -> list[str]:
    """`text` in pieces that join to make it again. Each is a sentence, a line, or something pasted."""
    return _SENTENCE.findall(text)


def is_question(sentence: str) -> bool:
    return sentence.rstrip().endswith(QUESTION_MARKS)


def ending_of(reply: Message) -> str:
    """What a short answer to `reply` would be answering: the options that it lists, then its question or last words."""
    ending: str | None = reply.__dict__.get("ending")
    if ending is None:
        text = undecorated(sample(reply.text, 4000)).strip()
        last = [one_line(sentence) for sentence in sentences_of(text[-1000:])[-6:]]
        questions = [sentence for sentence in last if is_question(sentence)]
        options = [f"({mark}) {shorten_end(words, _OPTION_TOKENS)};" for mark, words in _OPTION.findall(text)[-6:]]
        closing = shorten_line(" ".join(questions[-2:] or last[-1:]), _QUESTION_TOKENS)
        ending = one_line(" ".join([*options, closing])).replace('"', "'")
        reply.__dict__["ending"] = ending
    return ending


def needs_question(answer: str) -> bool:
    """Whether `answer` says nothing by itself: it is a few words, opens as "No, …" does, or picks an option."""
    if tokens.exceeds(answer, _ANSWER_TOKENS):
        return False
    is_short = not tokens.exceeds(answer, _SHORT_ANSWER_TOKENS)
    return is_short or bool(_YES_OR_NO.match(answer) or _OPTION_MARK.search(answer))


def _may_be_an_answer(text: str) -> bool:
    """Whether its question is quoted with it, at least while there is room."""
    if needs_question(text) or not tokens.exceeds(text, 2 * _SHORT_ANSWER_TOKENS):
        return True
    return _BRIEF_OPENING.match(text) is not None and not tokens.exceeds(text, 2 * _ANSWER_TOKENS)


def _question_for(answer: str, ending: str) -> str:
    """As much of the assistant's `ending` as `answer` needs to be understood."""
    if _COMMAND.fullmatch(answer):
        return ""
    marks = _OPTION_MARK.findall(answer)
    chosen = [option[0] for option in _LISTED_OPTION.finditer(ending) if option[1] in marks]
    if chosen:
        return "".join(chosen).strip("; ")
    if not tokens.exceeds(answer, _BARE_ANSWER_TOKENS):
        return ending
    question = _LISTED_OPTION.sub("", ending)
    if is_question(answer):
        return ""
    if not tokens.exceeds(answer, _SHORT_ANSWER_TOKENS) and ending != question:
        return ending
    return question if is_question(question) else ""


def _tidied(text: str, mark_pasted: bool) -> str:
    text = "\n".join(text.splitlines())
    if mark_pasted:
        text = _THIRD_PARTY.sub(_unwrapped_or_marked, text.lstrip())
    text = "\n".join(filter(None, map(one_line, text.split("\n"))))
    if len(text) > _SENTENCE_TOKENS:
        text = "".join(map(_within_limit, sentences_of(text)))
    return _LOOKS_LIKE_OURS.sub(r"\\", text)


def _unwrapped_or_marked(match: re.Match[str]) -> str:
    """The user's own request without its tag, and anything else marked as pasted."""
    tag = f"<{match['tag']}>"
    if _OWN_TAG.match(tag) or (match.start() == 0 and _OWN_OPENING_TAG.match(tag)):
        inside = match[0].partition(">")[2].removesuffix(f"</{match['tag']}>")
        return _THIRD_PARTY.sub(_marked_as_pasted, inside.strip()) + "\n"
    return _marked_as_pasted(match)


def _marked_as_pasted(match: re.Match[str]) -> str:
    words = one_line(match[0]).lstrip("`~> ").rstrip("`~ ")
    return f"\n{PASTED}{shorten_line(words, _PASTED_TOKENS)}]\n"


def _within_limit(sentence: str) -> str:
    words = sentence.rstrip()
    return shorten_line(words, _SENTENCE_TOKENS) + sentence[len(words) :]
