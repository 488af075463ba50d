"""The manual's examples run, and its links and diagrams are true."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import turnkeep
from support.fake_provider import FakeProvider
from turnkeep.core.archive.states import TRANSITIONS
from turnkeep.core.messages import tokens

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples(page):
    return blocks(page, "python")


def undated(text):
    return re.sub(r"\d{4}-\d\d-\d\d", "DATE", text)


def abridges(block, messages):
    """Whether the block shows these messages, with a line of `…` wherever it leaves some lines out."""
    pattern = r"(?:.*\n)+".join(map(re.escape, block.split("…\n")))
    return re.fullmatch(pattern, "".join(f"[{message['role']}] {message['content']}\n" for message in messages))


def named(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=named)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    with FakeProvider() as provider:
        environment = os.environ | provider.environment | {"TURNKEEP_DATA": str(tmp_path / "default")}
        ran = subprocess.run(
            [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert ran.returncode == 0, ran.stderr
    assert not provider.rejected
    for output in blocks(page, "text output"):
        assert undated(output) in undated(ran.stdout)


def test_the_readme_shows_a_real_conversation_before_and_after(runtime):
    turns = [("Book me a flight to Oslo. I never fly overnight.", "Booked. Your reservation is ZFA04Y.")]
    turns += [(f"Pay invoice {number}.", "It is paid.") for number in range(1, 201)]
    session = runtime.session("trip", token_budget=300)
    for query, reply in turns:
        session.append({"role": "user", "content": query})
        session.append({"role": "assistant", "content": reply})
    session.wait()
    session.append({"role": "user", "content": "What is my reservation for Oslo?"})

    history, context = list(session.history()), session.context()
    before, after = blocks(ROOT / "README.md", "text")
    assert abridges(before, history)
    assert abridges(after, context.messages), context.messages
    assert context.estimated_tokens <= 300
    size = sum(tokens.count(message["content"]) + 4 for message in history)
    assert f"{len(history)} messages, {size:,} tokens" in (ROOT / "README.md").read_text()


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [named(page) for page in PAGES[1:] if f"]({named(page)})" not in readme] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=named)
def test_the_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_state_diagram_is_the_table_of_transitions():
    drawn = set(re.findall(r"^ +(\S+) --> (\w+): (\w+)$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE))
    table = {(state, to, event.__name__) for (state, event), to in TRANSITIONS.items() if to != state}
    assert drawn == table


def test_every_exported_name_exists_and_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    for name in turnkeep.__all__:
        assert getattr(turnkeep, name)
        assert name.lower() in manual.lower().replace("_policy", "policy").replace("auto_commit", "autocommit"), name
