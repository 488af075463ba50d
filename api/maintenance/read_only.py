"""A disk that makes nothing. Opening a session makes whatever file it lacks, which would hide that from a doctor."""

from turnkeep.core.store.disk import File, LocalDisk


class _Absent:
    """Reads as empty."""

    def read(self, offset: int, size: int) -> bytes:
        return b""

    def write(self, offset: int, data: bytes) -> None:
        pass

    def truncate(self, size: int) -> None:
        pass

    def try_lock(self) -> bool:
        return True

    def is_at(self, path: str) -> bool:
        return True

    def close(self) -> None:
        pass

    sync = unlock = close


class LookingDisk(LocalDisk):
    def __init__(self) -> None:
        self._absent: set[str] = set()

    def open(self, path: str, *, create: bool = False) -> File:
        try:
            return super().open(path)
        except FileNotFoundError:
            self._absent.add(path)
            return _Absent()

    def read(self, path: str) -> bytes:
        return b"" if path in self._absent else super().read(path)

    def make_dir(self, path: str) -> None:
        pass

    def sync_dir(self, path: str) -> None:
        pass
