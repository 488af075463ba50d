"""A disk that makes nothing. Opening a session would make its lock file and its history/ if they were missing."""

from turnkeep.core.store.files.disk import File, LocalDisk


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
    def open(self, path: str, *, create: bool = False) -> File:
        return _Absent() if create and not self.stamp(path) else super().open(path)

    def make_dir(self, path: str) -> None:
        pass

    def sync_dir(self, path: str) -> None:
        pass
