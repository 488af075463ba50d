"""Several runtimes on one database, as replicas are."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support import store_steps
from support.chat import turns, user, words
from support.daemon import eventually
from support.postgres import sql, tables_with
from support.provider_rules import blocks_of, count_tokens
from support.store_steps import KEY, make_archived, summary
from support.stores import fill
from turnkeep import maintenance
from turnkeep.core.archive.states import Summarised
from turnkeep.core.errors import Conflict, Stale
from turnkeep.core.store.interface import Busy
from turnkeep.core.store.opening import store_at
from turnkeep.core.store.postgres import leases

TOOLS = [{"name": "ls", "input_schema": {"type": "object"}}]


def together(*works):
    with ThreadPoolExecutor(len(works)) as pool:
        return [future.result() for future in [pool.submit(work) for work in works]]


def test_racing_writers_lose_and_double_nothing(opened, url):
    sessions = [opened(url).session("s", token_budget=1500) for _ in range(4)]
    is_done = threading.Event()

    def write(writer):
        for number in range(50):
            sessions[writer].append(user(f"{writer} {number} {words(20)}"))
            if number % 10 == 0:
                assert sessions[writer].context().gaps == []

    def meddle():
        session = sessions[3]
        for number in itertools.count():
            [id] = session.append(user(f"Doomed secret-{number}-word")).message_ids
            session.commit(keep_recent_count=2)
            assert session.redact(f"secret-{number}-word").messages == 1
            assert session.remove(id).message_ids == [id]
            session.search("word")
            if is_done.is_set():
                return

    def write_all():
        try:
            together(*(lambda writer=writer: write(writer) for writer in range(3)))
        finally:
            is_done.set()

    together(write_all, meddle)
    sessions[0].wait()
    for session in sessions:
        said = [message["content"].split()[:2] for message in session.history()]
        for writer in "012":
            assert [number for who, number in said if who == writer] == list(map(str, range(50)))
        assert len(said) == 150
    assert maintenance.doctor(opened(url)).healthy


def test_a_session_that_is_never_quiet_still_commits_by_itself(opened, postgres_url):
    sessions = [opened(postgres_url).session("s", token_budget=1500) for _ in range(3)]
    together(*(lambda session=session: [session.append(user(words(40))) for _ in range(60)] for session in sessions))
    assert len(sessions[0].archives()) > 2
    assert sessions[0].info().total_message_count == 180


def test_of_writers_that_expect_the_same_last_message_one_wins(opened, url):
    sessions = [opened(url).session("s") for _ in range(3)]
    [last] = sessions[0].append(user()).message_ids

    def try_append(session):
        try:
            return session.append(user(), expect_last=last).message_ids
        except Conflict:
            return []

    for _ in range(15):
        [last] = itertools.chain(*together(*(lambda session=session: try_append(session) for session in sessions)))
    assert sessions[1].info().total_message_count == 16


def test_what_a_replica_remembers_decides_no_append(opened, postgres_url):
    one, other = (opened(postgres_url).session("s") for _ in range(2))
    one.append(user("Kept."), ids=["kept"])
    one.append(user("Again."), ids=["again"])
    other.rewind("kept")
    assert one.append(user("Again."), ids=["again"]).added == 1
    other.append(user(), ids=["newest"])
    assert one.append(user(), expect_last="newest").added == 1


def test_each_archive_is_summarised_once(opened, url):
    summarised = []
    replicas = [opened(url, on_summarised=lambda event: summarised.extend(event.archive_ids)) for _ in range(3)]
    sessions = [replica.session("s") for replica in replicas]
    for number, session in zip(range(9), itertools.cycle(sessions)):
        session.append(turns(2, start=2 * number))
        session.commit()
        together(*(other.info for other in sessions))
    sessions[0].wait()
    eventually(lambda: len(summarised) >= 9)
    assert sorted(summarised) == [f"archive_{number:03}" for number in range(1, 10)]


def run_agent(next_session, reports_usage):
    """All that the model is sent. Every call is made on `next_session()`."""
    sent = []

    def ask_the_model(*content):
        next_session().wait()  # or the context would depend on how quick the summariser is
        context = next_session().context(tools=TOOLS)
        sent.append(context)
        thinking = {"type": "thinking", "thinking": "Hmm.", "signature": f"signed {len(sent)}"}
        extras = {"ids": [f"a{len(sent)}"]}
        if reports_usage:
            counted = count_tokens("anthropic", context.messages, context.system)
            usage = {"input_tokens": counted + 30, "output_tokens": 20}
            extras |= {"usage": usage, "receipt": context.receipt}  # as a client does by itself
        next_session().append({"role": "assistant", "content": [thinking, *content]}, **extras)

    for turn in range(12):
        query = f"Shelf {turn} has the {words(3, f'kind{turn}x')}. What was on shelf {turn // 3}?"
        next_session().append({"role": "user", "content": query}, ids=[f"q{turn}"])
        for call in (f"c{turn}a", f"c{turn}b"):
            ask_the_model({"type": "tool_use", "id": call, "name": "ls", "input": {}})
            output = {"type": "tool_result", "tool_use_id": call, "content": words(50, call)}
            next_session().append({"role": "user", "content": [output]}, ids=[call])
        ask_the_model({"type": "text", "text": f"Shelf {turn} is counted."})
    return sent


@pytest.mark.parametrize("reports_usage", [False, True])
def test_an_agent_whose_every_call_goes_elsewhere_is_sent_the_same(opened, postgres_cluster, data, reports_usage):
    def run(location, replicas):
        sessions = [opened(location).session("s", format="anthropic", token_budget=2000) for _ in range(replicas)]
        sent = run_agent(itertools.cycle(sessions).__next__, reports_usage)
        epochs = [context.epoch for context in sent]  # their names are a session's own, so compare where they change
        return [(one.system, one.messages, one.estimated_tokens, epochs.index(one.epoch)) for one in sent]

    on_one = run(postgres_cluster.new_url(), 1)
    assert run(postgres_cluster.new_url(), 3) == on_one == run(data, 1)
    blocks = [block for _, messages, _, _ in on_one for one in messages for block in blocks_of(one["content"])]
    assert sum(block["type"] == "thinking" for block in blocks) > 30
    assert 3 < len({epoch for *_, epoch in on_one}) < len(on_one)


def test_replicas_name_an_epoch_alike(opened, postgres_url):
    sessions = [opened(postgres_url).session("s", token_budget=1500) for _ in range(2)]
    for start in range(0, 40, 5):
        sessions[start % 2].append(turns(5, size=30, start=start))
        sessions[0].wait()
        assert sessions[0].context() == sessions[1].context()


@pytest.fixture
def stores(url):
    with closing(store_at(url)) as one, closing(store_at(url)) as other:
        one.open()
        make_archived(one)
        yield one, other


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_worker_whose_lease_was_taken_over_cannot_publish(stores, url, has_finished):
    stopped, successor = (store.archives(KEY) for store in stores)
    incarnation = stopped.reader().meta().incarnation
    stopped.claim()
    eventually(lambda: sql(url, "UPDATE leases SET until = now() RETURNING true") and successor.claim())
    if has_finished:
        successor.apply(incarnation, Summarised(1, summary("The successor's.")), "completed")
        successor.release()
    before = store_steps.everything(stores[1])
    with pytest.raises(Stale), stopped.steady():
        stopped.apply(incarnation, Summarised(1, summary("Late.")), "completed")
    assert store_steps.everything(stores[1]) == before
    successor.release()


def test_a_lease_is_renewed_while_its_process_runs(stores, url, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.0)
    working, waiting = (store.archives(KEY) for store in stores)
    working.claim()
    [(first_end,)] = sql(url, "SELECT until FROM leases")
    eventually(lambda: sql(url, "SELECT now() > %s", [first_end])[0][0])
    with pytest.raises(Busy):
        waiting.claim()
    working.release()


def test_due_hints_are_shared_out_and_given_back(stores, url):
    one, other = stores
    with store_steps.visit(one) as session:
        session.leave_hint("idle", one.clock.now() + 3600)
    assert [hint.kind for hint in one.take_hints(30)] == ["work"] == [hint.kind for hint in one.take_hints(30)]
    assert other.take_hints(30) == []
    sql(url, "UPDATE hints SET taken_until = now()")
    assert (len(other.take_hints(30)), one.take_hints(30)) == (1, [])
    other.close()
    assert len(one.take_hints(30)) == 1


def test_work_that_one_replica_leaves_is_finished_by_another(opened, url):
    fill(opened(url, summarise=False).session("s"), wait=False)
    opened(url)
    eventually(lambda: sql(url, "SELECT count(*) FROM hints WHERE kind = 'work'") == [(0,)])
    assert sql(url, "SELECT count(*) FROM archives WHERE done IS NOT NULL AND number = 2") == [(1,)]


@pytest.mark.parametrize("removal", ["redact", "delete", "erase"])
def test_no_table_keeps_what_was_removed(opened, postgres_url, removal):
    runtime, other = opened(postgres_url), opened(postgres_url)
    session = fill(runtime.session("s", title="About zebrafish"), "zebrafish")
    session.remove(session.append(user("A zebrafish on a branch.")).message_ids[0])
    assert session.search("zebrafish")
    sql(postgres_url, "ANALYZE sessions, messages, archives, outputs, shelf, passages")
    assert tables_with(postgres_url, "zebrafish") == [
        "archives",
        "messages",
        "outputs",
        "passages",
        "sessions",
        "shelf",
    ]
    if removal == "redact":
        other.redact("zebrafish")
    elif removal == "delete":
        other.session("s").delete()
    else:
        other.erase_user("default")
    assert tables_with(postgres_url, "zebrafish") == []
    samples = sql(postgres_url, "SELECT pg_stats::text FROM pg_stats WHERE schemaname = current_schema()")
    assert samples and b"zebrafish".hex() not in str(samples)


def test_reasoning_leaves_the_table_once_it_is_covered(opened, postgres_url):
    session = opened(postgres_url).session("s", format="anthropic")
    thinking = {"type": "thinking", "thinking": "A private thought.", "signature": "abc"}
    session.append([user(), {"role": "assistant", "content": [thinking, {"type": "text", "text": "Yes."}]}])
    assert tables_with(postgres_url, "private thought") == ["messages"]
    session.commit().wait()
    assert tables_with(postgres_url, "private thought") == []


def test_rows_that_somebody_has_removed_are_reported_and_mended_where_they_can_be(opened, postgres_url):
    fill(opened(postgres_url).session("s"))
    sql(postgres_url, "DELETE FROM messages WHERE seq IN (4, 9); UPDATE archives SET overview = 'x' WHERE number = 2")
    runtime = opened(postgres_url, summarise=False)
    session = runtime.session("s")
    assert {(gap.first_seq, gap.last_seq) for gap in session.context().gaps} == {(9, 9)}
    found = {(finding.severity, finding.what.split(" missing")[0]) for finding in maintenance.doctor(runtime).findings}
    assert {("problem", "Message 4 is"), ("problem", "Message 9 is")} < found
    assert any(one.severity == "mended" for one in maintenance.doctor(runtime, fix=True).findings)
    session.append(user())
    assert sql(postgres_url, "SELECT max(seq) FROM messages") == [(10,)]
