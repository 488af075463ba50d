"""The routes that tell an operator how the daemon is: /health, /ready and /metrics."""

import asyncio

from turnkeep import __version__
from turnkeep.core.values import encode
from turnkeep.engine import Engine
from turnkeep.openviking.session_models import API_LEVEL
from turnkeep.server.background import STATUS_SECONDS, Background
from turnkeep.server.channel import Peer
from turnkeep.server.envelope import Answer
from turnkeep.server.identity import Caller, Headers, Keys, key_in
from turnkeep.server.metrics import CONTENT_TYPE, Scrape
from turnkeep.server.models import Readiness, SummariserState
from turnkeep.server.processes import CountMissing
from turnkeep.server.shares import Lanes

_SCRAPE_SECONDS = 30


class Probes:
    """None of these uses the workers, which may all be busy. The caller is None if a key is needed and none came."""

    def __init__(self, engine: Engine, keys: Keys, main_process: Peer, lanes: Lanes) -> None:
        self._lanes = lanes
        self._engine, self._keys, self._main_process = engine, keys, main_process

    async def health(self, caller: Caller | None, headers: Headers) -> Answer:
        server = {"name": "turnkeep", "version": __version__}
        health = {"status": "ok", "healthy": True, "version": API_LEVEL, "auth_mode": self._keys.mode, "server": server}
        if caller and key_in(headers):
            health |= {"account_id": caller.account, "user_id": caller.user, "role": caller.role}
        return Answer(encode(health))

    async def ready(self, caller: Caller | None, headers: Headers) -> Answer:
        supervisor = self._engine.supervisor
        usable, background, missing = await asyncio.gather(
            asyncio.to_thread(supervisor.store.is_usable),
            asyncio.to_thread(Background(self._main_process).status),
            asyncio.to_thread(self._main_process.ask, CountMissing(), STATUS_SECONDS),
        )
        error = background.last_error
        stalled = self._lanes.are_stalled
        is_ready = usable and not stalled and background.is_running
        readiness = Readiness(
            status="ready" if is_ready else "not_ready",
            checks={
                "store": "ok" if usable else "unusable",
                "workers": "stalled" if stalled else "ok",
                "processes": "restarting" if missing else "ok",
                "background": "ok" if background.is_running else "down",
                "summariser": "failing" if error else "ok",
            },
            summariser=SummariserState(name=supervisor.summariser.name, last_error=error) if caller else None,
        )
        return Answer(encode(readiness.wire()), 200 if is_ready else 503)

    async def metrics(self, caller: Caller | None, headers: Headers) -> Answer:
        text = await asyncio.to_thread(self._main_process.ask, Scrape(), _SCRAPE_SECONDS)
        return Answer(text, content_type=CONTENT_TYPE)
