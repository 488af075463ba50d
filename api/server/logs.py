"""One JSON object a line, on stderr. No line holds a message's text or a key."""

import json
import logging
import traceback

from turnkeep.core.messages.message import iso_time

logger = logging.getLogger("turnkeep.server")

# What other libraries log may quote a request, so of their records only the place is kept.
_QUOTED = ("turnkeep", "uvicorn")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": iso_time(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "event": record.getMessage() if record.name.startswith(_QUOTED) else f"{record.module}:{record.lineno}",
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[0]:
            frames = traceback.extract_tb(record.exc_info[2])
            line |= {"error": record.exc_info[0].__name__, "stack": [f"{f.filename}:{f.lineno}" for f in frames]}
        return json.dumps(line)


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("turnkeep").setLevel(level.upper())


def log(level: int, event: str, **fields: object) -> None:
    logger.log(level, event, extra={"fields": fields})
