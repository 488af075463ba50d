import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, get_args

import pytest

from support.corpus import PUBLIC_DATA
from support.daemon import Daemon
from support.fake_model import ERROR_TEXT, FakeModel
from turnkeep import Runtime, __version__
from turnkeep.cli import common, main
from turnkeep.core.formats import FORMATS
from turnkeep.core.requests import Commit

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLE = EXAMPLES / "transcript.json"
MESSAGES = json.loads(SAMPLE.read_text())
OPENVIKING = PUBLIC_DATA / "openviking" / "data"
TURNKEEP = [sys.executable, "-m", "turnkeep"]
HOSTILE = "[bold red]x[/nothing] :smile: \x1b[2J\x1b]0;title\x07 \x9b31m \r\u202e \ud83d"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        assert (self.status, self.err.count("\n")) == (1, 1)
        return self.err


@pytest.fixture
def cli(data, capsys, monkeypatch):
    monkeypatch.setenv("TURNKEEP_DATA", str(data))

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def sample(cli):
    cli("import", SAMPLE, "--session", "s")


@pytest.fixture
def saved(tmp_path):
    def save(messages, name="chat.jsonl"):
        (tmp_path / name).write_text("".join(f"{json.dumps(message)}\n" for message in messages))
        return tmp_path / name

    return save


def user(text, **more):
    return {"role": "user", "content": text, **more}


def lines(outcome):
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_help_loads_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", *TURNKEEP[1:], "--help"], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in loaded and "import" in done.stdout
    assert not loaded & {"fastapi", "httpx", "litellm", "mcp", "pydantic", "pykka", "rich", "tiktoken", "watchdog"}


def test_version(cli):
    assert cli("--version") == (0, f"turnkeep {__version__}\n", "")


def test_the_options_keep_up_with_the_models(cli):
    assert set(get_args(common.FormatName)) == set(FORMATS)
    usage = cli("commit", "--help").out
    assert [name for name in Commit.model_fields if f"--{name.replace('_', '-')}" not in usage] == []


def test_importing_again_adds_only_what_is_new(cli, saved):
    assert "Added 14 messages to 'chat'" in cli("import", saved(MESSAGES[:14])).out
    cli("commit", "chat")
    assert "Added 0 messages" in cli("import", saved(MESSAGES[:14])).out
    assert cli("import", saved(MESSAGES), "--json").json["added"] == len(MESSAGES) - 14
    assert f"keeps {len(MESSAGES) - 14} later messages" in cli("import", saved(MESSAGES[:14])).out
    assert lines(cli("export", "chat")) == MESSAGES


def test_a_copy_of_a_file_adds_only_what_is_new(cli, saved):
    copies = [saved(MESSAGES[:14], "first.jsonl"), saved(MESSAGES[:14], "moved.jsonl"), saved(MESSAGES, "grown.jsonl")]
    added = [cli("import", copy, "--session", "s", "--json").json["added"] for copy in copies]
    assert added == [14, 0, len(MESSAGES) - 14]
    assert lines(cli("export", "s")) == MESSAGES


def test_an_import_names_the_chat_model_and_a_context_keeps_to_its_budget(cli):
    cli("import", SAMPLE, "--session", "s", "--chat-model", "gpt-4")
    cli("import", SAMPLE, "--session", "s")
    assert "of 4,096 tokens" in cli("context", "s").out
    assert cli("context", "s", "--json").json["estimatedTokens"] <= 4096


def test_a_log_that_was_compressed_since_goes_to_the_same_session(cli, saved, tmp_path):
    from turnkeep.transcripts.lines import zstd

    path = saved(MESSAGES)
    cli("import", path)
    (tmp_path / "chat.jsonl.zst").write_bytes(zstd.compress(path.read_bytes()))
    assert "Added 0 messages to 'chat'" in cli("import", tmp_path / "chat.jsonl.zst").out


