"""What becomes of a run's input once the host has reshaped it, by a handoff's filter, a callback or a limit.

The SDK reshapes the input of one run, and leaves its session as it is. So must turnkeep. But the session's overview,
its recall and its tools know all that was taken out, so such a run may use none of them. It gets its own input
instead. If that is too long, or a recall tool is called, a session that holds only that input does the work. It lies
in memory, where no kill can leave it behind, and no listing, search or recall of the user's can come upon it.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from turnkeep.chaos.memory import engine_in_memory
from turnkeep.core.counting.receipt import Receipt
from turnkeep.core.counting.tools import schemas_of, tools_tokens
from turnkeep.core.errors import BudgetTooSmall
from turnkeep.core.messages import tokens
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.messages.parts import message_tokens
from turnkeep.core.policies import SessionConfig
from turnkeep.core.results import SessionInfo
from turnkeep.core.sync.normal_form import form_of
from turnkeep.core.values import own, to_text
from turnkeep.session import Session


def marks_of(item: Any) -> tuple[bytes, ...]:
    """What an item says, in the aligner's normal form, which the SDK's tidying does not change."""
    [draft] = drafts_of([item], "responses")
    return form_of(draft.role, draft.parts, draft.body).marks


def has_lost(expected: Sequence[Any], items: Sequence[Any]) -> bool:
    """Whether one of `expected` is changed or missing."""
    given = {marks_of(item) for item in items}
    return any(marks and marks not in given for marks in map(marks_of, expected))


def fits(info: SessionInfo, request: Sequence[Any]) -> bool:
    """Whether all of `request` surely does. Its JSON has more tokens than a context of it would."""
    return not tokens.exceeds(to_text(own(request)), info.token_limit)


def fitted(session: Session, info: SessionInfo, items: Sequence[Any], beside: list[Any]) -> list[Any]:
    """What fits of `items`. As in any context, a limit that was only estimated gives the shortest one, not an error."""
    with holding(session, items) as scratch:
        try:
            return scratch.context(tools=beside).messages
        except BudgetTooSmall as error:
            return scratch.context(min(error.minimum, info.provider_token_limit), tools=beside).messages


def receipt_for(info: SessionInfo, items: Sequence[Any], beside: list[Any]) -> str:
    """For a request that is no context of the session's, so that its usage or its refusal teaches the right scale."""
    ours = sum(message_tokens(draft.parts) for draft in drafts_of(list(items), "responses"))
    if beside:
        ours += tools_tokens(schemas_of(beside, ()))
    return str(Receipt(info.total_message_count, ours, info.provider_token_limit, info.model or ""))


@contextmanager
def holding(session: Session, items: Sequence[Any]) -> Iterator[Session]:
    """A session of the same user and limit that holds only `items`. Their ids are the same each time."""
    settings = {"token_budget": session.info().token_limit, "auto_commit_policy": None}
    with closing(engine_in_memory()) as engine:
        scratch = Session(engine, session.key, "responses", SessionConfig.of(settings), True)
        scratch.append(list(items), ids=[f"item_{number}" for number in range(len(items))])
        yield scratch
