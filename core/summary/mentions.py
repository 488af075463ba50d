"""Finds the identifiers, paths and numbers in a message, and guesses how likely each is to be needed again.

The guess rests on three things alone: who mentioned the value, its shape, and how many like it stood beside it.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from turnkeep.core.messages import tokens
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call, Opaque, Result, Text
from turnkeep.core.summary.masking import MASK, is_secret_name, mask
from turnkeep.core.text_cache import remembered
from turnkeep.core.values import clean, to_text

Tier = Literal["Used", "Mentioned", "Seen"]  # by the user or in a call; by the assistant; in a tool's output

TIER_WEIGHTS: dict[Tier, float] = {"Used": 8.0, "Mentioned": 4.0, "Seen": 2.0}
STORED_LABEL, STORED_WEIGHT = "stored_result", 0.3
MAX_VALUE_CHARS = 200
SCANNED_CHARS = 32_000
# Phase 2 loads its own copy of each message that a context has read. What was found in it is remembered by its text.
REMEMBERED_CHARS = 1_000_000
_PER_MESSAGE = 120
_USUAL_CHARS = 1500


class Mention(NamedTuple):
    value: str
    label: str  # a word on what it is
    tier: Tier
    weight: float


_LETTER = r"0-9A-Za-z_\u00c0-\u052f"  # not scripts without spaces, where a value touches the words around it
# Cards, accounts and telephones are written in groups. One group alone would be a false value.
_DIGIT_GROUPS = r"\d{1,5}(?: \d{2,5}){2,7}|\d{4} \d{6} \d{4,5}"
_GROUPS = re.compile(
    rf"{_DIGIT_GROUPS}|\+\d{{1,3}}(?: \d{{1,10}}){{1,6}}|[A-Z]{{2}}\d\d(?: [A-Z0-9]{{4}}){{2,7}}(?: \d{{1,3}})?"
)
_CANDIDATE = re.compile(
    r"https?://[^\s\"'`<>()\[\]{}\\\u3000-\u303f\uff00-\uffef]++"
    rf"|(?<![{_LETTER}])(?:"
    rf"[{_LETTER}~.-]{{0,40}}+/(?=[{_LETTER}./-]{{0,120}}+[\u3040-\ud7af])[\w/-]{{1,120}}+\.[A-Za-z][A-Za-z0-9]{{0,5}}"
    r"|(?<=['\"`])~?/[^\s'\"`]{1,160} [^\n'\"`]{1,80}\.\w{1,5}(?=['\"`])"
    r"|[A-Za-z]:\\[\w\\.-]++"
    rf"|(?:{_GROUPS.pattern})(?![{_LETTER}]|[./:@+-][{_LETTER}])"
    rf"|(?![A-Za-z][a-z]*+(?:[^{_LETTER}./:@+-]|$))[~.#$/]{{0,3}}+[{_LETTER}][{_LETTER}./:@+-]*+)"
)
_LINE_NUMBER = re.compile(r"(?<=[A-Za-z])(?::\d+)+(?:[:-].*)?$")
_NAMED = re.compile(r"([A-Za-z][A-Za-z_-]{1,23})[\"'*]{0,2}( ?[:=] ?| (?:is |number |ID |id |ID is )?)[\"'*`]{0,2}$")
_NAMED_IN_CHINESE = re.compile(r"([\u4e00-\u9fff]{2}[号码])[是为：: ]{0,2}$")
_FILLER = re.compile(
    "an?|and|are|a[st]|be|by|for|from|has|have|i[dnst]|its|my|number|o[fnr]|our|tha[nt]|the[ny]?|their|this|to|us(?:e|ing)"
    "|was|were|with|your"
)
_SHAPES = {
    "url": (r"[a-z][a-z0-9+]*://.+", 0.9),
    "email": (r"[^@/]+@[^@/]+\.[A-Za-z]+", 0.6),
    "date": (r"\d{4}[-/]\d\d[-/]\d\d|\d\d?/\d\d?/\d{4}", 0.9),
    "time": (r"(?:\d{4}-\d\d-\d\d[T ])?\d\d?:\d\d.*", 0.1),
    "": (r"\d+(?:st|nd|rd|th)|\d+-[a-z]+|[A-Za-z]+(?:[/:+-][A-Za-z][a-z]*){1,2}|(?:[A-Za-z]\.)+[A-Za-z]"
         r"|(?:\d+h)?\d+m[\d.]+s|\d+\.\d+m?s|\d+ms|(?:\d+\.\d+[kKMG]?|\d+[kKMG])/(?:\d+\.\d+[kKMG]?|\d+[kKMG])"
         r"|.*:\.\d+[ef]|##+\d*"
         r"|\d{1,3}|\d+:.*|(?=.*[A-Z])(?!(?:.*/){5})[A-Za-z0-9+/=]{60,}", 0),  # words, times, progress, formats, base64
    "version": (r"v?\d{1,2}\.\d{1,3}\.\d{1,3}(?:[a-z+-].*)?", 0.5),
    "amount": (r"\$[\d.]+|\d+\.\d+|[\d.]+[a-z]{1,3}|\d+[KMGT]i?B", 0.25),
    "number": (r"\d{4,5}|\d{1,4}[-/]\d{1,4}|" + _DIGIT_GROUPS, 0.4),
    "path": (r".*[/\\].*\.\w{1,8}|(?:[~.]{0,2}/|[A-Za-z]:\\).+[/\\].+", 1.0),
    "folder": (r".*\w[/\\].*", 0.5),
    "file": (r"[\w.-]*\.(?:[cChH]|[cm]?[jt]sx?|py[i]?|rs|go|rb|sh|md|rst|txt|json[lc]?|ya?ml|toml|ini|cfg|conf|lock|env"
             r"|log|[ct]sv|xml|html?|s?css|sql|java|kt|swift|[ch]pp|cc|cs|php"
             r"|pdf|docx?|xlsx?|pptx?|png|jpe?g|svg|zip|gz)", 0.7),
    "id": (r"(?=.*\d)[^(]{4,}", 1.0),
    "code": (r"[A-Z]{3}|[A-Z]{5,8}|\d\d[A-Z]|[A-Z]\d\d", 0.3),
    "name": (r".*\w[_.]\w.*|[A-Za-z][a-z]+(?:[A-Z][a-z]+)+|\w+(?:-\w+){3,}", 0.25),
}  # fmt: skip
_SHAPE = re.compile("|".join(f"({pattern})" for pattern, _ in _SHAPES.values()))
_SHAPE_LIST = [(name, weight) for name, (_, weight) in _SHAPES.items()]
_KEY_OF_AN_ID = re.compile(
    r"(?:^|[_-])(?:id|code|number|ref|key|sku|name)s?$|[a-z](?:Id|ID|Code|Number)s?$|^[a-z]+[^su]s$"
)
# A name such as fix-login is shaped like an ordinary word, so it needs backticks or a word that says what it names.
_PLAIN_NAME = re.compile(
    r"(?:\b(branch|tag|repo|bucket|cluster|namespace|pod|service|package|project|channel|queue|named|called) ['`]?|`)"
    r"([A-Za-z]+(?:[/-][A-Za-z]+){1,2})(?![\w/-]|\.\w)"
)
_PERSONAL = re.compile(r"(?i)(?:^|[_-])(?:ssn|cv[vc]2?|pin)$|social[_-]?security")
_SHOUTED = re.compile(r"[A-Z]{2} $|^ [A-Z]{2,}\b")
_SECRET_FIELD = re.compile(r"(?i)pass|pwd|secret|token|key|密|口令")
_EDGE = re.compile(r"^[\w./:@~+=%\\-]{0,300}", re.ASCII)
_ESCAPED_SPACE = re.compile(r"(?<!\\)\\[nrt]")
_ESCAPED_LETTERS = re.compile(r"(?<!\\)(?:\\u(?!00[0-9])[0-9a-fA-F]{4})+")
# A regular expression gives itself away by a class of characters with a count, or by a range of letters in brackets.
_PATTERN_SIGN = re.compile(
    r"\\[dswDSW](?:[*+]|\{\d)|\(\?(?:[:=!]|P?<)|\.[*+]\??[)$\\]"
    r"|\[[\^_.-]{0,3}(?:a-[fz]|A-[FZ]|[01]-9)(?:a-[fz]|A-[FZ]|0-9|\\\w|[^\w\s\]]|_){0,40}+\]"
)
_UNQUOTED_RUN = re.compile(r"[^\s\"'`]+")
_NOT_LABEL = re.compile(r"[^\w-]+")


@remembered(1_500_000)
def shape_of(value: str) -> tuple[str, float]:
    """What kind of value it is, and what that kind is worth. An ordinary word is worth nothing."""
    match = _SHAPE.fullmatch(value)
    return _SHAPE_LIST[match.lastindex - 1] if match and match.lastindex else ("", 0.0)


@remembered(200_000)
def is_private_name(label: str) -> bool:
    """Whether what stands under this name is kept out of the ledger, whatever masking made of it."""
    return is_secret_name(label) or bool(_PERSONAL.search(label))


def field_weight(value: str, key: str) -> float:
    """A value that fills a whole field is more than a word in passing, the more so if the field is named for ids."""
    shape, weight = shape_of(value)
    if key == shape:  # a ledger's own word for it, which says no more than its shape
        return weight
    if shape in ("code", "number") and _KEY_OF_AN_ID.search(key):
        return 1.0
    if shape == "name":
        return 0.6
    if value.isdigit() and not shape:
        return 0.1
    return weight or (0.3 if _KEY_OF_AN_ID.search(key) and len(value) > 1 else 0.1)


def mentions_of(message: Message) -> tuple[Mention, ...]:
    """What the message shows, the weightiest first. Stored outputs count only as far as their previews go."""
    found: tuple[Mention, ...] | None = message.__dict__.get("mentions")
    if found is None:
        weightiest = sorted(_in_parts(message), key=lambda mention: -mention.weight)
        found = message.__dict__["mentions"] = tuple(weightiest[:_PER_MESSAGE])
    return found


def stored_mentions_of(message: Message) -> Iterator[Mention]:
    """What its stored outputs hold, whether or not their previews show it, and where to read them."""
    for stored in message.stored:
        yield Mention(stored.id, STORED_LABEL, "Seen", STORED_WEIGHT)
        for place, value in enumerate(stored.values):
            weight = TIER_WEIGHTS["Seen"] * field_weight(value, "ids") / (1 + place / 20)
            yield Mention(value, shape_of(value)[0] or "value", "Seen", weight)


def without_notices(text: str, message: Message) -> str:
    """The line that names a stored result is turnkeep's, not the tool's."""
    for stored in message.stored:
        text = "\n".join(line for line in text.split("\n") if stored.id not in line)
    return text


def best(mentions: Iterator[Mention], limit: int) -> tuple[Mention, ...]:
    """One mention for each value. One value among fifty of its label is worth less than one that stands alone."""
    distinct: dict[str, Mention] = {}
    for mention in mentions:
        if is_private_name(mention.label):
            continue
        if mention.value not in distinct or distinct[mention.value].weight < mention.weight:
            distinct[mention.value] = mention
    crowds = Counter(mention.label for mention in distinct.values())
    thinned = [
        Mention(v, label, tier, w * min(1, (4 / crowds[label]) ** 0.5)) for v, label, tier, w in distinct.values()
    ]
    return tuple(sorted(thinned, key=lambda mention: -mention.weight)[:limit])


def in_output(text: str, tier: Tier = "Seen") -> Iterator[Mention]:
    """The values in JSON, labelled by their keys, or else in free text."""
    data = as_json(text)
    if data is not None:
        return _in_fields(data, tier)
    if '":' in text[:SCANNED_CHARS]:  # a piece of JSON, whose escapes would cling to the next word
        text = _ESCAPED_SPACE.sub(" ", sample(text))
    return in_text(text, tier, 0.7)


def in_text(text: str, tier: Tier, scale: float = 1.0) -> Iterator[Mention]:
    text = sample(text)
    if tier != "Used":
        text = _without_patterns(text)
    scale *= TIER_WEIGHTS[tier]
    met = set()
    for match in _CANDIDATE.finditer(text):
        value = match[0]
        if value in met or len(value) > MAX_VALUE_CHARS:
            continue
        met.add(value)
        value = value.rstrip(".:@+-,;!?*")
        if ":" in value and "://" not in value:
            value = _LINE_NUMBER.sub("", value)
        if len(value) < 3 or (value.isalpha() and value.islower()):
            continue
        shape, weight = shape_of(value)
        if shape == "code" and value.isalpha() and _is_word_in_capitals(text, match.start(), value, tier):
            continue
        if weight and not text.startswith((MASK, '":') if shape == "name" else MASK, match.end()):
            label = _word_before(text, match.start()) if shape in ("id", "number", "code", "amount", "version") else ""
            if label or shape != "number" or tier == "Used":  # or else, most likely, a line's number
                yield Mention(value, label or shape, tier, weight * scale)
    if tier != "Seen":
        for noun, name in _PLAIN_NAME.findall(text):
            yield Mention(name, noun or "name", tier, 0.6 * scale)


def _without_patterns(text: str) -> str:
    """`text` less its regular expressions, whose pieces are shaped like ids and paths but name nothing."""
    if not _PATTERN_SIGN.search(text):
        return text
    return _UNQUOTED_RUN.sub(_unless_pattern, text)


def _unless_pattern(run: re.Match[str]) -> str:
    return "…" if _PATTERN_SIGN.search(run[0]) else run[0]


def _is_word_in_capitals(text: str, position: int, value: str, tier: Tier) -> bool:
    """Tells WHERE and DO NOT from JFK and QWXZTP. The tokenizer's vocabulary serves as a dictionary."""
    if len(value) > 3:
        return tokens.count(f" {value.lower()}") == 1
    end = position + len(value)
    beside_capitals = _SHOUTED.search(text[max(0, position - 3) : position]) or _SHOUTED.match(text[end : end + 12])
    return tier == "Seen" or bool(beside_capitals or _FILLER.fullmatch(value.lower())) or value in ("NOT", "ALL")


