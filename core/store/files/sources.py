"""A folder store that is only read: the source of a copy or a backup, or one that is being checked."""

from contextlib import suppress

from turnkeep.core.errors import NotFound, ReadOnly
from turnkeep.core.store.files.disk import Machine
from turnkeep.core.store.files.errors import reports_disk_errors
from turnkeep.core.store.files.layout import FORMAT
from turnkeep.core.store.files.read_only import ReadOnlyDisk
from turnkeep.core.store.files.root import FORMAT_VERSION
from turnkeep.core.store.files.store import FileStore


@reports_disk_errors
def opened(store: FileStore) -> FileStore:
    try:
        store.root.format_version()
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"source: there is no store in {store.location}, since it has no {FORMAT}") from None
    store = without_upgrade(store)
    store.open()
    return store


@reports_disk_errors
def without_upgrade(store: FileStore) -> FileStore:
    """One of an older format is read as it is, so that the release which wrote it can still use it."""
    if store.root.format_version() < FORMAT_VERSION:
        as_it_is = FileStore(store.location, Machine(ReadOnlyDisk(), store.clock, read_only=True))
        with suppress(ReadOnly):  # a shard with an unfinished move, whose users only an upgrade puts in place
            as_it_is.open()
            return as_it_is
    return store


@reports_disk_errors
def unnamed_sessions(store: FileStore) -> list[str]:
    root = store.root
    return [place.folder for user in root.user_folders() for place in root.places(user) if place.key is None]
