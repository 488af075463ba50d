"""Short ways to write OpenAI chat messages, and to look into a store."""

import json
import re
import subprocess
import sys

from hypothesis import strategies as st


def system(text="You are careful."):
    return {"role": "system", "content": text}


def user(text="A question."):
    return {"role": "user", "content": text}


def reply(text="An answer."):
    return {"role": "assistant", "content": text}


def call(*ids, name="lookup", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    calls = [{"id": id, "type": "function", "function": dict(function)} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(id, text="ok"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def words(count, seed="word"):
    """About `count` tokens."""
    return " ".join([seed] * count)


def apart(messages):
    """A context with each generated record as a message of its own, where it shares one with the user's words."""
    split = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, str) and "<generated-record>" in content:
            texts = re.split(r"(?<=</generated-record>)\n\n|\n\n(?=<generated-record>)", content)
            split += [message | {"content": text} for text in texts]
        else:
            split.append(message)
    return split


def turns(count, size=5, start=0):
    return [m for n in range(start, start + count) for m in (user(f"FACT-q{n} {words(size)}"), reply(f"Reply {n}."))]


def steps(count, size=5, start=0):
    return [
        message
        for n in range(start, start + count)
        for message in (call(f"c{n}", page=n), result(f"c{n}", f"FACT-s{n} {words(size)}"))
    ]


def text_of(value):
    return json.dumps(value, ensure_ascii=False)


def folder(data, session_id="s"):
    return data / "users" / "default" / "default" / "sessions" / session_id


def archive_folder(data, number, session_id="s"):
    return folder(data, session_id) / "history" / f"archive_{number:03}"


def states(session):
    return [archive.state for archive in session.archives()]


def python(code, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], text=True, **options)


@st.composite
def conversations(draw, huge=3000):
    """Parallel calls, reused ids, abandoned calls, late results, pins, and now and then something huge."""
    size = st.sampled_from([1, 5, 5, 20, 20, 60, 200, huge])
    messages = [system(words(draw(size), "rule"))] if draw(st.booleans()) else []
    kinds = ["user", "user", "reply", "step", "step", "step", "abandoned", "late", "system", "pinned"]
    for n, kind in enumerate(draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=25))):
        text = f"<{n}> {words(draw(size))}"
        ids = [f"c{i}" for i in range(draw(st.integers(1, 3)))]
        match kind:
            case "step":
                messages += [call(*ids, text=words(draw(size) // 4)), *(result(id, text) for id in reversed(ids))]
            case "abandoned":
                messages += [call(*ids), *(result(id, text) for id in ids[1:])]
            case "late":
                messages += [user(text), result("c0", text)]
            case "pinned":
                messages += [user(text[:80]) | {"pinned": True}]
            case _:
                messages += [{"user": user, "reply": reply, "system": system}[kind](text)]
    return messages
