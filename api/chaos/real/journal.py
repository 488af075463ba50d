"""What the writers tried and were told, in one order for all processes. Each line is one atomic append."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turnkeep.core.values import Json


class Journal:
    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "journal.jsonl"
        self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._read_bytes = 0

    def write(self, event: str, **fields: Any) -> None:
        # The first newline ends whatever a killed writer left unfinished.
        os.write(self._fd, f"\n{json.dumps({'event': event, **fields})}\n".encode())

    def news(self) -> Iterator[Json]:
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            whole = file.read().rpartition(b"\n")[0]
        self._read_bytes += len(whole)
        for line in filter(None, whole.splitlines()):
            try:
                yield json.loads(line)
            except ValueError:
                continue

    def close(self) -> None:
        os.close(self._fd)
