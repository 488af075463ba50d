"""Where everything lies. No id can name a path outside its own folder, or another id's."""

import hashlib
import re
from urllib.parse import unquote

from turnkeep.core.keys import SessionKey
from turnkeep.core.values import clean

FORMAT = "format.json"
USERS = "users"
HINTS = "unsettled"
TRASH = "trash"

HISTORY = "history"
OUTPUTS = "tool-results"
INCOMING = ".incoming"
DAMAGED = "damaged"
LOG = "messages.jsonl"
META = ".meta.json"
LOCK = ".lock"
OVERVIEW = ".overview.md"
DONE = ".done"
FAILED = ".failed.json"
STARTED = ".started"
REASONING = ".reasoning.jsonl"
MEMORIES = "memories.jsonl"

# Capitals are escaped because macOS folds case.
_UNSAFE = re.compile(r"^\.|[^a-z0-9._-]")
_MAX_FILE_NAME = 200


def escape(name: str) -> str:
    """The name of the folder for an account, a user or a session."""
    escaped = _UNSAFE.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)
    if len(escaped) <= _MAX_FILE_NAME:
        return escaped
    return f"{escaped[:100]}~{hashlib.sha256(name.encode()).hexdigest()}"


def unescape(file_name: str) -> str | None:
    """None for a name that was too long to spell out, or that turnkeep did not make."""
    name = unquote(file_name)
    return name if clean(name) == name and escape(name) == file_name else None


def user_dir(root: str, account: str, user: str) -> str:
    return f"{root}/{USERS}/{escape(account)}/{escape(user)}"


def session_dir(root: str, key: SessionKey) -> str:
    return f"{user_dir(root, key.account, key.user)}/sessions/{escape(key.id)}"
