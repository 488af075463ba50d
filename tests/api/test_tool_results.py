import pytest

from support.chat import call, folder, result, text_of, user, words
from turnkeep import Damaged, NotFound, Runtime

OUTPUT = "".join(f"line {n}: 构建 ok 😀\n" for n in range(3000)) + "NEEDLE"


@pytest.fixture
def session(runtime):
    session = runtime.session("s")
    session.append([user(), call("a", name="build"), result("a", OUTPUT)])
    return session


def test_a_large_output_leaves_a_preview_that_says_where_the_whole_is(session):
    [stored] = session.tool_results()
    preview = session.context().messages[-1]["content"]
    assert len(preview) < 3000 and stored.tool_result_id in preview and preview.startswith("line 0:")
    part = session.context(format="native").messages[-1]["parts"][0]
    assert part["tool_output_ref"].endswith(stored.tool_result_id)
    assert (part["tool_output_truncated"], part["tool_output_original_chars"]) == (True, len(OUTPUT))
    assert (stored.tool_name, session.tool_results("other")) == ("build", [])


def test_it_is_paged_and_searched_in_code_points_even_after_a_commit(session):
    session.commit().wait()
    id = session.tool_results()[0].tool_result_id
    page = session.read_tool_result(id, offset=8, limit=7)
    assert (page.content, page.total_chars, page.has_more) == (OUTPUT[8:15], len(OUTPUT), True)
    assert session.read_tool_result(id, limit=-1).content == OUTPUT
    [match] = session.search_tool_result(id, "NEEDLE", context_chars=2)
    assert (match.offset, match.snippet) == (len(OUTPUT) - 6, "😀\nNEEDLE")
    assert list(session.history())[-1] == result("a", OUTPUT)


def test_a_page_read_back_is_never_stored_aside_again(session):
    id = session.tool_results()[0].tool_result_id
    session.append([call("b", name="read", id=id), result("b", OUTPUT[:30_000])])
    assert len(session.tool_results()) == 1
    assert session.context().messages[-1] == result("b", OUTPUT[:30_000])


def test_an_output_in_several_blocks_is_put_back_as_it_was(runtime):
    session, blocks = runtime.session("s"), [{"type": "text", "text": text} for text in (OUTPUT, "", "a\nb")]
    session.append([call("a"), result("a", blocks)])
    assert len(text_of(session.context().messages)) < 5000
    assert list(session.history())[-1] == result("a", blocks)


def test_a_budget_sets_the_limit_at_a_quarter_of_itself(runtime):
    session = runtime.session("s", token_budget=4000)
    session.append([call("a", "b"), result("a", words(990)), result("b", words(1010))])
    assert [stored.tool_id for stored in session.tool_results()] == ["b"]


def test_a_commit_stores_the_largest_of_a_heavy_turn_aside_but_never_the_newest_steps(data):
    sizes = [15, 19, 15, 18, 15, 15, 15, 19]
    chat = [user(), *(m for n, k in enumerate(sizes) for m in (call(f"c{n}"), result(f"c{n}", words(k * 200))))]
    with Runtime(data) as runtime:
        session = runtime.session("s")
        session.append(chat)
        before = session.context().epoch
        session.commit(keep_recent_count=100)
        assert {stored.tool_id for stored in session.tool_results()} == {"c1", "c3"}
        assert session.context().epoch != before
    with Runtime(data) as runtime:
        assert list(runtime.session("s").history()) == chat


@pytest.mark.parametrize("id", ["tr_9_00000000", "../../.meta.json", ""])
def test_an_unknown_result_is_not_found(session, id):
    with pytest.raises(NotFound):
        session.read_tool_result(id)


def test_a_damaged_output_is_a_gap_and_never_passes_for_the_whole(session, data):
    id = session.tool_results()[0].tool_result_id
    (folder(data) / "tool-results" / id / "output.txt").write_text(OUTPUT[:-1])
    with pytest.raises(Damaged):
        session.read_tool_result(id)
    page = session.page()
    assert id in page.messages[-1]["content"] and id in page.gaps[0].where
