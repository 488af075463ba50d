"""Messages of any format as rows of plain text, so that the page parses none of them.

A browser's JSON parser would round a long number, and the page would have to know every format.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from turnkeep.core.context.fences import fenced
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FORMATS
from turnkeep.core.messages.message import Message, StoredOutput, infer_kind
from turnkeep.core.messages.parts import Call, Extra, Media, Opaque, Part, Reasoning, Result, Text
from turnkeep.core.operations.placement import Placement
from turnkeep.core.redaction.fingerprints import REDACTED
from turnkeep.core.values import Json, cleaned, encode, to_text

# A picture is shown only if the message holds it. Fetching a link would tell its owner who is looking.
_INLINE_PICTURE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,")
_AROUND_RECORDS = re.compile(r"(?<=\n</generated-record>)\n+|\n\n(?=<generated-record>\n)")
_MAX_LINK_CHARS = 300


def stored_row(message: Message) -> Json:
    """A message of the history."""
    pieces = list(_pieces(message.parts, message.stored))
    if not message.body:
        pieces = [{"kind": "reasoning", "text": "", "label": "Reasoning only, which is dropped once it is covered"}]
    tags = []
    if message.pinned:
        tags.append(f"pinned: {message.pin_name}" if message.pin_name else "pinned")
    if message.digest == REDACTED:
        tags.append("redacted")
    row = _row("tool" if message.kind == "tool_transport" else message.role, pieces, tags)
    return row | {
        "seq": message.seq,
        "tokens": message.tokens,
        "usage": message.usage,
        "is_named_pin": message.pin_name is not None,
        "has_recall": bool(message.recalled),
    }


def context_rows(placement: Placement) -> list[Json]:
    """What a context holds, in order. A field that a host gets beside the messages comes first, under its own name."""
    format = FORMATS[placement.format]
    records = [("overview", placement.overview), ("checkpoint", placement.checkpoint)]
    records += [("recalled", block.lines[0].text) for block in placement.blocks]
    rows = []
    if placement.system:
        _, parts = format.parse({"role": "user", "content": placement.system})
        rows.append(_row("system", list(_pieces(parts)), ["own field"]))
    if placement.overview and not format.for_provider:
        rows.append(_row("overview", [{"kind": "text", "text": placement.overview}], ["own field"]))
    for body in placement.messages:
        try:
            role, parts = format.parse(body if format.for_provider else {"role": body["role"], "parts": body["parts"]})
        except InvalidArgument:
            role, parts = "assistant", (Opaque(to_text(body)),)
        tags = _records_in(parts, records)
        if body.get("message_kind") == "checkpoint":
            tags = ["checkpoint"]
        is_transport = infer_kind(role, parts) == "tool_transport"
        rows.append(_row("tool" if is_transport else role, list(_pieces(parts)), tags))
    return rows


def payload(placement: Placement) -> str:
    """The fields of the context that go to a model, as JSON."""
    fields: Json = {}
    if placement.system is not None:
        fields["system"] = placement.system
    if not FORMATS[placement.format].for_provider:
        fields["latest_archive_overview"] = placement.overview
    fields["messages"] = placement.messages
    return msgspec.json.format(encode(cleaned(fields)), indent=2).decode()


def _row(role: str, pieces: list[Json], tags: list[str]) -> Json:
    return {"role": role, "tags": tags, "pieces": pieces or [{"kind": "text", "text": "", "label": "Empty"}]}


def _records_in(parts: Sequence[Part], records: Sequence[tuple[str, str]]) -> list[str]:
    """The names of those records that stand, fenced, among `parts`."""
    texts = [part.text for part in parts if isinstance(part, Text) and "<generated-record>" in part.text]
    if not texts:
        return []
    found = []
    for name, record in records:
        inside = fenced("generated-record", "", record).split("\n")[2:-1]
        if record and name not in found and any("\n".join(inside) in text for text in texts):
            found.append(name)
    return found


def _pieces(parts: Iterable[Part], stored: Sequence[StoredOutput] = ()) -> Iterator[Json]:
    outputs = {output.result: {"id": output.id, "chars": output.chars} for output in stored}
    results = 0
    for part in parts:
        match part:
            case Text():
                if part.thought:
                    yield {"kind": "reasoning", "text": part.thought, "label": "Reasoning"}
                # The user's own words may be joined to a record, and must not be folded away with it.
                for text in _AROUND_RECORDS.split(part.text):
                    if text.strip():
                        yield {"kind": "text", "text": text}
            case Call():
                yield {"kind": "call", "text": f"{part.name} {part.arguments}"}
            case Result():
                label = "Error" if part.is_error else None
                yield {"kind": "result", "text": part.text, "label": label, "output": outputs.get(results)}
                yield from _pieces(part.attachments)
                results += 1
            case Reasoning():
                label = "Reasoning" if part.text.strip() else "Reasoning that the provider does not show"
                yield {"kind": "reasoning", "text": part.text, "label": label}
            case Media() if part.source != {}:
                yield _attachment(part)
            case Opaque():
                yield {"kind": "result", "text": part.text, "label": "The provider's own block"}
            case Extra():
                yield {"kind": "result", "text": part.text, "label": "Other fields"}


def _attachment(media: Media) -> Json:
    label = f"{media.kind.capitalize()} {media.name}".strip()
    if _INLINE_PICTURE.match(media.url):
        return {"kind": "picture", "text": "", "label": label, "url": media.url}
    if media.url.startswith("data:"):
        return {"kind": "text", "text": "", "label": f"{label}: {len(media.url):,} characters of inline data"}
    return {"kind": "text", "text": media.url[:_MAX_LINK_CHARS], "label": f"{label}, not fetched"}
