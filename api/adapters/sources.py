"""One agent often serves many users and conversations. This finds the session of a run."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from turnkeep.adapters.session_access import SessionAccess
from turnkeep.aio import AsyncSession, AsyncSessions
from turnkeep.core.errors import AlreadyExists, InvalidArgument, PermissionDenied, SessionNotFound
from turnkeep.gateway import label
from turnkeep.runtime import Sessions
from turnkeep.session import Session

Source = Session | AsyncSession | Sessions | AsyncSessions | Callable[[Any], Session | AsyncSession]
User = str | Callable[[Any], str] | None


class SessionFinder:
    """An adapter's first arguments, which say where each run is stored."""

    def __init__(self, source: Source, user: User, token_budget: int | None) -> None:
        is_runtime = isinstance(source, Sessions | AsyncSessions)
        if not (is_runtime or isinstance(source, Session | AsyncSession) or callable(source)):
            raise InvalidArgument(f"session: expected a session, a runtime or a function, got {type(source).__name__}")
        if user is not None and not is_runtime:
            raise InvalidArgument("user: it goes with a runtime; a session has its user from runtime.session(user=...)")
        self._source = source
        self._user = user
        self._token_budget = token_budget

    def named(self, run: Any, conversation_id: Callable[[], str]) -> SessionAccess:
        """The session as the run names it. This reads nothing, so an event loop may call it."""
        source = self._source
        if isinstance(source, Sessions | AsyncSessions):
            session = source.session(conversation_id(), user=self._user_of(run))
        elif isinstance(source, Session | AsyncSession):
            session = source
        else:
            session = source(run)
        return SessionAccess(session, self._token_budget)

    def bring_over(self, named: SessionAccess) -> None:
        """A conversation that began before the adapter was given a `user` is a session of the runtime's default user.

        The first user to go on with it gets it, so that searching, redacting and erasing for that user reach it.
        Whoever gave its id could read it before, too. That is not so of the gateway's sessions, which stay.
        """
        source, key = self._source, named.session.key
        if self._user is None or not isinstance(source, Sessions | AsyncSessions):
            return
        runtime = source.sync if isinstance(source, AsyncSessions) else source
        if key.user == runtime.user:
            return
        earlier = runtime.session(key.id, create=False)
        with suppress(SessionNotFound, PermissionDenied, AlreadyExists):
            if label.KEY not in earlier.info().metadata:
                earlier.move(key.user)

    def _user_of(self, run: Any) -> str | None:
        if not callable(self._user):
            return self._user
        user = self._user(run)
        if not isinstance(user, str):
            raise InvalidArgument(f"user: expected the function to give a user's name, got {type(user).__name__}")
        return user


def sub_agent_session_id(conversation_id: str, place: str) -> str:
    """For a sub-agent that has its caller's conversation id. `place` tells its call from any other."""
    return f"{conversation_id}.{short_hash(place)}"


def short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
