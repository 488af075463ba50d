"""The kit can fail: each of these bugs, planted alone in the production code, is caught."""

from itertools import count

import pytest
from msgspec.structs import replace

from turnkeep.chaos.disk import SimulatedDisk, SimulatedFile
from turnkeep.chaos.exhaustive import run_crashes, run_errors
from turnkeep.chaos.flatness import run_flatness
from turnkeep.chaos.report import Report
from turnkeep.chaos.seeded import run_seed
from turnkeep.core.archive import coverage
from turnkeep.core.context import window as context
from turnkeep.core.errors import BudgetTooSmall
from turnkeep.core.formats.openai import OpenAIChat
from turnkeep.core.messages.message import Message
from turnkeep.core.operations import append, commit
from turnkeep.core.search import excerpts
from turnkeep.core.store.files import archive_store, archives, branches, lines, log, recovery
from turnkeep.core.store.files.disk import replace_file
from turnkeep.core.store.files.layout import DONE, LOG, OVERVIEW
from turnkeep.core.store.files.session_lock import SessionLock
from turnkeep.core.store.files.session_store import FileSessionStore
from turnkeep.core.summary import overview as stored_overview
from turnkeep.core.summary import prompt, summariser
from turnkeep.core.summary.contract import SummaryFailed
from turnkeep.core.summary.proposal import Proposal
from turnkeep.core.summary.quotes import Quote


def seeds(report):
    for seed in range(200):
        run_seed(seed, report)
        if report.failures:
            return


def recalling_seeds(report):
    for seed in range(2, 200, 5):
        run_seed(seed, report)
        if report.failures:
            return


def crashes(scenario):
    return lambda report: run_crashes(scenario, report)


def no_file_fsync(patch):
    sync = SimulatedFile.sync
    patch.setattr(SimulatedFile, "sync", lambda self: self._path.endswith(LOG) or sync(self))


def no_directory_fsync(patch):
    patch.setattr(SimulatedDisk, "sync_dir", lambda self, path: None)


def trimming_before_the_archive_is_durable(patch):
    committing = FileSessionStore.committing

    def trim_first(self, version, chunks, meta):
        self.log.rewrite([m for m in self.state.live.messages if not any(m in chunk.messages for chunk in chunks)])
        return committing(self, version, chunks, meta)

    patch.setattr(FileSessionStore, "committing", trim_first)


def done_before_the_overview(patch):
    """And so trusted without it: with the overview's checksum in `.done`, the order alone does no harm."""
    overview = archives.Archives.overview

    def write_summary(disk, path, summary):
        replace_file(disk, f"{path}/{DONE}", lines.document(summary.done))
        replace_file(disk, f"{path}/{OVERVIEW}", summary.overview.encode())

    patch.setattr(archive_store, "write_summary", write_summary)
    patch.setattr(archives.Archives, "overview", lambda *given: overview(*given) or "(empty)")


def no_lock(patch):
    patch.setattr(SimulatedFile, "try_lock", lambda self: True)


def no_refresh(patch):
    patch.setattr(log.Log, "read_new", lambda self, head: None)


def hiding_a_failed_archive(patch):
    visible = coverage.Coverage.visible

    def without_failed(self):
        return replace(visible(self), raw=tuple(archive for archive in visible(self).raw if not archive.failure))

    patch.setattr(coverage.Coverage, "visible", without_failed)


def trimming_a_carried_anchor(patch):
    chunks_of = commit.chunks_of

    def without_anchor(*given):
        return [replace(c, carry=tuple(seq for seq in c.carry if seq != c.anchor)) for c in chunks_of(*given)]

    patch.setattr(commit, "chunks_of", without_anchor)


def no_hint(patch):
    patch.setattr(FileSessionStore, "leave_hint", lambda self, *hint: None)


def forgetting_ids(patch):
    patch.setattr(append.Batch, "_stored_digest", lambda self, id: None)


def keeping_half_a_batch(patch):
    patch.setattr(recovery, "_looks_torn", lambda data, tail: False)


def trusting_the_page_cache(patch):
    patch.setattr(FileSessionStore, "confirm", lambda self: None)


def accepting_any_answer(patch):
    parsed = summariser.parsed

    def lenient(answer, limit):
        try:
            return parsed(answer, limit)
        except SummaryFailed:
            return Proposal(facts=[answer[:60]], checkpoint="So far")

    patch.setattr(summariser, "parsed", lenient)


def recalling_other_words_in_each_process(monkeypatch):
    read = excerpts.read
    monkeypatch.setattr(excerpts, "read", lambda *a: tuple(one and replace(one, text="other") for one in read(*a)))


def one_epoch_for_ever(patch):
    patch.setattr(context, "_hash", lambda *values: "0")


def ignoring_the_budget(patch):
    start = context.Window.__init__
    patch.setattr(context.Window, "__init__", lambda self, *given: start(self, *given[:-2], 10**6, given[-1]))


def probing_every_archive(patch):
    probe = archives.Archives.count
    patch.setattr(archives.Archives, "count", lambda self, at_least: probe(self, 0))


def a_new_epoch_at_every_read(patch):
    read, reads = context.Window.read, count()
    patch.setattr(context.Window, "read", lambda self: replace(read(self), epoch=str(next(reads))))


def refusing_every_small_budget(patch):
    start = context.Window.__init__

    def refuse(self, *given):
        if given[-2] < 10**6:
            raise BudgetTooSmall("too small", minimum=10**6)
        start(self, *given)

    patch.setattr(context.Window, "__init__", refuse)


