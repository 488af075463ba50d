"""Phase 2 of a commit, in the three steps that the ArchiveActor takes it through, again until every archive is covered:

    plan_call    which archives the next call takes, from their coverage
    make_call    the slow part, on a thread of the pool: read them, and ask the summariser
    events_of    what the answer means for each of them

None of these changes anything. An answer is for one incarnation, and the store refuses its events in another.
"""

import dataclasses
from collections.abc import Callable, Sequence
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from turnkeep.core.archive.coverage import MAX_GAPS, Coverage, Done, GapFields
from turnkeep.core.archive.retry import Attempt, after_failure, next_attempt
from turnkeep.core.archive.states import Event, Failed, Summarised, Summary, Tidied
from turnkeep.core.clock import Clock
from turnkeep.core.keys import archive_id
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.pins import without_named_pins
from turnkeep.core.policies import DEFAULT_TOKEN_BUDGET, MemoryPolicy, SessionConfig
from turnkeep.core.store.interface import ArchiveReader
from turnkeep.core.store.records import SessionMeta
from turnkeep.core.store.settings import parse_stored
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.core.summary.contract import Job, Outcome, SummaryFailed
from turnkeep.core.summary.summariser import Summariser


class Call(Struct, frozen=True):
    """All that one call to the summariser needs, fixed before it starts."""

    incarnation: str
    attempt: Attempt
    coverage: Coverage
    memory_types: tuple[str, ...] = ()
    model: str = ""  # the name of the summariser, if the call is to a model or a host's own function
    token_budget: int = DEFAULT_TOKEN_BUDGET


class Answer(Struct, frozen=True):
    """What came of a call, and the gaps that were found in its archives."""

    call: Call
    result: Outcome | SummaryFailed
    gaps: tuple[GapFields, ...] = ()


def plan_call(meta: SessionMeta, coverage: Coverage, summariser: Summariser) -> Call:
    """There is at least one unsettled archive."""
    attempt = next_attempt(coverage.unsettled, summariser.input_tokens())
    config = parse_stored(SessionConfig, meta.config)
    call = Call(meta.incarnation, attempt, coverage, token_budget=config.token_budget or DEFAULT_TOKEN_BUDGET)
    if attempt.degraded or not summariser.extracts_memories:
        return call
    policy = config.memory_policy or MemoryPolicy()
    if attempt.archives[-1].meta.hidden and not policy.extracted_types:
        return call
    return replace(call, memory_types=policy.extracted_types, model=summariser.name)


def make_call(
    call: Call,
    archives: ArchiveReader,
    summariser: Summariser,
    clock: Clock,
    on_start: Callable[[], None] = lambda: None,
) -> Answer:
    """`on_start` runs just before a model is asked."""
    attempt = call.attempt
    contents = [archives.contents(archive.number, reasoning=False) for archive in attempt.archives]
    messages = without_named_pins([message for one in contents for message in one.messages])
    carried = tuple(without_named_pins(contents[0].carried))
    gaps = tuple(gap for one in contents for gap in one.gaps)
    if attempt.archives[-1].meta.hidden and not (call.memory_types and messages):
        return Answer(call, Outcome("", summariser=""), gaps)  # it needs no overview, and can give no memories
    if attempt.degraded or not messages:
        summariser = BuiltinSummariser()
    elif call.model:
        on_start()
    job = _job(call, messages, carried, clock)
    try:
        return Answer(call, _summarise(summariser, job, attempt.trial_shrink), gaps)
    except SummaryFailed as failure:
        return Answer(call, failure)


def events_of(answer: Answer, now: float, chance: float) -> list[Event]:
    """Newest first. The last archive's summary covers the others, and the first one's failure sets the next try."""
    numbers = [archive.number for archive in reversed(answer.call.attempt.archives)]
    if isinstance(answer.result, SummaryFailed):
        failure = after_failure(answer.call.attempt, answer.result, now, chance, answer.call.model)
        return [Failed(number, failure) for number in numbers]
    summary = _summary(answer, answer.result, now)
    return [Summarised(numbers[0], summary), *(Summarised(number, None) for number in numbers[1:])]


def tidying(coverage: Coverage) -> list[Event]:
    """Events for the archives of the newest call, which a crash may have cut short just after its summary counted."""
    numbers: list[int] = []
    base = coverage.base
    if base:
        first, last = base.done.coverage or (base.number, base.number)
        numbers += range(min(last, base.number), first - 1, -1)
    if coverage.hidden:
        numbers.append(coverage.hidden)
    return [Tidied(number) for number in numbers]


def _summarise(summariser: Summariser, job: Job, trial_shrink: int) -> Outcome:
    """`core.archive.retry` says what a trial is for."""
    if not trial_shrink:
        return summariser.summarise(job)
    trial = summariser.summarise(dataclasses.replace(job, shrink=trial_shrink))
    try:
        return summariser.summarise(job)
    except SummaryFailed:
        return trial


def _job(call: Call, messages: Sequence[Message], carried: tuple[Message, ...], clock: Clock) -> Job:
    last = call.attempt.archives[-1].meta
    base = call.coverage.base
    anchor = None
    if not last.hidden:
        anchor = next((message for message in (*carried, *messages) if message.seq == last.anchor), None)
    checkpoint = ""
    if base and anchor and base.meta.anchor == anchor.seq:  # the same Turn was cut last time too
        checkpoint = base.done.checkpoint
    return Job(
        messages=clock.paced(messages),
        carried=carried,
        overview=base.overview if base else "",
        anchor=anchor,
        checkpoint=checkpoint,
        wants_overview=not last.hidden,
        memory_types=call.memory_types,
        shrink=call.attempt.shrink,
        token_budget=call.token_budget,
        clock=clock,
    )


def _summary(answer: Answer, outcome: Outcome, now: float) -> Summary:
    attempt, coverage = answer.call.attempt, answer.call.coverage
    first, last = attempt.archives[0], attempt.archives[-1]
    done = Done(
        coverage=(first.number, last.number),
        covered_failed_archives=tuple(archive_id(archive.number) for archive in attempt.archives if archive.failure),
        summariser=outcome.summariser or None,
        degraded=attempt.degraded,
        cause=first.failure.cause if first.failure and attempt.degraded else None,
        memories=len(outcome.memories),
        gaps=tuple(dict.fromkeys((*coverage.gaps, *answer.gaps)))[-MAX_GAPS:],
        at=now,
    )
    if last.meta.hidden:
        stays = coverage.base.number if coverage.base and not last.meta.reset else 0
        return Summary(replace(done, overview_in=stays), "", outcome.memories)
    done = replace(done, overview_crc=crc32(outcome.overview.encode()), checkpoint=outcome.checkpoint)
    return Summary(done, outcome.overview, outcome.memories)
