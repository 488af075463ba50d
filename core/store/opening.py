"""The one place that picks a store, and so the one module outside the stores that may import one."""

import os
import re
from contextlib import AbstractContextManager

from turnkeep.core.clock import Clock
from turnkeep.core.errors import InvalidArgument, NotFound
from turnkeep.core.store.files import sources
from turnkeep.core.store.files.backups import new_backup
from turnkeep.core.store.files.disk import Machine
from turnkeep.core.store.files.read_only import ReadOnlyDisk, is_read_only
from turnkeep.core.store.files.store import FileStore
from turnkeep.core.store.interface import Store

_POSTGRES = ("postgresql://", "postgres://")
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.:-]{1,40}):/")  # a Path has left only one of its two slashes
_CONNECTION_STRING = re.compile(r"(?i)(^|[\s;])(host|server|dbname|password)\s*=")


def is_folder(location: str | os.PathLike[str]) -> bool:
    """If not, it is an address of some kind. It may then hold a password, and must never be shown or made a Path."""
    text = os.fspath(location)
    return text.startswith(("/", "./")) or not (_URL.match(text) or _CONNECTION_STRING.search(text))


def store_at(location: str | os.PathLike[str], clock: Clock | None = None, *, upgrade: bool = True) -> Store:
    """The store that a host's `data` names. Nothing is changed until it is opened."""
    clock = clock or Clock()
    if not is_folder(location):
        return _database_at(os.fspath(location).strip(), clock)
    if is_read_only(os.path.expanduser(location)):
        return FileStore(location, Machine(ReadOnlyDisk(), clock, read_only=True))
    store = FileStore(location, Machine(clock=clock))
    if not upgrade and store.exists():
        return sources.without_upgrade(store)
    return store


def backup_of(source: Store, destination: str | os.PathLike[str]) -> AbstractContextManager[Store]:
    """An empty store to load a backup into, which is always a folder. Nothing can open it until the block has ended."""
    if not is_folder(destination):
        raise InvalidArgument("destination: name a new or empty folder; to fill a database, use `turnkeep copy`")
    return new_backup(source, destination)


def source_at(location: str | os.PathLike[str]) -> Store:
    """A store to copy from, opened. It has to exist, since a mistyped name would seem to be an empty store."""
    store = store_at(location)
    if isinstance(store, FileStore):
        return sources.opened(store)
    if not store.exists():
        store.close()
        raise NotFound(f"source: there is no store in {store.location}")
    store.open()
    return store


def unnamed_sessions(store: Store) -> list[str]:
    """Where the sessions lie that `keys` cannot give, since damage has taken their ids."""
    if isinstance(store, FileStore):
        return sources.unnamed_sessions(store)
    return []


def _database_at(url: str, clock: Clock) -> Store:
    if not url.startswith(_POSTGRES):
        raise InvalidArgument(
            "data: expected a folder, or a string that starts with postgresql://; no other kind of URL or connection "
            "string is supported. If it is a folder after all, start it with ./"
        )
    try:
        from turnkeep.core.store.postgres.store import PostgresStore
    except ImportError as error:
        raise InvalidArgument(
            f"data: PostgreSQL needs {error.name or 'psycopg'}; run: pip install 'turnkeep[postgres]'"
        ) from None
    return PostgresStore(url, clock)
