"""Phase 2 against a model that is down, limited or asks to be left alone. Time is simulated."""

from itertools import pairwise

import pytest

from support.chat import user, words
from turnkeep.actors.services import Options
from turnkeep.chaos.model import RETRY_AFTER_SECONDS, SIZE_FAULTS, SimulatedModel
from turnkeep.chaos.report import Broken, Report
from turnkeep.chaos.world import World
from turnkeep.core.archive import retry
from turnkeep.core.messages import tokens


class Scene:
    """A simulated machine that records the time and the prompt of each call."""

    def __init__(self, seed=1):
        self.world = world = World(seed, Report())
        self.times, self.prompts = [], []
        world.model = SimulatedModel(world.next_model_fault, self._record)
        self.restart()

    def _record(self, size, prompt):
        self.times.append(self.world.clock.elapsed)
        self.prompts.append(prompt)

    def restart(self):
        for process in self.world.processes.values():
            process.kill()
        self.runtime = self.world.start("A", Options(watch=False)).runtime

    def commit(self, name, size=5):
        session = self.runtime.session(name)
        session.append(user(words(size)))
        session.commit()
        return session

    def fail(self, fault):
        self.world.model_fault = lambda: fault

    def heals(self, seconds):
        return self.world.run(seconds, until=lambda: not self.world.hints())


@pytest.mark.parametrize("fault", SIZE_FAULTS)
@pytest.mark.parametrize("restarts", [False, True])
def test_archives_that_an_outage_rolled_past_a_size_limit_heal_whole(fault, restarts):
    scene = Scene()
    scene.world.model.size_limit = (3 * tokens.count(words(60)), fault)
    scene.fail("429")
    for _ in range(8):
        scene.commit("s", 60)
    scene.world.run(0.1)
    scene.fail(None)
    if restarts:
        scene.world.run(1)
        scene.restart()
    assert scene.heals(30)
    assert max(prompt.count("\n[m") for prompt in scene.prompts) > 3
    assert not any("cut …" in prompt for prompt in scene.prompts)
    assert {archive.summariser for archive in scene.runtime.session("s").archives()} == {"simulated"}


@pytest.mark.parametrize("fault", SIZE_FAULTS)
def test_one_archive_past_a_size_limit_is_shortened_and_holds_up_no_other_session(fault):
    scene = Scene()
    scene.world.model.size_limit = (150, fault)
    large = scene.commit("large", 500)
    scene.world.run(3)
    small = scene.commit("small")
    scene.world.run(0.2)
    assert (small.info().uncovered_archives, large.info().uncovered_archives) == (0, 1)
    assert scene.heals(60)
    assert large.archives()[0].summariser == "simulated"


def test_after_a_real_outage_the_whole_archive_is_summarised():
    scene = Scene()
    scene.fail("timeout")
    session = scene.commit("s", 400)
    scene.world.run(600)
    scene.fail(None)
    assert scene.heals(61)
    assert scene.prompts[-1] == scene.prompts[0] != scene.prompts[-2]
    assert not session.archives()[0].degraded


def test_retry_after_holds_for_every_session_and_across_a_restart():
    scene = Scene()
    scene.fail("retry_after")
    scene.commit("first")
    scene.world.run(1)
    scene.fail(None)
    second = scene.commit("second")
    scene.world.run(10)
    assert "Retry-After" in second.info().last_error
    scene.restart()
    scene.world.run(1)
    scene.commit("third")
    assert scene.heals(2 * RETRY_AFTER_SECONDS)
    assert len(scene.times) == 4 and scene.times[1] >= scene.times[0] + RETRY_AFTER_SECONDS


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_host_can_cut_a_retry_after_short(elsewhere):
    scene = Scene()
    scene.fail("retry_after")
    session = scene.commit("s")
    scene.world.run(1)
    scene.fail(None)
    if elsewhere:
        session = scene.world.start("B", Options(summarise=False, watch=False)).runtime.session("s")
    session.retry()
    assert scene.heals(31)  # the next sweep


def test_a_rewind_does_not_cut_a_retry_after_short():
    scene = Scene()
    scene.fail("retry_after")
    session = scene.commit("s")
    scene.world.run(1)
    session.rewind(None)
    scene.commit("s")
    scene.world.run(RETRY_AFTER_SECONDS - 2)
    assert len(scene.times) == 1


def test_the_chaos_kit_catches_a_runtime_that_ignores_retry_after(monkeypatch):
    monkeypatch.setattr(retry, "MAX_RETRY_AFTER_SECONDS", 0)
    scene = Scene()
    scene.world = World(1, Report())  # with its own model, which checks each request
    scene.restart()
    scene.fail("retry_after")
    scene.commit("s")
    with pytest.raises(Broken, match="before its Retry-After"):
        scene.world.run(5)


def test_one_probe_stands_for_all_and_its_answer_wakes_them():
    scene = Scene()
    scene.fail("429")
    sessions = [scene.commit(f"s{n}") for n in range(40)]
    scene.world.run(50)
    assert len(scene.times) <= 3 + 7  # three to agree, then probes at least 0.5, 1, 2, 4, 8 and 16 s apart
    assert all("429" in session.info().last_error for session in sessions)
    scene.fail(None)
    failed = len(scene.times)
    assert scene.heals(100)
    answered = scene.times[failed:]
    assert len(answered) == 40 and answered[30] - answered[0] < 1


def test_sessions_whose_requests_always_fail_do_not_keep_out_the_others():
    scene = Scene()
    scene.world.model.size_limit = (50, "timeout")
    for n in range(12):
        scene.commit(f"large{n}", 200)
    scene.world.run(5)
    first = scene.commit("first")
    assert scene.world.run(15, until=lambda: not first.info().uncovered_archives)
    scene.world.run(120)
    for name in ("second", "third", "fourth"):
        session = scene.commit(name)
        assert scene.world.run(92, until=lambda session=session: not session.info().uncovered_archives)
        scene.world.run(120)
    last = scene.commit("last")
    scene.world.run(0.2)
    assert not last.info().uncovered_archives


def test_jitter_differs_between_seeds_and_replays_with_one():
    def waits(seed):
        scene = Scene(seed)
        scene.fail("timeout")
        scene.commit("s")
        scene.world.run(100)
        return [round(later - earlier, 1) for earlier, later in pairwise(scene.times)]

    assert waits(1) == waits(1) != waits(2)
