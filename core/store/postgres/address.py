"""What a database's URL says. It may hold a password, so nothing here ever quotes it."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from turnkeep.core.errors import InvalidArgument

_PARTS = re.compile(r"((?:\w+://[^@/]*@)?[^?]*)\??(.*)", re.DOTALL)  # as libpq has it, a password may hold a ?
_SCHEMA = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,62}")
_DEFAULT_SCHEMA = "turnkeep"
_DEFAULT_POOL_SIZE = 10

# The URL overrides these. They bound the wait for a server that has vanished, and pass over one that is a standby.
_DEFAULTS = {
    "fallback_application_name": "turnkeep",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "target_session_attrs": "read-write",
}

_MALFORMED = (
    "data: expected a URL such as postgresql://user:password@host:5432/database, with only libpq's parameters, "
    "schema and pool_size; write any @ / ? & or % in a password as %40 %2F %3F %26 or %25"
)


class Address:
    """libpq's parameters, and the two that are turnkeep's own: `schema` and `pool_size`."""

    def __init__(self, url: str) -> None:
        parts = _PARTS.fullmatch(url)
        assert parts, "it matches anything"
        base, query = parts.groups()
        own = {"schema": _DEFAULT_SCHEMA, "pool_size": str(_DEFAULT_POOL_SIZE)}
        others = []
        for pair in filter(None, query.split("&")):
            name, _, value = pair.partition("=")
            if name in own:
                own[name] = unquote(value)
            else:
                others.append(pair)
        if others:
            base += "?" + "&".join(others)
        self.parameters: dict[str, Any] = _DEFAULTS | _parsed(base) | {"client_encoding": "utf8"}

        self.schema = own["schema"]
        if not _SCHEMA.fullmatch(self.schema):
            raise InvalidArgument("data: schema: expected up to 63 lower-case letters, digits and underscores")
        if not re.fullmatch(r"[1-9][0-9]{0,2}", own["pool_size"]):
            raise InvalidArgument("data: pool_size: expected a number from 1 to 999")
        self.pool_size = int(own["pool_size"])

    def __repr__(self) -> str:
        """The URL without its secrets."""
        given = self.parameters
        user = f"{given['user']}@" if "user" in given else ""
        port = f":{given['port']}" if "port" in given else ""
        schema = f"?schema={self.schema}" if self.schema != _DEFAULT_SCHEMA else ""
        return f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}{schema}"


def _parsed(url: str) -> dict[str, Any]:
    parameters = None
    with suppress(psycopg.Error, ValueError):  # its words quote the URL, so it must not even be the context of ours
        parameters = conninfo_to_dict(url)
    if parameters is None:
        raise InvalidArgument(_MALFORMED)
    # A password with a bare @ or / is cut there, and its rest lands in one of these, which errors do quote.
    has_stray_at = any("@" in str(parameters.get(name, "")) for name in ("host", "dbname"))
    if has_stray_at or not re.fullmatch(r"[0-9,]*", str(parameters.get("port", ""))):
        raise InvalidArgument(_MALFORMED)
    return parameters
