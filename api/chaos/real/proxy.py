"""A loopback proxy in front of one of the run's own servers, which cuts connections where it hurts most.

A write takes effect with its COMMIT or, for an append, with its one statement. A client whose connection breaks there
sees the same thing in three cases, and has to find out which it was:

    lost_answer    the server has committed, and its answer never comes
    lost_commit    the server never gets it
    late_commit    the server gets it a while after the client has given up, and may have tried again
"""

import socket
import threading
import time
from contextlib import suppress
from typing import Literal

Cut = Literal["lost_answer", "lost_commit", "late_commit"]

COMMIT = b"COMMIT\x00"
APPEND = b".append("

_LATE_SECONDS = 0.15
_READ_BYTES = 2**16


class Trap:
    """It cuts the next connection whose client sends `sign`."""

    def __init__(self, cut: Cut, sign: bytes) -> None:
        self.cut, self.sign = cut, sign
        self.sprung = threading.Event()


class Proxy:
    """Listens on `port`. New connections go to `target`, and are refused while that is None."""

    def __init__(self, target: int | None) -> None:
        self.target = target
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._links: set[_Link] = set()
        self._trap: Trap | None = None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_all(self) -> None:
        with self._lock:
            links = list(self._links)
        for link in links:
            link.cut()

    def set_trap(self, cut: Cut, sign: bytes) -> Trap:
        trap = self._trap = Trap(cut, sign)
        return trap

    def cut_at(self, cut: Cut, sign: bytes, seconds: float) -> bool:
        """Waits that long for a write to cut, and says whether one came."""
        trap = self.set_trap(cut, sign)
        trap.sprung.wait(seconds)
        with self._lock:
            self._trap = None
            return trap.sprung.is_set()

    def close(self) -> None:
        self.target = None
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):  # which ends the wait in accept
            self._listener.close()
        self.cut_all()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        target = self.target
        with client, suppress(OSError):
            if target is None:
                return
            with socket.create_connection(("127.0.0.1", target)) as server:
                link = _Link(client, server)
                with self._lock:
                    self._links.add(link)
                answers = threading.Thread(target=link.relay_answers, daemon=True)
                answers.start()
                if self.target == target:  # or `cut_all` has just missed it
                    self._relay_requests(link)
                link.cut()
                answers.join()
                with self._lock:
                    self._links.remove(link)

    def _relay_requests(self, link: "_Link") -> None:
        with suppress(OSError):
            for data in iter(lambda: link.client.recv(_READ_BYTES), b""):
                cut = self._spring(data)
                if cut:
                    link.cut_at(cut, data)
                else:
                    link.server.sendall(data)

    def _spring(self, data: bytes) -> Cut | None:
        with self._lock:
            trap = self._trap
            if trap is None or trap.sign not in data:
                return None
            self._trap = None
            trap.sprung.set()
            return trap.cut


class _Link:
    """One client's connection, and the one to the server that stands for it."""

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client, self.server = client, server
        self._drops_answer = False
        self._ended = threading.Event()
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def relay_answers(self) -> None:
        with suppress(OSError):
            for data in iter(lambda: self.server.recv(_READ_BYTES), b""):
                if self._drops_answer:
                    break
                self.client.sendall(data)
        self.cut()
        self._ended.set()

    def cut_at(self, cut: Cut, write: bytes) -> None:
        self._drops_answer = True
        if cut == "late_commit":
            self.client.shutdown(socket.SHUT_RDWR)
            time.sleep(_LATE_SECONDS)
        if cut != "lost_commit":
            self.server.sendall(write)
            self._ended.wait()
        self.cut()

    def cut(self) -> None:
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