def has_value(text: str) -> bool:
    return any(mention.weight >= TIER_WEIGHTS["Seen"] for mention in in_text(text, "Seen"))


def one_line(text: str) -> str:
    return " ".join(text.split())


def sample(text: str, chars: int = SCANNED_CHARS) -> str:
    """`text` as it may be quoted: masked, encodable, and without the middle if it is very long."""
    if len(text) <= chars:
        return _quotable(text)
    return f"{window(text, 0, chars * 3 // 4)} … {window(text, len(text) - chars // 4, len(text))}"


def window(text: str, start: int, stop: int) -> str:
    """A slice as it may be quoted, without what the cuts left of a word."""
    piece = _quotable(text[start:stop])
    if stop < len(text):
        piece = _EDGE.sub("", piece[::-1])[::-1]
    return _EDGE.sub("", piece) if start else piece


def _quotable(text: str) -> str:
    if "\\u" in text:  # JSON writers often escape all that is not ASCII
        text = _ESCAPED_LETTERS.sub(lambda match: json.loads(f'"{match[0]}"'), text)
    return mask(clean(text))


def as_json(text: str) -> Any:
    if len(text) > 4 * SCANNED_CHARS or not text[:64].lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(text, parse_float=str)  # numbers keep their spelling
    except (ValueError, RecursionError):
        return None


