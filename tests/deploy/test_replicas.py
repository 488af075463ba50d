"""Real daemons and a real database, given what the compose file and the Deployment give theirs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import yaml

from support.daemon import Daemon, eventually
from support.postgres import DATABASE, PASSWORD, USER, Cluster
from turnkeep import connect

DEPLOY = Path(__file__).parents[2] / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "container/compose.postgres.yaml").read_text())["services"]
DEPLOYMENT = next(yaml.safe_load_all((DEPLOY / "kubernetes/deployment.yaml").read_text()))
GIVEN = {"POSTGRES_PASSWORD": PASSWORD, "TURNKEEP_API_KEY": "k" * 32}


def environment_of(service):
    settings = SERVICES[service]["environment"].items()
    return {name: re.sub(r"\$\{(\w+):.*\}", lambda found: GIVEN[found[1]], value) for name, value in settings if value}


def replica(service, cluster):
    """Only the database's address and its role differ."""
    environment, database = environment_of(service), environment_of("postgres")
    assert environment.pop("TURNKEEP_DATA") == "postgresql://{POSTGRES_USER}@postgres/{POSTGRES_DB}".format(**database)
    return Daemon(f"postgresql://{USER}@127.0.0.1:{cluster.port}/{DATABASE}", env=environment)


def probes(daemon):
    [container] = DEPLOYMENT["spec"]["template"]["spec"]["containers"]
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    return [daemon.http.get(path).status_code for path in paths]


def passes_health_check(daemon):
    command = re.search(r"^HEALTHCHECK CMD (.*)", (DEPLOY / "container/Dockerfile").read_text(), re.MULTILINE)[1]
    _, *arguments = json.loads(command.replace("1933", str(daemon.port)))
    return subprocess.run([sys.executable, *arguments], capture_output=True).returncode == 0


def test_two_replicas_share_sessions_and_only_readiness_follows_the_database():
    message, key = {"role": "user", "content": "Hello."}, GIVEN["TURNKEEP_API_KEY"]
    with Cluster() as cluster, replica("first", cluster) as first, replica("second", cluster) as second:
        with connect(first.url, api_key=key) as one, connect(second.url, api_key=key) as other:
            one.session("s").append(message)
            assert list(other.session("s").history()) == [message]
        assert probes(first) == [200, 200, 200] and passes_health_check(first)
        cluster.crash()
        assert probes(first) == [200, 200, 503] and not passes_health_check(first)
        cluster.start()
        eventually(lambda: probes(first) == [200, 200, 200])