def test_a_folder_that_is_not_openvikings_makes_no_store(cli, tmp_path, data):
    (tmp_path / "other" / "notes").mkdir(parents=True)
    assert "expected OpenViking's data directory" in cli("import", "--openviking", tmp_path / "other").error
    assert not data.exists()


def test_a_bad_file_makes_not_even_a_store(cli, saved, data):
    assert "chat.jsonl: line 2: role" in cli("import", saved([user("a"), {"role": "narrator", "content": ""}])).error
    assert "no such file" in cli("import", "missing.json").error
    assert "token_budget" in cli("import", SAMPLE, "--token-budget", 0).error
    assert "session_id" in cli("import", SAMPLE, "--session", "").error
    assert not data.exists()


def test_a_clash_late_in_a_file_stores_nothing(cli, saved):
    cli("import", saved([user("old", id="taken")]), "--format", "native")
    later = [*(user("new", id=f"m{number}") for number in range(1500)), user("other", id="taken")]
    assert "'taken'" in cli("import", saved(later), "--format", "native").error
    assert len(lines(cli("export", "chat"))) == 1


def test_import_with_a_budget_commits_and_summarises(cli):
    assert "Summarised" in cli("import", SAMPLE, "--session", "s", "--token-budget", 4000).out
    context = cli("context", "s", "--json").json
    assert context["estimatedTokens"] <= 4000 and context["covered_through"]
    assert "of 4,000 tokens" in cli("context", "s").out


