"""Running the daemon: its socket, and its main process."""

import gc
import ipaddress
import logging
import resource
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from turnkeep import __version__
from turnkeep.actors.services import Options
from turnkeep.core.errors import InvalidArgument
from turnkeep.engine import Engine
from turnkeep.gateway.settings import GatewaySettings
from turnkeep.server import background
from turnkeep.server.app import App
from turnkeep.server.children import Child
from turnkeep.server.connections import MAX_CONNECTIONS
from turnkeep.server.identity import Keys
from turnkeep.server.logs import log, log_to_stderr
from turnkeep.server.metrics import Metrics
from turnkeep.server.processes import Processes
from turnkeep.server.serving import Service, serve_requests, worker_main
from turnkeep.settings import Settings

_DESCRIPTORS = 2 * MAX_CONNECTIONS  # half are left to the store


def serve(
    host: str,
    port: int,
    workers: int,
    api_key: str | None,
    keys_file: Path | None,
    log_level: str,
    gateway: GatewaySettings,
    user_quota_bytes: int | None,
    **given: Any,
) -> None:
    """Returns after SIGTERM or SIGINT. This process is the first of the `workers`. `given` are fields of Settings."""
    keys = Keys(api_key, keys_file)
    settings = Settings.of(**given)
    options = Options.of({"user_quota_bytes": user_quota_bytes})
    with listen(host, port, keys) as listener:
        log_to_stderr(log_level)
        max_connections = min(MAX_CONNECTIONS // workers, _raise_descriptor_limit() // 2)
        service = Service(listener, workers, max_connections, keys, gateway, settings, options)
        processes = Processes(
            Child("background", log_level, background.main, settings, options),
            [Child(f"worker {number}", log_level, worker_main, service) for number in range(2, workers + 1)],
        )
        gc.freeze()  # or a child's first collection would copy all the memory that it shares
        try:
            processes.start(listener)
            serve_requests(service, processes, partial(_on_ready, service, processes), processes.drain)
        finally:
            processes.stop()
    log(logging.INFO, "stopped")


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


def _on_ready(service: Service, processes: Processes, engine: Engine, app: App) -> None:
    host, port = service.listener.getsockname()[:2]
    log(
        logging.INFO,
        "listening",
        url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
        version=__version__,
        data=engine.store.location,
        auth_mode=service.keys.mode,
        summariser=engine.supervisor.summariser.name,
        children=processes.pids(),
    )
    processes.supervise(Metrics(engine.store, app.metrics))


def _raise_descriptor_limit() -> int:
    """Returns the limit. Each connection takes one, and the usual 1,024 would be met before the limit on requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < _DESCRIPTORS:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _DESCRIPTORS) if hard > 0 else _DESCRIPTORS, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft if soft > 0 else _DESCRIPTORS
