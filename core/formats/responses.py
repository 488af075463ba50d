"""OpenAI's Responses API, where each message, call, output and piece of reasoning is an item of its own.

An item that the model made is tied by its id to the reasoning before it, and is refused with that id if the reasoning
is missing. So when reasoning is not sent, the items after it lose their ids, or are rebuilt as kinds that need none.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from turnkeep.core.formats.base import (
    NAMELESS,
    Format,
    Link,
    Piece,
    expect,
    field_sets,
    free_text,
    joined_content,
    object_text,
    opaque,
    placeholder,
    result_text,
    text_at,
)
from turnkeep.core.formats.hosted import unhosted
from turnkeep.core.formats.images import usable_url, with_usable_images
from turnkeep.core.formats.parsing import (
    block_type,
    content_parts,
    mixed_up,
    optional_text,
    output_of,
    refuse_other_formats,
    required_text,
    role_of,
)
from turnkeep.core.formats.replayed import replayed_item
from turnkeep.core.formats.response_kinds import (
    ID_OPTIONAL,
    TEXT_CALLS,
    TEXT_OUTPUTS,
    answer_kind,
    id_key,
    is_call,
    is_output,
    is_reference,
)
from turnkeep.core.messages.parts import Call, Extra, Media, Opaque, Part, Reasoning, Result, Role, Text
from turnkeep.core.values import Json, Path, to_text

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_SETTINGS = (
    "additional_tools",
    "configuration_update",
    "compaction_trigger",
    "reasoning_deadline",
    "current_time_reminder",
)

_BOOKKEEPING = ("type", "id", "call_id", "approval_request_id", "status", "execution", "provider_data", "pinned")


class Responses(Format):
    """A reply is a run of items. Those that the host must answer are calls, and all others are kept as they are."""

    name = "responses"
    title = "OpenAI Responses items"
    own_blocks = ("input_text", "output_text", "input_image", "input_file")
    usable_id = re.compile(r"[!-~]{1,64}")
    itemised = True
    known_fields = field_sets(
        "type id status provider_data pinned created_at",
        message="role content phase",
        function_call="call_id name namespace caller arguments",
        custom_tool_call="call_id name namespace caller input",
        function_call_output="call_id name namespace caller output",
        custom_tool_call_output="call_id name namespace caller output",
        input_text="text",
        output_text="text",
        refusal="refusal",
        input_image="image_url file_id detail",
        input_file="file_data file_url file_id filename detail",
    )
    sent_fields = field_sets(
        "type id status provider_data",  # the Agents SDK reads `provider_data`, and takes it out
        message="role content phase",
        function_call="call_id name namespace caller async arguments",
        custom_tool_call="call_id name namespace caller async input",
        function_call_output="call_id name namespace caller output",
        custom_tool_call_output="call_id name namespace caller output",
        reasoning="summary content encrypted_content signature format",  # the last two are OpenRouter's
        input_text="text prompt_cache_breakpoint cache_control",
        output_text="text annotations logprobs",
    )
    unsent = frozenset({"created_by", "pinned", "created_at", "timestamp", "metadata"})

    def tool_schema(self, name: str, description: str | None, parameters: Json) -> Json:
        return {"type": "function", "name": name, "description": description, "parameters": parameters, "strict": False}

    def message_with_call(self, call: Json) -> Json:
        return call  # a call is an item of its own

    def read(self, body: Json) -> tuple[Role, tuple[Part, ...]]:
        refuse_other_formats(body, self.name)
        kind = optional_text(body, "type") or "message"
        optional_text(body, "id")
        if is_reference(body):
            return "assistant", opaque(body)
        if kind == "message":
            return role_of(body, _ROLES), content_parts(body.get("content"), ("content",), _block)
        if kind == "reasoning":
            data = body.get("provider_data")  # where the Agents SDK keeps Anthropic's signed thinking
            signed = isinstance(data, dict) and bool(data.get("thinking_blocks"))
            return "assistant", (Reasoning(_thoughts(body), (), signed, body),)
        if is_output(body):
            return "tool", (_result(body),)
        if is_call(body):
            return "assistant", (_call(body),)
        if kind == "image_generation_call":
            return "assistant", (Media("image", source=body),)
        block_type(body, (), self.name)
        return "system" if kind in _SETTINGS else "assistant", opaque(body)

    def render(self, pieces: Sequence[Piece]) -> list[Json]:
        items = self._items(pieces)
        sources = [part.source for piece in pieces for part in piece.parts if type(part) is Opaque and part.source]
        if _programs(items) < _programs(sources):  # one became text with the loss of its reasoning, so all must
            return self._items([unhosted(piece, self) for piece in pieces])
        return items

    def _items(self, pieces: Sequence[Piece]) -> list[Json]:
        results = {part.id: part for piece in pieces for part in piece.parts if type(part) is Result}
        kinds: dict[str, str] = {}  # of the output that each call needs
        items: list[Json] = []
        thoughts: list[Json] = []  # sent only once the item that they came with follows
        linked = True  # the reasoning before this item, if there was any, is sent
        for piece in pieces:
            if piece.role != "assistant":
                items += _build_input(piece, kinds)
            elif piece.body == {} or (piece.body and piece.body.get("type") == "reasoning"):
                linked = bool(piece.body and piece.intact and not piece.repeated) and (linked or not thoughts)
                thoughts.append(piece.body)
            else:
                reply = _build_reply(piece, results, linked and not piece.repeated)
                if thoughts and not (linked and reply and _same_item(reply[0], piece.body)):
                    linked, thoughts = False, []
                    reply = _build_reply(piece, results, linked)
                kinds |= {item[id_key(item)]: answer_kind(item["type"]) for item in reply if is_call(item)}
                items += thoughts + reply
                thoughts = []
        return items

    def sendable(self, body: Json) -> Json:
        body = replayed_item(body)
        if body.get("type") in TEXT_OUTPUTS:
            return with_usable_images(super().sendable(body), "output")
        return with_usable_images(super().sendable(body))

    def merge(self, earlier: Json, later: Json) -> Json | None:
        role = later.get("role")
        if earlier.get("role") != role or "content" not in earlier or "content" not in later:
            return None
        if role == "user":
            return {"role": role, "content": joined_content(earlier["content"], later["content"], "input_text")}
        # A reply in any other shape may be tied to reasoning.
        if role == "assistant" and all(len(item) == 2 and type(item["content"]) is str for item in (earlier, later)):
            return {"role": role, "content": joined_content(earlier["content"], later["content"], "") or ""}
        return None

    def link(self, block: Json) -> Link:
        if block.get("type") == "program":
            return Link(starts=text_at(block, "call_id"))
        if block.get("type") == "program_output":
            return Link(ends=text_at(block, "call_id"))
        return Link(caller=text_at(block.get("caller"), "caller_id"))

    def runs_on(self, part: Call | Result) -> bool:
        source = part.source or {}
        return source.get("async") is True and source.get("type") in TEXT_CALLS

    def item_id(self, body: Json) -> str | None:
        # Clients of other providers fill in one stand-in id, such as "__fake_id__", and take it out again.
        id: str | None = body.get("id")
        return id if id and not id.startswith("_") and not is_output(body) else None

    def unlinked(self, body: Json) -> Json:
        optional = (body.get("type") or "message") in ("message", *ID_OPTIONAL) and not is_reference(body)
        return _without_id(body) if optional and self.item_id(body) else body

    def same_reply(self, earlier: Json, later: Json) -> bool:
        # A tool that the provider ran itself is followed by what the model made of it.
        return earlier.get("type") not in (None, "message", "item_reference") and not is_call(earlier)


def _block(block: Any, path: Path) -> Iterator[Part]:
    kind = block_type(block, path, "responses")
    match kind:
        case "input_text" | "output_text":
            yield Text(required_text(block, "text", path), block)
        case "input_image" | "computer_screenshot":
            yield Media("image", optional_text(block, "image_url", path), source=block)
        case "input_file":
            url = optional_text(block, "file_data", path) or optional_text(block, "file_url", path)
            yield Media("file", url, optional_text(block, "filename", path), block)
        case "input_audio":
            yield Media("audio", source=block)
        case "refusal":
            yield Opaque(required_text(block, "refusal", path), block)
        case "text" | "thinking" | "redacted_thinking" | "document":
            raise mixed_up(path, f"a block of type {kind}", "openai" if kind == "text" else "anthropic")
        case _:
            yield from opaque(block)


def _thoughts(item: Json) -> str:
    return "\n".join(
        optional_text(expect(block, dict, (key, index)), "text", (key, index))
        for key in ("summary", "content")
        for index, block in enumerate(expect(item.get(key) or [], list, (key,)))
    )


def _payload(item: Json) -> tuple[Opaque | Media, ...]:
    return opaque({key: value for key, value in item.items() if key not in _BOOKKEEPING})


def _call(item: Json) -> Call:
    kind, id = item["type"], required_text(item, id_key(item))
    if kind not in TEXT_CALLS:
        return Call(id, kind.removesuffix("_call"), placeholder(_payload(item)[0]), item)
    text = required_text(item, TEXT_CALLS[kind])
    arguments = object_text(text) if kind == "function_call" else to_text({"input": text})
    return Call(id, required_text(item, "name") or NAMELESS, arguments, item)


def _result(item: Json) -> Result:
    kind, output = item["type"], item.get("output")
    attachments: tuple[Media | Opaque, ...] = ()
    slots: tuple[Path, ...] = ()
    if kind == "shell_call_output":
        streams: dict[Path, str] = {
            ("output", index, key): optional_text(run, key, ("output", index))
            for index, run in enumerate(expect(output, list, ("output",)))
            for key in ("stdout", "stderr")
            if expect(run, dict, ("output", index)).get(key) is not None  # a preview leaves some of them blank
        }
        text, slots = "\n".join(streams.values()), tuple(streams)
    elif kind == "computer_call_output":
        text, _, attachments = output_of([output], ("output",), _block)
    elif kind in TEXT_OUTPUTS and not isinstance(output, dict):
        text, slots, attachments = output_of(output, ("output",), _block)
    else:
        words, *blobs = _payload(item)
        text, attachments = placeholder(words), tuple(blobs)
    id, name = optional_text(item, id_key(item)), optional_text(item, "name")
    return Result(id, text, slots, name, item.get("status") == "failed", attachments, source=item)


def _programs(items: list[Json]) -> int:
    """How many of the items are programs, or their outputs."""
    return len([item for item in items if item.get("type") in ("program", "program_output")])


def _same_item(item: Json, body: Json | None) -> bool:
    return body is None or all(item.get(key) == body.get(key) for key in ("type", "id"))


def _build_reply(piece: Piece, results: dict[str, Result], keep_id: bool) -> list[Json]:
    """The items for one piece of a reply. Without `keep_id`, none has the id that tied it to its reasoning."""
    body = piece.body or {}
    calls = [_build_call(part, results.get(part.id), keep_id) for part in piece.parts if type(part) is Call]
    said = [part for part in piece.parts if isinstance(part, Text | Media | Opaque) and part.source != {}]
    is_message = body.get("role") == "assistant"
    if calls and body:
        return calls
    if (keep_id or "id" not in body) and (piece.intact or (is_message and _is_blank(body))):
        return [body]
    if piece.intact and body.get("type") in ID_OPTIONAL:
        return [_without_id(body)]
    if not said:
        return calls
    text = "\n".join(map(placeholder, said))
    if is_message and keep_id and "id" in body:
        return [{**body, "content": [{"type": "output_text", "text": text, "annotations": []}]}]
    phase = {"phase": body["phase"]} if is_message and "phase" in body else {}
    return [{"role": "assistant", "content": text, **phase}, *calls]


def _is_blank(message: Json) -> bool:
    parts = content_parts(message["content"], (), _block)
    return len(parts) == 1 and type(parts[0]) is Text and not parts[0].text


def _without_id(item: Json) -> Json:
    return {key: value for key, value in item.items() if key != "id"}


def _build_call(call: Call, result: Result | None, keep_id: bool) -> Json:
    """A call that cannot be sent as it was, or whose output cannot, becomes a function call."""
    source = call.source
    if source and _can_pair(source, result):
        kind = source["type"]
        item = {**source, id_key(source): call.id}
        unchanged = _call(source).arguments == call.arguments
        if kind in TEXT_CALLS:
            item["name"] = call.name
            if kind == "function_call":
                item["arguments"] = call.arguments
            elif not unchanged:
                item["input"] = free_text(call.arguments)
        if unchanged or kind in TEXT_CALLS:
            if keep_id or "id" not in item or id_key(item) == "id":
                return item
            if kind in ID_OPTIONAL:
                return _without_id(item)
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments or "{}"}


def _can_pair(call: Json, result: Result | None) -> bool:
    """Whether `result` can be sent as the kind of output that this kind of call needs."""
    if call["type"] in TEXT_CALLS:
        return True
    if not result or not result.source or result.source["type"] != answer_kind(call["type"]):
        return False
    if result.source["type"] == "computer_call_output" and not all(map(_is_usable, result.attachments)):
        return False  # it can hold nothing but a screenshot
    return result.source["type"] in (*TEXT_OUTPUTS, "shell_call_output") or _is_whole(result)


def _is_usable(attachment: Media | Opaque) -> bool:
    return type(attachment) is not Media or usable_url(attachment.url) == attachment.url


def _is_whole(result: Result) -> bool:
    return result.source is not None and replace(_result(result.source), id=result.id) == result


def _build_input(piece: Piece, kinds: dict[str, str]) -> list[Json]:
    """The items for a piece that is not the model's. `kinds` has the output that each call of this unit needs."""
    if piece.role == "tool":
        results = (part for part in piece.parts if type(part) is Result)
        return [_build_result(result, kinds.get(result.id) or _late_kind(result)) for result in results]
    body = piece.body or {"role": piece.role}
    if not piece.intact:
        fields = body if body.get("type") in (None, "message") else {"role": piece.role}
        body = {**fields, "content": _build_content(piece.parts, piece.role)}
    return [_without_id(body) if piece.repeated else body]


