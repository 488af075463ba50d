"""A model's options and its fallback, however they are given, and `doctor --live`."""

import json

import pytest

from support.chat import turns
from support.daemon import eventually
from support.fake_model import ERROR_TEXT, FakeModel
from turnkeep import InvalidArgument, Runtime, maintenance
from turnkeep.cli import main


@pytest.fixture
def model():
    with FakeModel() as model:
        yield model


@pytest.fixture
def spare():
    with FakeModel() as spare:
        yield spare


def with_fallback(data, model, spare):
    fallback = {"fallback_model": "openai/spare", "fallback_model_options": {"api_base": spare.url, "api_key": "two"}}
    return Runtime(data, model=model.name, model_url=model.url, model_key="one", **fallback)


def summarised_by(runtime):
    session = runtime.session()
    session.append(turns(1))
    session.commit().wait()
    return session.archives()[0].summariser


def test_options_come_from_the_environment_and_are_not_shown(data, model, monkeypatch):
    monkeypatch.setenv("TURNKEEP_MODEL_OPTIONS", '{"seed": 7, "extra_headers": {"X-Team": "hush"}}')
    with Runtime(data, model=model.name, model_url=model.url, model_key="one") as runtime:
        summarised_by(runtime)
        assert "hush" not in repr(runtime.settings)
    assert (model.requests[0].body["seed"], model.requests[0].headers["x-team"]) == (7, "hush")


@pytest.mark.parametrize("text", ['{"api_key": "hush"', '["hush"]'])
def test_options_that_are_no_json_object_are_refused_by_name(data, monkeypatch, text):
    monkeypatch.setenv("TURNKEEP_MODEL_OPTIONS", text)
    with pytest.raises(InvalidArgument, match="TURNKEEP_MODEL_OPTIONS") as refusal:
        Runtime(data)
    assert "hush" not in str(refusal.value)


def test_the_fallback_stands_in_with_its_own_key_and_a_model_that_is_down_is_left_alone(data, model, spare):
    with with_fallback(data, model, spare) as runtime:
        assert summarised_by(runtime) == model.name
        model.blank(times=1)
        assert [summarised_by(runtime) for _ in range(2)] == ["openai/spare", model.name]
        model.fail(503)
        assert [summarised_by(runtime) for _ in range(3)] == ["openai/spare"] * 3
    assert len(model.requests) == 4
    assert {request.headers["authorization"] for request in spare.requests} == {"Bearer two"}


def test_when_both_fail_both_causes_show_and_the_first_is_tried_again(data, model, spare):
    model.fail(503)
    spare.fail(401)
    with with_fallback(data, model, spare) as runtime:
        session = runtime.session()
        session.append(turns(1))
        session.commit()
        eventually(lambda: session.info().last_error)
        assert "(503)" in session.info().last_error and "(401)" in session.info().last_error
        model.recover()
        session.wait(30)
        assert session.archives()[0].summariser == model.name


def test_the_live_doctor_makes_two_calls_to_each_model_and_touches_no_session(data, model, spare):
    spare.fail(401)
    with with_fallback(data, model, spare) as runtime:
        assert maintenance.doctor(runtime).healthy and not model.requests
        report = maintenance.doctor(runtime, live=True)
        assert runtime.sessions() == []
    found = [(one.where, one.severity) for one in report.findings if one.where != "settings"]
    assert found == [(model.name, "note")] * 2 + [("openai/spare", "problem")] * 2
    assert not report.healthy and "check its key (401)" in report.findings[-1].what
    assert ERROR_TEXT not in str(report) and len(spare.requests) == 2
    summary, context = model.requests
    assert summary.schema and "A20931" in context.prompt and "Please send order" in summary.prompt
    assert context.body["messages"][-1]["role"] == "tool"
    assert "It will go to your office." not in [message.get("content") for message in context.body["messages"]]


def test_the_live_doctor_has_a_problem_without_a_model(data):
    with Runtime(data) as runtime:
        assert not maintenance.doctor(runtime, live=True).healthy


def test_the_live_doctor_needs_no_store_where_one_is_named(data, model, capsys):
    options = json.dumps({"api_base": model.url, "api_key": "one"})
    with pytest.raises(SystemExit) as ended:
        main(["doctor", "--live", "--data", str(data), "--model", model.name, "--model-options", options])
    printed = capsys.readouterr()
    assert ended.value.code == 0 and "The summary call worked" in printed.out and "there is no store in" in printed.err
    assert "The store is healthy" not in printed.out
    with pytest.raises(SystemExit) as ended:
        main(["doctor", "--data", str(data)])
    assert ended.value.code != 0


def test_the_live_doctor_takes_the_models_options_and_needs_no_store(tmp_path, model, monkeypatch, capsys):
    monkeypatch.setenv("TURNKEEP_DATA", str(tmp_path / "none"))
    options = json.dumps({"api_base": model.url, "api_key": "one", "seed": 7})
    with pytest.raises(SystemExit) as ended:
        main(["doctor", "--live", "--model", model.name, "--model-options", options])
    printed = capsys.readouterr().out
    assert ended.value.code == 0 and "The summary call worked" in printed and "took a compacted context" in printed
    assert [request.body["seed"] for request in model.requests] == [7, 7]
    assert not (tmp_path / "none").exists()
