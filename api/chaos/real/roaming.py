"""A backend whose every call may go to another replica, as behind a load balancer."""

import json
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import TypeVar

from turnkeep.backend import Backend
from turnkeep.client import connect
from turnkeep.core import requests
from turnkeep.core.keys import SessionKey, UserKey

R = TypeVar("R")


def address_file(scratch: Path, daemon: str) -> Path:
    """It has the daemon's URL and key, for as long as that is up."""
    return scratch / f"{daemon}.address"


class Roaming:
    """A Backend for one thread. It picks among the run's daemons and `own`."""

    def __init__(self, own: Backend, scratch: Path, rng: Random) -> None:
        self._own, self._scratch, self._rng = own, scratch, rng
        self._clients: dict[str, Backend] = {}

    def ask(self, key: SessionKey, request: requests.Ask[R]) -> R:
        return self._any().ask(key, request)

    def ask_user(self, owner: UserKey, request: requests.UserAsk[R]) -> R:
        return self._any().ask_user(owner, request)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _any(self) -> Backend:
        path = self._rng.choice([None, *self._scratch.glob(address_file(self._scratch, "*").name)])
        with suppress(FileNotFoundError, json.JSONDecodeError):  # it is being killed, or is only just up
            if path:
                address = path.read_text()
                if address not in self._clients:
                    url, key = json.loads(address)
                    self._clients[address] = connect(url, key, retry_seconds=0).backend
                return self._clients[address]
        return self._own
