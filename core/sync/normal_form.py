"""What makes two messages the same, whoever wrote them down and in whichever format.

A message is reduced to *marks*: a hash for what its author said, one for each call, and one for each result. Formats
divide these among messages differently, but keep their order, so a conversation is one chain of marks in all of them.

A mark leaves out what clients rewrite between requests: cache marks, a string against a list of one text block, the
spacing and key order of arguments, white space at the ends, reasoning, nulls and bookkeeping fields. So a message that
is only reasoning has no marks.
"""

import hashlib
from typing import Any

from msgspec import Struct

from turnkeep.core.formats.base import arguments_object, is_shown, text_at
from turnkeep.core.messages.message import Message, infer_kind
from turnkeep.core.messages.parts import Call, Media, Opaque, Part, Result, Role, Text
from turnkeep.core.values import Json, encode

_BOOKKEEPING = frozenset({"cache_control", "id", "status", "provider_data", "provider_specific_fields"})
_REASONING_ITEM = "rs_"  # how the id of one begins


class Form(Struct, frozen=True):
    """A message in normal form."""

    marks: tuple[bytes, ...]
    role: Role
    is_query: bool = False
    uses_tools: bool = False  # it holds a call or a result
    words: str = ""  # of a reply
    item_id: str | None = None  # the provider's own
    is_reference: bool = False  # it only names the item of that id, which the provider has kept
    is_apart: bool = False  # a named pin, which the host keeps beside its list and need not resend


def stored_form(message: Message) -> Form:
    """`message` is as it was appended, with its stored outputs put back."""
    form = form_of(message.role, message.parts, message.body)
    if message.pin_name and not form.uses_tools:
        return Form(form.marks, form.role, is_apart=True)
    return form


def form_of(role: Role, parts: tuple[Part, ...], body: Json) -> Form:
    item_id = body.get("id") if isinstance(body.get("id"), str) else None
    if item_id and (body.get("type") == "item_reference" or len(body) == 1):
        if item_id.startswith(_REASONING_ITEM):
            return Form((), role, item_id=item_id)
        return Form((_mark("reference", item_id),), role, item_id=item_id, is_reference=True)

    texts = [part.text.strip() for part in parts if type(part) is Text]
    words = "\n".join(filter(None, texts))
    attached = [_attachment(part) for part in parts if isinstance(part, Media | Opaque) and is_shown(part)]
    calls = [_call(part) for part in parts if type(part) is Call]
    results = [_result(part) for part in parts if type(part) is Result]
    said = []
    sound_id = text_at(body.get("audio"), "id")
    if sound_id and not body.get("content"):  # a spoken reply comes back without its transcript
        said.append(_mark(role, sound_id))
    elif words or attached or (role != "assistant" and body and not results):
        said.append(_mark(role, words, attached))
    if role == "assistant":
        return Form((*said, *calls, *results), role, False, bool(calls or results), words, item_id)
    is_query = bool(said) and infer_kind(role, parts) == "user_query"
    return Form((*calls, *results, *said), role, is_query, bool(calls or results))


def _mark(*values: Any) -> bytes:
    return hashlib.blake2b(encode(values, sort_keys=True), digest_size=16).digest()


def _call(call: Call) -> bytes:
    return _mark("call", call.id, call.name, arguments_object(call.arguments))


def _result(result: Result) -> bytes:
    attached = [_attachment(part) for part in result.attachments if is_shown(part)]
    return _mark("result", result.id, result.text.strip(), attached)


def _attachment(part: Media | Opaque) -> Any:
    if isinstance(part, Media) and part.url:
        return part.url
    block = part.source or {}
    return _without_nulls({key: value for key, value in block.items() if key not in _BOOKKEEPING})


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
