"""A task is Phase 2 of one commit, worked out from its archives. Nothing else is stored about it."""

import base64
import re
from dataclasses import dataclass

from turnkeep.core.archive.coverage import ArchiveMeta, Done
from turnkeep.core.archive.retry import MAX_ROLLED
from turnkeep.core.errors import NotFound
from turnkeep.core.keys import SessionKey, archive_id
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.requests import Ask
from turnkeep.core.results import Task, TaskResult

# Clients take "failed" as final, so a passing outage should not show as one.
_PATIENT_ATTEMPTS = 3

_TASK_ID = re.compile(r"task_(?P<archive>[0-9]{1,12})_[0-9a-f]*_(?P<session>[A-Za-z0-9_-]+)")


@dataclass(frozen=True)
class ReadSessionTask(Ask[Task]):
    task_id: str


@dataclass(frozen=True)
class ListSessionTasks(Ask[list[Task]]):
    limit: int
    status: str | None = None


def task_id(key: SessionKey, number: int, meta: ArchiveMeta) -> str:
    """It names the commit's last archive and its session, so that a task can be found from its id alone."""
    session = base64.urlsafe_b64encode(key.id.encode()).decode().rstrip("=")
    return f"task_{number}_{meta.commit}_{session}"


def no_task(id: str) -> NotFound:
    return NotFound(f"there is no task {id!r:.100}", resource=id[:256], type="task")


def session_id_in(id: str) -> str:
    try:
        return base64.urlsafe_b64decode(_parsed(id)["session"] + "==").decode()
    except ValueError:
        raise no_task(id) from None


def read_session_task(session: OpenSession, request: ReadSessionTask) -> Task:
    number = int(_parsed(request.task_id)["archive"])
    if 0 < number <= session.state.coverage.count:
        task = _task(session, number)
        if task.task_id == request.task_id:
            return task
    raise no_task(request.task_id)


def list_session_tasks(session: OpenSession, request: ListSessionTasks) -> list[Task]:
    """Newest first. A commit that a crash cut short ends at its last sealed chunk."""
    found: list[Task] = []
    later_commit = None
    for number in range(session.state.coverage.count, 0, -1):
        if len(found) >= request.limit:
            break
        commit = session.store.archives.meta(number).commit
        if commit == later_commit:
            continue
        later_commit = commit
        task = _task(session, number)
        if request.status in (None, task.status):
            found.append(task)
        elif task.status == "completed":  # and so are all before it
            break
    return found


def _parsed(id: str) -> re.Match[str]:
    match = _TASK_ID.fullmatch(id)
    if match is None:
        raise no_task(id)
    return match


def _task(session: OpenSession, last: int) -> Task:
    key = session.key
    meta = session.store.archives.meta(last)
    task = Task(
        task_id=task_id(key, last, meta), status="running", resource_id=key.id, created_at=meta.at, updated_at=meta.at
    )
    coverage = session.state.coverage
    if last > coverage.settled:
        oldest = coverage.unsettled[0]
        if oldest.failure:
            task.error = oldest.failure.cause
            task.status = "failed" if oldest.failure.attempts > _PATIENT_ATTEMPTS else "running"
        elif oldest.meta.commit != meta.commit:
            task.status = "pending"
        return task
    records = _done_records(session, last)
    memories = sum(done.memories for done in records)
    task.status = "completed"
    task.updated_at = max([meta.at, *(done.at for done in records)])
    task.result = TaskResult(
        session_id=key.id,
        archive_uri=f"{key.uri}/history/{archive_id(last)}",
        memories_extracted={"memory_write": memories} if memories else {},
    )
    return task


def _done_records(session: OpenSession, last: int) -> list[Done]:
    """Of the calls that covered a commit. The last of them may have taken later archives too, and ended in one."""
    archives = session.store.archives
    first = last
    while first > 1 and archives.meta(first - 1).commit == archives.meta(last).commit:
        first -= 1
    records = []
    for number in range(first, min(last + MAX_ROLLED, session.state.coverage.count) + 1):
        done = archives.done(number)
        if done:
            records.append(done)
            if number >= last:
                break
    return records
