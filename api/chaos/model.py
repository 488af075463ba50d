"""A summariser's model that fails on request. What it does answer names the messages that it was given."""

import json
import re
from collections.abc import Callable

from turnkeep.core.messages import tokens
from turnkeep.core.summary.contract import Job, Outcome, SummaryFailed
from turnkeep.core.summary.overview import BUILT_IN_LABEL
from turnkeep.core.summary.prompt import Prompter, SummaryRequest
from turnkeep.core.summary.summariser import PromptedSummariser, Reply

WINDOW_TOKENS = 2000
THOUGHT = "cogitando"  # in all the workload's reasoning, and nowhere else
REFUSED = "balderdash"  # in every answer that must not be accepted

_ERRORS = {
    "timeout": ("outage", "the model timed out"),
    "429": ("outage", "the model answered 429"),
    "401": ("outage", "the model answered 401"),
    "over_window": ("rejected", "the request was over the model's window"),
}
_BAD_ANSWERS = {
    "blank": " \n",
    "cut_off": f'{{"facts": ["{REFUSED}", "and th',
    "looping": json.dumps({"facts": [f"{REFUSED} and so on"] * 300, "checkpoint": REFUSED}),
}
MODEL_FAULTS = (*_ERRORS, *_BAD_ANSWERS, "retry_after")
SIZE_FAULTS = ("timeout", "429")  # how a limit on the size of requests can show

RETRY_AFTER_SECONDS = 90  # longer than any backoff

_AFTER_BUILT_IN = "follows the built-in summariser"
_GIVEN = re.compile(r"Was given (.*)")


def ids_given(overview: str) -> set[str]:
    return {id for ids in _GIVEN.findall(overview) for id in ids.split()}


def is_by_model_alone(overview: str) -> bool:
    return BUILT_IN_LABEL not in overview and _AFTER_BUILT_IN not in overview


class SimulatedModel(PromptedSummariser):
    """`fault` picks one of MODEL_FAULTS for a call, or None. `inspect` sees each request.

    `size_limit` is a number of tokens, and the one of SIZE_FAULTS that every longer transcript meets.
    """

    name = "simulated"

    def __init__(self, fault: Callable[[], str | None], inspect: Callable[[int, str], None]) -> None:
        self.prompter = Prompter(WINDOW_TOKENS, None)
        self._fault, self._inspect = fault, inspect
        self._job = Job(())
        self.size_limit: tuple[int, str] | None = None

    def summarise(self, job: Job) -> Outcome:
        self._job = job
        return super().summarise(job)

    def ask(self, request: SummaryRequest) -> Reply:
        self._inspect(tokens.count(request.system + request.prompt) + request.max_tokens, request.prompt)
        fault = self._fault()
        if not fault and self.size_limit and tokens.count(request.transcript) > self.size_limit[0]:
            fault = self.size_limit[1]
        if fault == "retry_after":
            raise SummaryFailed("outage", "the model answered 429, with a Retry-After", RETRY_AFTER_SECONDS)
        if fault in _ERRORS:
            kind, cause = _ERRORS[fault]
            raise SummaryFailed("outage" if kind == "outage" else "rejected", cause)
        if fault:
            return Reply(_BAD_ANSWERS[fault])
        facts = ["Was given " + " ".join(message.id for message in self._job.messages)]
        if BUILT_IN_LABEL in self._job.overview:
            facts.append(_AFTER_BUILT_IN)
        return Reply(json.dumps({"facts": facts, "checkpoint": "Under way"}))
