"""Reading a session's folder without its lock."""

from collections.abc import Iterator

from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files.archives import Archives
from turnkeep.core.store.files.disk import Machine, names_in, read_optional
from turnkeep.core.store.files.errors import disk_errors, reports_disk_errors
from turnkeep.core.store.files.layout import DAMAGED
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.outputs import Outputs
from turnkeep.core.store.records import SessionMeta, lost_meta


class FolderReader:
    """A SessionReader."""

    def __init__(self, machine: Machine, key: SessionKey, folder: str) -> None:
        self._disk = machine.disk
        self._key = key
        self._folder = folder
        self.archives = Archives(machine, folder)
        self.outputs = Outputs(machine.disk, folder)

    @reports_disk_errors
    def meta(self) -> SessionMeta | None:
        meta = read_meta(self._disk, self._folder)
        if meta is None and self._disk.stamp(self._folder):
            return lost_meta(self._key)
        return meta

    def archive_count(self, meta: SessionMeta) -> int:
        if meta == lost_meta(self._key):
            return self.archives.count_by_listing()
        return self.archives.count(meta.archives)

    def set_aside(self) -> Iterator[bytes]:
        folder = f"{self._folder}/{DAMAGED}"
        with disk_errors():
            for name in names_in(self._disk, folder):
                yield read_optional(self._disk, f"{folder}/{name}") or b""
