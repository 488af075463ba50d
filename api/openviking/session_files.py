"""What the files of an OpenViking session say."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.messages.drafts import Draft, drafts_of
from turnkeep.core.policies import TURN_FIELDS, Retention, SessionConfig
from turnkeep.core.values import Json, clean
from turnkeep.openviking.folders import Folder, LeftBehind
from turnkeep.openviking.names import LOG, META, OVERVIEW

T = TypeVar("T")

DERIVED = (".abstract.md", OVERVIEW)  # OpenViking describes every folder with these
UNKNOWN = "not part of a session's history"

_ARCHIVE = re.compile(r"archive_([0-9]{1,12})")
_FRONT_MATTER = re.compile(r"--- *\ndirectory: .*?\n--- *(\n|$)", re.DOTALL)


@dataclass(frozen=True)
class Archive:
    folder: Folder
    number: int
    at: float
    done: bool
    failed: bool
    reset: bool
    working_memory: bool
    overview: str  # empty unless it is done
    covered: range
    covered_failures: list[int | None]
    anchor_id: str
    checkpoints: dict[str, str]  # by their anchors' ids
    message_ids: list[str]

    def covers(self, earlier: "Archive") -> bool:
        return earlier.number in (self.covered_failures if earlier.failed else self.covered)


def archives_of(session: Folder) -> list[Archive]:
    history = session.folder("history")
    if history is None:
        return []
    numbered = []
    for name in history.folder_names():
        number = _number(name)
        if number is not None:
            numbered.append((number, name))
    archives = []
    for number, name in sorted(numbered):
        folder = history.folder(name)
        if folder:
            archives.append(_archive(folder, number))
    history.leave_rest(UNKNOWN, DERIVED)
    return archives


def drafts_in(folder: Folder) -> Iterator[Draft]:
    for where, value in folder.lines(LOG):
        try:
            if value is None:
                raise InvalidArgument("not valid JSON")
            yield from drafts_of([_mended(value)], "native")
        except InvalidArgument as error:
            folder.left.append(LeftBehind(path=where, reason=error.message.removeprefix("messages[0]: ")))


def stored_id(block: Json) -> str:
    """That of the stored result for which a tool part holds only a preview, if it does."""
    return clean(field(block, str, "tool_output_ref")).rpartition("/")[2] if block.get("tool_output_truncated") else ""


def stored_output(results: Folder | None, block: Json) -> str | None:
    """None if it is missing or damaged."""
    folder = results and results.folder(stored_id(block))
    data = folder and folder.read("output.txt")
    if not data or field(block, str, "tool_output_sha256") not in ("", hashlib.sha256(data).hexdigest()):
        return None
    return data.decode(errors="replace")


def config_of(session: Folder, meta: Json) -> Json:
    config: Json = {}
    for name in ("auto_commit_policy", "memory_policy"):
        try:
            config |= SessionConfig.of({} if meta.get(name) is None else {name: meta[name]}).model_dump(
                exclude_unset=True
            )
        except InvalidArgument as error:
            session.leave(META, error.message)
    return config


def retention_of(meta: Json) -> Json:
    names = ("retention_mode", *TURN_FIELDS) if meta.get("retention_mode") else ("keep_recent_count",)
    with suppress(InvalidArgument):  # it is only what the last commit asked for
        return Retention.of({name: meta[name] for name in names if meta.get(name)}).model_dump(exclude_unset=True)
    return {}


def seconds(time: object) -> float:
    """0 for what is not a time."""
    with suppress(ValueError, TypeError, OverflowError):
        moment = datetime.fromisoformat(time)  # type: ignore[arg-type]
        return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp())
    return 0


def field(value: Any, kind: type[T], *path: str) -> T:
    """An empty one, if there is none of that kind."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else kind()


def _mended(message: Any) -> Any:
    """Faults that would cost a whole message, and whose mending costs none of its words."""
    for part in field(message, list, "parts"):
        if field(part, str, "type") == "text" and part.get("text") is None:
            part["text"] = ""
    if field(message, str, "message_kind") == "user_query" and message.get("role") != "user":
        del message["message_kind"]
    return message


def _number(name: object) -> int | None:
    match = _ARCHIVE.fullmatch(name) if isinstance(name, str) else None
    return int(match[1]) if match else None


def _archive(folder: Folder, number: int) -> Archive:
    meta, done = folder.object(META), folder.object(".done")
    phase1, marker = field(meta, dict, "phase1"), done or {}
    # A commit that never finished Phase 1 has hidden nothing yet, whatever it asked for.
    queued = phase1.get("queue_message") if phase1.get("status") == "ready" else None
    asked = field(queued, dict, "memory_policy", "working_memory").get("enabled")
    flags = (marker.get("enable_working_memory"), marker.get("working_memory_enabled"), asked)
    text = b"\n".join((folder.read(OVERVIEW) or b"").splitlines()).decode("utf-8-sig", "replace").strip("\0 \n")
    front = _FRONT_MATTER.match(text)
    return Archive(
        folder=folder,
        number=number,
        at=seconds(phase1.get("created_at")),
        done=done is not None,
        failed=folder.read(".failed.json") is not None and done is None,
        reset=marker.get("context_reset") is True,
        working_memory=next((flag for flag in flags if isinstance(flag, bool)), True),
        overview="" if done is None else text[front.end() if front else 0 :].strip(),
        covered=range(_number(marker.get("coverage_start_archive")) or number, number),
        covered_failures=list(map(_number, field(done, list, "covered_failed_archives"))),
        anchor_id=field(meta, str, "retention_plan", "turn_anchor_message_id")
        if field(meta, bool, "retention_plan", "partial_turn")
        else "",
        checkpoints={
            field(checkpoint, str, "turn_anchor_message_id"): clean(field(checkpoint, str, "abstract"))
            for checkpoint in field(meta, list, "checkpoints")
        },
        message_ids=[id for id in field(phase1, list, "archived_message_ids") if isinstance(id, str)],
    )
