import asyncio
import subprocess
import sys

import pytest

import turnkeep
from turnkeep.chaos import FailingRuntime
from turnkeep.chaos.failing import WRITE_FAULTS

MESSAGES = [{"role": ("user", "assistant")[n % 2], "content": f"Message {n}"} for n in range(60)]


def converse(session, *, with_ids):
    for number, message in enumerate(MESSAGES):
        while True:
            try:
                session.append(message, ids=[f"m{number}"] if with_ids else None)
                break
            except turnkeep.TurnkeepError as error:
                assert error.retryable
    return list(session.history())


@pytest.mark.parametrize("with_ids", [True, False])
def test_it_tells_a_loop_that_retries_safely_from_one_that_does_not(with_ids):
    runtime = FailingRuntime(seed=1)
    runtime.fail_at_random(0.4)
    assert (converse(runtime.session("s", token_budget=200), with_ids=with_ids) == MESSAGES) == with_ids


@pytest.mark.parametrize("fault", WRITE_FAULTS)
def test_each_fault_fails_one_write_with_a_retryable_error(fault):
    runtime = FailingRuntime()
    session = runtime.session("s")
    session.append(MESSAGES[0])
    runtime.fail_next(fault)
    with pytest.raises(turnkeep.TurnkeepError) as raised:
        session.append(MESSAGES[1], ids=["m1"])
    session.append(MESSAGES[1], ids=["m1"])
    runtime.lose_power()
    assert raised.value.retryable and list(session.history()) == MESSAGES[:2]


def test_a_model_outage_keeps_messages_raw_until_it_is_healed():
    runtime = FailingRuntime()
    session = runtime.session("s")
    runtime.fail_model("429")
    session.append(MESSAGES)
    commit = session.commit()
    assert session.context().messages == MESSAGES and "429" in commit.task().error
    runtime.heal()
    assert commit.wait().status == "completed" and session.context().latest_archive_overview


def test_it_has_an_async_twin():
    async def talk(runtime):
        async with runtime.as_async() as twin:
            runtime.fail_next("disk_full")
            with pytest.raises(turnkeep.DiskFull):
                await twin.session("s").append(MESSAGES[0])

    asyncio.run(talk(FailingRuntime()))


def test_an_unknown_fault_is_refused_with_the_known_ones():
    with pytest.raises(turnkeep.InvalidArgument, match="disk_full"):
        FailingRuntime().fail_next("flood")


def test_the_plugin_loads_the_engine_only_for_a_test_that_asks(tmp_path):
    (tmp_path / "test_host.py").write_text(
        "import sys\n"
        "def test_unused():\n"
        "    assert not {'turnkeep.engine', 'pydantic', 'pykka'} & set(sys.modules)\n"
        "def test_used(failing_turnkeep):\n"
        "    assert failing_turnkeep.session('s').append({'role': 'user', 'content': 'Hi'}).added == 1\n"
    )
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "turnkeep.chaos.plugin", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
