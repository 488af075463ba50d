"""What the index keeps of messages and memories: their text, masked and cut into passages."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Call, Media, Opaque, Result, Text
from turnkeep.core.search import dates
from turnkeep.core.search.index import MAX_PIECES, Passage, Source
from turnkeep.core.search.terms import terms_of
from turnkeep.core.store.interface import OutputReader
from turnkeep.core.summary.contract import Memory
from turnkeep.core.summary.handovers import handover_in
from turnkeep.core.summary.masking import mask
from turnkeep.core.values import clean

SPEAKER = "_by"
ASKS = "_asks"
REPLY = "_reply"  # the assistant's own words
OUTPUT = "tool output"  # as a speaker
RECALL_TOOLS = frozenset({"read_tool_result", "search_tool_result", "read_history", "search_history"})

_PASSAGE_CHARS = 1500
_NAME_CHARS = 60
_MAX_OPEN_RECALLS = 64
_SEAMS = ("\n", "。", " ", "，", ",")
_LABEL = re.compile(r"(\w[\w.'-]{0,23}(?: \w[\w.'-]{0,23})?)(?:: |：)")
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\[nrt"\\/]){1,1000}')

# What turnkeep or an OpenViking client has put into a prompt. Indexed, it would be recalled again, inside itself.
_RECALLED = re.compile(r"<(/?)(?:generated-record|openviking[-_]context|relevant[-_]memories)\b[^<>]{0,200}>")
# Encoded data: one long run, or lines of the widths that encoders wrap at.
_ENCODED = re.compile(r"(?<![\w+/-])(?:[\w+/-]{1000,}+|(?:[\w+/]{60,76}+(?:\r?\n|(?:\\r)?\\n)){16,}+)", re.ASCII)
_NOT_HEX = re.compile(r"[g-mo-qs-zG-Z]|AAAA")
_KEPT_OF_ENCODED = 40


def of_messages(
    messages: Sequence[Message], results: OutputReader, recalls: tuple[str, ...]
) -> tuple[list[Passage], tuple[str, ...]]:
    """Also takes and returns the ids of the calls to recall tools that have no result yet."""
    waiting = list(recalls)
    passages = [passage for message in messages for passage in _of_message(message, results, waiting)]
    return passages, tuple(waiting[-_MAX_OPEN_RECALLS:])


def of_memories(archive: int, memories: Sequence[Memory], at: float) -> Iterator[Passage]:
    """`at` is when they were made."""
    for piece, memory in enumerate(memories[:MAX_PIECES]):
        ids, text = memory.source_message_ids, _safe(memory.text)
        source = Source(ids[0] if ids else "", memory.date, at=at, memory_type=memory.type, source_message_ids=ids)
        yield Passage(archive, piece, f"{terms_of(text)} {dates.written(memory.date)}", source, text)


def text_of(message: Message) -> str:
    """With a preview for each stored output."""
    return "\n".join(_texts(message, None, []).values())


def _of_message(message: Message, results: OutputReader, recalls: list[str]) -> Iterator[Passage]:
    texts = _texts(message, results, recalls)
    if not texts:
        return
    when, said = message.timestamp, message.text.strip()
    label = _LABEL.match(texts.get(None, "")) if said else None
    marks = [SPEAKER + term for term in terms_of(f"{message.peer_id or ''} {label[1] if label else ''}").split()]
    marks += [ASKS] if said.endswith(("?", "？")) else []
    marks += [REPLY] if said and message.role == "assistant" else []
    is_pinned = message.pinned or message.pin_name is not None
    source = Source(message.id, when, message.role, message.at, pinned=is_pinned, speaker=_speaker(message))
    size = max(_PASSAGE_CHARS, 4 * sum(map(len, texts.values())) // MAX_PIECES)
    pieces = ((id, piece) for id, text in texts.items() for piece in _pieces(text, size))
    for number, (id, piece) in enumerate(pieces):
        terms = " ".join([terms_of(piece), dates.written(when), *marks])
        yield Passage(message.seq, number, terms, replace(source, tool_result_id=id) if id else source, piece)


def _speaker(message: Message) -> str | None:
    """Whose words these are, where the role alone would not say, or would mislead."""
    if message.results:
        return f"{message.role} and {OUTPUT}" if message.text.strip() else OUTPUT
    if handover_in(message):
        return "generated summary"
    name = message.peer_id or message.body.get("name")
    if name and isinstance(name, str) and not message.calls:
        return f"{message.role} {' '.join(_safe(name[:_NAME_CHARS]).split())}"
    return None


def _texts(message: Message, results: OutputReader | None, recalls: list[str]) -> dict[str | None, str]:
    """Under None, what the message itself holds; under its id, each output that was stored aside."""
    texts: dict[str | None, list[str]] = {}
    aside = {stored.result: stored.id for stored in message.stored}
    seen = 0
    for part in message.parts:
        id, text = None, ""
        match part:
            case Opaque() if part.source and part.source.get("type") == "context":
                pass  # OpenViking's record of what was recalled for this message
            case Text() | Opaque():
                text = _without_encoded(_without_recalled(part.text))
            case Media():
                text = part.name
            # Such a call would be the best match for its own words, and its result only repeats what the index has.
            case Call() if part.name in RECALL_TOOLS:
                recalls.append(clean(part.id))
            case Call():
                text = f"{part.name} {_unescaped(_without_encoded(part.arguments))}"
            case Result() if recalls and clean(part.id) in recalls:
                recalls.remove(clean(part.id))
            case Result():
                id, text = aside.get(seen), part.text
                with suppress(Damaged, NotFound):  # then the preview is all that is left
                    text = results.read(results.meta(id)) if id and results else text
                text = _unescaped(_without_encoded(_without_recalled(text)))
        seen += type(part) is Result
        if text and not text.isspace():
            texts.setdefault(id, []).append(text)
    return {id: _safe("\n".join(parts)) for id, parts in texts.items()}


def _without_recalled(text: str) -> str:
    """Blocks may be nested. One that is never closed is only talk of such a block, and stays."""
    opened: list[int] = []
    blocks: list[tuple[int, int]] = []
    for tag in _RECALLED.finditer(text):
        if not tag[1]:
            opened.append(tag.start())
        elif opened:
            blocks.append((opened.pop(), tag.end()))
    kept, at = [], 0
    for start, end in sorted(blocks):
        kept.append(text[at:start])
        at = max(at, end)
    return "".join([*kept, text[at:]])


def _without_encoded(text: str) -> str:
    """Nobody searches for the inside of base64, and every bit of it would be a new term. Its start stays."""

    def start_of(match: re.Match[str]) -> str:
        run = match[0]
        is_list = "\n" in run[:80] or "\\n" in run[:80]
        if is_list and (not _NOT_HEX.search(run) or "_" in run):  # of hashes, or of names
            return run
        return run[:_KEPT_OF_ENCODED] + ("\n" if is_list else "")

    return _ENCODED.sub(start_of, text)


def _unescaped(text: str) -> str:
    """In JSON, `\\n` would join two words, and `\\u4e2d` hide one. It is masked both as it stands and as it reads."""
    if "\\" not in text or not text.lstrip().startswith(("{", "[", '"')):
        return text
    return _ESCAPE.sub(lambda escapes: str(json.loads(f'"{escapes[0]}"')), mask(text))


def _safe(text: str) -> str:
    return mask(clean(text))


def _pieces(text: str, size: int) -> Iterator[str]:
    """They join to give `text` again."""
    start = 0
    while len(text) - start > size:
        seams = (text.rfind(seam, start + size // 2, start + size) for seam in _SEAMS)
        end = next((at + 1 for at in seams if at >= 0), start + size)
        yield text[start:end]
        start = end
    yield text[start:]
