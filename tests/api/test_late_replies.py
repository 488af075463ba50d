"""A reply that was under way while a text was redacted, and repeats it."""

import json

import pytest

from support.stores import traces
from support.summaries import reply, step, user
from turnkeep import Runtime

CARD = "4111222233334444"


@pytest.mark.parametrize("secret", [CARD, "hunter2", "Ada King", 'p"ä\\ss\nword', "北京市朝阳区"])
@pytest.mark.parametrize("way", ["append", "sync", "sync over another reply"])
def test_it_is_stored_masked_and_known_when_it_is_resent(data, secret, way):
    asked = user(f"Keep {secret} for me.")
    late = reply(f"I have noted{secret}s, that is, {secret}.\n")
    with Runtime(data) as runtime, Runtime(data) as other:
        session = runtime.session("s")
        [last] = session.append(asked).message_ids
        session.context()
        other.session("s").redact(secret)
        if way == "append":
            session.append(late, expect_last=last)
        else:
            if way != "sync":
                session.append(reply("Another."))
            session.sync(asked + late)

        assert list(session.history())[1:] == reply("I have noted[redacted]s, that is, [redacted].\n")
        assert not traces(data, secret)
        for handle in (session, other.session("s")):
            synced = handle.sync(asked + late)
            assert (synced.added, synced.branch_id) == (0, None)


def test_so_are_its_calls_and_their_results(runtime, data):
    session = runtime.session("s")
    session.append(user(f"Pay with {CARD}."))
    session.redact(CARD)
    call, result = step("pay", {"card": int(CARD)}, f"Charged {CARD}.\n" + "ok\n" * 9000)
    session.append(call)
    session.append(result)

    _, call, result = session.history()
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == {"card": "[redacted]"}
    assert result["content"].startswith("Charged [redacted].")
    assert not traces(data, CARD)


def test_a_text_that_is_only_like_it_stays(runtime):
    session = runtime.session("s")
    session.append(user(f"Pay with {CARD}."))
    session.redact(CARD)
    others = reply(" ".join(str(int(CARD) + n) for n in range(1, 1000)))
    session.append(others)
    assert list(session.history())[1:] == others
