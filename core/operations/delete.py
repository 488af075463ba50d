"""Deleting a session: because the host says so, or because nobody has written to it for a long time."""

from dataclasses import dataclass

from turnkeep.core import requests
from turnkeep.core.operations.describe import info
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import SessionInfo


@dataclass(frozen=True)
class DeleteIfIdle(requests.Ask[SessionInfo | None]):
    """Answers with what the session was if it has not changed since `horizon`. Only `confirm` deletes it."""

    horizon: float
    confirm: bool


def delete(session: OpenSession, request: requests.Delete) -> None:
    session.store.delete(session.state.version)
    session.effects.messages_removed(all_of_them=True)


def delete_if_idle(session: OpenSession, request: DeleteIfIdle) -> SessionInfo | None:
    if not 0 < session.state.updated_at <= request.horizon:  # 0: damage has taken every date
        return None
    found = info(session.state)
    if request.confirm:
        delete(session, requests.Delete())
    return found
