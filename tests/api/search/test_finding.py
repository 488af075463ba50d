import json
from statistics import mean

import pytest
from benchmarks import search as benchmark
from hypothesis import given, settings
from hypothesis import strategies as st

from support import corpus
from support.chat import call, reply, result, system, user
from turnkeep import Runtime
from turnkeep.core.errors import Closed, SessionNotFound
from turnkeep.core.keys import UserKey
from turnkeep.core.requests import Search
from turnkeep.core.search import ranking

GOOD = 0.35

SAID = {
    "flight": "我想把航班改签到下周五，座位要靠窗的。",
    "cat": "我养了一只猫，叫咪咪。",
    "oolong": "我最喜欢乌龙茶。",
    "tokyo": "来週、東京でラーメンを食べる予定です。",
    "seoul": "저는 서울에서 개발자로 일합니다.",
    "thai": "ฉันชอบกินข้าวผัดมาก",
    "hindi": "मुझे किताबें पढ़ना पसंद है",
    "russian": "Встреча в Москве перенесена",
    "camel": "It fails in getUserById, right after parseHTTPResponse.",
    "snake": "Set MAX_RETRY_COUNT in src/billing/invoice_writer.py:212",
    "dotted": "Call os.path.realpath first, then mail ada@example.org about v2.14.1",
    "mixed": "请检查load_config函数和订单ZX81QK的状态",
    "accent": "We met at the café in Zürich and bought ＡＢＣ shares.",
    "glued": "在Python3里跑sha256sum，工单号是T90417",
    "vowelled": "مَرْحَبًا שָׁלוֹם Donau\u00addampfer",
    "fillers": "To be or not to be",
    "tea": "My favourite tea is oolong.",
    "dog": "My dog is called Biscuit.",
}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    with Runtime(tmp_path_factory.mktemp("data")) as runtime:
        session = runtime.session("s")
        session.append([user(text) for text in SAID.values()], ids=list(SAID))
        yield session


@pytest.mark.parametrize(
    ("query", "id"),
    [
        ("航班", "flight"),
        ("改签", "flight"),
        ("我的航班改到哪天了？", "flight"),
        ("猫", "cat"),
        ("我的猫叫什么名字？", "cat"),
        ("用户喜欢喝什么茶？", "oolong"),
        ("東京", "tokyo"),
        ("ラーメン", "tokyo"),
        ("서울", "seoul"),
        ("개발자", "seoul"),
        ("ข้าวผัด", "thai"),
        ("किताबें", "hindi"),
        ("МОСКВЕ", "russian"),
        ("getUserById", "camel"),
        ("getuserbyid", "camel"),
        ("get_user_by_id", "camel"),
        ("http response", "camel"),
        ("MAX_RETRY_COUNT", "snake"),
        ("retry count", "snake"),
        ("invoice_writer.py", "snake"),
        ("src/billing/invoice_writer.py", "snake"),
        ("os.path.realpath", "dotted"),
        ("realpath", "dotted"),
        ("ada@example.org", "dotted"),
        ("v2.14.1", "dotted"),
        ("load_config", "mixed"),
        ("zx81qk", "mixed"),
        ("订单", "mixed"),
        ("python", "glued"),
        ("sha256", "glued"),
        ("90417", "glued"),
        ("مرحبا", "vowelled"),
        ("שלום", "vowelled"),
        ("Donaudampfer", "vowelled"),
        ("cafe zurich", "accent"),
        ("buying abc", "accent"),
        ("What is my dog's name?", "dog"),
        ("what tea does the user like to drink?", "tea"),
    ],
)
def test_a_good_match_comes_first_and_clears_the_hooks_threshold(said, query, id):
    best = said.search(query)[0]
    assert (best.message_id, best.snippet) == (id, SAID[id])
    assert GOOD < best.score <= 1


@pytest.mark.parametrize(
    "query",
    [
        "Please rewrite the Kubernetes deployment so that the pods restart after a failed health check",
        "What is the capital of France?",
        "今天上班的路上堵车了吗？",
        "thanks, that is all",
        "Sorry, I would like to check the first option again before we set a refund in motion.",
    ],
)
def test_noise_stays_below_the_threshold(said, query):
    assert [hit for hit in said.search(query) if hit.score >= GOOD] == []


@pytest.mark.parametrize("query", ['Biscuit"', "Biscuit AND NOT dog", "NEAR(Biscuit", "terms:Biscuit*", "^Biscuit\0-"])
def test_query_syntax_is_only_text(said, query):
    assert said.search(query)[0].message_id == "dog"


@settings(max_examples=150)
@given(st.text(min_size=1, max_size=40))
def test_any_query_gives_hits_in_order(said, query):
    scores = [hit.score for hit in said.search(query)]
    assert scores == sorted(scores, reverse=True)
    assert all(0 < score <= 1 for score in scores)


def test_a_query_of_fillers_alone_still_finds_them(said):
    assert said.search("to be or not to be")[0].message_id == "fillers"


def test_a_long_prompt_finds_what_its_end_asks_for(said):
    prompt = " ".join(f"unheard{n}" for n in range(8000)) + " Where is MAX_RETRY_COUNT set?"
    best = said.search(prompt + " Is it invoice_writer.py?")[0]
    assert (best.message_id, best.score > GOOD) == ("snake", True)


