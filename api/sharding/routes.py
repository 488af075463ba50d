"""Where the daemon meets its shard: the check on every request, and the routes that move slots."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from turnkeep.core.errors import PermissionDenied
from turnkeep.core.policies import Request
from turnkeep.core.store.files.errors import disk_errors
from turnkeep.engine import Engine
from turnkeep.server.endpoints import Call, Endpoints
from turnkeep.server.identity import Caller
from turnkeep.sharding import steps
from turnkeep.sharding.shard import Shard, is_shard

R = TypeVar("R", bound=Request)


class ShardRoutes:
    """On a store that is no shard it has no routes, and lets everybody in."""

    def __init__(self, engine: Engine, name: str | None) -> None:
        self.routes = Endpoints()
        self._shard = Shard(engine, name) if name or is_shard(engine) else None
        shard = self._shard
        if shard is not None:
            self._add("state", Request, lambda _: shard.state.model_dump(mode="json"))
            self._add("assign", steps.Assign, lambda r: shard.assign(r.slots))
            self._add("leave", steps.Leave, lambda r: shard.leave(r.slot, r.target))
            self._add("expect", steps.Expect, lambda r: shard.expect(r.slot, r.id, r.source))
            self._add("pack", steps.Pack, lambda r: shard.pack(r.slot, r.id, r.start))
            self._add("unpack", steps.Unpack, lambda r: shard.unpack(r.slot, r.id, r.pieces))
            self._add("inventory", steps.Step, lambda r: shard.inventory(r.slot, r.id))
            self._add("confirm", steps.Confirm, lambda r: shard.confirm(r.slot, r.id, r.inventory))
            self._add("let-go", steps.Step, lambda r: shard.let_go(r.slot, r.id))
            self._add("open", steps.Step, lambda r: shard.open(r.slot, r.id))
            self._add("discard", steps.Step, lambda r: shard.discard(r.slot, r.id))

    def serving(self, caller: Caller, path: str, named: dict[str, str]) -> AbstractContextManager[None]:
        """A user who is named in the path, as one to be erased is, counts instead of the caller."""
        if self._shard is None or path.startswith(steps.PATH):
            return nullcontext()
        return self._shard.serving(named.get("account", caller.account), named.get("user", caller.user))

    def _add(self, name: str, takes: type[R], step: Callable[[R], Any]) -> None:
        def shard_step(call: Call, request: R) -> Any:
            if call.caller.role != "root":
                raise PermissionDenied("a shard's slots are changed with the root key")
            with disk_errors():
                return step(request)

        self.routes.add("POST", steps.PATH + name, takes=takes)(shard_step)
