"""Real daemons behind a real HAProxy on loopback. Only the addresses differ from the shipped configuration."""

import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from support.daemon import Daemon
from turnkeep.sharding.slots import read_map, slot_of

DEPLOY = Path(__file__).parents[2] / "deploy"
SHIPPED = DEPLOY / "kubernetes/haproxy"
OWNERS = read_map(SHIPPED / "slots.map")
ROOT_KEY = "root-key"


def users_of(shard, prefix):
    return (user for number in count() if OWNERS[slot_of("default", user := f"{prefix}{number}")] == shard)


@contextmanager
def shards(folder, user_keys):
    (keys := folder / "keys.json").write_text(json.dumps({"keys": user_keys}))
    env = {"TURNKEEP_API_KEY": ROOT_KEY, "TURNKEEP_KEYS_FILE": keys}
    daemons = {name: Daemon(folder / name, env=env | {"TURNKEEP_SHARD": name}) for name in sorted({*OWNERS.values()})}
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(Daemon.start, daemons.values()))
        yield daemons
    finally:
        for daemon in daemons.values():
            if daemon.process:
                daemon.kill()


@contextmanager
def haproxy(program, folder, daemons, keys_map):
    """Yields its port. Its log is `log` in `folder`."""
    shutil.copytree(SHIPPED, folder)
    (folder / "keys.map").write_text(keys_map)
    backends = (folder / "shards.cfg").read_text()
    backends = re.sub(r"(turnkeep-\d+)\.\S+:1933", lambda found: f"127.0.0.1:{daemons[found[1]].port}", backends)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(type=socket.SOCK_DGRAM) as unused_nameserver,
        open(folder / "log", "w") as log,
    ):
        unused_nameserver.bind(("127.0.0.1", 0))
        nameserver = f"nameserver unused 127.0.0.1:{unused_nameserver.getsockname()[1]}"
        (folder / "shards.cfg").write_text(backends.replace("parse-resolv-conf", nameserver).replace("none", "libc"))
        command = [program, "-f", folder / "haproxy.cfg", "-f", folder / "shards.cfg"]
        env = os.environ | {"TURNKEEP_BIND": f"fd@{listener.fileno()}"}
        subprocess.run([*command, "-c", "-dW"], env=env, pass_fds=[listener.fileno()], check=True)
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], stdout=log, stderr=log) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.kill()
