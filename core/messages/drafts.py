"""Checks what a host appends, and turns it into drafts. A batch with one bad message stores nothing."""

import hashlib
from collections.abc import Sequence
from datetime import date
from typing import Any, get_args

from msgspec import Struct, structs

from turnkeep.core.counting.replies import messages_in
from turnkeep.core.counting.usage import Figures, is_usage, usage_of
from turnkeep.core.errors import InvalidArgument, TooLarge
from turnkeep.core.formats import format_named
from turnkeep.core.formats.base import Format, expect
from turnkeep.core.messages.message import MessageKind
from turnkeep.core.messages.parts import Part, Role
from turnkeep.core.values import Json, clean, encode, own

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_BATCH_MESSAGES = 100_000
MAX_ID_CHARS = 256

_TEXT_FIELDS = ("id", "created_at", "turn_id", "peer_id")


class Draft(Struct, frozen=True):
    """A checked message that has no place in a session yet. `fields` are those of Message that the host gave."""

    format: Any
    role: Role
    body: Json
    parts: tuple[Part, ...]
    id: str | None
    digest: str | None
    fields: Json
    usage: Figures | None = None  # of the reply that it ends


def drafts_of(
    messages: Sequence[Any],
    format: str,
    ids: Sequence[str | None] | None = None,
    pinned: bool | str = False,
    created_at: Sequence[Any] | None = None,
    *,
    first_index: int = 0,
    usage: Any = None,
    whole_replies: bool = False,
) -> list[Draft]:
    """A draft for each message, or InvalidArgument with the index of the first bad one.

    `ids` and `created_at` have one entry for each message. `pinned` applies to all. `first_index` is that of the first
    of them in the host's own list. `usage` is that of the last reply, or a list with an entry for each message. With
    `whole_replies`, an entry may be a provider's whole reply, which gives its usage and a draft for each message in it.
    """
    parser = format_named(format)
    if len(messages) > MAX_BATCH_MESSAGES:
        raise TooLarge(f"messages: a batch holds at most {MAX_BATCH_MESSAGES:,}, got {len(messages):,}")
    usages = usage if isinstance(usage, list | tuple) else None
    for name, column in (("ids", ids), ("created_at", created_at), ("usage", usages)):
        if column is not None and (not isinstance(column, list | tuple) or len(column) != len(messages)):
            raise InvalidArgument(f"{name}: expected a list with one for each of the {len(messages)} messages")
    drafts: list[Draft] = []
    for index, message in enumerate(messages):
        given: Json = {"pinned": pinned} if pinned or pinned == "" else {}
        if ids and ids[index] is not None:
            given["id"] = ids[index]
        if created_at and created_at[index] is not None:
            time = created_at[index]
            given["created_at"] = time.isoformat() if isinstance(time, date) else time
        try:
            body = expect(own(message), dict, ())
            made = _drafts(body, parser, given) if whole_replies else [_draft(body, parser, given)]
            if usages and usages[index] is not None:
                _give_usage(made, usages[index])
            drafts += made
        except InvalidArgument as error:
            position = first_index + index
            raise type(error)(f"messages[{position}]: {error.message}", index=position) from None
    if isinstance(pinned, str):
        for draft in drafts[1:]:
            draft.fields["pin_continues"] = True
    if usage is not None and usages is None:
        _give_usage(drafts, usage)
    return drafts


def digest_of(format: str, body: Json) -> str:
    """A hash of what the host sent. It tells a repeated append from another message with the same id."""
    return hashlib.blake2b(encode([format, body], sort_keys=True), digest_size=8).hexdigest()


def _drafts(body: Json, format: Format, given: Json) -> list[Draft]:
    """Those of one message or one whole reply, with any usage that it brings."""
    inner = messages_in(body, format.name)
    if inner is None:
        drafts = [_draft(body, format, given)]
    else:
        drafts = []
        for number, message in enumerate(inner):
            fields = dict(given)
            if number and isinstance(given.get("id"), str):
                fields["id"] = f"{given['id']}.{number}"
            drafts.append(_draft(expect(message, dict, ()), format, fields))
    if body.get("usage") and is_usage(body["usage"]) and any(draft.role == "assistant" for draft in drafts):
        _give_usage(drafts, body["usage"])
    return drafts


def _give_usage(drafts: list[Draft], usage: Any) -> None:
    """Puts it on the assistant's last message."""
    figures = usage_of(usage)
    for index in reversed(range(len(drafts))):
        if drafts[index].role == "assistant":
            drafts[index] = structs.replace(drafts[index], usage=figures)
            return
    if drafts:
        raise InvalidArgument("usage: it goes with a reply, and none of these messages is the assistant's")


def _draft(body: Json, format: Format, given: Json) -> Draft:
    if len(encode(body)) > MAX_MESSAGE_BYTES:
        raise TooLarge(f"the message is over the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
    body, fields = format.take_fields(body, own(given) if given else given)
    role, parts = format.parse(body)
    if not fields:
        return Draft(format.name, role, body, parts, None, None, fields)
    _check(fields, role)
    id = fields.pop("id", None)
    return Draft(format.name, role, body, parts, id, digest_of(format.name, body) if id else None, fields)


def _check(fields: Json, role: Role) -> None:
    """Refuses bad values among turnkeep's own fields, and makes `source_message_ids` a tuple."""
    for name in _TEXT_FIELDS:
        if name in fields:
            value = expect(fields[name], str, (name,))
            if len(value) > MAX_ID_CHARS or clean(value) != value or (name == "id" and not value):
                raise InvalidArgument(f"{name}: expected 1 to {MAX_ID_CHARS} characters of valid Unicode")
    pinned = fields.get("pinned", False)
    is_name = isinstance(pinned, str) and 0 < len(pinned) <= MAX_ID_CHARS and clean(pinned) == pinned
    if not is_name and not isinstance(pinned, bool):
        raise InvalidArgument(f"pinned: expected true, false, or a name of 1 to {MAX_ID_CHARS} characters")
    if "source_message_ids" in fields:
        sources = enumerate(expect(fields["source_message_ids"], list, ("source_message_ids",)))
        fields["source_message_ids"] = tuple(expect(id, str, ("source_message_ids", i)) for i, id in sources)
    kind = fields.get("message_kind")
    if kind is not None and kind not in get_args(MessageKind):
        raise InvalidArgument(f"message_kind: expected one of {', '.join(get_args(MessageKind))}, got {kind!r:.60}")
    if kind == "user_query" and role != "user":
        raise InvalidArgument(f"message_kind: a user_query has the role user, not {role}")