def test_terminal_colours_hide_no_word_from_a_query_and_no_key_from_the_mask(runtime):
    session, key = runtime.session("s"), "ghp_" + "Zq7xK2mP9" * 4
    session.append([call("c"), result("c", f"\x1b[1;31mtimeout\x1b[0m with \x1b[32m{key}\x1b[0m\x1b[K")])
    assert [hit.snippet for hit in session.search("timeout")] == ["timeout with [masked]"]


def test_a_whole_identifier_beats_its_scattered_parts(runtime):
    session = runtime.session("s")
    texts = ["the cache has a size, and an order, at most", "max_cache_size is read once", "max size of the cache"]
    session.append([user(text) for text in texts])
    assert session.search("max_cache_size")[0].snippet == texts[1]


def test_an_answer_is_found_by_the_words_of_its_question(runtime):
    session = runtime.session("s")
    filler = [user(f"Filler {n}.") for n in range(5)]
    session.append([reply("Which hotel did you book?"), user("The Aurora, in Oslo."), *filler, user("Oslo is cold.")])
    assert next(hit for hit in session.search("hotel Oslo") if hit.role == "user").snippet == "The Aurora, in Oslo."


@pytest.mark.parametrize("date", ["on 8 May, 2023", "May 8th", "in May", "2023-05-08", "2023年5月8日", "in May 2023"])
def test_a_date_prefers_what_was_said_then(runtime, date):
    session = runtime.session("s")
    days = ["2023-03-01T10:00:00", "2023-05-08T23:30:00-07:00", "2023-09-20T10:00:00"]
    session.append([user("I went swimming.")] * 3, created_at=days)
    assert session.search(f"swimming {date}")[0].created_at == days[1]


def test_a_stored_output_is_searched_whole_and_named(runtime):
    session = runtime.session("s")
    lines = [f"row {n} passed without any trouble" for n in range(30_000)]
    lines[17_123] = "row 17123 hit ERR_QUOTA_7731 and stopped"
    ids = session.append([user("Any trouble?"), call("c"), result("c", "\n".join(lines))]).message_ids
    (hit,) = session.search("ERR_QUOTA_7731")
    assert (hit.message_id, hit.tool_result_id) == (ids[2], session.tool_results()[0].tool_result_id)
    assert lines[17_123] in hit.snippet
    assert len(hit.snippet) < 500
    assert hit.score > GOOD
    assert {hit.message_id for hit in session.search("trouble")} == {ids[0], ids[2]}


def test_escaped_json_is_found_as_it_reads(runtime):
    session = runtime.session("s")
    session.append([user(), call("c", note="first\nsecond"), result("c", json.dumps({"city": "上海 🙂"}))])
    assert session.search("second")[0].role == "assistant"
    assert session.search("上海")[0].snippet == '{"city": "上海 🙂"}'


def test_broken_text_is_indexed(runtime):
    session = runtime.session("s")
    session.append([user("lone \ud83d walrus\0tusk"), call("\ud800", name="search_history"), user(" " * 100_000)])
    assert session.search("walrus tusk")[0].snippet == "lone \ufffd walrus\0tusk"


def test_the_agents_own_recall_does_not_echo(runtime):
    session = runtime.session("s")
    session.append([user("The gate code is tangerine."), call("c", name="search_history", q="tangerine")])
    assert len(session.search("tangerine")) == 1
    session.append([result("c", "The gate code is tangerine."), call("c"), result("c", "tangerine juice")])
    assert {hit.snippet for hit in session.search("tangerine")} == {"The gate code is tangerine.", "tangerine juice"}


def test_common_words_still_rank_when_the_work_is_capped(runtime, monkeypatch):
    monkeypatch.setattr(ranking, "_RANKED_PASSAGES", 40)
    session = runtime.session("s")
    session.append([user("red lorry"), *[user(word) for word in ("red", "lorry") for _ in range(200)], user("puffin")])
    assert session.search("red lorry")[0].snippet == "red lorry"
    assert len(session.search("puffin red")) == 10


def test_each_search_keeps_to_its_session_and_user(runtime):
    for owner, id in [("ada", "a"), ("ada", "名" * 100), ("bob", "a")]:
        runtime.session(id, user=owner).append(user(f"walrus of {owner}"))
    assert [hit.session_id for hit in runtime.session("a", user="ada").search("walrus")] == ["a"]
    hits = runtime.search("walrus bob", user="ada")
    assert {(hit.session_id, hit.snippet) for hit in hits} == {("a", "walrus of ada"), ("名" * 100, "walrus of ada")}
    assert runtime.search("walrus", user="ada", account="other") == []
    with pytest.raises(SessionNotFound):
        runtime.session("b", user="bob", create=False).search("walrus")
    runtime.close()
    with pytest.raises(Closed):
        runtime.search("walrus", user="nobody")


def test_the_asking_sessions_live_messages_are_left_out(runtime):
    session = runtime.session("s")
    session.append([system("walrus pinned"), user("walrus archived"), reply()])
    session.commit()
    session.append([user("walrus live")] * 100)
    runtime.session("other").append(user("walrus elsewhere"))
    hits = runtime.engine.ask_user(UserKey("default", "default"), Search(q="walrus", asking_session_id="s"))
    assert {hit.snippet for hit in hits} == {"walrus archived", "walrus elsewhere"}


@corpus.needs_corpus
def test_evidence_recall_on_long_dialogues_is_at_least_70_percent():
    assert mean(benchmark.shares(benchmark.locomo, benchmark.turnkeep_finds)) >= 0.7
