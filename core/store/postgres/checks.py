"""The doctor's look at one session's rows. A crash leaves nothing to find, but a person or a bad disk can."""

from collections.abc import Iterator
from contextlib import closing

from turnkeep.core.errors import Stale
from turnkeep.core.keys import archive_id
from turnkeep.core.store.checking import CommonCheck
from turnkeep.core.store.interface import AskSession
from turnkeep.core.store.postgres.rows import HERE
from turnkeep.core.store.postgres.session import LIVE
from turnkeep.core.store.postgres.session_store import PostgresSessionStore
from turnkeep.core.store.records import LOST, HintKind
from turnkeep.core.store.troubles import Trouble, note


class RowsCheck(CommonCheck):
    done_name = "record of being summarised"
    _session: PostgresSessionStore

    def __init__(self, session: PostgresSessionStore, location: str, ask: AskSession) -> None:
        super().__init__("/".join([location, *session.state.key]), session.state.key, ask)
        self._session = session

    def troubles(self) -> list[Trouble]:
        return self._look()

    def _look_once(self) -> list[Trouble] | None:
        """It takes no lock, but reads all that may change as of one moment."""
        with closing(self._session) as session:
            try:
                with session.rows.database.transaction(session.rows.owner, as_of_one_moment=True):
                    session.begin()
                    found = [*self._live(), *self._unsettled(), *self._hints(), *self._branches(self.where)]
                    outputs = session.outputs.ids()
                found += self._history(outputs)
                session.archives.check_unchanged()
            except Stale:
                return None
        return found

    def _live(self) -> Iterator[Trouble]:
        state = self._session.state
        if state.meta.incarnation == LOST:
            remedy = "Set the session's token budget and policies again."
            yield Trouble(self.where, "The session's policies are unreadable.", remedy)
        for gap in state.unsaved_gaps:
            yield self._gap(f"{self.where}/{LIVE}", gap)
        for _, cause, _, _ in state.meta.gaps:
            self._lost = True
            yield note(self.where, f"Earlier damage is on record: {cause}.")
        yield from self._carried(f"{self.where}/{LIVE}")

    def _place_of_archive(self, number: int | None) -> str:
        return self.where if number is None else f"{self.where}/{archive_id(number)}"

    def _place_of_output(self, id: str) -> str:
        return f"{self.where}/{id}"

    def _has_hint(self, kind: HintKind) -> bool:
        return self._session.has_hint(kind)

    def _holds_reasoning(self, number: int) -> bool:
        statement = f"SELECT has_reasoning FROM turnkeep.archives WHERE {HERE} AND number = %(number)s"
        return bool(self._session.rows.value(statement, number=number))
