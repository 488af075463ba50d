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

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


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


@pytest.mark.parametrize("page", PAGES, ids=named)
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
