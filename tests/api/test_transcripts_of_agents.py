"""The logs of Claude Code and Codex are taken as the user last saw them."""

import json
import random

import pytest

from support import provider_rules
from support.daemon import Daemon
from turnkeep import connect
from turnkeep.transcripts import import_transcript, parse_transcript

SUMMARY = "This session is being continued from a previous conversation. The heron was found."
USAGE = {"input_tokens": 10, "cache_read_input_tokens": 20_000, "output_tokens": 5}


def read(records):
    return parse_transcript("".join(json.dumps(record) + "\n" for record in records).encode())


def said(messages):
    """Each text, and the id of each call and result."""
    found = []
    for message in messages:
        content = message["content"]
        for block in [{"text": content}] if isinstance(content, str) else content:
            found.append(block.get("text") or block.get("id") or f"={block['tool_use_id']}")
    return found


def on_branches(session):
    found = []
    for branch in session.branches():
        back = session.switch(branch.branch_id).branch_id
        found.append(said(session.history()))
        if back:
            session.switch(back)
    return sorted(found)


def line(uuid, parent, kind, **fields):
    return {"type": kind, "uuid": uuid, "parentUuid": parent, "sessionId": "s"} | fields


def user(uuid, parent, content=None, **fields):
    return line(uuid, parent, "user", message={"role": "user", "content": content or uuid}, **fields)


def reply(uuid, parent, content=None, **message):
    content = content or [{"type": "text", "text": uuid}]
    return line(uuid, parent, "assistant", message={"role": "assistant", "content": content, "id": uuid} | message)


def call(uuid, parent, **message):
    return reply(uuid, parent, [{"type": "tool_use", "id": uuid, "name": "ls", "input": {}}], **message)


def result(uuid, of):
    return user(uuid, of, [{"type": "tool_result", "tool_use_id": of, "content": "ok"}])


def queue(operation, content=None):
    return {"type": "queue-operation", "operation": operation, "sessionId": "s", "content": content}


def attached(uuid, parent, prompt, **fields):
    return line(uuid, parent, "attachment", attachment={"type": "queued_command", "prompt": prompt} | fields)


REWOUND = [
    user("q", None),
    reply("A", "q"),
    user("Use MySQL", "A"),
    reply("B", "Use MySQL"),
    user("Use SQLite", "A"),
    reply("C", "Use SQLite"),
]


@pytest.mark.parametrize("sizes", [[6, 6], [3, 6], [4, 5, 6], [6, 2, 6], range(1, 7)])
def test_a_rewound_turn_is_on_a_branch_however_the_log_was_imported(runtime, sizes):
    session = runtime.session("s", format="anthropic")
    for size in sizes:
        import_transcript(session, read(REWOUND[:size]))
    assert said(session.context().messages) == ["q", "A", "Use SQLite", "C"]
    assert session.search("MySQL") == []
    assert on_branches(session) == [["q", "A", "Use MySQL", "B"]]


@pytest.mark.parametrize("parent", ["A", None])
@pytest.mark.parametrize("others", [[], ["Appended."]])
def test_a_branch_that_appears_before_where_the_last_import_ended_is_kept_once(runtime, parent, others):
    session, log = runtime.session("s", format="anthropic"), [*REWOUND[:2], *REWOUND[4:]]
    import_transcript(session, read(log))
    for words in others:
        session.append({"role": "user", "content": words})
    log += [user("Use MySQL", parent), reply("B", "Use MySQL"), user("Go on", "C"), reply("D", "Go on")]
    first, again = [import_transcript(session, read(log)) for _ in range(2)]
    assert (first.added, len(first.branch_ids), again.added, again.branch_ids) == (2, 1, 0, [])
    assert said(session.history()) == ["q", "A", "Use SQLite", "C", *others, "Go on", "D"]
    assert on_branches(session) == [["q", "A"] * bool(parent) + ["Use MySQL", "B"]]


def test_a_log_that_was_edited_in_the_middle_keeps_its_later_branches(runtime):
    session = runtime.session("s", format="anthropic")
    import_transcript(session, read(REWOUND[:2]))
    assert import_transcript(session, read([user("q", None, "edited"), *REWOUND[1:]])).added == 3
    assert said(session.history()) == ["edited", "A", "Use SQLite", "C"]
    assert ["edited", "A", "Use MySQL", "B"] in on_branches(session)


