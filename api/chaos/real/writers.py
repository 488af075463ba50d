"""What the threads of a real run do. Each says in the journal what it is about to try, and what was acknowledged."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from random import Random

from turnkeep.chaos.real.journal import Journal
from turnkeep.chaos.secrets import secret_of
from turnkeep.core import errors
from turnkeep.core.values import Json
from turnkeep.maintenance import backup, gc
from turnkeep.runtime import Sessions
from turnkeep.session import Session

SHARED_USER = "shared"
SECRET_SESSION = "secret"
TOKEN_BUDGET = 2000
EDITED_BATCH = 3  # the number of the one whose message an edit puts in
EDITED_PREFIX = "e"  # of the names of the shared sessions in which writers also edit
MESSAGE_ID = re.compile(r"(?:embedded|daemon)[\d-]+(?:draft)?(?:\.\d+){3}")
PAUSE_SECONDS = 0.02  # at most, between a writer's rounds

RETRYABLE = (errors.Unavailable, errors.Overloaded)

_SHARED_SESSIONS = 3
_SECONDS_PER_SHARED_SESSION = 5  # then the writers move on, so that a long run does not grow slower


def message(id: str) -> Json:
    """An id says all about its message: `writer.batch.index.size`."""
    batch, index, _ = map(int, id.split(".")[-3:])
    if index == 1:
        call = {"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
        return {"role": "assistant", "content": id, "tool_calls": [call]}
    if index == 2:
        call_id = id.replace(f".{batch}.2.", f".{batch}.1.")
        return {"role": "tool", "tool_call_id": call_id, "content": id + " and so on" * (600 if batch % 5 == 0 else 9)}
    return {"role": "assistant" if index else "user", "content": id + " and so on" * 20}


def secret_messages(secret: str) -> list[Json]:
    return [{"role": role, "content": f"It is {secret}."} for role in ("user", "assistant")]


def batch_ids(writer: str, batch: int, size: int) -> list[str]:
    return [f"{writer}.{batch}.{index}.{size}" for index in range(size)]


def ids_in(session: Session) -> list[str]:
    return [id for page in session.pages() for id in page.message_ids]


class Writer:
    """Runs until its process is killed, or `going` says no more. `name` is used by no other, ever."""

    def __init__(
        self, name: str, runtime: Sessions, scratch: Path, going: Callable[[], bool], pause: float = PAUSE_SECONDS
    ) -> None:
        self.name, self.runtime, self.scratch, self.going = name, runtime, scratch, going
        self.journal, self.rng = Journal(scratch), Random(name)
        self._pause = pause

    def run(self, role: Callable[["Writer", int], None]) -> None:
        try:
            for number in count():
                if not self.going():
                    break
                with suppress(*RETRYABLE):
                    role(self, number)
                time.sleep(self.rng.random() * self._pause)
        except Exception as error:
            self.broken("Self-healing", f"{self.name} met {error!r}")
        finally:
            self.journal.close()

    def broken(self, promise: str, detail: str) -> None:
        self.journal.write("broken", promise=promise, detail=detail)

    def share(self, batch: int) -> None:
        """Appends, commits and reads, in sessions that every other writer uses too."""
        rng = self.rng
        name = f"s{int(time.time() / _SECONDS_PER_SHARED_SESSION)}-{rng.randrange(_SHARED_SESSIONS)}"
        session = self.runtime.session(name, user=SHARED_USER, token_budget=TOKEN_BUDGET)
        ids = batch_ids(self.name, batch, rng.choice((1, 3, 4)))
        self.journal.write("try", session=name, ids=ids)
        self._append(session, ids)
        self.journal.write("ack", session=name, ids=ids, writer=self.name, at=time.monotonic())
        if rng.random() < 0.1:
            self._append(session, ids)
        if rng.random() < 0.2:
            session.commit(rng.choice((0, 4)))
        if rng.random() < 0.3:
            size = session.context().estimated_tokens
            if size > TOKEN_BUDGET:
                self.broken("Bounded", f"a context of {size} tokens was given for a budget of {TOKEN_BUDGET}")
        if rng.random() < 0.1:
            context = session.context(1_000_000, format="native")
            if not context.covered_through and ids[-1] not in (shown["id"] for shown in context.messages):
                self.broken("Visible", f"{ids[-1]} is not in the context of {name}")

    def contest(self, batch: int) -> None:
        """Edits, redacts and forks a session while others append to it, and do the same.

        Each batch is followed by a draft, which the writer takes back if it is still the newest message. So whatever
        the order of events, every batch has to stay.
        """
        rng = self.rng
        name = f"{EDITED_PREFIX}{int(time.time() / _SECONDS_PER_SHARED_SESSION)}"
        ids = batch_ids(self.name, batch, rng.choice((1, 3)))
        [draft] = batch_ids(f"{self.name}draft", batch, 1)
        secret = secret_of(draft) if rng.random() < 0.1 else None
        session = self.runtime.session(name, user=SHARED_USER, token_budget=TOKEN_BUDGET, title=secret)
        self.journal.write("try", session=name, ids=ids)
        self._append(session, [*ids, draft])
        self.journal.write("ack", session=name, ids=ids, writer=self.name, at=time.monotonic())
        if rng.random() < 0.1:
            session.commit()
        with suppress(errors.Conflict):
            session.sync([], after=ids[-1], expect_last=draft)
            self.journal.write("taken_back", session=name, id=draft)
        if secret:
            session.redact(secret)  # which writes the whole session anew
        if rng.random() < 0.1:
            copy = session.fork(f"copy-{self.name}-{batch}", up_to_message_id=ids[-1])
            if ids_in(copy)[-len(ids) :] != ids:
                self.broken("Lossless", f"a fork of {name} up to {ids[-1]} holds {ids_in(copy)}")
            with suppress(errors.SessionNotFound):  # a client tries again if the first answer is lost
                copy.delete()

    def reshape(self, number: int) -> None:
        """Rewinds, forks, deletes and erases, as a user of its own."""
        user, rng = f"{self.name}-{number}", self.rng
        session = self.runtime.session("first", user=user, token_budget=TOKEN_BUDGET)
        held: dict[str, list[str]] = {"first": [], "copy": []}

        def change(name: str, act: Callable[[], object], **after: list[str]) -> None:
            self.journal.write("may_hold", user=user, states=[held, held | after])
            act()
            held.update(after)
            self.journal.write("may_hold", user=user, states=[held], done=name)

        def append(batch: int) -> None:
            ids = batch_ids(user, batch, 4)
            change("append", lambda: self._append(session, ids), first=held["first"] + ids)

        for batch in range(2):
            append(batch)
            session.commit()
        kept = held["first"][: rng.randint(1, 8)]
        change("fork", lambda: session.fork("copy", up_to_message_id=kept[-1]), copy=kept)
        change("rewind", lambda: session.rewind(kept[-1]), first=kept)
        append(2)
        session.commit()
        before = held["first"]
        edit = rng.randrange(len(before))
        resent = [*before[:edit], *batch_ids(user, EDITED_BATCH, 1), *before[edit + 1 :]]
        change("sync", lambda: session.sync(list(map(message, resent)), ids=resent, keep_steps=False), first=resent)
        if ids_in(session) != resent:
            self.broken("Faithful", f"{user} synced {resent}, and holds {ids_in(session)}")
        if rng.random() < 0.5:
            change("switch", lambda: session.switch(session.branches()[0].branch_id), first=before)
            if ids_in(session) != before:
                self.broken("Faithful", f"{user} switched to {before}, and holds {ids_in(session)}")
        session.commit()  # so that Phase 2 is in flight
        self._redact(user)
        if rng.random() < 0.3:
            change("delete", session.delete, first=[])
        if rng.random() < 0.7:
            change("erase", lambda: self.runtime.erase_user(user), first=[], copy=[])
            self.journal.write("erased", user=user)

    def _redact(self, user: str) -> None:
        """In a session of its own, with the secret both in an archive that is being summarised and in the live log."""
        session = self.runtime.session(SECRET_SESSION, user=user, token_budget=TOKEN_BUDGET)
        session.append(secret_messages(secret_of(user)), ids=["told", "echoed"])
        session.commit(1)
        self.journal.write("redaction", user=user, done=False)
        session.redact(secret_of(user))
        self.journal.write("redaction", user=user, done=True)
        session.append(secret_messages(secret_of(user)), ids=["told", "echoed"])

    def back_up(self, number: int) -> None:
        name = f"backup-{self.name}-{number}"
        self.journal.write("backup_begun", name=name)
        began = time.monotonic()
        backup(self.runtime, self.scratch / name)
        self.journal.write("backup_done", name=name)
        time.sleep(1 + 3 * (time.monotonic() - began))  # or a long run would do little else

    def collect(self, number: int) -> None:
        """gc, in a store of its own."""
        name = f"{self.name}-{number}"
        session, ids = self.runtime.session(name), batch_ids(name, 0, 4)
        began = time.time()
        self._append(session, ids)
        session.commit(1)
        self.journal.write("collectable", session=name, ids=ids)
        age = timedelta(seconds=self.rng.choice((0.05, 0.5)))
        for removed in gc(self.runtime, age, confirm=True).sessions:
            self.journal.write("collected", session=removed.session_id)
            if removed.session_id == name and time.time() - began < age.total_seconds():
                self.broken("Lossless", f"gc removed {name}, which was not idle")

    def _append(self, session: Session, ids: Sequence[str]) -> None:
        while True:
            try:
                session.append(list(map(message, ids)), ids=list(ids))
                return
            except RETRYABLE:
                if not self.going():
                    raise
                time.sleep(self._pause)
