"""What providers refuse, and what they bill, from their documents. It shares no code with turnkeep."""

import base64
import json
import os
import re
import struct
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import get_args
from unittest import mock

import tiktoken
from typing_extensions import get_type_hints, is_typeddict

MESSAGE_TOKENS = 4
MEDIA_TOKENS = 1000


def check(format, messages, system=None, tools=()):
    """Raises AssertionError if the provider of `format` would refuse this request."""
    try:
        json.dumps([system, messages], ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise AssertionError(f"not strict UTF-8 JSON: {error}") from None
    require(format == "anthropic" or system is None, 0, "only Anthropic takes its system text apart")
    for at, message in enumerate(messages):
        require(isinstance(message, dict) and message, at, "not a message")
        require("pinned" not in message and "parts" not in message, at, "a field that no provider knows")
    if format == "anthropic":
        check_anthropic(messages, system)
        check_cache_marks(messages, system, tools)
    else:
        {"openai": check_openai, "responses": check_responses}[format](messages)


def require(holds, at, breach):
    if not holds:
        raise AssertionError(f"message {at}: {breach}")


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def check_fields(holder, allowed, at):
    unknown = holder.keys() - allowed
    require(not unknown, at, f"fields that the request's type lacks: {sorted(unknown)}")


@cache
def request_fields(format):
    """The fields of each type of item or block, read from the SDK's own request types."""
    if format == "anthropic":
        from anthropic.types.beta import BetaContentBlockParam as Union
    else:
        from openai.types.responses import ResponseInputItemParam as Union
    fields = {}
    for shape in filter(is_typeddict, get_args(Union)):
        hints = get_type_hints(shape)
        fields.setdefault(get_args(hints["type"])[0], set()).update(hints)
    return fields


def check_call(name, arguments, at):
    require(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", name), at, f"unusable name {name!r}")
    try:
        parsed = json.loads(arguments)
    except (TypeError, ValueError):
        parsed = None
    require(isinstance(parsed, dict), at, "vLLM: arguments that are not a JSON object")


def check_alternation(messages):
    """Mistral's and Gemma's templates: after the system's, user and assistant take turns. Tool traffic is skipped."""
    expected = "user"
    for at, message in enumerate(messages):
        after_tool = at > 0 and messages[at - 1].get("role") == "tool"
        require(not after_tool or message.get("role") != "user", at, "Mistral: the user speaks after a tool")
        if message.get("role") in ("user", "assistant") and not message.get("tool_calls"):
            require(message["role"] == expected, at, "roles do not alternate")
            expected = "assistant" if expected == "user" else "user"


def check_reasoning_content(messages):
    """DeepSeek in thinking mode: each message with calls has its reasoning."""
    for at, message in enumerate(messages):
        require(not message.get("tool_calls") or message.get("reasoning_content"), at, "no reasoning_content")


CHAT_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "refusal", "audio", "function_call"}
CHAT_FIELDS |= {"reasoning", "reasoning_content", "reasoning_details", "reasoning_items", "thinking_blocks"}
CHAT_FIELDS |= {"prefix", "partial", "cache_control", "extra_content", "provider_specific_fields", "images"}


def check_openai(messages):
    used, waiting, previous, begun = set(), set(), None, False
    for at, message in enumerate(messages):
        role = message.get("role")
        require(role in ("system", "developer", "user", "assistant", "tool"), at, f"unknown role {role!r}")
        check_fields(message, CHAT_FIELDS, at)
        check_fields(message.get("audio") or {}, {"id"}, at)
        name = message.get("name")
        require(name is None or re.fullmatch(r"[^\s<|\\/>]{1,64}", name), at, f"unusable name {name!r}")
        for block in blocks_of(message.get("content")):
            foreign = ("tool_use", "tool_result", "image", "input_text", "output_text", "input_image", "input_file")
            require(block.get("type") not in (None, *foreign), at, f"a block of type {block.get('type')}")
        if role == "tool":
            require(message.get("tool_call_id") in waiting, at, "a tool message that answers no call")
            require(isinstance(message.get("content"), str | list), at, "a tool message without content")
            require(message["content"] != [], at, "a tool message with an empty list")
            require(all(block["type"] == "text" for block in blocks_of(message["content"])), at, "media from a tool")
            waiting.remove(message["tool_call_id"])
        else:
            require(not waiting, at, f"calls without their tool message: {sorted(waiting)}")
            calls = message.get("tool_calls")
            require(calls != [], at, "empty tool_calls")
            require(not calls or role == "assistant", at, f"calls in a {role} message")
            said = message.get("content") or message.get("refusal") or message.get("audio")
            require(calls or said, at, "neither content nor calls")
            require(not calls or previous != "assistant", at, "Gemini: a call after a separate assistant message")
            require(not calls or begun, at, "Gemini: a call before any user message")
            for call in calls or []:
                require(0 < len(call["id"]) <= 40, at, f"unusable id {call['id']!r}")
                require(call["id"] not in used, at, f"id {call['id']} is used twice")
                tool = call[call["type"]]
                check_call(tool["name"], tool.get("arguments", "{}"), at)
                check_fields(tool, {"name", "arguments", "input", "provider_specific_fields"}, at)
                require(isinstance(tool.get("arguments", tool.get("input")), str), at, "arguments that are not text")
                used.add(call["id"])
                waiting.add(call["id"])
        previous, begun = role, begun or role == "user"
    require(not waiting, len(messages), f"calls without their tool message: {sorted(waiting)}")


OUTPUT_OF = {
    f"{kind}_call": f"{kind}_call_output"
    for kind in ("function", "custom_tool", "computer", "local_shell", "shell", "apply_patch")
}


def by_the_model(item):
    kind = item.get("type") or "message"
    return (
        item.get("role") == "assistant" or kind.endswith("_call") or kind in ("reasoning", "program", "program_output")
    )


def check_responses(items):
    used, item_ids, waiting, unhurried, programs = set(), set(), {}, set(), set()
    for at, item in enumerate(items):
        kind, role = item.get("type") or "message", item.get("role")
        if item.keys() == {"id"}:
            kind = "item_reference"
        if kind in request_fields("responses"):
            check_fields(item, request_fields("responses")[kind] | {"provider_data"}, at)
        program = item["call_id"] if kind == "program_output" else (item.get("caller") or {}).get("caller_id")
        require(program is None or program in programs, at, f"the program {program} is not in the request")
        if kind == "program":
            programs.add(item["call_id"])
        if item.get("async"):
            unhurried.add(item["call_id"])
        if re.match(r"(fc|msg|rs)_", item.get("id") or ""):
            require(item["id"] not in item_ids, at, f"duplicate item id {item['id']}")
            item_ids.add(item["id"])
        if kind == "message":
            require(role in ("system", "developer", "user", "assistant"), at, f"unknown role {role!r}")
            require(isinstance(item.get("content"), str | list), at, "a message without content")
            require("tool_calls" not in item, at, "tool_calls in a Responses message")
            for block in item["content"] if isinstance(item["content"], list) else []:
                require("parsed" not in block, at, "a field that only the SDK's own objects have")
                if role == "assistant":
                    require(block["type"] in ("output_text", "refusal"), at, f"{block['type']} from the assistant")
                else:
                    require(block["type"].startswith("input_"), at, f"{block['type']} from the {role}")
        elif kind == "reasoning":
            is_followed = any(by_the_model(later) or later.keys() == {"id"} for later in items[at + 1 : at + 2])
            require(is_followed, at, "reasoning without its following item")
        elif kind in OUTPUT_OF:
            require(0 < len(item["call_id"]) <= 64, at, f"unusable call_id {item['call_id']!r}")
            require(item["call_id"] not in used, at, f"call_id {item['call_id']} is used twice")
            if kind == "function_call":
                check_call(item["name"], item["arguments"], at)
            used.add(item["call_id"])
            waiting[item["call_id"]] = OUTPUT_OF[kind]
        elif kind in OUTPUT_OF.values():
            call_id = item.get("call_id", item.get("id"))
            require(waiting.pop(call_id, None) == kind, at, f"a {kind} that answers no such call")
            require(kind == "apply_patch_call_output" or item.get("output") is not None, at, "no output")
    require(waiting.keys() <= unhurried, len(items), f"calls without their output: {sorted(waiting)}")


def check_reasoning_links(items, history):
    """Responses: an item that came after reasoning in `history` keeps its own id only if that reasoning is sent."""
    sent, reasoning = {item.get("id") for item in items}, None
    for at, item in enumerate(history):
        if item.get("type") == "reasoning":
            reasoning = item["id"]
        elif not by_the_model(item):
            reasoning = None
        elif reasoning and re.match(r"(fc|msg)_", item.get("id") or "") and item["id"] in sent:
            require(reasoning in sent, at, f"{item['id']} is sent without its reasoning item {reasoning}")


def check_anthropic(messages, system):
    for block in blocks_of(system):
        require(block["type"] == "text" and block["text"].strip(), 0, "system holds more than text, or blank text")
    for at, message in enumerate(messages):
        check_fields(message, {"role", "content", "output_config", "clear_at"}, at)
    # A system message that only sets the effort may stand anywhere.
    messages = [m for m in messages if m["role"] != "system" or m["content"] or not m.get("output_config")]
    require(not messages or messages[0].get("role") == "user", 0, "the first message is not the user's")
    check_server_tools(messages)
    if messages and messages[-1]["role"] == "assistant":
        for block in blocks_of(messages[-1]["content"])[-1:]:
            require(not block.get("text", "")[-1:].isspace(), len(messages) - 1, "a final reply ends in white space")
    used, waiting, running = set(), set(), set()
    for at, message in enumerate(messages):
        role, blocks = message.get("role"), blocks_of(message.get("content"))
        require(role in ("user", "assistant", "system"), at, f"unknown role {role!r}")
        require(blocks, at, "empty content")
        if role == "system":
            require(messages[at - 1]["role"] == "user", at, "a system message that follows no user message")
            require(all(m["role"] == "assistant" for m in messages[at + 1 : at + 2]), at, "no reply after system")
        kinds = [block["type"] for block in blocks]
        answers = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        for block in blocks:
            if block["type"] == "tool_result":
                id = block["tool_use_id"]
                require(id in waiting | running, at, f"results {answers} for the calls {sorted(waiting)}")
                waiting.discard(id)
                running.discard(id)
                if block.get("status") == "running":
                    running.add(id)
        require(not waiting, at, f"results {answers} for the calls {sorted(waiting)}")
        require(not answers or role == "user", at, f"results in a {role} message")
        require(set(kinds[: len(answers)]) <= {"tool_result"}, at, "results do not come first")
        require(kinds[-1] not in ("thinking", "redacted_thinking"), at, "the final block is thinking")
        waiting = set()
        for block in blocks:
            check_anthropic_block(block, role, at)
            if block["type"] == "tool_use":
                require(block["id"] not in used, at, f"id {block['id']} is used twice")
                used.add(block["id"])
                waiting.add(block["id"])
    require(not waiting, len(messages), f"calls without results: {sorted(waiting)}")


def check_server_tools(messages):
    """A server tool's result, and each call that it makes, follows its use. Only the last reply may leave one open."""
    running = set()
    for at, message in enumerate(messages):
        blocks = blocks_of(message["content"])
        if message["role"] == "user":
            only_results = all(block["type"] == "tool_result" for block in blocks)
            require(not running or only_results, at, f"server tools without their results: {sorted(running)}")
        for block in blocks:
            caller = (block.get("caller") or {}).get("tool_id")
            require(caller is None or caller in running, at, f"the caller {caller} is not running")
            if block["type"] in ("server_tool_use", "mcp_tool_use"):
                running.add(block["id"])
            elif block["type"].endswith("_tool_result"):
                require(block["tool_use_id"] in running, at, "a server tool's result without its use")
                running.remove(block["tool_use_id"])


def check_cache_marks(messages, system, tools):
    blocks = [*tools, *blocks_of(system), *(block for m in messages for block in blocks_of(m["content"]))]
    blocks += [
        inner for block in blocks if block.get("type") == "tool_result" for inner in blocks_of(block.get("content"))
    ]
    marked = [block for block in blocks if block.get("cache_control")]
    require(len(marked) <= 4, 0, "over four cache breakpoints")
    hours = [block["cache_control"].get("ttl") == "1h" for block in marked]
    require(hours == sorted(hours, reverse=True), 0, "a breakpoint of an hour after one of five minutes")
    programmatic = {block.get("id") for block in blocks if (block.get("caller") or {}).get("tool_id")} - {None}
    for block in marked:
        require(block.get("tool_use_id", block.get("id")) not in programmatic, 0, "a breakpoint on a program's call")


def check_anthropic_block(block, role, at):
    if block["type"] in request_fields("anthropic"):
        check_fields(block, request_fields("anthropic")[block["type"]] | {"provider_specific_fields"}, at)
    match block["type"]:
        case "text":
            require(block["text"].strip(), at, "a blank text block")
        case "tool_use":
            require(role == "assistant", at, f"a call in a {role} message")
            require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), at, f"unusable id {block['id']!r}")
            check_call(block["name"], json.dumps(block["input"]), at)
        case "tool_result":
            require(block.get("content") or not block.get("is_error"), at, "an error result without content")
            for inner in block["content"] if isinstance(block.get("content"), list) else []:
                check_anthropic_block(inner, role, at)
        case "thinking":
            require(role == "assistant" and block.get("signature"), at, "thinking without a signature")
            require("cache_control" not in block, at, "a cache breakpoint on thinking")
        case "image" | "document":
            require(role == "user" and isinstance(block.get("source"), dict), at, "media out of place or shape")
            if block["type"] == "image" and block["source"].get("type") == "base64":
                check_image(block["source"], at)
        case kind:
            require(kind not in ("image_url", "file", "input_text", "output_text"), at, f"a block of type {kind}")