def shortening_everything_away(patch):
    read = context.Window.read

    def emptied(self):
        return replace(read(self), bodies=[], shortened=1) if self._budget < 10**5 else read(self)

    patch.setattr(context.Window, "read", emptied)


def quoting_messages_whole(patch):
    transcript = prompt._transcript
    patch.setattr(prompt, "_transcript", lambda job, room: transcript(job, room) + str([m.body for m in job.messages]))
    patch.setattr(Message, "without_reasoning", lambda self: self)


def overfilling_the_window(patch):
    transcript = prompt._transcript
    patch.setattr(prompt, "_transcript", lambda job, room: transcript(job, room) + " and so on" * room)


def branching_after_the_log_is_cut(patch):
    replace_with_log = branches.BranchFiles.replace_with_log

    def in_two_steps(self, files, log):
        replace_with_log(self, {}, log)
        replace_with_log(self, files, log)

    patch.setattr(branches.BranchFiles, "replace_with_log", in_two_steps)


def leaving_branches_where_they_were(patch):
    patch.setattr("turnkeep.core.operations.branches.rebased", lambda branch, *change: branch)


def sending_every_field(patch):
    patch.setattr(OpenAIChat, "sendable", lambda self, body: body)


def an_overview_in_a_message_of_its_own(patch):
    patch.setattr(OpenAIChat, "merge", lambda self, earlier, later: None)


def never_noting_the_head(patch):
    patch.setattr(SessionLock, "raise_head", lambda self, seq: None)


def lowering_the_head_without_an_fsync(patch):
    patch.setattr(SessionLock, "lower_head", SessionLock.raise_head)


def never_lowering_the_head(patch):
    patch.setattr(SessionLock, "lower_head", lambda self, seq: None)


def quoting_the_assistant_as_the_user(patch):
    patch.setattr(stored_overview, "quotes_in", lambda messages, asked: [Quote("User", m.text) for m in messages])


def quoting_newest_first(patch):
    write = stored_overview.write_quotes
    patch.setattr(stored_overview, "write_quotes", lambda quotes, *rest: write(quotes[::-1], *rest))


def forgetting_the_users_earlier_words(patch):
    patch.setattr(stored_overview, "read_quotes", lambda lines: [])
    patch.setattr(stored_overview, "parse", stored_overview.parse.__wrapped__)


BUGS = [
    (sending_every_field, seeds, {"Accepted"}),
    (an_overview_in_a_message_of_its_own, seeds, {"Accepted"}),
    (branching_after_the_log_is_cut, crashes("sync"), {"Faithful"}),
    (leaving_branches_where_they_were, crashes("switch"), {"Faithful", "Lossless"}),
    (never_noting_the_head, seeds, {"Lossless"}),
    (never_lowering_the_head, seeds, {"Lossless"}),
    (lowering_the_head_without_an_fsync, seeds, {"Lossless"}),
    (quoting_the_assistant_as_the_user, seeds, {"True"}),
    (quoting_newest_first, seeds, {"True"}),
    (forgetting_the_users_earlier_words, seeds, {"True"}),
    (a_new_epoch_at_every_read, seeds, {"Stable"}),
    (refusing_every_small_budget, seeds, {"Bounded"}),
    (shortening_everything_away, seeds, {"Whole"}),
    (quoting_messages_whole, crashes("phase_2"), {"Private"}),
    (overfilling_the_window, crashes("phase_2"), {"Bounded"}),
    (no_file_fsync, seeds, {"Durable", "Lossless", "Visible"}),
    (no_file_fsync, crashes("append"), {"Durable"}),
    (no_directory_fsync, seeds, {"Durable", "Lossless", "Visible"}),
    (trimming_before_the_archive_is_durable, crashes("chunked_commit"), {"Lossless"}),
    (done_before_the_overview, crashes("phase_2"), {"Visible"}),
    (no_lock, seeds, {"Lossless", "Durable", "Visible", "Self-healing"}),
    (no_refresh, seeds, {"Lossless", "Durable", "Visible"}),
    (hiding_a_failed_archive, seeds, {"Visible"}),
    (trimming_a_carried_anchor, crashes("chunked_commit"), {"Whole"}),
    (no_hint, crashes("chunked_commit"), {"Self-healing"}),
    (forgetting_ids, seeds, {"Lossless", "Durable", "Visible"}),
    (keeping_half_a_batch, crashes("append"), {"Lossless", "Durable"}),
    (trusting_the_page_cache, lambda report: run_errors("append", report), {"Durable"}),
    (accepting_any_answer, seeds, {"Visible"}),
    (one_epoch_for_ever, seeds, {"Stable"}),
    (recalling_other_words_in_each_process, recalling_seeds, {"Stable"}),
    (ignoring_the_budget, seeds, {"Bounded"}),
    (probing_every_archive, run_flatness, {"Flat"}),
]


@pytest.mark.parametrize(("plant", "search", "promises"), BUGS, ids=[bug[0].__name__ for bug in BUGS])
def test_a_planted_bug_is_caught(plant, search, promises, monkeypatch):
    plant(monkeypatch)
    search(report := Report())
    assert report.failures and report.failures[0].promise in promises


def test_a_seed_replays_its_failure_and_shows_the_steps(monkeypatch):
    no_refresh(monkeypatch)
    seeds(first := Report())
    [failure] = first.failures
    run_seed(first.runs - 1, again := Report())
    assert again.failures == [failure]
    assert f"--seed {first.runs - 1} " in failure.replay and any("append" in step for step in failure.steps)