def test_a_log_without_line_feeds_has_the_same_branches():
    assert parse_transcript("\r".join(map(json.dumps, REWOUND)).encode()) == read(REWOUND)


def test_branches_usage_and_title_reach_a_daemon(data):
    log = [*REWOUND[:5], reply("C", "Use SQLite", usage=USAGE), {"type": "ai-title", "aiTitle": "Storage"}]
    with Daemon(data) as daemon, connect(daemon.url) as client:
        session = client.session("s", format="anthropic")
        assert [import_transcript(session, read(log)).added for _ in range(2)] == [4, 0]
        info = session.info()
        assert (info.title, info.usage.requests, len(session.branches())) == ("Storage", 1, 1)


def test_a_rewind_to_the_start_differs_from_another_sessions_first_line():
    assert said(read([*REWOUND[:2], user("again", None)]).messages) == ["again"]
    assert said(read([*REWOUND[:2], user("next", None, sessionId="t")]).messages) == ["q", "A", "next"]


def test_parallel_calls_are_no_branches_and_their_usage_counts_once(runtime):
    def part(uuid, parent, output):
        return call(uuid, parent, id="msg", usage=USAGE | {"output_tokens": output})

    log = [user("q", None), part("a", "q", 1), part("b", "a", 2), result("rb", "b"), part("c", "b", 9)]
    log += [result("rc", "c"), result("ra", "a"), reply("A", "ra", usage=USAGE)]
    session = runtime.session("s", format="anthropic")
    import_transcript(session, read(log))
    assert said(session.context().messages) == ["q", "a", "b", "c", "=b", "=c", "=a", "A"]
    usage = session.info().usage
    assert (session.branches(), usage.requests, usage.input_tokens, usage.output_tokens) == ([], 2, 40_020, 14)


def test_a_logs_usage_moves_no_budget(runtime):
    sizes = []
    for name, fields in (("plain", {}), ("counted", {"usage": {"input_tokens": 1500, "output_tokens": 1}})):
        session = runtime.session(name, format="anthropic", token_budget=8000)
        log = [user("q", None, "word " * 1000), reply("A", "q", **fields)]
        for size in (1, 2):
            import_transcript(session, read(log[:size]))
            context = session.context()
        sizes.append(context.estimated_tokens)
    assert sizes[0] == sizes[1]


def test_thinking_that_replaces_a_rewound_turn_is_not_sent(runtime):
    thought = [{"type": "thinking", "thinking": "Hmm.", "signature": "c2ln"}, {"type": "text", "text": "C"}]
    session = runtime.session("s", format="anthropic")
    import_transcript(
        session, read([*REWOUND[:5], reply("C", "Use SQLite", thought, usage=USAGE | {"output_tokens": 900})])
    )
    assert "Hmm." in str(list(session.history())) and "Hmm." not in str(session.context().messages)
    assert session.info().usage.requests == 1
    assert session.context().estimated_tokens < 200


@pytest.mark.parametrize("parent", ["A", "never written"])
def test_a_compaction_hides_nothing_and_its_summary_is_nobodys_words(parent):
    boundary = line("b", None, "system", subtype="compact_boundary", logicalParentUuid=parent)
    log = [*REWOUND[:2], boundary, user("s", "b", SUMMARY, isCompactSummary=True), user("next", "s")]
    assert (said(read(log).messages), read(log).branches) == (["q", "A", "next"], [])


def test_a_summary_that_is_all_that_is_left_becomes_a_note(runtime):
    session = runtime.session("s", format="anthropic")
    import_transcript(session, read([user("s", None, SUMMARY, isCompactSummary=True), user("q", "s"), reply("A", "q")]))
    context = session.context()
    assert "heron" in str(context.system) and said(context.messages) == ["q", "A"]
    session.commit().wait()
    quoted = [text for text in session.context().latest_archive_overview.splitlines() if "heron" in text]
    assert quoted and not any(text.startswith(("- User", "- System")) for text in quoted)


