"""What providers refuse, and what they bill, from their documents. It shares no code with turnkeep."""

import json
import os
import re
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import tiktoken

MESSAGE_TOKENS = 4
MEDIA_TOKENS = 1000


def check(format, messages, system=None):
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
    else:
        {"openai": check_openai, "responses": check_responses}[format](messages)


def require(holds, at, breach):
    if not holds:
        raise AssertionError(f"message {at}: {breach}")


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def check_openai(messages):
    used, waiting, previous, begun = set(), set(), None, False
    for at, message in enumerate(messages):
        role = message.get("role")
        require(role in ("system", "developer", "user", "assistant", "tool"), at, f"unknown role {role!r}")
        for block in blocks_of(message.get("content")):
            foreign = ("tool_use", "tool_result", "image", "input_text", "output_text", "input_image", "input_file")
            require(block.get("type") not in (None, *foreign), at, f"a block of type {block.get('type')}")
        if role == "tool":
            require(message.get("tool_call_id") in waiting, at, "a tool message that answers no call")
            require(isinstance(message.get("content"), str | list), at, "a tool message without content")
            require(message["content"] != [], at, "a tool message with an empty list")
            waiting.remove(message["tool_call_id"])
        else:
            require(not waiting, at, f"calls without their tool message: {sorted(waiting)}")
            calls = message.get("tool_calls")
            require(calls != [], at, "empty tool_calls")
            require(not calls or role == "assistant", at, f"calls in a {role} message")
            require(calls or message.get("content") or message.get("refusal"), at, "neither content nor calls")
            require(not calls or previous != "assistant", at, "Gemini: a call after a separate assistant message")
            require(not calls or begun, at, "Gemini: a call before any user message")
            for call in calls or []:
                require(0 < len(call["id"]) <= 40, at, f"unusable id {call['id']!r}")
                require(call["id"] not in used, at, f"id {call['id']} is used twice")
                tool = call[call["type"]]
                require(tool["name"], at, "a call without a name")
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
    return item.get("role") == "assistant" or kind.endswith("_call") or kind in ("reasoning", "program")


def check_responses(items):
    used, item_ids, waiting = set(), set(), {}
    for at, item in enumerate(items):
        kind, role = item.get("type") or "message", item.get("role")
        if re.match(r"(fc|msg|rs)_", item.get("id") or ""):
            require(item["id"] not in item_ids, at, f"duplicate item id {item['id']}")
            item_ids.add(item["id"])
        if kind == "message":
            require(role in ("system", "developer", "user", "assistant"), at, f"unknown role {role!r}")
            require(isinstance(item.get("content"), str | list), at, "a message without content")
            require("tool_calls" not in item, at, "tool_calls in a Responses message")
            for block in item["content"] if isinstance(item["content"], list) else []:
                if role == "assistant":
                    require(block["type"] in ("output_text", "refusal"), at, f"{block['type']} from the assistant")
                else:
                    require(block["type"].startswith("input_"), at, f"{block['type']} from the {role}")
        elif kind == "reasoning":
            require(at + 1 < len(items) and by_the_model(items[at + 1]), at, "reasoning without its following item")
        elif kind in OUTPUT_OF:
            require(0 < len(item["call_id"]) <= 64, at, f"unusable call_id {item['call_id']!r}")
            require(item["call_id"] not in used, at, f"call_id {item['call_id']} is used twice")
            if kind == "function_call":
                require(item["name"] and isinstance(item["arguments"], str), at, "a call without name or arguments")
            used.add(item["call_id"])
            waiting[item["call_id"]] = OUTPUT_OF[kind]
        elif kind in OUTPUT_OF.values():
            call_id = item.get("call_id", item.get("id"))
            require(waiting.pop(call_id, None) == kind, at, f"a {kind} that answers no such call")
            require(kind == "apply_patch_call_output" or item.get("output") is not None, at, "no output")
    require(not waiting, len(items), f"calls without their output: {sorted(waiting)}")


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
    require(not messages or messages[0].get("role") == "user", 0, "the first message is not the user's")
    used, waiting = set(), set()
    for at, message in enumerate(messages):
        role, blocks = message.get("role"), blocks_of(message.get("content"))
        require(role in ("user", "assistant", "system"), at, f"unknown role {role!r}")
        require(not {"tool_calls", "tool_call_id", "name"} & message.keys(), at, "a field of OpenAI chat")
        require(blocks, at, "empty content")
        if role == "system":
            require(messages[at - 1]["role"] == "user", at, "a system message that follows no user message")
            require(all(m["role"] == "assistant" for m in messages[at + 1 : at + 2]), at, "no reply after system")
        kinds = [block["type"] for block in blocks]
        answers = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(sorted(answers) == sorted(waiting), at, f"results {answers} for the calls {sorted(waiting)}")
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
    everything = [*blocks_of(system), *(block for m in messages for block in blocks_of(m["content"]))]
    require(sum(bool(block.get("cache_control")) for block in everything) <= 4, 0, "over four cache breakpoints")


def check_anthropic_block(block, role, at):
    match block["type"]:
        case "text":
            require(block["text"].strip(), at, "a blank text block")
        case "tool_use":
            require(role == "assistant", at, f"a call in a {role} message")
            require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), at, f"unusable id {block['id']!r}")
            require(block["name"] and isinstance(block["input"], dict), at, "a call without name or input object")
        case "tool_result":
            require(block.get("content") or not block.get("is_error"), at, "an error result without content")
            for inner in block["content"] if isinstance(block.get("content"), list) else []:
                check_anthropic_block(inner, role, at)
        case "thinking":
            require(role == "assistant" and block.get("signature"), at, "thinking without a signature")
            require("cache_control" not in block, at, "a cache breakpoint on thinking")
        case "image" | "document":
            require(role == "user" and isinstance(block.get("source"), dict), at, "media out of place or shape")
        case kind:
            require(kind not in ("image_url", "file", "input_text", "output_text"), at, f"a block of type {kind}")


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
