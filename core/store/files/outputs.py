"""Tool outputs that were stored aside: `tool-results/<id>/output.txt`, and `metadata.json` beside it."""

from collections.abc import Iterable, Sequence

from turnkeep.core.store.files.disk import Disk, ensure_dir, names_in, read_optional, write_file
from turnkeep.core.store.files.errors import reports_disk_errors
from turnkeep.core.store.files.layout import OUTPUTS
from turnkeep.core.store.files.lines import document, read_document
from turnkeep.core.store.outputs import StoredOutputs
from turnkeep.core.store.records import OutputMeta
from turnkeep.core.store.snapshot import Output

_TEXT = "output.txt"
_META = "metadata.json"


class Outputs(StoredOutputs):
    """An OutputReader, and the writes that go with it."""

    def __init__(self, disk: Disk, session_folder: str) -> None:
        self._disk = disk
        self.folder = f"{session_folder}/{OUTPUTS}"

    def write(self, outputs: Iterable[Output]) -> None:
        disk = self._disk
        ensure_dir(disk, self.folder)
        for output in outputs:
            folder = f"{self.folder}/{output.id}"
            disk.remove(folder)
            disk.make_dir(folder)
            if output.data is not None:
                write_file(disk, f"{folder}/{_TEXT}", output.data)
            if output.meta is not None:
                write_file(disk, f"{folder}/{_META}", document(output.meta))
            disk.sync_dir(folder)
        disk.sync_dir(self.folder)

    def remove(self, ids: Sequence[str]) -> None:
        for id in ids:
            self._disk.remove(f"{self.folder}/{id}")
        if ids:
            self._disk.sync_dir(self.folder)

    @reports_disk_errors
    def _names(self) -> list[str]:
        return names_in(self._disk, self.folder)

    @reports_disk_errors
    def _has(self, id: str) -> bool:
        return self._disk.stamp(f"{self.folder}/{id}") is not None

    def _meta(self, id: str) -> OutputMeta | None:
        return read_document(self._read(id, _META), OutputMeta)

    def _data(self, id: str) -> bytes | None:
        return self._read(id, _TEXT)

    @reports_disk_errors
    def _read(self, id: str, name: str) -> bytes | None:
        return read_optional(self._disk, f"{self.folder}/{id}/{name}")