def test_import_reads_a_pipe_and_draws_progress_on_a_terminal(data):
    screen, terminal = pty.openpty()
    command = [*TURNKEEP, "import", "-", "--session", "s", "--data", data, "--json"]
    done = subprocess.run(
        command, input=SAMPLE.read_bytes(), stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    drawn = b""
    os.set_blocking(screen, False)
    with suppress(BlockingIOError):
        drawn = os.read(screen, 2**16)
    os.close(screen), os.close(terminal)
    assert json.loads(done.stdout)["added"] == len(MESSAGES)
    assert b"Importing" in drawn


@pytest.mark.skipif(not OPENVIKING.is_dir(), reason="needs a data directory that OpenViking wrote")
def test_an_openviking_directory_is_imported_once_and_summarised(cli):
    imported = cli("import", "--openviking", OPENVIKING, "--json").json["sessions"]
    assert any(session["uncovered_archives"] for session in imported)
    for session in imported:
        whose = [session["session_id"], "--user", session["user"], "--account", session["account"]]
        assert len(lines(cli("export", *whose))) == session["messages"]
        assert {archive["state"] for archive in cli("archives", *whose, "--json").json} <= {"completed"}
    assert "Sessions imported: 0" in cli("import", "--openviking", OPENVIKING).out


def test_import_takes_a_file_or_a_directory(cli, tmp_path, data):
    assert cli("import").status == cli("import", SAMPLE, "--openviking", tmp_path).status == 2
    assert "no such directory" in cli("import", "--openviking", tmp_path / "missing").error
    assert "inside the directory" in cli("import", "--openviking", tmp_path).error
    assert not data.exists()


@pytest.mark.parametrize("how", [[], ["--json"], *(["--format", format] for format in FORMATS)])
def test_an_export_imports_again(cli, sample, tmp_path, how):
    cli("commit", "s")
    (tmp_path / "copy").write_text(cli("export", "s", *how).out)
    assert cli("import", tmp_path / "copy").status == 0
    original, copy = (cli("export", name, *how).out for name in ("s", "copy"))
    assert json.loads(original)["messages"] == json.loads(copy)["messages"] if how == ["--json"] else original == copy


def test_an_export_spans_pages(cli, saved):
    messages = [user(str(number)) for number in range(2100)]
    ids = cli("import", saved(messages), "--json").json["message_ids"]
    result = cli("export", "chat", "--json", "--format", "openai").json
    assert (result["messages"], result["message_ids"], result["has_more"]) == (messages, ids, False)
    assert (
        lines(cli("export", "chat", "--last", 2)) == lines(cli("export", "chat", "--after", ids[-3])) == messages[-2:]
    )


def test_an_export_never_holds_reasoning(cli, saved):
    thinking, text = {"type": "thinking", "thinking": "PRIVATE", "signature": "x"}, {"type": "text", "text": "Yes."}
    cli("import", saved([user("Well?"), {"role": "assistant", "content": [thinking, text]}]))
    assert "PRIVATE" in cli("context", "chat", "--format", "anthropic", "--json").out
    assert lines(cli("export", "chat"))[1]["content"] == [text]
    assert not any("PRIVATE" in cli("export", "chat", "--json", "--format", format).out for format in FORMATS)


def test_commit_waits_for_the_overview(cli, sample):
    how = ["--retention-mode", "turn_budget", "--keep-recent-turn-count", 1, "--extraction-token-budget", 4000]
    result = cli("commit", "s", *how, "--json").json
    archives = cli("archives", "s", "--json").json
    assert [(a["archive_id"], a["state"]) for a in archives] == [(id, "completed") for id in result["archive_ids"]]
    assert len(archives) > 1 and archives[-1]["last_seq"] == len(MESSAGES) - 5
    assert "BILL-2187" in cli("archives", "s", "archive_001").out
    assert "Nothing was archived" in cli("commit", "s", *how).out
    assert "pass only one" in cli("commit", "s", "--reset-context", "--keep-recent-count", 1).error


def test_only_a_commit_of_that_session_does_its_phase_2(cli, sample):
    cli("commit", "s", "--no-wait")
    other = ["import", SAMPLE, "--session", "other", "--token-budget", 4000], ["commit", "other"]
    for command in (["context", "s"], ["export", "s"], ["sessions"], ["search", "invoice"], *other):
        assert cli(*command).status == 0
    assert "pending" in cli("archives", "s").out
    cli("commit", "s")
    assert "pending" not in cli("archives", "s").out


def test_commit_reports_a_failing_model_and_uses_it_once_it_is_back(cli, saved):
    cli("import", saved([user("FACT-heron"), {"role": "assistant", "content": "Noted."}]))
    with FakeModel() as model:
        flags = ["--model", model.name, "--model-url", model.url, "--model-key", "sk-hidden"]
        model.fail(401)
        error = cli("commit", "chat", *flags).error
        assert "messages are safe" in error and "sk-hidden" not in error and ERROR_TEXT not in error
        assert len(cli("context", "chat", "--json").json["messages"]) == 2
        model.recover()
        assert cli("commit", "chat", *flags).status == 0
    assert cli("archives", "chat", "--json").json[0]["summariser"] == model.name


@pytest.mark.parametrize("format", FORMATS)
def test_context_is_readable_in_every_format(cli, sample, format):
    cli("commit", "s", "--keep-recent-count", 3)
    shown = cli("context", "s", "--token-budget", 2000, "--format", format).out
    assert all(text in shown for text in ("You are a coding agent", "BILL-2187", "Deploy that image", "-> shell"))
    assert "of 2,000 tokens" in shown.splitlines()[-1]


def test_explain_says_where_text_went(cli, sample):
    cli("commit", "s", "--reset-context")
    assert "does not see" in cli("context", "s", "--explain", "dp_7f3a91c2").out
    assert cli("context", "s", "--explain", "dp_7f3a91c2", "--json").json["places"][0]["state"] == "reset"


@pytest.mark.parametrize("command", ["context", "commit", "export", "archives", "delete", "search heron --session"])
def test_a_missing_session_is_an_error_and_creates_nothing(cli, data, command):
    assert "no store" in cli(*command.split(), "nothing").error
    assert (cli("sessions", "--json").json, data.exists()) == ([], False)
    Runtime(data).close()
    missing = cli(*command.split(), "nothing")
    assert "no session 'nothing'" in missing.error
    assert (missing.out, cli("sessions", "--json").json) == ("", [])


def test_sessions_and_search_keep_to_one_user(cli, saved):
    for name in "ab":
        cli("import", saved([user("A heron."), user("A crow.")]), "--session", name, "--user", "one")
    rows = [row.split() for row in cli("sessions", "--user", "one").out.splitlines()[1:]]
    assert [(row[0], row[2]) for row in rows] == [("a", "2"), ("b", "2")]
    assert "--after 'a'" in cli("sessions", "--user", "one", "--limit", 1).err
    assert len(cli("search", "heron", "--user", "one", "--json").json["hits"]) == 2
    assert "A heron." in cli("search", "the", "heron", "--user", "one", "--session", "b").out
    assert "no sessions" in cli("sessions").out and "Nothing matches" in cli("search", "heron").out


def test_text_never_steers_the_terminal(cli, saved):
    name, message = HOSTILE[:-1] + "\n", user(f"heron {HOSTILE}")
    outcomes = [cli("import", saved([message]), "--session", name), cli("context", name), cli("commit", name)]
    assert "[bold red]x[/nothing] :smile: \\x1b[2J" in outcomes[1].out
    reads = [["sessions"], ["search", "heron"], ["archives", name, "archive_001"], ["context", name + "?"]]
    outcomes += [cli(*command, *how) for command in reads for how in ([], ["--json"])]
    outcomes += [cli("context", name, "--explain", "heron"), cli("export", name)]
    for outcome in outcomes:
        assert (outcome.out + outcome.err).replace("\n", "").isprintable()
    assert lines(outcomes[-1]) == [message]


def test_delete_asks_first(cli, sample, data):
    declined = subprocess.run([*TURNKEEP, "delete", "s", "--data", data], input=b"n\n", capture_output=True)
    assert (declined.returncode, len(cli("sessions", "--json").json)) == (1, 1)
    assert cli("delete", "s", "--yes", "--json").json == {"session_id": "s"}
    assert cli("sessions", "--json").json == []


def test_a_closed_pipe_is_quiet(sample):
    reader, writer = os.pipe()
    os.close(reader)
    for command in (["export", "s"], ["sessions", "--json"]):
        assert subprocess.run([*TURNKEEP, *command], stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)
    assert subprocess.run(["sh", "-c", '"$@" >&-', "sh", *TURNKEEP, "sessions"], capture_output=True).stderr == b""


def test_json_is_the_result_of_the_route_with_or_without_the_daemon(cli, data):
    with Daemon(data) as daemon:
        assert cli("import", SAMPLE, "--session", "s", "--url", daemon.url).status == 0
        assert "Summarised" in cli("commit", "s", "--keep-recent-count", 9, "--url", daemon.url).out
        for command, route in {
            "sessions": "",
            "context s --token-budget 900 --format openai": "/s/context?token_budget=900&format=openai",
            "export s": "/s/messages",
            "archives s": "/s/archives",
            "archives s archive_001": "/s/archives/archive_001",
            "search dispute --session s": "/s/search?q=dispute",
        }.items():
            result = daemon.http.get(f"/api/v1/sessions{route}").json()["result"]
            assert cli(*command.split(), "--json").json == result
            assert cli(*command.split(), "--json", "--url", daemon.url).json == result
        assert "--model" in cli("commit", "s", "--url", daemon.url, "--model", "any").error


def test_the_replay_example_needs_no_model():
    env = os.environ | {"TURNKEEP_MODEL": "nothing/at-all"}
    shown = subprocess.run([sys.executable, EXAMPLES / "replay.py"], capture_output=True, text=True, env=env).stdout
    assert all(text in shown for text in ("archive_002", "BILL-2187", "of 4,000 tokens", f"all {len(MESSAGES)} "))
