"""A reply that was under way while a text was redacted, and repeats it."""

import json
import time

import pytest

from support.daemon import eventually
from support.stores import traces
from support.summaries import reply, step, user
from turnkeep import Runtime
from turnkeep.actors.services import Options
from turnkeep.chaos.report import Report
from turnkeep.chaos.world import World
from turnkeep.core.clock import Clock
from turnkeep.core.redaction.fingerprints import SIEVE_SECONDS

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


def has_sieves(runtime, id, user="default"):
    [redaction] = runtime.backend.store.reader(runtime.session(id, user=user).key).meta().redactions
    return bool(redaction.sieves)


@pytest.mark.parametrize("restarts", [False, True])
def test_the_quick_test_of_a_guess_leaves_the_store_after_an_hour_with_nobody_asking(restarts):
    world = World(1, Report())
    options = Options(watch=False, sweep_seconds=600)
    process = world.start("A", options)
    session = process.runtime.session("s")
    session.append(user(f"Pay with {CARD}."))
    session.redact(CARD)
    session.fork("copy")
    session.fork("given").move("ada")
    used_at = session.info().updated_at
    everywhere = [("s",), ("copy",), ("given", "ada")]

    world.run(SIEVE_SECONDS - 10)
    assert all(has_sieves(process.runtime, *place) for place in everywhere)
    if restarts:
        process.kill()
        process = world.start("A", options)
    world.run(20)
    assert not any(has_sieves(process.runtime, *place) for place in everywhere)
    assert not world.hints() and process.runtime.session("s").info().updated_at == used_at


def test_once_the_sieves_are_gone_a_late_reply_is_still_known_when_it_is_resent(data, monkeypatch):
    messages = user(f"Pay with {CARD}.") + reply(f"I have charged {CARD}.")
    with Runtime(data, summarise=False) as runtime:
        session = runtime.session("s")
        session.append(messages[0])
        session.redact(CARD)
        session.append(messages[1])
    monkeypatch.setattr(Clock, "now", staticmethod(lambda: time.time() + SIEVE_SECONDS))
    with Runtime(data) as runtime:
        eventually(lambda: not has_sieves(runtime, "s") and not runtime.engine.store.hints())
        synced = runtime.session("s").sync(messages)
        assert (synced.added, synced.branch_id) == (0, None)
    assert not traces(data, CARD)
