import random

from turnkeep.core.messages.message import Message
from turnkeep.core.store.files import recovery
from turnkeep.core.store.files.lines import to_line


def lines_in_batches(chance):
    lines = []
    for size in chance.choices((1, 1, 2, 4), k=chance.randint(1, 4)):
        for index in range(size):
            seq, batch = len(lines) + 1, (index, size) if size > 1 else None
            lines.append(to_line(Message(seq, f"m{seq}", "user", "openai", {"content": "hi"}, 1, 0.0, batch=batch)))
    return lines


def test_the_quick_way_through_a_log_finds_what_the_careful_way_does(monkeypatch):
    chance, logs = random.Random(0), []
    for _ in range(1000):
        lines = lines_in_batches(chance)
        for _ in range(chance.randrange(3)):
            at = chance.randrange(len(lines) + 1)
            lines[at : at + chance.randrange(3)] = chance.choices([*lines, b""], k=chance.randrange(2))
        logs.append(b"\n".join(lines) + chance.choice((b"\n", b"", b"\t\t\t\n", b"\r\n", b"\0\0")))
    quick = [recovery.scan(log, may_be_torn=True) for log in logs]
    assert 200 < sum(recovery._intact(log, recovery.Clock()) is not None for log in logs) < 800

    monkeypatch.setattr(recovery, "_intact", lambda *_: None)
    assert quick == [recovery.scan(log, may_be_torn=True) for log in logs]
