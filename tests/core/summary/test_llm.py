import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.fake_model import ERROR_TEXT, FakeModel
from support.summaries import chat, job, reply, step, user
from turnkeep.core.summary import model_table
from turnkeep.core.summary.contract import SummaryFailed
from turnkeep.core.summary.llm import ModelSummariser

KEY = "the-callers-key"
WORK = job(user("FACT-one REMEMBER-tea"), reply("FACT-two"), memory_types=("fact",))


@pytest.fixture
def model():
    with FakeModel() as model:
        yield model


def summariser(model, **options):
    return ModelSummariser(model.name, url=model.url, key=KEY, **options)


def failure_of(summariser):
    with pytest.raises(SummaryFailed) as failure:
        summariser.summarise(WORK)
    assert failure.value.__cause__ is None
    assert not any(secret in failure.value.cause for secret in (KEY, ERROR_TEXT, "FACT"))
    return failure.value


def test_one_call_gives_the_overview_the_checkpoint_and_memories(model):
    outcome = summariser(model).summarise(dataclasses.replace(WORK, anchor=WORK.messages[0]))
    assert "FACT-one FACT-two" in outcome.overview
    assert outcome.checkpoint == "- FACT-one FACT-two"
    assert [(memory.text, memory.source_message_ids) for memory in outcome.memories] == [("REMEMBER-tea", ("m1",))]
    assert outcome.summariser == model.name
    assert outcome.prompt_tokens > outcome.completion_tokens > 0
    assert [request.headers["authorization"] for request in model.requests] == [f"Bearer {KEY}"]


def test_the_schema_bounds_every_list_and_string(model):
    summariser(model).summarise(dataclasses.replace(WORK, anchor=WORK.messages[0]))
    pending = [model.requests[0].schema]
    for node in pending:
        pending += [*node.get("properties", {}).values(), *filter(None, [node.get("items")])]
        assert node["type"] == "object" or node.keys() & {"maxItems", "maxLength", "maximum", "enum"}
    assert len(pending) > 20


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        *((status, "outage") for status in (401, 403, 404, 408, 429, 500, 503)),
        *((s, "rejected") for s in (400, 413, 422)),
    ],
)
def test_an_error_is_not_repeated_and_prints_nothing(model, status, kind, capfd):
    model.fail(status)
    assert failure_of(summariser(model)).kind == kind
    assert [bool(request.schema) for request in model.requests] == ([True, False] if status in (400, 422) else [True])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("status", "reason", "kind"),
    [(400, "Your credit balance is too low", "outage"), (500, "the request exceeds the context size", "rejected")],
)
def test_a_misleading_status_is_read_by_its_words(model, status, reason, kind):
    model.fail(status, reason=reason)
    assert failure_of(summariser(model)).kind == kind


def test_a_model_name_with_no_provider_is_an_outage_not_a_bad_input(model, capfd):
    assert failure_of(ModelSummariser("no-such-model", url=model.url, key=KEY)).kind == "outage"
    assert capfd.readouterr() == ("", "")


def test_a_model_that_takes_no_schema_is_asked_without_one_from_then_on(model):
    model.fail(400, times=1, reason="This response_format type is unavailable")
    model.answer({"facts": ["Fine."]})
    asking = summariser(model)
    assert "Fine." in asking.summarise(WORK).overview
    assert "Fine." in asking.summarise(WORK).overview
    assert [bool(request.schema) for request in model.requests] == [True, False, False]


def test_a_stalled_model_times_out(model):
    model.stall()
    failure = failure_of(summariser(model, timeout_seconds=0.2))
    assert (failure.kind, failure.cause) == ("outage", "the model did not answer in time")
    assert len(model.requests) == 1


@pytest.mark.parametrize("misbehave", [FakeModel.blank, FakeModel.truncate, lambda model: model.answer("I cannot.")])
def test_a_blank_cut_off_or_malformed_answer_is_refused(model, misbehave):
    misbehave(model)
    assert failure_of(summariser(model)).kind == "bad_answer"


def test_a_smaller_window_than_was_given_is_met_by_shrinking(model):
    model.window = 4000
    asking, work = summariser(model, window=8000), job(user("FACT-first " + "word " * 9000 + "FACT-last"))
    with pytest.raises(SummaryFailed) as failure:
        asking.summarise(work)
    assert failure.value.kind == "rejected"
    assert "FACT-first FACT-last" in asking.summarise(dataclasses.replace(work, shrink=2)).overview


def test_the_checkpoint_of_200_steps_holds_the_first_and_the_last(model):
    model.window = 4096
    asking, anchor, overview, checkpoint = summariser(model, window=4096), chat(user("Audit."))[0], "", ""
    for start in range(0, 200, 20):
        steps = [step("audit", {}, f"FACT-{n:03} " + "word " * 30) for n in range(start, start + 20)]
        outcome = asking.summarise(job(*steps, anchor=anchor, overview=overview, checkpoint=checkpoint))
        overview, checkpoint = outcome.overview, outcome.checkpoint
    assert "FACT-000" in checkpoint
    assert "FACT-199" in checkpoint


def test_the_window_comes_from_litellms_table():
    assert ModelSummariser("gpt-4o").input_tokens() == ModelSummariser("openai/gpt-4o").input_tokens() == 64_000
    assert (
        ModelSummariser("openai/unheard-of").input_tokens() == ModelSummariser("x", window=8192).input_tokens() < 8192
    )


def test_the_copy_of_the_table_has_litellms_figures():
    installed = model_table.installed_limits()
    for model in ("gpt-4", "gpt-4o", "azure/o3"):
        assert model_table.model_limits(model) == installed[model]


GUEST = """
import os, sys, threading
from support.fake_model import FakeModel
from support.summaries import job, user
from turnkeep.core.summary.contract import SummaryFailed
from turnkeep.core.summary.llm import ModelSummariser

elsewhere = []

def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        elsewhere.append(arguments[0])
        raise OSError("not loopback")

def fails(summariser):
    try:
        summariser.summarise(job(user("Hello")))
    except SummaryFailed:
        return True

sys.addaudithook(stay_on_loopback)
environment = dict(os.environ)
with FakeModel() as model:
    summariser = ModelSummariser(model.name, url=model.url, key="none")
    summariser.input_tokens()
    assert "litellm" not in sys.modules
    assert not fails(summariser)
    import litellm

    seen = []
    litellm.num_retries = 3
    litellm.cache = litellm.Cache()
    litellm.success_callback = litellm.failure_callback = [lambda *arguments: seen.append(arguments)]
    assert not fails(summariser) and not fails(summariser)
    model.fail(500)
    assert fails(summariser)
    assert fails(ModelSummariser("anthropic/claude-sonnet-4-5", url=model.url, key="none"))
    assert fails(ModelSummariser("gpt-4o", url=model.url, key="none"))
    assert len(model.requests) == 6, len(model.requests)
    assert (litellm.num_retries, litellm.suppress_debug_info, litellm.drop_params) == (3, False, False)
    assert (dict(os.environ), elsewhere, seen) == (environment, [], []), (os.environ.keys() ^ environment, elsewhere)
"""


def test_the_hosts_environment_and_litellm_settings_are_left_alone(tmp_path):
    (tmp_path / ".env").write_text("LOADED_FROM_DOTENV=1\n")
    tests = str(Path(__file__).parents[2])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LITELLM")}
    environment["PYTHONPATH"] = os.pathsep.join([tests, *sys.path])
    done = subprocess.run([sys.executable, "-c", GUEST], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert not done.stdout + done.stderr, done.stdout + done.stderr
    assert done.returncode == 0
