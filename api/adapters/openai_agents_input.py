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
from turnkeep.core.counting.models import family_margin
from turnkeep.core.messages import tokens
from turnkeep.core.messages.drafts import drafts_of
from turnkeep.core.policies import DEFAULT_TOKEN_BUDGET, SessionConfig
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


def fits(session: Session, request: Sequence[Any], model: str | None) -> bool:
    """Whether all of `request` surely does. Its JSON has more tokens than the provider will count."""
    budget = session.info().effective_token_budget or DEFAULT_TOKEN_BUDGET
    return not tokens.exceeds(to_text(own(request)), int(budget / family_margin(model)))


@contextmanager
def holding(session: Session, items: Sequence[Any]) -> Iterator[Session]:
    """A session of the same user and budget that holds only `items`. Their ids are the same each time."""
    info = session.info()
    settings = {"token_budget": info.effective_token_budget, "model": info.model, "auto_commit_policy": None}
    with closing(engine_in_memory()) as engine:
        scratch = Session(engine, session.key, "responses", SessionConfig.of(settings), True)
        scratch.append(list(items), ids=[f"item_{number}" for number in range(len(items))])
        yield scratch
