"""The SessionActor: serialises all that is asked of one session, holds its lock, and alone writes its live log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from turnkeep.actors import messages as m
from turnkeep.actors.actor import ActorOfSession
from turnkeep.actors.failures import logger, public_error
from turnkeep.core import requests
from turnkeep.core.archive.coverage import ArchiveMeta
from turnkeep.core.commit.auto_commit import merged
from turnkeep.core.context.reader import ContextReader
from turnkeep.core.errors import AlreadyExists, Conflict, SessionNotFound
from turnkeep.core.keys import SessionKey
from turnkeep.core.messages.message import Message
from turnkeep.core.operations import describe, history, reshape, settle, tasks
from turnkeep.core.operations.append import append
from turnkeep.core.operations.commit import Cause, commit
from turnkeep.core.policies import SessionConfig
from turnkeep.core.requests import Commit
from turnkeep.core.results import Appended, Committed, SessionInfo
from turnkeep.core.store.files.session import SessionFiles
from turnkeep.core.store.files.store import Hint

if TYPE_CHECKING:
    from turnkeep.actors.supervisor import Supervisor

_RETRY_SECONDS = 1


class SessionActor(ActorOfSession):
    def __init__(self, supervisor: Supervisor, key: SessionKey) -> None:
        super().__init__(supervisor, key)
        self.actor_inbox.limit = supervisor.options.mailbox_limit
        self.used_at: float | None = None  # None: only recovery has wanted it
        self._files = SessionFiles(supervisor.store, key)
        self._reader = ContextReader(self._files)
        self._archiver = _Archiver(supervisor, key)
        self._seen_changes = 0
        self._watched: tuple[str, ...] = ()
        self._said_outgrown = False

    def recover(self) -> None:
        self._files.forget()
        self._reader = ContextReader(self._files)
        self.supervisor.tell_recovery(m.Remind(self.key, "work", _RETRY_SECONDS))

    def close(self) -> None:
        self._files.close()
        if self._watched:
            self._watched = ()
            self.supervisor.tell_recovery(m.Watch(self.key, ()))

    def handle(self, message: Any) -> Any:
        files = self._files
        try:
            created = files.lock(_config_if_missing(message))
        except SessionNotFound:
            files.forget()
            if isinstance(message, m.Reconcile):
                return reshape.clear_orphan_hints(files)
            raise
        try:
            answer = self._append(message) if type(message) is requests.Append else self._dispatch(message, created)
            if files.changes != self._seen_changes and type(message) is not requests.Delete:
                self._follow_up()
            return answer
        finally:
            files.unlock()

    def _dispatch(self, message: Any, created: bool) -> Any:
        files = self._files
        match message:
            case requests.ReadContext():
                return self._reader.read(message, shared=type(message) is requests.ReadSharedContext)
            case requests.ReadHistory():
                return history.page(files, message)
            case requests.Open():
                return self._open(message, created)
            case requests.Commit():
                return self._commit(message)
            case requests.Describe():
                return describe.info(files)
            case m.Reconcile():
                return self._reconcile(message.tidied)
            case requests.ListArchives():
                files.look_at_archives()
                return describe.archives(files)
            case requests.ReadArchive():
                return describe.archive(files, message.archive_id, message.format)
            case requests.ListToolResults():
                return describe.tool_results(files, message)
            case requests.ReadToolResult():
                return describe.read_tool_result(files, message.tool_result_id, message)
            case requests.SearchToolResult():
                return describe.search_tool_result(files, message.tool_result_id, message)
            case m.ReadTask():
                return tasks.task(files, message.task_id)
            case m.ListTasks():
                return tasks.tasks(files, message.limit, message.status)
            case requests.Retry():
                start = None if message.from_archive is None else describe.number_of(files, message.from_archive)
                return reshape.retry(files, start, self._archiver)
            case requests.Rewind():
                reshape.rewind(files, message.up_to_message_id, self._archiver)
                self.supervisor.removed(self.key, files)
                return describe.info(files)
            case requests.Fork():
                target = self.key._replace(id=message.session_id).checked()
                reshape.fork(files, message.up_to_message_id, SessionFiles(files.store, target))
                return self.supervisor.tell_recovery(m.Changed(target))
            case requests.Delete():
                reshape.delete(files)
                return self.supervisor.removed(self.key)
            case m.Inspect():
                return message.look(files)
        raise TypeError(type(message))

    def _open(self, message: requests.Open, created: bool) -> SessionInfo:
        files = self._files
        if not created:
            if message.create == "must":
                raise AlreadyExists(f"session {self.key.id!r:.200} exists", resource=self.key.id, type="session")
            wanted = merged(files.config, message.config)
            config = wanted.model_dump(exclude_unset=True)
            if config != files.meta.config:
                files.repair()
                if wanted.auto_commit_policy and wanted.auto_commit_policy.idle_timeout_seconds:
                    files.store.leave_hint(Hint(self.key, "idle"))
                files.save_meta(replace(files.meta, config=config, retention={}))
                files.idle_hinted = False
                self.supervisor.tell_recovery(m.Changed(self.key))
        return describe.info(files)

    def _append(self, first: requests.Append) -> Appended:
        """Takes along the appends that are queued behind it, and answers those itself."""
        queued = self.actor_inbox.take_while(requests.Append) if self.actor_inbox.pending > 1 else ()
        try:
            answers = self._write([first, *[envelope.message for envelope in queued]])
        except BaseException as error:
            failure = self.explained(error) if queued else None
            for envelope in queued:
                assert envelope.reply_to and failure
                envelope.reply_to.set_exception((type(failure), failure, None))
            raise
        for envelope, answer in zip(queued, answers[1:], strict=True) if queued else ():
            assert envelope.reply_to
            if isinstance(answer, Conflict):
                envelope.reply_to.set_exception((Conflict, answer, None))
            else:
                envelope.reply_to.set(answer)
        if isinstance(answers[0], Conflict):
            raise answers[0]
        return answers[0]

    def _write(self, appends: list[requests.Append]) -> list[Appended | Conflict]:
        files = self._files
        receipts = append(files, [message.drafts for message in appends], self._reader.prefix)
        count, pending = len(files.live.messages), describe.pending_tokens(files)
        if files.trigger and self._commit_if_due():
            count, pending = len(files.live.messages), describe.pending_tokens(files)
        return [
            receipt
            if isinstance(receipt, Conflict)
            else Appended(
                session_id=self.key.id,
                message_ids=receipt[0],
                added=receipt[1],
                message_count=count,
                pending_tokens=pending,
            )
            for receipt in receipts
        ]

    def _commit_if_due(self) -> bool:
        """The append is already durable, so a commit that fails must not fail it."""
        files = self._files
        if request := settle.auto_commit_due(files):
            try:
                return self._commit(request, "size").archived
            except Exception as error:
                public_error(error)
                self.recover()
                self._seen_changes = files.changes
        elif not self._said_outgrown and files.trigger and files.trigger.is_outgrown(files.live):
            self._said_outgrown = True
            logger.warning("session %r: what must stay live is over the auto commit threshold", self.key.id)
        return False

    def _commit(self, request: Commit, cause: Cause = "host") -> Committed:
        supervisor = self.supervisor
        result = commit(self._files, request, self._archiver, supervisor.chunk_tokens(), cause)
        if result.archived:
            supervisor.emit(m.SessionEvent("committed", *self.key, tuple(result.archive_ids)))
        return result

    def _reconcile(self, tidied: int | None) -> None:
        files, supervisor = self._files, self.supervisor
        if settle.reconcile(files, self._archiver, tidied):
            supervisor.tell_archiver(self.key, m.Work())
        if not supervisor.options.summarise:
            return
        idle = settle.idle_state(files)
        if idle.commit:
            self._commit(idle.commit, "idle")
            idle = settle.idle_state(files)
        if idle.seconds is not None:
            supervisor.tell_recovery(m.Remind(self.key, "idle", idle.seconds))

    def _follow_up(self) -> None:
        """Starts whatever the session's new state calls for."""
        files, supervisor = self._files, self.supervisor
        self._seen_changes = files.changes
        if not supervisor.options.summarise:
            return
        coverage = files.coverage
        if coverage.unsettled:
            supervisor.tell_archiver(self.key, m.Work())
        if files.needs_repair:
            supervisor.tell_recovery(m.Changed(self.key))
        if files.idle_hinted and files.trigger and (timeout := files.trigger.policy.idle_timeout_seconds):
            supervisor.tell_recovery(m.Remind(self.key, "idle", timeout))
        stuck = [archive.number for archive in coverage.unsettled[:1] if archive.failure]
        if stuck or not coverage.unsettled:
            numbers = [*([coverage.base.number] if coverage.base else []), *stuck]
            if (folders := tuple(map(files.archives.path, numbers))) != self._watched:
                self._watched = folders
                supervisor.tell_recovery(m.Watch(self.key, folders))


_NO_CONFIG = SessionConfig.model_construct()


def _config_if_missing(message: Any) -> SessionConfig | None:
    if type(message) is requests.Append:
        return _NO_CONFIG if message.create else None
    return message.config if type(message) is requests.Open and message.create != "never" else None


class _Archiver:
    def __init__(self, supervisor: Supervisor, key: SessionKey) -> None:
        self._supervisor, self._key = supervisor, key

    def seal(self, number: int, meta: ArchiveMeta, messages: Sequence[Message]) -> None:
        self._ask(m.Seal(number, meta, messages))

    def unseal(self, number: int) -> None:
        self._ask(m.Unseal(number))

    def unmark(self, number: int, names: tuple[str, ...]) -> None:
        self._ask(m.Unmark(number, names))

    def _ask(self, message: requests.Ask[None]) -> None:
        self._supervisor.ask_archiver(self._key, message)
