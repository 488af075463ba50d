"""What the benchmarks of a context's content count. Transcripts are OpenAI chat messages, without the system prompt.

A transcript shows what the agent did next. An argument of its next call is *needed* if it looks like an identifier or
a path, and stood earlier in the history. A context that is over its budget is scored as holding nothing.
"""

import json
import re
from functools import cache

from turnkeep.core.messages import tokens

TOKENS_PER_MESSAGE = 4

count = cache(tokens.count)


def text_of(message):
    """All that the model reads of a message."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(block.get("text", "") for block in content)
    calls = [f"{function['name']} {function['arguments']}" for function in _functions(message)]
    return "\n".join([content, *calls])


def size(messages):
    return sum(count(text_of(message)) + TOKENS_PER_MESSAGE for message in messages)


def needed_values(chat, budget):
    """The values that each message's calls need, by its index. Only those whose history is over the budget count."""
    needed = {}
    history, history_tokens = "", 0
    for index, message in enumerate(chat):
        if history_tokens > budget:
            arguments = [json.loads(function["arguments"] or "{}") for function in _functions(message)]
            values = {text for text in _texts_in(arguments) if _is_identifier(text) and text in history}
            if values:
                needed[index] = values
        history += text_of(message) + "\n"
        history_tokens += size([message])
    return needed


def values_held(values, context, budget):
    if size(context) > budget:
        return 0
    text = "\n".join(map(text_of, context))
    return len([value for value in values if value in text])


def _functions(message):
    return [call["function"] for call in message.get("tool_calls") or []]


def _is_identifier(text):
    return re.fullmatch(r"\S{4,200}", text) and re.search(r"[\d_/.]", text)


def _texts_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
