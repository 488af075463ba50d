"""Search and recall by meaning: with the real local model, and with a remote one on loopback."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from support.chat import reply, text_of, user
from support.fake_model import ERROR_TEXT, FakeModel
from turnkeep import InvalidArgument, Runtime
from turnkeep.core.search import embeddings
from turnkeep.core.search.embedding_models import LocalModel

ALLERGY = "Peanuts put me in hospital."
SNACK = "Which snack should I pack?"
KEY = "sk-ant-" + "a1B2c3D4e5F6g7H8i9J0k1L2"


@pytest.fixture
def model():
    with FakeModel() as model:
        yield model


@pytest.fixture
def runtime(data, model):
    with Runtime(data, embedding_model=model.name, model_url=model.url, model_key="secret-key") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def local_model():
    try:
        LocalModel(None).embed(["It is fetched once."], is_query=False)
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the local model cannot be had: {type(error).__name__}")


def told(runtime, **settings):
    session = runtime.session("s", **settings)
    session.append([user("Hello."), reply(ALLERGY), user("I get seasick.")], ids=["hello", "allergy", "sea"])
    session.append([say(f"The invoice for room {n} is paid.") for n in range(50) for say in (reply, user)])
    session.wait()
    return session


def found(session, query):
    return [hit.message_id for hit in session.search(query)]


def test_a_remote_model_finds_what_shares_no_word_and_embeds_each_text_once(data, runtime, model):
    session = told(runtime)
    assert found(session, SNACK) == ["allergy"]
    assert {request.headers["authorization"] for request in model.requests} == {"Bearer secret-key"}
    with Runtime(data, embedding_model=model.name, model_url=model.url, model_key="k") as again:
        again.session("s").wait()
        assert found(again.session("s"), "Book a cruise") == ["sea"]
    assert sum(ALLERGY in request.prompt for request in model.requests) == 1


def test_a_context_recalls_by_meaning(runtime):
    session = told(runtime, token_budget=700)
    session.append(user(SNACK))
    session.wait()
    context = session.context()
    assert [one.message_id for one in context.recalled] == ["allergy"]
    assert ALLERGY in text_of(context.messages)


def test_appends_call_no_model_and_no_credential_reaches_it(runtime, model):
    session = runtime.session("s")
    session.append(user(f"The peanuts key is {KEY}"))
    assert not model.requests
    session.wait()
    assert session.search(f"snack {KEY}")
    assert model.requests and not any(KEY in request.prompt for request in model.requests)


def test_words_answer_while_the_model_is_down_and_it_catches_up_later(runtime, model, monkeypatch, caplog):
    monkeypatch.setattr(embeddings, "_REST_SECONDS", 3600)
    model.fail(503)
    session = told(runtime)
    assert (found(session, "peanuts"), found(session, SNACK)) == (["allergy"], [])
    assert len({request.prompt for request in model.requests}) == 1  # it is left alone after its first failure
    assert "searching by words" in caplog.text
    assert "secret-key" not in caplog.text and ERROR_TEXT not in caplog.text
    model.recover()
    monkeypatch.setattr(runtime.engine.embedder, "_rests_until", 0)
    session.wait()
    assert found(session, SNACK) == ["allergy"]


@pytest.mark.parametrize("trouble", ["stall", "rate limit"])
def test_a_query_waits_for_one_call_only(runtime, model, trouble):
    session = told(runtime)
    if trouble == "stall":
        model.stall(when="peanuts")
    else:
        model.fail(429, when="peanuts")
    assert found(session, "peanuts") == ["allergy"]
    assert sum("peanuts" in request.prompt for request in model.requests) == 1


def test_a_text_that_the_model_refuses_holds_up_no_other(runtime, model):
    model.fail(400, when="seasick")
    session = told(runtime)
    assert (found(session, SNACK), found(session, "seasick")) == (["allergy"], ["sea"])


@pytest.mark.parametrize("way", ["remove", "redact", "rewind", "delete", "erase"])
def test_a_vector_goes_with_its_text(data, runtime, way):
    session = told(runtime)
    vector = bytes([127, 0, 0])
    runtime.session("other").append(user("Good morning."))
    assert runtime.search(SNACK)
    assert vector in stored_vectors(data)
    {
        "remove": lambda: session.remove("allergy"),
        "redact": lambda: session.redact("Peanuts"),
        "rewind": lambda: session.rewind("hello"),
        "delete": session.delete,
        "erase": lambda: runtime.erase_user("default"),
    }[way]()
    assert vector not in stored_vectors(data)
    assert not runtime.search(SNACK)


def stored_vectors(data):
    vectors = []
    for path in data.rglob("index.sqlite"):
        with closing(sqlite3.connect(path)) as db:
            vectors += [vector for (vector,) in db.execute("SELECT vector FROM vectors")]
    return vectors


def test_the_local_model_finds_a_preference_that_the_question_does_not_repeat(data, local_model):
    with Runtime(data, embedding_model="local") as runtime:
        session = told(runtime)
        assert found(session, "Is a trip on a boat a good idea?")[0] == "sea"
        assert found(session, "Can I eat nuts?")[0] == "allergy"
        assert "room 17 " in session.search("room 17")[0].snippet


def test_the_local_model_can_come_from_a_folder(data, tmp_path_factory, local_model):
    from huggingface_hub import hf_hub_download

    folder = tmp_path_factory.mktemp("model")
    with pytest.raises(InvalidArgument, match=r"has no tokenizer\.json"):
        Runtime(data, embedding_model=str(folder))
    (folder / "onnx").mkdir()
    for file in ("tokenizer.json", "onnx/model_quantized.onnx"):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", file, local_files_only=True), folder / file)
    with Runtime(data, embedding_model=str(folder)) as runtime:
        assert found(told(runtime), "Is a trip on a boat a good idea?")[0] == "sea"
