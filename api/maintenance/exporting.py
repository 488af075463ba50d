"""All that one user has stored, in a form that they can read."""

from collections.abc import Iterator
from contextlib import suppress

from turnkeep.core.errors import SessionNotFound
from turnkeep.core.formats import FormatName
from turnkeep.core.values import Json
from turnkeep.runtime import Sessions
from turnkeep.session import Session


def export(
    runtime: Sessions, *, user: str | None = None, account: str | None = None, format: FormatName = "native"
) -> Iterator[Json]:
    """One JSON object for each of the user's sessions, in the order of their ids. It works on a daemon too."""
    for entry in runtime.sessions(user=user, account=account):
        session = runtime.session(entry.session_id, user=user, account=account, format=format, create=False)
        with suppress(SessionNotFound):  # it was deleted meanwhile
            yield _exported(session)


def _exported(session: Session) -> Json:
    messages = list(session.history(reasoning=False))
    memories = [memory for archive in session.archives() for memory in session.archive(archive.archive_id).memories]
    fields = session.info().model_dump(include={"session_id", "title", "metadata", "created_at", "gaps"})
    return fields | {"messages": messages, "memories": memories}
