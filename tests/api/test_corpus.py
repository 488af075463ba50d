"""Real transcripts, and untidy made-up ones, through the whole engine."""

import json
import random

import pytest

from support import corpus, provider_rules
from support.conversations import SECRET, WRITERS, untidy
from support.corpus import needs_corpus
from support.fake_model import FakeModel
from turnkeep import Runtime
from turnkeep.core.errors import BudgetTooSmall
from turnkeep.transcripts import import_transcript, parse_transcript, read_transcript

PROVIDERS = ["openai", "responses", "anthropic"]


def name(path):
    return path.stem[-24:]


def checked(session, format, budget):
    try:
        context = session.context(budget, format=format)
    except BudgetTooSmall as error:
        budget = error.minimum
        context = session.context(budget, format=format)
    provider_rules.check(format, context.messages, context.system)
    assert provider_rules.count_tokens(format, context.messages, context.system) <= context.estimated_tokens <= budget
    return context


def commit_at_random(session, rng):
    if rng.random() < 0.5:
        return session.commit(rng.randrange(12))
    return session.commit(
        retention_mode="turn_budget",
        keep_recent_turn_count=rng.randint(1, 3),
        retained_message_token_budget=rng.choice([200, 1500, 6000]),
    )


def replay(session, messages, rng, reads=24, commits=3):
    """Appends in random batches. Returns how many contexts shared an epoch with the one before."""
    steady = {format: rng.choice([2500, 6000, 16_000]) for format in PROVIDERS}
    stops = sorted({*rng.sample(range(1, len(messages) + 1), min(reads, len(messages))), len(messages)})
    previous, extended = {}, 0
    for start, stop in zip([0, *stops], stops, strict=False):
        session.append(messages[start:stop])
        if rng.random() < commits / len(stops):
            commit = commit_at_random(session, rng)
            if rng.random() < 0.7:
                commit.wait()
        checked(session, rng.choice(PROVIDERS), int(10 ** rng.uniform(1.5, 4.5)))
        for format, budget in steady.items():
            context, before = checked(session, format, budget), previous.get(format)
            if before and before.epoch == context.epoch:
                assert context.messages[: len(before.messages)] == before.messages
                assert context.system == before.system or not before.messages
                extended += 1
            previous[format] = context
    return extended


