"""Small conversations, and the pieces of an overview, for tests of the summarisers."""

import json

from support.rendering import parsed
from turnkeep.core.summary.contract import Job


def user(text):
    return [{"role": "user", "content": text}]


def reply(text):
    return [{"role": "assistant", "content": text}]


def step(name, arguments, output, say=None):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    result = output if isinstance(output, str) else json.dumps(output)
    return [
        {"role": "assistant", "content": say, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    ]


def chat(*groups):
    return tuple(parsed("openai", [body for group in groups for body in group]))


def job(*groups, **fields):
    return Job(chat(*groups), **fields)


def section(overview, title):
    return overview.partition(f"## {title}")[2].partition("\n## ")[0]


def said(overview):
    """The lines that quote the user."""
    return section(overview, "In their own words, oldest first").strip().splitlines()


def ledger(overview):
    return "".join(overview.partition("## Ledger")[1:])
