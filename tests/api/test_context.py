import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from support.chat import conversations
from turnkeep import BudgetTooSmall, Runtime

commits = st.sampled_from(
    [
        *[None] * 5,
        {},
        {"keep_recent_count": 3},
        {"retention_mode": "turn_budget", "retained_message_token_budget": 100},
        {"keep_recent_count": 2, "enable_working_memory": False},
        {"reset_context": True},
    ]
)


def read(runtime, budget):
    try:
        context = runtime.session("s").context(budget)
    except BudgetTooSmall as error:
        return error.minimum
    return context.messages, context.epoch, context.stats


@settings(max_examples=40)
@given(conversations(huge=700), st.data(), st.sampled_from([600, 100_000]))
def test_a_session_in_use_reads_just_as_a_newly_opened_one_does(chat, choices, budget):
    with tempfile.TemporaryDirectory() as data, Runtime(data, summarise=False, extraction_token_budget=300) as runtime:
        session = runtime.session("s", turn_output_limit_chars=3000, tool_output_limit_chars=20_000)
        for message in chat:
            session.append(message)
            if (commit := choices.draw(commits)) is not None:
                session.commit(**commit)
            with Runtime(data, summarise=False) as fresh:
                assert read(runtime, budget) == read(fresh, budget)
