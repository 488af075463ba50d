import subprocess
import sys

import pytest

from turnkeep import InvalidArgument, token_budget_for


@pytest.mark.parametrize("name", ["gpt-4o", "openai/gpt-4o", "openai:gpt-4o"])
def test_a_budget_is_the_window_less_the_reply_and_the_margin(name):
    assert token_budget_for(name) == int((128_000 - 16_384) / 1.25)


def test_the_reply_takes_at_most_half_the_window_unless_it_is_named():
    assert token_budget_for("gpt-4o", window=10_000) == 4000
    assert token_budget_for("gpt-4o", window=10_000, reply_tokens=7500) == 2000


def test_an_unknown_model_needs_its_window():
    with pytest.raises(InvalidArgument, match=r"'my-model'.*window="):
        token_budget_for("my-model")
    assert token_budget_for("my-model", window=9096) == 4000


@pytest.mark.parametrize("given", [{"reply_tokens": 128_000}, {"reply_tokens": -1}, {"window": 0}, {"window": "8k"}])
def test_a_figure_that_cannot_be_is_refused_by_name(given):
    with pytest.raises(InvalidArgument, match=next(iter(given))):
        token_budget_for("gpt-4o", **given)


def test_litellm_is_not_imported():
    code = "import sys, turnkeep; turnkeep.token_budget_for('gpt-4o'); assert 'litellm' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
