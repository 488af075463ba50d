"""A relay between a client and a database on loopback, which counts round trips and can break a connection."""

import select
import socket
import threading
from contextlib import closing, contextmanager, suppress


class Wire:
    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.requests = []  # how each round trip began
        self.is_stalled = False  # then nothing gets through, and nothing is closed
        self._cut = None
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.is_stalled = False
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    @contextmanager
    def cutting(self, marker, *, delivered, meanwhile=lambda: None):
        """Breaks the connection at the next request that has `marker`: before it arrives, or before its answer does."""
        self._cut = (marker, delivered, meanwhile)
        yield
        assert self._cut is None, f"no request had {marker}"

    def round_trips(self, work):
        before = len(self.requests)
        work()
        return self.requests[before:]

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, client):
        with suppress(OSError), closing(client), socket.create_connection(("127.0.0.1", self._server_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            last_to_speak = server
            while True:
                speaker = select.select([client, server], [], [])[0][0]
                while self.is_stalled:
                    select.select([], [], [], 0.01)
                data = speaker.recv(2**20)
                if not data or (speaker is client and self._cuts(data, server)):
                    return
                if speaker is client and last_to_speak is server:
                    self.requests.append(data[:120])
                last_to_speak = speaker
                (server if speaker is client else client).sendall(data)

    def _cuts(self, request, server):
        cut = self._cut
        if cut is None or cut[0] not in request:
            return False
        self._cut = None
        _, delivered, meanwhile = cut
        if delivered:
            server.sendall(request)
            server.recv(2**20)
        meanwhile()
        return True