def test_a_line_written_before_its_parent_and_a_circle_lose_nothing():
    assert said(read([REWOUND[0], REWOUND[1], REWOUND[3], REWOUND[2]]).messages) == ["q", "A", "Use MySQL", "B"]
    assert said(read([user("q", "A"), reply("A", "q")]).messages) == ["q", "A"]


@pytest.mark.parametrize(
    ("during", "after", "kept"),
    [
        ([queue("enqueue", "also")], [], ["also"]),
        ([queue("enqueue", "also")], [queue("remove")], ["also"]),
        ([queue("enqueue", "also")], [queue("remove", "also"), attached("x", "r", "also")], ["also"]),
        (
            [queue("enqueue", "also")],
            [attached("x", "r", [{"type": "text", "text": "also"}]), queue("remove")],
            ["also"],
        ),
        ([attached(None, None, "also")], [], ["also"]),
        ([queue("enqueue", "also")], [queue("dequeue"), user("also", "r")], ["also"]),
        (
            [queue("enqueue", "1"), queue("enqueue", "2")],
            [queue("dequeue"), queue("dequeue"), user("1\n2", "r")],
            ["1\n2"],
        ),
        ([queue("enqueue", "yes")] * 2, [attached("x", "r", "yes"), attached("y", "x", "yes")], ["yes", "yes"]),
        ([queue("enqueue", "also"), queue("popAll", "also")], [], []),
        ([queue("enqueue", "<task-notification>done</task-notification>")], [queue("remove")], []),
        ([], [attached("x", "r", "done", commandMode="task-notification")], []),
    ],
)
def test_what_was_typed_during_a_call_is_kept_once_after_its_result(during, after, kept):
    log = [user("q", None), call("c", "q"), *during, result("r", "c"), *after]
    last = next(record["uuid"] for record in reversed(log) if record.get("uuid"))
    transcript = read([*log, reply("A", last)])
    assert (said(transcript.messages), transcript.branches) == (["q", "c", "=c", *kept, "A"], [])


def test_what_claude_code_wrote_itself_is_left_out():
    contents = [
        "<local-command-caveat>Caveat</local-command-caveat>",
        "<command-name>/model</command-name>\n<command-message>model</command-message>",
        "<local-command-stdout>Set model</local-command-stdout>",
        "<bash-stdout>a.txt</bash-stdout><bash-stderr></bash-stderr>",
        "<command-message>review</command-message>\n<command-name>/review</command-name><command-args>7</command-args>",
    ]
    log = [user(str(n), str(n - 1) if n else None, content) for n, content in enumerate(contents)]
    typed = [
        {"type": "text", "text": "<ide_opened_file>a.py</ide_opened_file>"},
        {"type": "text", "text": "Fix <b>it</b>"},
    ]
    log += [user("meta", "4", "Review with care.", isMeta=True), reply("A", "meta")]
    log += [user("stop", "A", "[Request interrupted by user]"), reply("error", "stop", model="<synthetic>")]
    log += [user("q", "error", typed), user("r", "q", "<system-reminder>Hush</system-reminder>\nNow")]
    assert said(read(log).messages) == ["/review 7", "A", "Fix <b>it</b>", "Now"]


def test_a_title_is_the_users_own_or_a_summary_of_this_log(runtime):
    ours, theirs = ({"type": "summary", "summary": leaf, "leafUuid": leaf} for leaf in ("C", "another file's"))
    named = {"type": "custom-title", "customTitle": "Storage", "sessionId": "s"}
    assert [read([*extra, *REWOUND]).title for extra in ([theirs], [ours, theirs], [named, ours])] == [
        None,
        "C",
        "Storage",
    ]
    for session, title in ((runtime.session("a"), "Storage"), (runtime.session("b", title="Mine"), "Mine")):
        import_transcript(session, read([named, *REWOUND]))
        assert session.info().title == title


def item(role, *texts):
    blocks = [{"type": "output_text" if role == "assistant" else "input_text", "text": text} for text in texts]
    return {"type": "response_item", "payload": {"type": "message", "role": role, "content": blocks}}


def event(kind, **fields):
    return {"type": "event_msg", "payload": {"type": kind} | fields}


