"""A task is Phase 2 of one commit, worked out from its archives. Nothing else is stored about it."""

import base64
import re

from turnkeep.core.archive.retry import MAX_ROLLED
from turnkeep.core.errors import NotFound
from turnkeep.core.keys import archive_id
from turnkeep.core.results import Task, TaskResult
from turnkeep.core.store.files.session import SessionFiles

# Clients take "failed" as final, so a passing outage should not show as one.
_PATIENT_ATTEMPTS = 3

_TASK_ID = re.compile(r"task_([0-9]{1,12})_([0-9a-f]*)_([A-Za-z0-9_-]+)")


def task_id(files: SessionFiles, number: int) -> str:
    session = base64.urlsafe_b64encode(files.key.id.encode()).decode().rstrip("=")
    return f"task_{number}_{files.archives.meta(number).commit}_{session}"


def no_task(id: str) -> NotFound:
    return NotFound(f"there is no task {id!r:.100}", resource=id[:256], type="task")


def session_of(id: str) -> str:
    try:
        return base64.urlsafe_b64decode(_parsed(id)[3] + "==").decode()
    except ValueError:
        raise no_task(id) from None


def task(files: SessionFiles, id: str) -> Task:
    number = int(_parsed(id)[1])
    if not 0 < number <= files.coverage.count or task_id(files, number) != id:
        raise no_task(id)
    return _task(files, number)


def tasks(files: SessionFiles, limit: int, status: str | None) -> list[Task]:
    """Newest first. A commit that a crash cut short ends at its last sealed chunk."""
    found: list[Task] = []
    commit = None
    for number in range(files.coverage.count, 0, -1):
        if len(found) >= limit:
            break
        if commit != (commit := files.archives.meta(number).commit):
            task = _task(files, number)
            if status in (None, task.status):
                found.append(task)
            elif task.status == "completed":  # and so are all before it
                break
    return found


def _parsed(id: str) -> re.Match[str]:
    if match := _TASK_ID.fullmatch(id):
        return match
    raise no_task(id)


def _task(files: SessionFiles, last: int) -> Task:
    archives = files.archives
    meta, unsettled = archives.meta(last), files.coverage.unsettled
    task = Task(
        task_id=task_id(files, last), status="running", resource_id=files.key.id, created_at=meta.at, updated_at=meta.at
    )
    if unsettled and unsettled[0].number <= last:
        if failure := unsettled[0].failure:
            task.error = failure.cause
            task.status = "failed" if failure.attempts > _PATIENT_ATTEMPTS else "running"
        elif unsettled[0].meta.commit != meta.commit:
            task.status = "pending"
        return task
    first = last
    while first > 1 and archives.meta(first - 1).commit == meta.commit:
        first -= 1
    markers = [done for number in range(first, last + 1) if (done := archives.done(number))]
    if not archives.done(last):  # a later call rolled it forward
        later = range(last + 1, min(last + MAX_ROLLED, files.coverage.count) + 1)
        markers += next(([done] for number in later if (done := archives.done(number))), [])
    task.status, task.updated_at = "completed", max([meta.at, *(done.at for done in markers)])
    memories = sum(done.memories for done in markers)
    task.result = TaskResult(
        session_id=files.key.id,
        archive_uri=f"{files.key.uri}/history/{archive_id(last)}",
        memories_extracted={"memory_write": memories} if memories else {},
    )
    return task
