"""Copying sessions from one store to another.

A session is loaded whole or not at all, and nothing that the destination has is ever changed. So a copy keeps no record
of its own: after a crash it is run again, and finds out what is done by comparing.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from turnkeep.core.errors import AlreadyExists, Damaged, InvalidArgument, NotFound, ReadOnly, SessionNotFound, Stale
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.operations.snapshots import snapshot_of
from turnkeep.core.results import Reply
from turnkeep.core.store.comparing import Checksums
from turnkeep.core.store.interface import Approach, Store
from turnkeep.core.store.opening import source_at, store_at, unnamed_sessions
from turnkeep.core.store.snapshot import Snapshot

T = TypeVar("T")
Location = str | os.PathLike[str]
Progress = Callable[[int, int], object]

_TRIES_WITHOUT_WAITING = 3


class NotCopied(Reply):
    """A session that the destination does not hold as its source does. If damage took its names, they are empty."""

    source: str
    account: str = ""
    user: str = ""
    session_id: str = ""
    reason: str


class Copy(Reply):
    """`sessions` and `messages` count what this run stored, and `already_there` the sessions that it found equal."""

    destination: str
    sessions: int = 0
    messages: int = 0
    already_there: int = 0
    not_copied: list[NotCopied] = []  # noqa: RUF012


class Size(NamedTuple):
    messages: int
    archives: int


class _Choice(NamedTuple):
    """Which sessions to copy: everybody's, one user's, or one of that user's."""

    owner: UserKey | None = None
    session_id: str | None = None

    def sessions_in(self, stores: Sequence[Store]) -> Iterator[tuple[Store, SessionKey]]:
        for store in stores:
            for key in self._keys_in(store):
                yield store, key

    def _keys_in(self, store: Store) -> Iterable[SessionKey]:
        if self.owner is None:
            return store.keys()
        return [self.owner.session(id) for id, _ in store.sessions(self.owner) if self.session_id in (None, id)]


def copy(
    sources: Location | Sequence[Location],
    destination: Location,
    progress: Progress | None = None,
    *,
    user: str | None = None,
    account: str | None = None,
    session_id: str | None = None,
) -> Copy:
    """Adds every session of one store, or of several, to another. Each is a folder or a database's URL.

    What is stored is read back and compared. A session that the destination has in another form stays as it is, and is
    listed in `not_copied`. `progress` is told how many sessions are done, and of how many.

    `user`, with their `account`, copies only that user's sessions, and `session_id` only one of them.
    """
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    if not sources or not all(map(os.fspath, [*sources, destination])):
        raise InvalidArgument("name at least one source and a destination, each a folder or a database's URL")
    choice = _choose(user, account, session_id)
    with ExitStack() as stack:
        origins = [stack.enter_context(closing(source_at(source))) for source in sources]
        if choice.owner and not any(choice.sessions_in(origins)):
            which = "no session" if session_id is None else f"no session {session_id!r}"
            raise NotFound(f"source: it has {which} of user {user!r} in account {choice.owner.account!r}")
        target = stack.enter_context(closing(store_at(destination)))
        _open_destination(target, origins)
        return _copy_all(origins, target, choice, progress)


def copy_session(source: Store, key: SessionKey, destination: Store) -> Size:
    """Stores it as it was at one moment. Raises AlreadyExists, or SessionNotFound if it has been deleted."""

    def load(snapshot: Snapshot) -> Size:
        destination.load(key, snapshot)
        return Size(snapshot.head, snapshot.meta.archives)

    return _with_snapshot(source, key, load)


def _choose(user: str | None, account: str | None, session_id: str | None) -> _Choice:
    if user is None:
        if account is not None or session_id is not None:
            raise InvalidArgument("user: name one, to go with the account or the session")
        return _Choice()
    if account is None:
        account = "default"
    return _Choice(UserKey(account, user).checked(), session_id)


def _copy_all(sources: Sequence[Store], destination: Store, choice: _Choice, progress: Progress | None) -> Copy:
    report = Copy(destination=destination.location)
    total = sum(1 for _ in choice.sessions_in(sources))
    for done, (source, key) in enumerate(choice.sessions_in(sources), 1):
        _copy_and_check(source, key, destination, report)
        if progress:
            progress(done, max(done, total))
    if choice.owner:
        return report
    for source in sources:
        for place in unnamed_sessions(source):
            reason = f"nothing says which session {place} is; see `turnkeep doctor`"
            report.not_copied.append(NotCopied(source=source.location, reason=reason))
    return report


def _open_destination(store: Store, sources: Sequence[Store]) -> None:
    for source in sources:
        if _place_of(store).startswith(_place_of(source)):
            raise InvalidArgument(f"destination: {store.location} is a source, or is inside one; name another store")
    store.open()
    if store.is_read_only:
        raise ReadOnly(f"destination: {store.location} cannot be written")
    store.sweep()  # a run that was killed may have left part of a session


def _place_of(store: Store) -> str:
    if os.path.isabs(store.location):
        return os.path.realpath(store.location) + "/"
    return store.location + "/"


def _copy_and_check(source: Store, key: SessionKey, destination: Store, report: Copy) -> None:
    try:
        reason = _with_snapshot(source, key, partial(_add, key, destination, report))
    except SessionNotFound:
        return  # it was deleted meanwhile
    except (Damaged, InvalidArgument, Stale) as error:  # these concern one session, so the others can go on
        reason = error.message
    if reason:
        missed = NotCopied(source=source.location, account=key.account, user=key.user, session_id=key.id, reason=reason)
        report.not_copied.append(missed)


def _add(key: SessionKey, destination: Store, report: Copy, snapshot: Snapshot) -> str | None:
    """Returns why the destination does not hold the session, if it does not."""
    original = Checksums()
    watched = original.watch(snapshot)
    is_new = destination.reader(key).meta() is None
    if is_new:
        try:
            destination.load(key, watched)
        except AlreadyExists:  # it may have read some of the snapshot, so the comparison needs a new one
            raise Stale("another process made this session in the destination meanwhile; copy again") from None
    original.finish(watched)
    try:
        difference = _with_snapshot(destination, key, Checksums.of).difference_from(original)
    except SessionNotFound:
        return "it was deleted from the destination while it was being checked"
    if difference and is_new:
        return f"its copy differs in {difference}; unless somebody wrote to it meanwhile, delete it and copy again"
    if difference:
        return f"the destination has a session of this id that differs in {difference}"
    if is_new:
        report.sessions += 1
        report.messages += snapshot.head
    else:
        report.already_there += 1
    return None


def _with_snapshot(store: Store, key: SessionKey, use: Callable[[Snapshot], T]) -> T:
    """The session waits only while its live messages are read, unless it is rewound too often to be read that way."""
    for _ in range(_TRIES_WITHOUT_WAITING):
        with suppress(Stale):
            with _holding(store, key, "current") as snapshot:
                pass
            return use(snapshot)
    with _holding(store, key, "alone") as snapshot:
        return use(snapshot)


@contextmanager
def _holding(store: Store, key: SessionKey, approach: Approach) -> Iterator[Snapshot]:
    listed = store.listed(key)
    with closing(store.session(key)) as session:
        try:
            session.begin(approach=approach)
            yield replace(snapshot_of(session), changed_at=listed.changed_at if listed else None)
        finally:
            session.end()
