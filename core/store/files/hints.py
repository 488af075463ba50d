"""`unsettled/`: a file for each hint. A restart finds its work by listing this folder, however large the store is."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from turnkeep.core.keys import SessionKey
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import Machine, names_in, read_optional, replace_file
from turnkeep.core.store.files.lines import document, read_document
from turnkeep.core.store.records import Hint, HintKind
from turnkeep.core.values import encode

ENDINGS = (".work", ".idle", ".sieve")


class Hints:
    """Leaving or clearing a session's hint needs that session's lock."""

    def __init__(self, machine: Machine, folder: str) -> None:
        self._machine = machine
        self._disk = machine.disk
        self.folder = folder
        self._known: dict[str, Hint] = {}  # by name, so that a sweep reads only the new ones

    def name(self, key: SessionKey, kind: HintKind) -> str:
        return f"{hashlib.blake2b(encode(key), digest_size=16).hexdigest()}.{kind}"

    def path(self, key: SessionKey, kind: HintKind) -> str:
        return f"{self.folder}/{self.name(key, kind)}"

    def names(self) -> list[str]:
        return [name for name in names_in(self._disk, self.folder) if name.endswith(ENDINGS)]

    def read(self, name: str) -> Hint | None:
        return read_document(read_optional(self._disk, f"{self.folder}/{name}"), Hint)

    def all(self) -> list[Hint]:
        found = {}
        for name in self.names():
            hint = self._known.get(name) or self.read(name)
            if hint:
                found[name] = hint
        self._known = dict(found)
        return list(found.values())

    def read_again(self, name: str) -> Hint | None:
        self._known.pop(name, None)
        return self.read(name)

    def has(self, key: SessionKey, kind: HintKind) -> bool:
        return self._disk.stamp(self.path(key, kind)) is not None

    def leave(self, hint: Hint) -> None:
        with self.holding(hint):
            pass

    @contextmanager
    def holding(self, hint: Hint) -> Iterator[None]:
        """Leaves it, and keeps it from being cleared meanwhile, even if there is no such session yet."""
        path = self.path(hint.key, hint.kind)
        while True:
            if self.read(self.name(hint.key, hint.kind)):
                self._disk.sync_dir(self.folder)
            else:
                replace_file(self._disk, path, document(hint))
            with ExitStack() as stack:
                try:
                    held = stack.enter_context(locks.hold_file(self._machine, path, wait=True))
                except FileNotFoundError:  # it was cleared just now
                    continue
                if held:
                    yield
                    return

    def clear(self, key: SessionKey, kind: HintKind) -> None:
        path = self.path(key, kind)
        with suppress(FileNotFoundError), locks.hold_file(self._machine, path, wait=False) as unheld:
            if unheld:
                self._disk.remove(path)
        self._disk.remove(f"{path}.tmp")
