"""What it costs to send the whole list each time, and to edit it."""

import json
from pathlib import Path

from timing import HEADING, alone, chat, median, opened, prose, tool_chat, under

from turnkeep.core.values import decode

ROUNDS = 100


def adding_a_step(session, messages):
    session.sync(messages)

    def add(step):
        messages.extend(step)
        session.sync(messages)

    return median(add, [tool_chat(3)[1:] for _ in range(ROUNDS)])


def size_of(runtime, session):
    folder = next(Path(runtime.engine.store.location).rglob(session.id))
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def run(count=10_000):
    with opened() as runtime:

        def session(name):
            return runtime.session(name, format="openai")

        rows = [
            HEADING,
            under(f"Sync {count:,} chat messages and a new Step", adding_a_step(session("chat"), chat(count)), 1e-3),
            under("  the same, of calls and results", adding_a_step(session("tools"), tool_chat(count + 1)), 1e-3),
        ]
        messages = chat(count // 10)
        edited = session("edited")
        edited.sync(messages)
        body = json.dumps(messages).encode()
        parsed = [decode(body) for _ in range(ROUNDS)]
        work = f"Align {len(messages):,} messages that were parsed afresh, as over HTTP"
        rows.append(under(work, median(edited.sync, parsed), 2e-3))
        size = size_of(runtime, edited)

        def edit(number):
            messages[2] = {"role": "user", "content": prose(count + number)}
            edited.sync(messages)

        rows.append(alone("  edit the third, and resend the rest", median(edit, range(ROUNDS))))
        ratio = size_of(runtime, edited) / size
        verdict = "under 3x" + ("" if ratio < 3 else ", missed")
        return [*rows, (f"  the session's size after {ROUNDS} such edits", "", "", f"{ratio:.2f}x", verdict)]
