"""One agent often serves many users and conversations. This finds the session of a run."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from turnkeep.adapters.session_access import SessionAccess
from turnkeep.aio import AsyncSession, AsyncSessions
from turnkeep.core.errors import InvalidArgument, PermissionDenied, SessionNotFound
from turnkeep.runtime import Sessions
from turnkeep.session import Session

Source = Session | AsyncSession | Sessions | AsyncSessions | Callable[[Any], Session | AsyncSession]
User = str | Callable[[Any], str] | None

OWNER = "turnkeep_user"  # in the metadata of a session of the default user: who has continued it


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

    def stored(self, named: SessionAccess) -> SessionAccess:
        """The same, unless the conversation began before the adapter was given a `user`.

        It is then a session of the runtime's default user. The first user to go on with it keeps it.
        """
        source, key = self._source, named.session.key
        if self._user is None or not isinstance(source, Sessions | AsyncSessions):
            return named
        runtime = source.sync if isinstance(source, AsyncSessions) else source
        with suppress(SessionNotFound):
            runtime.session(key.id, user=key.user, create=False).info()
            return named
        with suppress(SessionNotFound, PermissionDenied):
            earlier = runtime.session(key.id, create=False)
            metadata = earlier.info().metadata
            if OWNER not in metadata:
                metadata = earlier.configure(metadata=metadata | {OWNER: key.user}).metadata
            if metadata[OWNER] == key.user:
                return SessionAccess(source.session(key.id), self._token_budget)
        return named

    def _user_of(self, run: Any) -> str | None:
        if not callable(self._user):
            return self._user
        user = self._user(run)
        if not isinstance(user, str):
            raise InvalidArgument(f"user: expected the function to give a user's name, got {type(user).__name__}")
        return user
