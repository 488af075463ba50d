"""One daemon's slots: who is let in, and its side of each step of a move."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from turnkeep.core import requests
from turnkeep.core.errors import Conflict, Damaged, InvalidArgument, NotServed, Overloaded, SessionNotFound
from turnkeep.core.store.files.disk import ensure_dir, folders_in, is_folder, names_in, replace_file
from turnkeep.core.store.files.errors import disk_errors
from turnkeep.core.store.files.layout import unescape
from turnkeep.core.store.files.store import FileStore
from turnkeep.core.store.records import Hint
from turnkeep.engine import Engine
from turnkeep.sharding import parcels
from turnkeep.sharding.slots import shard_name, slot_of
from turnkeep.sharding.state import Move, ShardState, Stage, read_state

_DRAIN_SECONDS = 20


def is_shard(engine: Engine) -> bool:
    store = engine.store
    return isinstance(store, FileStore) and store.root.disk.stamp(f"{store.location}/shard") is not None


class Shard:
    """A new shard serves nobody until it is given slots. So a lost volume is an outage, and not an empty history."""

    def __init__(self, engine: Engine, name: str | None) -> None:
        if not isinstance(engine.store, FileStore):
            raise InvalidArgument("shard: only a store in a folder can be one")
        self._engine, self._root, self._disk = engine, engine.store.root, engine.store.root.disk
        self._folder = f"{self._root.path}/shard"
        self._changing, self._traffic = threading.Lock(), threading.Condition()
        self._requests: Counter[int] = Counter()
        name = name and shard_name(name)
        with disk_errors():
            ensure_dir(self._disk, self._folder)
            self._lock = self._disk.open_dir(self._folder)  # held for life, since the state is read only once
            if not self._lock.try_lock():
                raise Conflict(f"another daemon serves the shard in {self._root.path}; a shard has only one")
            self._save(self._load(name))

    @contextmanager
    def serving(self, account: str, user: str) -> Iterator[None]:
        slot = slot_of(account, user)
        with self._traffic:
            if slot not in self.state.served:
                raise self._refusal(slot)
            self._requests[slot] += 1
        try:
            yield
        finally:
            with self._traffic:
                self._requests[slot] -= 1
                self._traffic.notify_all()

    def assign(self, slots: frozenset[int]) -> None:
        with self._changing:
            if self.state.served == slots:
                return
            if self.state.served or self.state.moves:
                raise Conflict(f"{self.state.name} has its slots already; move slots to change them")
            for slot, folder in self._users():
                if slot not in slots:
                    raise self._stranger(slot, folder)
            self._save(ShardState(name=self.state.name, served=slots))

    def leave(self, slot: int, target: str) -> Move:
        with self._changing:
            move = self.state.moves.get(slot)
            if slot in self.state.served:
                self._users_of(slot)  # a user who cannot be placed stops the move before anybody is refused
                self._disk.remove(self._aside(slot))
                move = Move(id=self._root.clock.nonce(), stage="leaving", peer=target)
            elif move is None or move.peer != target or move.stage not in ("leaving", "left"):
                raise Conflict(self._refusal(slot).message)
            self._set(slot, move)
            if move.stage == "leaving":
                self._set_aside(slot)
            return move

    def pack(self, slot: int, id: str, start: parcels.Position) -> parcels.Parcel:
        with self._during(slot, id, "leaving"):
            return parcels.pack(self._disk, self._aside(slot), start)

    def inventory(self, slot: int, id: str) -> str:
        with self._during(slot, id, "leaving"):
            return parcels.inventory(self._aside(slot))

    def let_go(self, slot: int, id: str) -> None:
        with self._during(slot, id, "leaving", "left") as move:
            self._set(slot, move.model_copy(update={"stage": "left"}))
            for hint in self._root.hints.all():
                if slot_of(*hint.key.owner) == slot:
                    self._root.hints.clear(hint.key, hint.kind)
            self._disk.sync_dir(self._root.hints.folder)
            self._remove_aside(slot)

    def expect(self, slot: int, id: str, source: str) -> None:
        with self._changing:
            known = self.state.moves.get(slot)
            if slot in self.state.served or (known and known.stage in ("leaving", "opening")):
                raise Conflict(f"{self.state.name} holds slot {slot} too, so one of the two is a stale copy")
            if known and known.stage == "arrived" and known.id != id:  # it may be the only copy
                raise Conflict(f"{self.state.name} has slot {slot} from an earlier move; finish or cancel that one")
            for folder in self._users_of(slot):
                raise self._stranger(slot, folder)
            if known is None or known.id != id:
                self._remove_aside(slot)
                ensure_dir(self._disk, self._aside(slot))
                self._set(slot, Move(id=id, stage="arriving", peer=source))

    def unpack(self, slot: int, id: str, pieces: list[parcels.Piece]) -> None:
        with self._during(slot, id, "arriving", "arrived") as move:
            if move.stage == "arriving":
                parcels.unpack(self._disk, self._aside(slot), pieces)

    def confirm(self, slot: int, id: str, inventory: str) -> None:
        with self._during(slot, id, "arriving", "arrived") as move:
            if parcels.inventory(self._aside(slot)) != inventory:
                raise Damaged(f"the copy of slot {slot} differs from its source; cancel the move, and run it again")
            self._set(slot, move.model_copy(update={"stage": "arrived"}))

    def open(self, slot: int, id: str) -> None:
        """Serves a slot that has arrived, or takes back one that is leaving."""
        if slot in self.state.served:
            return
        with self._during(slot, id, "arrived", "leaving", "opening") as move:
            self._set(slot, move.model_copy(update={"stage": "opening"}))
            self._bring_in(slot)
            self._set(slot, None, served=True)

    def discard(self, slot: int, id: str) -> None:
        with self._changing:
            move = self.state.moves.get(slot)
            if move and move.id == id and move.stage in ("arriving", "arrived"):
                self._set(slot, move.model_copy(update={"stage": "arriving"}))
                self._remove_aside(slot)
                self._set(slot, None)

    @contextmanager
    def _during(self, slot: int, id: str, *stages: Stage) -> Iterator[Move]:
        with self._changing:
            move = self.state.moves.get(slot)
            if move is None or move.id != id or move.stage not in stages:
                raise Conflict(f"{self.state.name} is not at that step of that move of slot {slot}; run it again")
            yield move

    def _set_aside(self, slot: int) -> None:
        """Background work finds its sessions gone, as after a deletion, and drops what it had in hand."""
        with self._traffic:
            if not self._traffic.wait_for(lambda: not self._requests[slot], _DRAIN_SECONDS):
                raise Overloaded(f"requests of slot {slot} are still in progress; try again")
        ensure_dir(self._disk, self._aside(slot))
        for folder in self._users_of(slot):
            self._relocate(folder, self._aside(slot))
        for folder in self._users_aside(slot):
            self._root.wait_for_writers(folder)
        for key in self._engine.supervisor.resident():
            if slot_of(*key[:2]) == slot:
                with suppress(SessionNotFound):
                    self._engine.ask(key, requests.Describe())  # which closes its files

    def _bring_in(self, slot: int) -> None:
        """Every session gets a hint, since only its own folder can say whether work is due."""
        ensure_dir(self._disk, users := f"{self._root.path}/users")
        for folder in self._users_aside(slot):
            self._relocate(folder, users)
        for folder in self._users_of(slot):
            for _, key in self._root.places(folder):
                if key:
                    self._root.hints.leave(Hint(key, "work"))
        self._remove_aside(slot)

    def _relocate(self, folder: str, root: str) -> None:
        *_, account, user = folder.split("/")
        ensure_dir(self._disk, f"{root}/{account}")
        self._disk.rename(folder, f"{root}/{account}/{user}")
        self._disk.sync_dir(f"{root}/{account}")
        self._disk.sync_dir(os.path.dirname(folder))

    def _users(self) -> Iterator[tuple[int, str]]:
        for parent in folders_in(self._disk, f"{self._root.path}/users"):
            account = unescape(os.path.basename(parent))
            for name in names_in(self._disk, parent):
                folder = f"{parent}/{name}"
                if account and (user := unescape(name)):
                    yield slot_of(account, user), folder
                elif is_folder(self._disk, folder) and (places := list(self._root.places(folder))):
                    key = next((key for _, key in places if key), None)  # the name is too long for the path to spell
                    if key is None:
                        raise Damaged(f"nothing says whose {folder} is; see `turnkeep doctor`")
                    yield slot_of(*key[:2]), folder

    def _users_of(self, slot: int) -> list[str]:
        return [folder for at, folder in self._users() if at == slot]

    def _users_aside(self, slot: int) -> list[str]:
        accounts = folders_in(self._disk, self._aside(slot))
        return [folder for account in accounts for folder in folders_in(self._disk, account)]

    def _aside(self, slot: int) -> str:
        return f"{self._folder}/slot-{slot}"

    def _remove_aside(self, slot: int) -> None:
        self._disk.remove(self._aside(slot))
        self._disk.sync_dir(self._folder)

    def _refusal(self, slot: int) -> NotServed:
        name, move = self.state.name, self.state.moves.get(slot)
        if move is None:
            return NotServed(f"slot {slot} is not one of {name}'s; check HAProxy's maps", slot=slot)
        if move.stage == "left":
            return NotServed(f"slot {slot} has moved from {name} to {move.peer}", slot=slot, moved_to=move.peer)
        return NotServed(f"slot {slot} is being moved between {name} and {move.peer}; try again shortly", slot=slot)

    def _stranger(self, slot: int, folder: str) -> Conflict:
        return Conflict(f"{self.state.name} holds {folder}, of slot {slot}, which is not its own; move it away first")

    def _set(self, slot: int, move: Move | None, *, served: bool = False) -> None:
        moves = {at: other for at, other in self.state.moves.items() if at != slot} | ({slot: move} if move else {})
        slots = self.state.served | {slot} if served else self.state.served - {slot}
        self._save(self.state.model_copy(update={"served": slots, "moves": moves}))

    def _save(self, state: ShardState) -> None:
        replace_file(self._disk, f"{self._folder}/state.json", state.model_dump_json().encode() + b"\n")
        self.state = state

    def _load(self, name: str | None) -> ShardState:
        if (state := read_state(self._engine.store)) is None:
            if not name:
                raise InvalidArgument(f"{self._folder}/state.json is missing; name this shard with --shard")
            return ShardState(name=name)
        if name and name != state.name:
            raise InvalidArgument(f"shard: {self._root.path} is the store of {state.name}, and not of {name}")
        return state
