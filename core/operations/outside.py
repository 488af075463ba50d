"""The parts of a few operations that run outside the session's actor, on the caller's thread.

They use what belongs to the whole runtime, such as the search index, which no append should have to wait for.
"""

from typing import TypeVar

from turnkeep.core import requests
from turnkeep.core.keys import SessionKey
from turnkeep.core.operations.users import Sessions
from turnkeep.core.results import Context, SessionInfo
from turnkeep.core.search.recaller import Look, check_scope

R = TypeVar("R")


def read_context(sessions: Sessions, key: SessionKey, request: requests.ReadContext) -> Context:
    return sessions.recaller.read_context(key, request)


def look(sessions: Sessions, key: SessionKey, request: Look[R]) -> R:
    return sessions.recaller.look_at(key, request)


def open_session(sessions: Sessions, key: SessionKey, request: requests.Open) -> SessionInfo:
    """The check comes first, since the actor would already have made the session."""
    check_scope(key, request.config)
    return sessions.ask_actor(key, request)


def describe(sessions: Sessions, key: SessionKey, request: requests.Describe) -> SessionInfo:
    info = sessions.ask_actor(key, request)
    info.embedding = sessions.is_embedding(key)
    return info
