"""Parts of the daemon that are slow to import, and so are loaded by the first request for them."""

import asyncio
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from turnkeep.aio import AsyncRuntime
from turnkeep.server.identity import CALLER


class Mount:
    def __init__(self, load: Callable[[AsyncRuntime], ASGIApp], runtime: AsyncRuntime) -> None:
        self._load, self._runtime = load, runtime
        self._app: ASGIApp | None = None
        self._loading = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._loading:
            self._app = self._app or await asyncio.to_thread(self._load, self._runtime)
        await self._app(scope, receive, send)


def load_mcp(runtime: AsyncRuntime) -> ASGIApp:
    from turnkeep.mcp import endpoint

    return endpoint(runtime, lambda scope: (scope[CALLER].account, scope[CALLER].user))


def load_routers(runtime: AsyncRuntime) -> ASGIApp:
    from turnkeep.server.app import create_app

    return create_app(runtime)
