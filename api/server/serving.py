"""A process that serves requests: the main process, or a worker."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from types import FrameType
from typing import NamedTuple, cast

import uvicorn
import uvloop

from turnkeep.actors.services import Options
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.messages import tokens
from turnkeep.engine import Engine
from turnkeep.gateway.settings import GatewaySettings
from turnkeep.runtime import engine_for
from turnkeep.server.app import App
from turnkeep.server.background import Background
from turnkeep.server.channel import Channel, Peer
from turnkeep.server.children import serve_parent
from turnkeep.server.connections import Connections
from turnkeep.server.identity import Keys
from turnkeep.server.logs import log
from turnkeep.server.protocol import RequestFilter
from turnkeep.settings import Settings

_SWITCH_SECONDS = 0.000_25  # or a reply waits five milliseconds each time that a long request has the interpreter
_DRAIN_SECONDS = 5
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none is closed as it is being reused
_WARM_UP_SECONDS = 0.1
_UPKEEP_SECONDS = 1


class Service(NamedTuple):
    """What each request process is given."""

    listener: socket.socket
    processes: int
    max_connections: int  # in each
    keys: Keys
    gateway: GatewaySettings
    settings: Settings
    options: Options


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_stopping: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_stopping = on_stopping
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would cut the drain short at a second signal, and Ctrl-C gives a worker two."""
        if not self.should_exit:
            self.should_exit = True
            self._loop.call_soon_threadsafe(self._on_stopping)


def worker_main(channel: Channel, service: Service) -> None:
    def on_ready(engine: Engine, app: App) -> None:
        serve_parent(channel, lambda _: app.metrics.read())  # it is asked for nothing else

    serve_requests(service, channel, on_ready)


def serve_requests(
    service: Service,
    main_process: Peer,
    on_ready: Callable[[Engine, App], None],
    on_stopping: Callable[[], None] = lambda: None,
) -> None:
    """Returns after SIGTERM or SIGINT, once the requests in progress have finished."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    with closing(engine_for(service.settings, service.options, elsewhere=Background(main_process))) as engine:
        uvloop.run(_run(engine, service, main_process, on_ready, on_stopping))


async def _run(
    engine: Engine,
    service: Service,
    main_process: Peer,
    on_ready: Callable[[Engine, App], None],
    on_stopping: Callable[[], None],
) -> None:
    connections = Connections(service.max_connections)
    app = App(engine, service.keys, connections, service.gateway, main_process, service.processes)
    config = uvicorn.Config(
        app,
        http=cast(type[asyncio.Protocol], partial(RequestFilter, connections)),
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = _Server(config, on_stopping)
    # uvicorn catches these only while it serves, and a later one would end the process before the engine closes.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    on_ready(engine, app)
    gc.freeze()  # or each full collection walks all that was imported
    # The vocabulary loads after the first health check, and mostly before the first append.
    warm_up = asyncio.get_running_loop().call_later(_WARM_UP_SECONDS, app.workers.run, tokens.load)
    upkeep = asyncio.create_task(_keep_up(service.keys, connections))
    await server.serve([service.listener])
    app.stopping.set()
    warm_up.cancel()
    upkeep.cancel()
    await app.gateway.close()
    await asyncio.to_thread(app.workers.close)


async def _keep_up(keys: Keys, connections: Connections) -> None:
    while True:
        await asyncio.sleep(_UPKEEP_SECONDS)
        connections.close_overdue(time.monotonic())
        try:
            if keys.mode == "api_key" and await asyncio.to_thread(keys.reload):
                log(logging.INFO, "keys reloaded", keys=len(keys.holders))
        except InvalidArgument as error:
            log(logging.ERROR, "the keys stay as they were", cause=error.message)