def _late_kind(result: Result) -> str:
    """The kind of an output whose asynchronous call stands in an earlier unit."""
    if text_at(result.source, "type") == "custom_tool_call_output":
        return "custom_tool_call_output"
    return "function_call_output"


def _build_result(result: Result, kind: str) -> Json:
    source = result.source
    if not source or source["type"] != kind:
        source = {"type": kind}
        result = replace(
            result, attachments=tuple(replace(a, source=None) for a in result.attachments if a.source != {})
        )
    elif _is_whole(result) and (kind not in TEXT_OUTPUTS or isinstance(source.get("output"), str | list)):
        return {**source, id_key(source): result.id}
    output: Any = result_text(result)
    if kind == "shell_call_output":
        output = [{**(source["output"] or [{}])[-1], "stdout": output, "stderr": ""}]
    elif result.attachments and kind in ("function_call_output", "custom_tool_call_output"):
        output = _build_content([Text(result.text), *result.attachments], "user")
    return {**source, id_key(source): result.id, "output": output}


def _build_content(parts: Sequence[Part], role: Role) -> str | list[Json]:
    blocks = list(filter(None, (_build_block(part, role) for part in parts)))
    return blocks[0]["text"] if len(blocks) == 1 and blocks[0].keys() == {"type", "text"} else blocks or ""


def _build_block(part: Part, role: Role) -> Json | None:
    match part:
        case Text():
            return {**(part.source or {}), "type": "input_text", "text": part.text} if part.text else None
        case Call() | Result() | Reasoning() | Extra():
            return None
        case _ if part.source is not None:
            return part.source
        case Media(kind="image") if part.url and role == "user":
            return {"type": "input_image", "image_url": part.url, "detail": "auto"}
        case Media(kind="file") if part.url.startswith("data:") and role == "user":
            return {"type": "input_file", "file_data": part.url, "filename": part.name or "file.pdf"}
        case Media(kind="file") if part.url.startswith(("https://", "http://")) and role == "user":
            return {"type": "input_file", "file_url": part.url}
        case _:
            return {"type": "input_text", "text": placeholder(part)}