def fields(data: Any) -> Iterator[tuple[str, str]]:
    """Each scalar in JSON, masked, with the nearest key. A key is a value too if it is an id or names a category."""
    stack: list[tuple[str, Any]] = [("", data)]
    while stack:
        key, value = stack.pop()
        if isinstance(value, dict):
            is_table = bool(key) and len(value) > 1 and all(type(item) is int for item in value.values())
            secret = _secret_named(key, value)
            for name, item in reversed(value.items()):
                if secret and name.lower() == "value":
                    name = secret
                is_id = not name.replace("_", "").isalpha() and (sum(map(str.isdigit, name)) > 1 or "/" in name)
                stack += [(key, item), (key, name)] if is_id or (is_table and "_" in name) else [(name, item)]
        elif isinstance(value, list):
            stack += [(key, item) for item in reversed(value)]
        elif value is not None and value != "":
            text = value if isinstance(value, str) else json.dumps(value)
            hidden = 3 < len(text) <= 512 and _SECRET_FIELD.search(key) and MASK in mask(f"{key}={to_text(text)}")
            yield key, MASK if hidden else sample(text)


def _secret_named(key: str, entry: dict[str, Any]) -> str | None:
    """The secret's name, if `entry` is such as {"name": "DB_PASSWORD", "value": ...}."""
    if "value" not in entry and "Value" not in entry:
        return None
    names = (key, *(entry.get(field) for field in ("name", "key", "Name", "Key")))
    return next((name for name in names if isinstance(name, str) and is_secret_name(name[-64:])), None)


