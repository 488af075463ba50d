"""A session's `.meta.json`."""

from turnkeep.core.store.files.disk import Disk, read_optional, replace_file
from turnkeep.core.store.files.layout import META, unescape
from turnkeep.core.store.files.lines import document, read_document
from turnkeep.core.store.records import SessionMeta


def read_meta(disk: Disk, folder: str) -> SessionMeta | None:
    """None if it is missing or damaged."""
    return read_document(read_optional(disk, f"{folder}/{META}"), SessionMeta)


def write_meta(disk: Disk, folder: str, meta: SessionMeta) -> None:
    replace_file(disk, f"{folder}/{META}", document(meta))


def session_id_of(disk: Disk, sessions_folder: str, name: str) -> str | None:
    """The id of the session in the folder of this name. One that is too long to be spelled out is in its meta."""
    id = unescape(name)
    if id or "~" not in name:
        return id
    meta = read_meta(disk, f"{sessions_folder}/{name}")
    return meta.session_id if meta else None
