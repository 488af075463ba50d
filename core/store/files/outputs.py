"""Outputs that were stored aside: `tool-results/<id>/output.txt`, and `metadata.json` beside it."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import ClassVar

from msgspec import Struct

from turnkeep.core.commit.tool_outputs import RESULT_ID, Aside, result_tag
from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.store.files.disk import Disk, ensure_dir, names_in, read_optional, write_file
from turnkeep.core.store.files.lines import document, read_document


class ResultMeta(Struct, frozen=True):
    tool_result_id: str
    message_id: str
    tool_id: str
    tool_name: str
    created_at: str
    original_chars: int
    sha256: str


class ToolResults:
    # Paging reads one output many times. One for the whole process, since each may be 32 MiB.
    _last_read: ClassVar[tuple["ToolResults", str, str] | None] = None

    def __init__(self, disk: Disk, session_folder: str) -> None:
        self._disk = disk
        self.folder = f"{session_folder}/tool-results"

    def store(self, asides: Sequence[Aside]) -> None:
        disk = self._disk
        ensure_dir(disk, self.folder)
        for aside in asides:
            folder, data = f"{self.folder}/{aside.id}", aside.text.encode(errors="surrogatepass")
            disk.remove(folder)
            disk.make_dir(folder)
            message, sha256 = aside.message, hashlib.sha256(data).hexdigest()
            meta = ResultMeta(
                aside.id, message.id, aside.tool_id, aside.tool_name, message.timestamp, len(aside.text), sha256
            )
            write_file(disk, f"{folder}/output.txt", data)
            write_file(disk, f"{folder}/metadata.json", document(meta))
            disk.sync_dir(folder)
        disk.sync_dir(self.folder)

    def ids(self) -> list[tuple[int, str]]:
        """With the seq of each one's message, in order. A crash may have left some that no message names."""
        matches = map(RESULT_ID.fullmatch, names_in(self._disk, self.folder))
        return sorted((int(match[1]), match[0]) for match in matches if match)

    def meta(self, id: str) -> ResultMeta:
        if not RESULT_ID.fullmatch(id):  # it may be the id that an imported one had before
            tag = result_tag(id)
            id = next((now for _, now in self.ids() if now.endswith(tag)), id)
        if not RESULT_ID.fullmatch(id) or not self._disk.stamp(f"{self.folder}/{id}"):
            raise NotFound(f"this session has no stored result {id!r:.80}", resource=id[:80], type="tool_result")
        meta = read_document(read_optional(self._disk, f"{self.folder}/{id}/metadata.json") or b"", ResultMeta)
        if meta is None:
            raise Damaged(f"the metadata of stored result {id} is missing or unreadable")
        return meta

    def read(self, meta: ResultMeta) -> str:
        last = ToolResults._last_read
        if last is None or last[:2] != (self, meta.sha256):
            data = read_optional(self._disk, f"{self.folder}/{meta.tool_result_id}/output.txt")
            if data is None or hashlib.sha256(data).hexdigest() != meta.sha256:
                raise Damaged(f"stored result {meta.tool_result_id} is missing or fails its checksum")
            last = ToolResults._last_read = (self, meta.sha256, data.decode(errors="surrogatepass"))
        return last[2]

    def remove_after(self, seq: int) -> None:
        doomed = [id for at, id in self.ids() if at > seq]
        for id in doomed:
            self._disk.remove(f"{self.folder}/{id}")
        if doomed:
            self._disk.sync_dir(self.folder)


def occurrences(text: str, query: str) -> Iterator[int]:
    offset = text.find(query)
    while offset >= 0:
        yield offset
        offset = text.find(query, offset + len(query))