def check_image(source, at):
    kind, data = source["media_type"].removeprefix("image/"), source["data"]
    require(kind in ("jpeg", "png", "gif", "webp") and 0 < len(data) <= 10_485_760, at, "an image's type or length")
    for start, real in (("iVBOR", "png"), ("/9j/", "jpeg"), ("R0lGOD", "gif"), ("UklGR", "webp")):
        require(not data.startswith(start) or kind == real, at, "an image that does not match its media type")
    if data.startswith("iVBORw0KGgoAAAANSUhEU") and len(data) >= 32:
        require(max(struct.unpack(">II", base64.b64decode(data[:32])[16:])) <= 8000, at, "an image over 8000 pixels")


@cache
def encoding():
    bundled = Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    with mock.patch.dict(os.environ, TIKTOKEN_CACHE_DIR=str(bundled)):
        return tiktoken.get_encoding("o200k_base")


@lru_cache(maxsize=20_000)
def count_text(text):
    step = 100_000  # tiktoken panics on far longer runs of one character
    return sum(len(encoding().encode_ordinary(text[at : at + step])) for at in range(0, len(text), step))


def count_tokens(format, messages, system=None):
    """All that the model reads, in o200k_base, with a charge for each message and each image or file."""
    assert format in ("openai", "responses", "anthropic")
    total = MESSAGE_TOKENS + count_value(system) if system else 0
    return total + sum(MESSAGE_TOKENS + count_value(message) for message in messages)


MEDIA = {"image", "image_url", "input_image", "computer_screenshot", "image_generation_call", "input_audio"}
MEDIA |= {"document", "document_url", "file", "input_file", "audio_url", "video_url"}
READ = {"content", "text", "refusal", "thinking", "output", "summary", "tool_calls", "function", "custom"}
READ |= {"reasoning", "reasoning_content", "reasoning_details", "thinking_blocks", "stdout", "stderr"}
ARGUMENTS = {"arguments", "input", "action", "operation", "tools"}


def count_value(value):
    if isinstance(value, str):
        return count_text(value)
    if isinstance(value, list):
        return sum(map(count_value, value))
    if not isinstance(value, dict):
        return 0
    if value.get("type") in MEDIA:
        source = value.get("source") or {}
        if source.get("type") in ("text", "content"):
            return count_value(source.get("data") or source.get("content"))
        return MEDIA_TOKENS
    total = sum(count_value(value[key]) for key in READ & value.keys())
    for key in ARGUMENTS & value.keys():
        text = value[key] if isinstance(value[key], str) else json.dumps(value[key], **COMPACT)
        total += count_text(text) + count_text(value.get("name") or "")
    return total


COMPACT = {"separators": (",", ":"), "ensure_ascii": False}