def _in_parts(message: Message) -> Iterator[Mention]:
    for part in message.parts:
        if type(part) is Call:
            yield from _in_part(part.arguments, "call")
        elif type(part) is Result:
            yield from _in_part(without_notices(part.text, message), "output")
        elif type(part) is Text:
            yield from _in_part(part.text, message.role)
        elif type(part) is Opaque:
            yield from _in_part(part.text, "output")


@remembered(REMEMBERED_CHARS)
def _in_part(text: str, source: str) -> tuple[Mention, ...]:
    """`source` is "call", "output", or the role of the text's author."""
    if source == "call":
        return best(in_output(text, "Used"), _PER_MESSAGE)
    if source == "output":
        return best(in_output(text), _PER_MESSAGE)
    brevity = max(0.5, min(1.0, _USUAL_CHARS / (len(text) + 1)))  # a pasted log is less the speaker's own
    return best(in_text(text, "Used" if source == "user" and brevity == 1 else "Mentioned", brevity), _PER_MESSAGE)


def _in_fields(data: Any, tier: Tier) -> Iterator[Mention]:
    for key, text in fields(data):
        if is_private_name(key[-64:]):
            continue
        if MASK not in text and _is_one_value(text) and (tier == "Used" or not _PATTERN_SIGN.search(text)):
            weight = field_weight(text, key)
            if len(text) > 2 * text.isascii() and (weight > 0.1 or tier == "Used"):
                label = _NOT_LABEL.sub("_", mask(clean(key)))[:32] or shape_of(text)[0] or "value"
                yield Mention(text, label, tier, weight * TIER_WEIGHTS[tier])
        elif tier == "Used" and len(text) > 400:  # a file's content, not a command
            yield from in_text(text, "Seen")
        else:
            yield from in_text(text, "Mentioned" if tier == "Used" else tier)


def _is_one_value(text: str) -> bool:
    if len(text) > MAX_VALUE_CHARS or not text.isprintable() or "`" in text:
        return False
    if " " in text:
        if _GROUPS.fullmatch(text):
            return True
        return text.startswith(("/", "~/")) and shape_of(text)[0] == "path" and " -" not in text and " /" not in text
    return text.isascii() or len(text) <= 8 or shape_of(text)[0] in ("path", "file", "url")


def _word_before(text: str, position: int) -> str:
    before = text[max(0, position - 32) : position]
    if not before.isascii():
        match = _NAMED_IN_CHINESE.search(before)
        if match:
            return match[1]
    match = _NAMED.search(before)
    if not match or (match.start() and before[match.start() - 1].isalnum()) or _FILLER.fullmatch(match[1].lower()):
        return ""
    return match[1].lower()
