"""Running the daemon: the socket, the server, and stopping."""

import asyncio
import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import uvicorn
import uvloop

from turnkeep import __version__
from turnkeep.aio import AsyncRuntime
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.messages import tokens
from turnkeep.gateway.settings import GatewaySettings
from turnkeep.server.app import App
from turnkeep.server.connections import MAX_CONNECTIONS, Connections
from turnkeep.server.identity import Keys
from turnkeep.server.logs import log, log_to_stderr
from turnkeep.server.protocol import RequestFilter

_SWITCH_SECONDS = 0.000_25  # or a reply waits five milliseconds each time that Phase 2 has the interpreter
_DRAIN_SECONDS = 5
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none is closed as it is being reused
_WARM_UP_SECONDS = 0.1
_UPKEEP_SECONDS = 1
_DESCRIPTORS = 2 * MAX_CONNECTIONS  # half are left to the store


def serve(
    host: str,
    port: int,
    api_key: str | None,
    keys_file: Path | None,
    log_level: str,
    gateway: GatewaySettings,
    **settings: Any,
) -> None:
    """Returns after SIGTERM or SIGINT. `settings` are those of `Runtime`."""
    keys = Keys(api_key, keys_file)
    with listen(host, port, keys) as listener:
        log_to_stderr(log_level)
        connections = Connections(min(MAX_CONNECTIONS, _raise_descriptor_limit() // 2))
        sys.setswitchinterval(_SWITCH_SECONDS)
        uvloop.run(_run(listener, keys, connections, gateway, AsyncRuntime(**settings)))


def address_of(host: str, port: int, keys: Keys) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        raise InvalidArgument(f"host: {host!r} is not an address, or a name for one") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if keys.mode == "dev" and not ipaddress.ip_address(address[0]).is_loopback:
        raise InvalidArgument(f"host: to listen on {address[0]}, set TURNKEEP_API_KEY or TURNKEEP_KEYS_FILE")
    return family, address


def listen(host: str, port: int, keys: Keys) -> socket.socket:
    family, address = address_of(host, port, keys)
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        raise InvalidArgument(f"cannot listen: {error.strerror}; choose another --host or --port") from None


async def _run(
    listener: socket.socket, keys: Keys, connections: Connections, gateway: GatewaySettings, runtime: AsyncRuntime
) -> None:
    async with runtime:
        app = App(runtime, keys, connections, gateway)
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
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, which would end the process before the runtime closes.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        host, port = listener.getsockname()[:2]
        engine = runtime.sync.engine
        log(
            logging.INFO,
            "listening",
            url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
            version=__version__,
            data=engine.store.location,
            auth_mode=keys.mode,
            summariser=engine.supervisor.summariser.name,
        )
        gc.freeze()  # or each full collection walks all that was imported
        # The vocabulary loads after the first health check, and mostly before the first append.
        warm_up = asyncio.get_running_loop().call_later(_WARM_UP_SECONDS, app.workers.run, lambda: tokens.count(""))
        upkeep = asyncio.create_task(_keep_up(keys, connections))
        await server.serve([listener])
        app.stopping.set()
        warm_up.cancel()
        upkeep.cancel()
        await app.gateway.close()
        await asyncio.to_thread(app.workers.close)
    log(logging.INFO, "stopped")


async def _keep_up(keys: Keys, connections: Connections) -> None:
    while True:
        await asyncio.sleep(_UPKEEP_SECONDS)
        connections.close_overdue(time.monotonic())
        try:
            if keys.mode == "api_key" and await asyncio.to_thread(keys.reload):
                log(logging.INFO, "keys reloaded", keys=len(keys.holders))
        except InvalidArgument as error:
            log(logging.ERROR, "the keys stay as they were", cause=error.message)


def _raise_descriptor_limit() -> int:
    """Returns the limit. Each connection takes one, and the usual 1,024 would be met before the limit on requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < _DESCRIPTORS:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _DESCRIPTORS) if hard > 0 else _DESCRIPTORS, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft if soft > 0 else _DESCRIPTORS
