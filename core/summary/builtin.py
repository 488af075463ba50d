"""The default summariser: extractive, deterministic, and with no network."""

from turnkeep.core.summary import overview
from turnkeep.core.summary.contract import Job, Outcome
from turnkeep.core.summary.notes import Notes
from turnkeep.core.summary.summariser import MAX_INPUT_TOKENS, Summariser


class BuiltinSummariser(Summariser):
    name = "built-in"
    extracts_memories = False

    def input_tokens(self) -> int:
        return MAX_INPUT_TOKENS

    def summarise(self, job: Job) -> Outcome:
        if not job.wants_overview:
            return Outcome("")
        notes = Notes(overview.unpinned(job.messages))
        text = overview.written(job, notes.after(overview.parse(job.overview).sections), overview.BUILT_IN_LABEL)
        return Outcome(text, overview.extended_checkpoint(job.checkpoint, notes.steps) if job.anchor else "")
