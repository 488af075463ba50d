"""The doctor's repairs to one session. The session may have changed since it was checked, so each looks again first."""

from zlib import crc32

from msgspec.structs import replace

from turnkeep.core.archive.coverage import DAMAGED_DONE, Done, Unsettled, survey
from turnkeep.core.archive.retry import Attempt
from turnkeep.core.archive.states import Summarised, Summary, Tidied
from turnkeep.core.operations import reconcile
from turnkeep.core.operations.history import message_at
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.operations.summarise import Call, make_call
from turnkeep.core.store import troubles
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.core.summary.contract import SummaryFailed


def repair_log(session: OpenSession, request: troubles.RepairLog) -> None:
    session.store.reload()
    session.store.repair()


def restore_carried(session: OpenSession, request: troubles.RestoreCarried) -> None:
    store, state = session.store, session.state
    repair_log(session, troubles.RepairLog())
    found = {message.seq: message for message in state.live.messages}
    for seq in set(state.newest_archive.carry) - found.keys():
        message = message_at(store, seq, reasoning=True)
        if message:
            found[seq] = message
    store.replace_live(state.version, [found[seq] for seq in sorted(found)], ())


def drop_derived(session: OpenSession, request: troubles.DropDerived) -> None:
    session.store.drop_derived()


def remove_unfinished_archive(session: OpenSession, request: troubles.RemoveUnfinishedArchive) -> None:
    reconcile.remove_unfinished_archive(session)


def leave_hint(session: OpenSession, request: troubles.LeaveHint) -> None:
    if request.kind == "idle":
        reconcile.leave_idle_hint(session)
    else:
        session.store.leave_hint(request.kind)


def tidy_archive(session: OpenSession, request: troubles.TidyArchive) -> None:
    coverage = session.state.coverage
    if request.number <= coverage.count and all(archive.number != request.number for archive in coverage.unsettled):
        session.effects.change_archives(coverage.count, [Tidied(request.number)])


def remove_orphan(session: OpenSession, request: troubles.RemoveOrphan) -> None:
    message = message_at(session.store, request.seq)
    if message is None or all(stored.id != request.id for stored in message.stored):
        session.store.remove_outputs(session.state.version, [request.id])


def rewrite_overview(session: OpenSession, request: troubles.RewriteOverview) -> None:
    state = session.state
    if request.number > state.coverage.settled:
        return
    summary = _replacement(session, request.number)
    if summary:
        with session.store.revising_archives(state.version, anew=False):
            session.effects.change_archives(state.coverage.count, [Summarised(request.number, summary)])


def _replacement(session: OpenSession, number: int) -> Summary | None:
    """Keeps what is left of the old one. Later overviews are built on it already, so no model is asked for it again."""
    archives = session.store.archives
    meta = archives.meta(number)
    memories = tuple(archives.memories(number))
    done = archives.done(number)
    if done is None or done == DAMAGED_DONE:
        done = Done(at=meta.at, memories=len(memories))
    first = done.coverage[0] if done.coverage else number
    before = survey(archives, first - 1)
    if meta.hidden:
        stays = before.base.number if before.base and not meta.reset else 0
        return Summary(replace(done, overview_in=stays), "", memories)
    overview = archives.overview(number, done)
    if overview is None:
        summariser = BuiltinSummariser()
        attempt = Attempt(tuple(Unsettled(one, archives.meta(one)) for one in range(first, number + 1)), degraded=True)
        call = Call(session.state.meta.incarnation, attempt, before)
        result = make_call(call, archives, summariser, session.clock).result
        if isinstance(result, SummaryFailed):
            return None
        overview = result.overview
        done = replace(
            done,
            summariser=summariser.name,
            degraded=True,
            cause="its first overview was lost",
            checkpoint=done.checkpoint or result.checkpoint,
        )
    return Summary(replace(done, overview_crc=crc32(overview.encode())), overview, memories)
