"""`pending_tokens` counts what the next commit would archive, so it shows which retention is in force."""

import pytest

from support.chat import turns
from turnkeep import Runtime

POLICY = {"keep_recent_count": 2, "message_count_threshold": 500}


def committed(runtime, retention, **config):
    session = runtime.session("s", **config)
    session.append(turns(6, size=40))
    session.commit(**retention).wait()
    assert session.info().pending_tokens == 0
    return session


@pytest.mark.parametrize(
    "retention", [{"keep_recent_count": 6}, {"retention_mode": "turn_budget"}], ids=["count", "turns"]
)
@pytest.mark.parametrize(
    ("config", "change"),
    [
        ({}, {"token_budget": 9000}),
        ({}, {"tool_output_limit_chars": 5000}),
        ({}, {"memory_policy": {"memory_types": ["fact"]}}),
        ({"auto_commit_policy": POLICY}, {"token_budget": 9000}),
        ({"auto_commit_policy": POLICY}, {"auto_commit_policy": {"message_count_threshold": 400}}),
        ({"auto_commit_policy": POLICY}, {"auto_commit_policy": None}),
    ],
)
def test_an_unrelated_change_keeps_the_last_commits_retention(runtime, data, retention, config, change):
    session = committed(runtime, retention, **config)
    assert session.configure(**change).pending_tokens == 0
    with Runtime(data) as another:
        assert another.session("s").info().pending_tokens == 0


@pytest.mark.parametrize("config", [{}, {"auto_commit_policy": POLICY}], ids=["first policy", "changed policy"])
def test_a_policy_with_another_retention_takes_over(runtime, config):
    session = committed(runtime, {"keep_recent_count": 6}, **config)
    one_turn = runtime.session("one turn")
    one_turn.append(turns(1, size=40, start=3))
    expected = one_turn.info().pending_tokens
    assert expected > 40
    assert session.configure(auto_commit_policy={"keep_recent_count": 4}).pending_tokens == expected
