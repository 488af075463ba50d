"""Finding every session of a store, whoever owns it."""

from collections.abc import Iterator
from typing import NamedTuple

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files.disk import Disk, names_in
from turnkeep.core.store.files.layout import session_dir, unescape
from turnkeep.core.store.files.meta import read_meta
from turnkeep.core.store.files.store import Store
from turnkeep.engine import Engine
from turnkeep.runtime import Sessions


class Place(NamedTuple):
    folder: str
    key: SessionKey | None  # None: neither the path nor the session's meta says whose it is


def engine_of(runtime: Sessions) -> Engine:
    if not isinstance(runtime.backend, Engine):
        raise InvalidArgument("this works on the store's own files: open them with Runtime or --data, on its machine")
    return runtime.backend


def folders_in(disk: Disk, path: str) -> Iterator[str]:
    """Skips hidden names, which no id is spelled as, and files, such as a file manager leaves."""
    for name in names_in(disk, path):
        if not name.startswith(".") and is_folder(disk, f"{path}/{name}"):
            yield f"{path}/{name}"


def is_folder(disk: Disk, path: str) -> bool:
    try:
        disk.open_dir(path).close()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except PermissionError:
        pass  # whoever reads it will say so
    return True


def user_folders(store: Store) -> Iterator[str]:
    for account in folders_in(store.disk, f"{store.root}/users"):
        yield from folders_in(store.disk, account)


def places(store: Store) -> Iterator[Place]:
    for user in user_folders(store):
        yield from places_of(store, user)


def places_of(store: Store, user_folder: str) -> Iterator[Place]:
    for folder in folders_in(store.disk, f"{user_folder}/sessions"):
        yield Place(folder, _key_of(store, folder))


def _key_of(store: Store, folder: str) -> SessionKey | None:
    *_, account, user, _, id = folder.split("/")
    names = [unescape(name) for name in (account, user, id)]
    if not all(names) and (meta := read_meta(store.disk, folder)):
        written = (*(meta.owner or ("", "")), meta.session_id)
        names = [name or other for name, other in zip(names, written, strict=True)]
    key = SessionKey(*(name or "" for name in names))
    return key if session_dir(store.root, key) == folder else None
