"""Reading the tool outputs that were stored aside, whatever store holds their bytes."""

import hashlib
from abc import ABC, abstractmethod
from typing import ClassVar

from turnkeep.core.commit.tool_outputs import RESULT_ID, result_tag
from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.store.records import OutputMeta
from turnkeep.core.store.snapshot import Output


class StoredOutputs(ABC):
    """An OutputReader. A store fills in the four abstract methods."""

    # Paging reads one output many times. One is kept for the whole process, since each may be 32 MiB.
    _last_read: ClassVar[tuple["StoredOutputs", str, str] | None] = None

    @abstractmethod
    def _names(self) -> list[str]: ...

    @abstractmethod
    def _has(self, id: str) -> bool: ...

    @abstractmethod
    def _meta(self, id: str) -> OutputMeta | None:
        """None if it is missing or unreadable."""

    @abstractmethod
    def _data(self, id: str) -> bytes | None: ...

    def ids(self) -> list[tuple[int, str]]:
        matches = map(RESULT_ID.fullmatch, self._names())
        return sorted((int(match[1]), match[0]) for match in matches if match)

    def meta(self, id: str) -> OutputMeta:
        if not RESULT_ID.fullmatch(id):  # it may be the id that an imported one had before
            tag = result_tag(id)
            id = next((now for _, now in self.ids() if now.endswith(tag)), id)
        if RESULT_ID.fullmatch(id):
            meta = self._meta(id)
            if meta:
                return meta
            if self._has(id):
                raise Damaged(f"the metadata of stored result {id} is missing or unreadable")
        raise NotFound(f"this session has no stored result {id!r:.80}", resource=id[:80], type="tool_result")

    def read(self, meta: OutputMeta) -> str:
        last = StoredOutputs._last_read
        if last and last[:2] == (self, meta.sha256):
            return last[2]
        data = self._data(meta.tool_result_id)
        if data is None or hashlib.sha256(data).hexdigest() != meta.sha256:
            raise Damaged(f"stored result {meta.tool_result_id} is missing or fails its checksum")
        text = data.decode(errors="surrogatepass")
        StoredOutputs._last_read = (self, meta.sha256, text)
        return text

    @staticmethod
    def forget_last_read() -> None:
        StoredOutputs._last_read = None

    def as_stored(self, id: str) -> Output:
        return Output(id, self._meta(id), self._data(id))
