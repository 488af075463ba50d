"""The doctor's look at one session's rows."""

from contextlib import closing

from turnkeep.core.store.interface import AskSession
from turnkeep.core.store.postgres.session_store import PostgresSessionStore
from turnkeep.core.store.troubles import Trouble


class RowsCheck:
    """A Check. It reads the rows for itself, since an actor would trust what it remembers."""

    def __init__(self, session: PostgresSessionStore, location: str, ask: AskSession) -> None:
        self._session = session
        self.where = "/".join([location, *session.state.key])
        self.sessions = 1
        self.messages = 0
        self.archives = 0

    def troubles(self) -> list[Trouble]:
        with closing(self._session) as session:
            session.begin()
            self.messages = session.state.head
            self.archives = session.state.coverage.count
            for number in range(1, self.archives + 1):
                session.contents(number)
            return [Trouble(f"{self.where}/{gap.where}", f"{gap.cause.capitalize()}.") for gap in session.state.gaps]
