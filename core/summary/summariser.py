"""What every summariser offers, and the one that wraps a user's own function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from inspect import iscoroutinefunction
from typing import Any, NamedTuple

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.summary.contract import Job, Outcome, SummaryFailed
from turnkeep.core.summary.masking import mask
from turnkeep.core.summary.prompt import Prompter, SummaryRequest
from turnkeep.core.summary.proposal import Proposal, merged, parsed
from turnkeep.core.summary.sections import items_in

MAX_INPUT_TOKENS = 64_000


class Summariser(ABC):
    name: str
    extracts_memories: bool

    @abstractmethod
    def input_tokens(self) -> int:
        """What the window leaves for one call's messages."""

    @abstractmethod
    def summarise(self, job: Job) -> Outcome:
        """Raises only SummaryFailed."""


class Reply(NamedTuple):
    answer: Any
    prompt_tokens: int = 0
    completion_tokens: int = 0


class PromptedSummariser(Summariser):
    """Asks once, checks the answer, and merges it."""

    extracts_memories = True
    prompter: Prompter

    @abstractmethod
    def ask(self, request: SummaryRequest) -> Reply:
        """Raises only SummaryFailed."""

    def input_tokens(self) -> int:
        return min(self.prompter.input_tokens, MAX_INPUT_TOKENS)

    def summarise(self, job: Job) -> Outcome:
        if not job.wants_overview and not job.memory_types:
            return Outcome("", summariser=self.name)
        request = self.prompter.request(job)
        reply = self.ask(request)
        # Twice the limit, because a model's tokenizer may be thriftier than ours.
        outcome = merged(job, parsed(reply.answer, 2 * request.max_tokens), self.name)
        return replace(outcome, prompt_tokens=reply.prompt_tokens, completion_tokens=reply.completion_tokens)


class CustomSummariser(PromptedSummariser):
    """`function` returns a Proposal, the same as a dict or as JSON, or else a summary in plain text."""

    name = "custom"

    def __init__(
        self,
        function: Callable[[SummaryRequest], Proposal | Mapping[str, Any] | str],
        *,
        window: int | None = None,
        instructions: str | None = None,
    ) -> None:
        if not callable(function):
            raise InvalidArgument(f"summariser: expected a function of one request, got {type(function).__name__}")
        if iscoroutinefunction(function):
            raise InvalidArgument("summariser: it runs on a thread of its own, so give a function that is not async")
        self.function = function
        self.prompter = Prompter(window or 128_000, instructions)

    def ask(self, request: SummaryRequest) -> Reply:
        try:
            answer = self.function(request)
        except SummaryFailed as failure:
            raise SummaryFailed(failure.kind, mask(failure.cause), failure.retry_after) from None
        except Exception as error:  # its text may hold a key or a message
            kind = type(error).__name__
            raise SummaryFailed(
                "outage" if isinstance(error, OSError) else "bad_answer", f"the summariser raised {kind}"
            ) from None
        if isinstance(answer, str) and answer.strip() and not answer.lstrip().startswith(("{", "```", "<think>")):
            answer = Proposal(facts=list(items_in(mask(answer))), checkpoint=answer if request.wants_checkpoint else "")
        return Reply(answer)