@needs_corpus
@pytest.mark.parametrize("path", corpus.SUPPORT + corpus.CODING, ids=name)
def test_a_real_transcript_is_kept_whole_and_every_context_is_valid(runtime, path):
    messages, session = corpus.load(path), runtime.session("s")
    assert replay(session, messages, random.Random(path.name), reads=max(12, len(messages) // 10)) > 0
    assert list(session.history()) == messages


@pytest.mark.parametrize("format", WRITERS)
def test_every_context_of_an_untidy_conversation_is_valid(runtime, format):
    extended = 0
    for seed in range(8):
        rng = random.Random(seed)
        extended += replay(runtime.session(str(seed), format=format), untidy(format, rng, steps=20), rng, reads=60)
    assert extended > 0


@pytest.mark.parametrize("format", PROVIDERS)
def test_outputs_stored_aside_come_back_in_every_shape(runtime, format):
    session = runtime.session("s", format=format, tool_output_limit_chars=500)
    messages = untidy(format, random.Random(0), steps=200)
    session.append(messages)
    assert len(session.tool_results()) > 5
    assert list(session.history()) == messages
    for other in PROVIDERS:
        checked(session, other, 10**6)


@needs_corpus
@pytest.mark.parametrize("format", PROVIDERS)
def test_an_accepted_request_comes_back_equal_and_is_valid_in_every_format(runtime, format):
    for number, request in enumerate(corpus.requests(format)):
        sent, system = request.get("messages") or request["input"], request.get("system")
        messages = parse_transcript(json.dumps(request).encode(), format).messages
        session = runtime.session(str(number), format=format)
        session.append(messages)
        assert list(session.history()) == messages
        assert messages[-len(sent) :] == sent
        contexts = {other: checked(session, other, 100_000) for other in PROVIDERS}
        try:
            provider_rules.check(format, sent, system)
        except AssertionError:
            continue  # one endpoint let through what the documents forbid, so it is repaired
        assert (contexts[format].system, contexts[format].messages) == (system, sent if system else messages), number


def traffic(value):
    """The ids of the calls and of the results, wherever they stand."""
    found = []
    json.loads(json.dumps(value), object_hook=lambda block: found.append(block) or block)
    calls = [b.get("call_id") or b["id"] for b in found if b.get("type") in ("tool_use", "function_call")]
    kinds = ("tool_result", "function_call_output")
    return calls, [b.get("call_id") or b["tool_use_id"] for b in found if b.get("type") in kinds]


@needs_corpus
@pytest.mark.parametrize("path", corpus.CLAUDE_CODE + corpus.CODEX, ids=name)
def test_an_agents_log_imports_with_all_its_calls_and_results_as_it_grows(runtime, tmp_path, path):
    whole, data, rng = read_transcript(path), path.read_bytes(), random.Random(path.name)
    session, growing = runtime.session("s", format=whole.format), tmp_path / "log.jsonl"
    added = 0
    for size in [*sorted(rng.sample(range(len(data) // 2, len(data)), 4)), len(data), len(data)]:
        growing.write_bytes(data[:size])
        added += import_transcript(session, read_transcript(growing)).added
        commit_at_random(session, rng).wait()
    assert added == len(whole.ids)
    calls, results = traffic([record.get("message") or record.get("payload") for record in corpus.load(path)])
    assert calls and results
    assert traffic(list(session.history())) == (calls, results)
    fresh = runtime.session("fresh", format=whole.format)
    import_transcript(fresh, whole)
    for format in ("anthropic", "responses"):
        shown_calls, shown_results = traffic(checked(fresh, format, 10**6).messages)
        assert shown_calls == calls
        assert set(shown_results) == set(calls) >= set(results)
    replay(runtime.session("replayed", format=whole.format), whole.messages, rng)


@needs_corpus
def test_files_with_one_system_prompt_lose_nothing_in_one_session(runtime):
    session, paths = runtime.session("s"), corpus.SUPPORT[:2] + corpus.SUPPORT[-1:]
    for path in paths * 2:
        import_transcript(session, read_transcript(path))
    assert list(session.history()) == [message for path in paths for message in corpus.load(path)]


@pytest.mark.parametrize("format", WRITERS)
def test_an_export_in_any_format_imports_again(runtime, format):
    session = runtime.session("s", format="responses")
    session.append(untidy("responses", random.Random(3), steps=40))
    session.commit(10).wait()
    exported = list(session.history(format=format, reasoning=False))
    transcript = parse_transcript(json.dumps({"messages": exported}).encode())
    copy = runtime.session("copy", format=transcript.format)
    assert [import_transcript(copy, transcript).added for _ in range(2)] == [len(exported), 0]
    assert list(copy.history(format=format)) == exported


def private_texts():
    """Conversations that hold reasoning, each with what must not get out."""
    for format in WRITERS:
        yield format, untidy(format, random.Random(2), steps=30), [SECRET]
    logs = [read_transcript(path) for path in corpus.CLAUDE_CODE + corpus.CODEX]
    if corpus.CORPUS.is_dir():
        logs += [parse_transcript(json.dumps(r).encode(), f) for f in PROVIDERS for r in corpus.requests(f)]
    for log in logs:
        blocks = []
        json.loads(json.dumps(log.messages), object_hook=lambda block, to=blocks: to.append(block) or block)
        texts = [b.get(key) for b in blocks for key in ("thinking", "reasoning", "reasoning_content", "signature")]
        texts += [b["text"] for b in blocks if b.get("type") in ("summary_text", "reasoning_text", "reasoning.text")]
        texts += [b.get("encrypted_content") for b in blocks if b.get("type") == "reasoning"]
        if texts := [text for text in texts if isinstance(text, str) and len(text) > 20]:
            yield log.format, log.messages, [longest_plain_run(text) for text in texts]


def longest_plain_run(text):
    """So that it is found however the text was escaped."""
    return max("".join(c if " " <= c <= "~" and c not in '"\\' else "\n" for c in text).split("\n"), key=len)[:120]


def test_reasoning_reaches_no_summariser_export_or_covered_archive(data):
    secrets, seen = set(), []
    with FakeModel() as model, Runtime(data, model=model.name, model_url=model.url, model_key="none") as runtime:
        for number, (format, messages, texts) in enumerate(private_texts()):
            session = runtime.session(str(number), format=format)
            session.append(messages)
            assert all(text in json.dumps(list(session.history())) for text in texts)
            seen += [json.dumps(list(session.history(format=other, reasoning=False))) for other in WRITERS]
            session.append({"role": "user", "content": "Thanks."})
            session.commit().wait()
            secrets.update(texts)
        seen += [json.dumps(request.body) for request in model.requests]
        assert len(model.requests) > number
    seen += [path.read_text(errors="replace") for path in data.rglob("*") if path.is_file()]
    everything = "\n".join(seen)
    assert [secret for secret in secrets if secret in everything] == []
