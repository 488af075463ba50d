"""What the index keeps of messages and memories: their text, masked and cut into passages."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.messages import Message
from turnkeep.core.parts import Call, Media, Opaque, Result, Text
from turnkeep.core.store.index import MAX_PIECES, Passage, Source
from turnkeep.core.store.tool_results import ToolResults
from turnkeep.core.summary.contract import Memory
from turnkeep.core.summary.masking import mask
from turnkeep.core.values import clean
from turnkeep.search import dates
from turnkeep.search.terms import terms_of

# A call to one would be the best match for its own words, and its result only repeats what the index has.
RECALL_TOOLS = frozenset({"search_history", "read_history", "search_tool_result", "read_tool_result"})
SPEAKER = "_by"
ASKS = "_asks"

_PASSAGE_CHARS = 1500
_MAX_OPEN_RECALLS = 64
_SEAMS = ("\n", "。", " ", "，", ",")
_LABEL = re.compile(r"(\w[\w.'-]{0,23}(?: \w[\w.'-]{0,23})?)(?:: |：)")
_ESCAPE = re.compile(r'\\(?:u([0-9a-fA-F]{4})|([nrt"\\/]))')
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}


def of_messages(
    messages: Sequence[Message], results: ToolResults, recalls: tuple[str, ...]
) -> tuple[list[Passage], tuple[str, ...]]:
    """Also takes and returns the ids of the calls to recall tools that have no result yet."""
    waiting = list(recalls)
    passages = [passage for message in messages for passage in _of_message(message, results, waiting)]
    return passages, tuple(waiting[-_MAX_OPEN_RECALLS:])


def of_memories(archive: int, memories: Sequence[Memory]) -> Iterator[Passage]:
    for piece, memory in enumerate(memories[:MAX_PIECES]):
        ids, text = memory.source_message_ids, _safe(memory.text)
        source = Source(ids[0] if ids else "", memory.date, memory_type=memory.type, source_message_ids=ids)
        yield Passage(archive, piece, f"{terms_of(text)} {dates.written(memory.date)}", source, text)


def _of_message(message: Message, results: ToolResults, recalls: list[str]) -> Iterator[Passage]:
    texts = {id: _safe("\n".join(texts)) for id, texts in _texts(message, results, recalls).items()}
    if not texts:
        return
    when, said = message.timestamp, message.text.strip()
    label = _LABEL.match(texts.get(None, "")) if said else None
    marks = [SPEAKER + term for term in terms_of(f"{message.peer_id or ''} {label[1] if label else ''}").split()]
    marks += [ASKS] if said.endswith(("?", "？")) else []
    size = max(_PASSAGE_CHARS, 4 * sum(map(len, texts.values())) // MAX_PIECES)
    pieces = ((id, piece) for id, text in texts.items() for piece in _pieces(text, size))
    for number, (id, piece) in enumerate(pieces):
        terms = " ".join([terms_of(piece), dates.written(when), *marks])
        yield Passage(message.seq, number, terms, Source(message.id, when, message.role, message.at, id), piece)


def _texts(message: Message, results: ToolResults, recalls: list[str]) -> dict[str | None, list[str]]:
    """Under None, what the message itself holds; under its id, each output that was stored aside."""
    texts: dict[str | None, list[str]] = {}
    aside = {stored.result: stored.id for stored in message.stored}
    seen = 0
    for part in message.parts:
        id, text = None, ""
        match part:
            case Text() | Opaque():
                text = part.text
            case Media():
                text = part.name
            case Call() if part.name in RECALL_TOOLS:
                recalls.append(part.id)
            case Call():
                text = f"{part.name} {_unescaped(part.arguments)}"
            case Result() if part.id in recalls:
                recalls.remove(part.id)
            case Result():
                id, text = aside.get(seen), part.text
                with suppress(Damaged, NotFound):  # then the preview is all that is left
                    text = results.read(results.meta(id)) if id else text
                text = _unescaped(text)
        seen += type(part) is Result
        if text and not text.isspace():
            texts.setdefault(id, []).append(text)
    return texts


def _unescaped(text: str) -> str:
    """In JSON, `\\n` would join two words, and `\\u4e2d` hide one. Masking needs the quotes as they were."""
    if "\\" not in text or not text.lstrip().startswith(("{", "[", '"')):
        return text
    return _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else _ESCAPED.get(m[2], m[2]), mask(text))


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
