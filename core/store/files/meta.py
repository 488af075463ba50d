"""A session's `.meta.json`. An append never rewrites it."""

from typing import Any

from msgspec import Struct

from turnkeep.core.archive.coverage import GapFields
from turnkeep.core.store.files.disk import Disk, read_optional, replace_file
from turnkeep.core.store.files.layout import META
from turnkeep.core.store.files.lines import document, read_document


class SessionMeta(Struct, frozen=True, omit_defaults=True):
    session_id: str
    incarnation: str
    created_at: float
    updated_at: float = 0
    config: dict[str, Any] = {}
    retention: dict[str, Any] = {}  # the last one used
    archives: int = 0  # the log has been trimmed for this many; there may be more
    archived: int = 0  # their last seq
    commit_count: int = 0
    last_commit_at: float = 0
    last_auto_commit_at: float = 0
    gaps: tuple[GapFields, ...] = ()  # found in the live log
    owner: tuple[str, str] | None = None  # the account and user, whose folders may not spell them out


def read_meta(disk: Disk, folder: str) -> SessionMeta | None:
    data = read_optional(disk, f"{folder}/{META}")
    return read_document(data, SessionMeta) if data else None


def write_meta(disk: Disk, folder: str, meta: SessionMeta) -> None:
    replace_file(disk, f"{folder}/{META}", document(meta))
