"""Tool outputs that were stored aside: `tool-results/<id>/output.txt`, and `metadata.json` beside it."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import ClassVar

from turnkeep.core.commit.tool_outputs import RESULT_ID, result_tag
from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.store.files.disk import Disk, ensure_dir, names_in, read_optional, write_file
from turnkeep.core.store.files.errors import reports_disk_errors
from turnkeep.core.store.files.layout import OUTPUTS
from turnkeep.core.store.files.lines import document, read_document
from turnkeep.core.store.records import OutputMeta
from turnkeep.core.store.snapshot import Output

_TEXT = "output.txt"
_META = "metadata.json"


class Outputs:
    """An OutputReader, and the writes that go with it."""

    # Paging reads one output many times. One is kept for the whole process, since each may be 32 MiB.
    _last_read: ClassVar[tuple["Outputs", str, str] | None] = None

    def __init__(self, disk: Disk, session_folder: str) -> None:
        self._disk = disk
        self.folder = f"{session_folder}/{OUTPUTS}"

    @reports_disk_errors
    def ids(self) -> list[tuple[int, str]]:
        matches = map(RESULT_ID.fullmatch, names_in(self._disk, self.folder))
        return sorted((int(match[1]), match[0]) for match in matches if match)

    @reports_disk_errors
    def meta(self, id: str) -> OutputMeta:
        if not RESULT_ID.fullmatch(id):  # it may be the id that an imported one had before
            tag = result_tag(id)
            id = next((now for _, now in self.ids() if now.endswith(tag)), id)
        if not RESULT_ID.fullmatch(id) or not self._disk.stamp(f"{self.folder}/{id}"):
            raise NotFound(f"this session has no stored result {id!r:.80}", resource=id[:80], type="tool_result")
        meta = read_document(self._read(id, _META), OutputMeta)
        if meta is None:
            raise Damaged(f"the metadata of stored result {id} is missing or unreadable")
        return meta

    def read(self, meta: OutputMeta) -> str:
        last = Outputs._last_read
        if last and last[:2] == (self, meta.sha256):
            return last[2]
        data = self._read(meta.tool_result_id, _TEXT)
        if data is None or hashlib.sha256(data).hexdigest() != meta.sha256:
            raise Damaged(f"stored result {meta.tool_result_id} is missing or fails its checksum")
        text = data.decode(errors="surrogatepass")
        Outputs._last_read = (self, meta.sha256, text)
        return text

    @staticmethod
    def forget_last_read() -> None:
        Outputs._last_read = None

    def as_stored(self, id: str) -> Output:
        return Output(id, read_document(self._read(id, _META), OutputMeta), self._read(id, _TEXT))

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
    def _read(self, id: str, name: str) -> bytes | None:
        return read_optional(self._disk, f"{self.folder}/{id}/{name}")