def turn(text):
    return [item("user", text), item("assistant", text.upper())]


META = {"type": "session_meta", "payload": {"id": "one"}}
RULES = item("user", "# AGENTS.md instructions for /repo\nBe brief.", "<environment_context>zsh</environment_context>")


def test_codexs_own_messages_are_not_the_users():
    counted = event(
        "token_count", info={"last_token_usage": {"input_tokens": 9}, "total_token_usage": {"input_tokens": 9}}
    )
    log = [META, event("thread_name_updated", thread_name="Review"), RULES, *turn("a"), counted]
    log += [item("user", "<turn_aborted>Stopped</turn_aborted>"), item("developer", "<model_switch>New"), RULES]
    log += [
        *turn("b"),
        counted,
        item("assistant", "So far."),
        {"type": "compacted", "payload": {"message": "Gist:\nSo far."}},
    ]
    transcript = read(log)
    assert [message["role"] for message in transcript.messages] == ["developer", *["user", "assistant"] * 2]
    assert said(transcript.messages)[2:] == ["a", "A", "b", "B"]
    assert (transcript.title, [usage["input_tokens"] for usage in transcript.usage if usage]) == ("Review", [9])


@pytest.mark.parametrize("opening", [[], [item("developer", "Rules")]])
def test_a_rollout_that_was_stored_with_codexs_messages_as_the_users_loses_them(runtime, opening):
    """As 0.1.0 stored it."""
    session, log = runtime.session("s", format="responses"), [*opening, RULES, *turn("a"), *turn("b")]
    session.append([record["payload"] for record in log], ids=[f"import_f13c_{at}.6b79" for at in range(len(log))])
    transcript = read([META, *log])
    for added in (1, 0):
        assert import_transcript(session, transcript).added == added
        assert list(session.history()) == transcript.messages


def test_a_rollout_that_opens_with_a_compaction_keeps_what_is_left():
    history = [item("user", text)["payload"] for text in ("a", "Another language model started to solve this problem.")]
    transcript = read(
        [META, {"type": "compacted", "payload": {"message": "", "replacement_history": history}}, *turn("b")]
    )
    assert [message["role"] for message in transcript.messages] == ["user", "system", "user", "assistant"]


@pytest.mark.parametrize("seed", range(12))
def test_rollbacks_give_the_same_line_and_branches_whenever_the_log_is_imported(runtime, seed):
    rng, log, turns, abandoned = random.Random(seed), [META, item("developer", "Rules")], [], []
    session = runtime.session("s", format="responses")
    for number in range(12):
        if turns and rng.random() < 0.35 and log[-1]["type"] == "response_item":
            count = rng.randint(1, 3)
            log.append(event("thread_rolled_back", num_turns=count))
            abandoned.append(["Rules", *turns])
            del turns[-2 * count :]
        else:
            log += turn(f"q{number}")
            turns += [f"q{number}", f"Q{number}"]
        if rng.random() < 0.3:
            import_transcript(session, read(log))
    import_transcript(session, read(log))
    again = import_transcript(session, read(log))
    assert (again.added, again.branch_ids) == (0, [])
    assert said(session.history()) == ["Rules", *turns]
    provider_rules.check("responses", session.context().messages, None)
    assert set(map(tuple, on_branches(session))) == set(map(tuple, abandoned))


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_of_rewinds_is_all_there_and_importing_it_again_changes_nothing(runtime, seed):
    rng, log, paths = random.Random(seed), [], {None: []}
    session = runtime.session("s", format="anthropic")
    for number in range(10):
        parent = rng.choice(list(paths)[1:] or [None])
        log += [user(f"q{number}", parent), reply(f"A{number}", f"q{number}")]
        paths[f"A{number}"] = [*paths[parent], f"q{number}", f"A{number}"]
        if rng.random() < 0.4:
            import_transcript(session, read(log))
    import_transcript(session, read(log))
    before = session.branches()
    again = import_transcript(session, read(log))
    assert (again.added, again.branch_ids, session.branches()) == (0, [], before)
    assert said(session.history()) == paths["A9"]
    kept = [paths["A9"], *on_branches(session)]
    assert all(any(held[: len(path)] == path for held in kept) for path in paths.values())
